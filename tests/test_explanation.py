"""Result files, and the atomic writes under them."""

import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from explanations import made_up

from onnxcshap.errors import InputError
from onnxcshap.explanation import FORMAT_VERSION, Explanation
from onnxcshap.plumbing.files import atomic_write, check_writable

AWKWARD_NAMES = ["file", "/a/b:0", "../up", "Größe 复数", "a", "a.npy", "allow_pickle", "$x\n"]


def assert_same(actual, expected):
    np.testing.assert_equal(asdict(actual), asdict(expected))
    assert list(actual.parts) == list(expected.parts)
    assert actual.outputs.dtype == expected.outputs.dtype
    assert type(actual.method) is str


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("features", [(2, 3), (), dict.fromkeys(AWKWARD_NAMES, (2,))])
def test_round_trip(tmp_path, features, dtype):
    explanation = made_up(features, dtype=dtype)
    explanation.save(tmp_path / "result")
    assert_same(Explanation.load(tmp_path / "result"), explanation)


def test_numpy_alone_reads_the_file(tmp_path):
    explanation = made_up()
    explanation.save(tmp_path / "e.npz")
    with np.load(tmp_path / "e.npz", allow_pickle=False) as file:
        arrays = dict(file)
    assert arrays["format_version"] == 1
    assert arrays["method"] == "deepcshap"
    for name in ("values", "outputs", "base_values", "targets", "residual"):
        np.testing.assert_array_equal(arrays[name], getattr(explanation, name))
    np.testing.assert_array_equal(arrays["parts/x"], explanation.parts["x"])


def test_a_version_1_file_still_opens():
    """Never rewrite this fixture: it stands for the files that users have kept."""
    path = Path(__file__).parent / "fixtures" / "explanation_v1.npz"
    assert_same(Explanation.load(path), made_up())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "upgrade onnxcshap"),
        ({"format_version": "one"}, "not an onnxcshap result"),
        ({"x": [1.0]}, "not an onnxcshap result"),
        ({"format_version": 1, "values": [1.0]}, "lacks parts, outputs"),
        ({"format_version": 1, "parts": [1.0], "parts/x": [1.0]}, "lacks values"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "e.npz", **arrays)
    with pytest.raises(InputError, match=message):
        Explanation.load(tmp_path / "e.npz")


def test_a_truncated_file_is_refused(tmp_path):
    path = tmp_path / "e.npz"
    made_up().save(path)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match="truncated"):
        Explanation.load(path)


def test_repr_is_short():
    expected = "Explanation(values=(2, 28, 28, 2), method='deepcshap', device='cpu')"
    assert repr(made_up((28, 28))) == expected
    assert "{'a': (2, 3, 2)}" in repr(made_up({"a": (3,)}))


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure):
    path = tmp_path / "kept"
    path.write_bytes(b"old")
    with pytest.raises(type(failure)), atomic_write(path) as file:
        file.write(b"new")
        raise failure
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_overlapping_writes_do_not_mix(tmp_path):
    path = tmp_path / "contested"
    with atomic_write(path) as outer, atomic_write(path) as inner:
        outer.write(b"outer")
        inner.write(b"the inner one")
        assert not path.exists()
    assert path.read_bytes() == b"outer"


def test_writes_respect_the_umask(tmp_path):
    previous = os.umask(0o027)
    try:
        made_up().save(tmp_path / "e.npz")
    finally:
        os.umask(previous)
    assert (tmp_path / "e.npz").stat().st_mode & 0o777 == 0o640


def test_writes_go_through_links(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "link").is_symlink()


def test_a_special_file_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        made_up().save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_checking_a_path_writes_nothing(tmp_path):
    check_writable(tmp_path / "e.npz")
    with pytest.raises(FileNotFoundError, match="cannot write .*absent/e.npz"):
        check_writable(tmp_path / "absent" / "e.npz")
    assert list(tmp_path.iterdir()) == []
