"""Nothing is lost or rounded unnoticed, and each sample keeps its name."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image
from small_models import model_of
from stores import classifier, complex_samples, contents, write_job

from onnxcshap import Store, Weights, explain_dataset, summarize
from onnxcshap.cli.main import main
from onnxcshap.dataset.folder import Lease
from onnxcshap.errors import InputError

X = complex_samples(10)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(inputs=X, path="s.zarr", **options):
    return explain_dataset(classifier(), inputs, path, device="cpu", chunk_size=4, **options)


@pytest.mark.parametrize(
    "options",
    [
        "--input in -o in/1.npz",
        "--input in:take=1 -o in/../in/1.npz",
        "--background in -o in/1.npz",
        "--input in --plot in/deep/2.png",
        "--input in --plot in/deep/2.png -o s.zarr",
        "--input in -o linked.npz",
    ],
)
def test_a_file_of_an_input_folder_is_not_overwritten(options, tmp_path, capsys):
    arguments = write_job(tmp_path, 2)
    os.makedirs("in/deep")
    for name in ("in/1.npz", "linked.npz"):
        np.savez(name, x=X[0])
    os.symlink("../linked.npz", "in/3.npz")
    Image.new("L", (5, 2)).save("in/deep/2.png")
    before = contents(tmp_path)
    assert main([*arguments, *options.split()]) == 2
    assert "folder, and would be overwritten" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_sample_that_needs_float64_is_not_rounded():
    """The last one's contributions are near ±1e8, and their sum is 7.8."""
    model = model_of(lambda x: x.op("Gather", [0], axis=1) - x.op("Gather", [1], axis=1), [2])
    samples, reference = np.float32([[1, 2], [3, 5], [1e8 + 8, 1e8]]), np.float32([[0.3, 0.1]])
    options = {"background": reference, "device": "cpu", "layout": "real"}
    narrow = explain_dataset(model, samples, "s.zarr", **options)
    assert narrow.status.tolist() == [1, 1, 2]
    assert "need float64, and the store holds float32" in narrow.failures()[2]
    wide = explain_dataset(model, samples[::-1], "t.zarr", **options)
    np.testing.assert_allclose(wide.read().values.sum(1)[:, 0], [7.8, -2.2, -1.2], rtol=1e-6)


@pytest.mark.parametrize("file", ["values/c.1.0.0.0", "parts/im/c.1.0.0.0", "device/c.1"])
@pytest.mark.parametrize("lose", [os.remove, lambda path: os.truncate(path, 3)])
def test_a_lost_chunk_file_is_an_error_and_is_done_again(file, lose):
    store, whole = run(), contents("s.zarr")
    lose(store.path / file)
    for read in (store.read, lambda: store.read(5), lambda: list(store.chunks())):
        with pytest.raises(InputError, match=f"{Path(file).name} is missing or cut short"):
            read()
    with pytest.raises(InputError, match="missing or cut short"):
        summarize(store)
    assert store.counts() == {"done": 6, "failed": 0, "pending": 4}
    assert np.isfinite(store.read([0, 9]).values).all()
    calls = []
    run(progress=lambda *call: calls.append(call))
    assert calls == [(0, 4), (4, 4)] and contents("s.zarr") == whole


@pytest.mark.parametrize("folder", ["parts", "groups", "status"])
def test_a_lost_array_is_made_again(folder):
    store, whole = run(groups="channel"), contents("s.zarr")
    shutil.rmtree(store.path / folder)
    with pytest.raises(InputError, match="missing or cut short|still pending"):
        Store("s.zarr").read()
    run(groups="channel")
    assert contents("s.zarr") == whole


def test_indices_and_weights_are_different_runs():
    run(targets=[1, 0, 0])
    for weights in (np.array([1.0, 0, 0]), np.array([True, False, False])):
        with pytest.raises(InputError, match="differs from this one in: targets"):
            run(targets=weights)
    run(path="w.zarr", targets=np.array([1.0, 0, 0]))
    assert run(path="w.zarr", targets=Weights([1, 0, 0])).counts()["done"] == 10


def test_labels_are_told_from_weights_by_the_whole_data_set():
    assert run(X[:7], targets=np.array([1.0, 0, 2])).counts()["done"] == 7  # its last chunk has 3
    with pytest.raises(InputError, match="may be labels or weights"):
        run(X[:3], "t.zarr", targets=np.array([1.0, 0, 2]))


def test_every_file_goes_through_the_lease(monkeypatch):
    written, write = set(), Lease.write

    def noting(self, key, contents):
        written.add(key)
        write(self, key, contents)

    monkeypatch.setattr(Lease, "write", noting)
    is_fused = hasattr(zarr.core.codec_pipeline, "FusedCodecPipeline")  # which calls set_sync
    pipeline = f"zarr.core.codec_pipeline.{'Fused' if is_fused else 'Batched'}CodecPipeline"
    with zarr.config.set({"codec_pipeline.path": pipeline}):
        assert np.isfinite(run().read().values).all()
    assert written == contents("s.zarr").keys() - {".onnxcshap-lock"}


def test_a_masked_sample_fails_alone():
    samples = np.ma.array(X.copy())
    samples[3, 0, 1] = np.ma.masked
    assert list(run(samples).failures()) == [3] and "masked" in Store("s.zarr").failures()[3]


def test_a_selection_is_named_by_the_files_own_rows(tmp_path, capsys):
    arguments = [*write_job(tmp_path, 40, bad=[33]), "--input", "x.npy:only=30-39", "-o", "s.zarr"]
    assert main([*arguments, "--json"]) == 1
    out, err = capsys.readouterr()
    assert "sample 33: the input has NaN at index (33, 1, 2)" in err
    assert [(each["sample"], each["name"]) for each in json.loads(out)["failures"]] == [(3, "33")]
    assert all(int(each.name) == each.sample + 30 for each in summarize("s.zarr").worst_residuals)


def test_a_folder_is_named_by_its_files(capsys):
    os.makedirs("in/day")
    np.save("in/a.npy", X[0])
    np.save("in/day/b.npy", X[1:3])
    Path("in/e.npy").write_bytes(b"junk")
    names = ["a.npy", "day/b.npy[0]", "day/b.npy[1]", "e.npy"]
    assert run("in").names(range(4)) == names
    assert main(["summarize", "s.zarr"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert set(names) <= set(listed)
