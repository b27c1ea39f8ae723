"""What Windows needs, where any system can check it. `.ci/platforms` runs on Windows Python."""

import io
import ntpath
import os
import shutil
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from graphs import Graph
from small_models import normal
from stores import assert_same_explanation, contents

from onnxcshap import Explainer, explain_dataset
from onnxcshap.cli.main import main
from onnxcshap.cli.terminal import show
from onnxcshap.dataset import schema
from onnxcshap.plumbing import files

NAMES = ["input:0", "aux", "COM1.x", "x", "X", "end.", 'a|b?"']


@pytest.mark.parametrize("is_strict", [True, False] if os.name != "nt" else [True])
def test_a_store_is_resumed_on_another_system(is_strict, tmp_path, monkeypatch):
    graph, path = Graph(), tmp_path / "s.zarr"
    first, *others = (graph.input(name, [2]) for name in NAMES)
    model = graph.model(sum((each * each for each in others), first), [2])
    given = {name: normal(4, 2, seed=seed) for seed, name in enumerate(NAMES)}
    options = {"device": "cpu", "layout": "real"}
    monkeypatch.setattr(schema, "_HAS_STRICT_FILES", is_strict)
    explain_dataset(model, given, path, chunk_size=2, **options)
    folders = [entry.name for entry in (path / "parts").iterdir() if entry.is_dir()]
    if is_strict:
        assert len({name.lower() for name in folders}) == len(NAMES)
        assert not any(set(name) & set(':|?"') or name.endswith(".") for name in folders)
        assert not any(PureWindowsPath(name).is_reserved() for name in folders)
    else:
        assert sorted(folders) == sorted(NAMES)
    whole = contents(path)
    (path / "status" / "c.1").unlink()
    shutil.rmtree(path / "parts" / folders[0])
    monkeypatch.setattr(schema, "_HAS_STRICT_FILES", not is_strict)
    store = explain_dataset(model, given, path, **options)
    assert_same_explanation(store.read(), Explainer(model, **options)(given))
    assert contents(path) == whole


@pytest.mark.parametrize(
    ("encoding", "printed"),
    [
        ("cp1252", "a -> 2–3 µs ×-1 \\u590d"),
        ("ascii", "a -> 2-3 us x-1 \\u590d"),
        ("utf-8", "a → 2–3 µs ×−1 复"),
    ],
)
def test_signs_that_a_pipe_lacks_are_put_in_ascii(encoding, printed):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    show(["a → 2–3 µs ×−1 复"], stream)
    assert stream.buffer.getvalue().decode(encoding).strip() == printed


def test_help_prints_in_any_encoding(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", stream)
    monkeypatch.setattr("onnxcshap.cli.explain.PURPOSE", "in → out")
    assert main(["explain", "--help"]) == 0
    assert b"In -> out." in stream.buffer.getvalue()


@pytest.mark.parametrize(
    ("text", "parts"),
    [(r"C:\x.npy:take=3", (r"C:\x.npy", "take=3")), (r"C:\gone.npy", (r"C:\gone.npy", ""))],
)
def test_a_drive_is_no_file_with_options(text, parts, monkeypatch):
    path = SimpleNamespace(splitdrive=ntpath.splitdrive, exists={"C", r"C:\x.npy"}.__contains__)
    monkeypatch.setattr(files, "os", SimpleNamespace(path=path, fspath=os.fspath))
    assert files.split_source(text) == parts


@pytest.mark.parametrize(("refusals", "left"), [(2, b"new"), (3, b"old")])
def test_a_file_that_is_being_read_is_waited_for(refusals, left, tmp_path, monkeypatch):
    path, replace, calls = Path(tmp_path, "e.npz"), os.replace, []

    def as_on_windows(*paths):
        calls.append(paths)
        if len(calls) <= refusals:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    def write():
        with files.atomic_write(path) as file:
            file.write(b"new")

    path.write_bytes(b"old")
    monkeypatch.setattr(files, "_WAITS_FOR_READERS", [0, 0])
    monkeypatch.setattr(os, "replace", as_on_windows)
    write() if left == b"new" else pytest.raises(OSError, write).match("cannot write .*denied")
    assert path.read_bytes() == left and os.listdir(tmp_path) == ["e.npz"]
