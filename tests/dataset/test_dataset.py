"""A data set into a store: what it holds, what it refuses, and its bad samples."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import xarray
import zarr
from explanations import made_up
from graphs import Graph
from small_models import model_of, normal
from stores import assert_same_explanation, classifier, complex_samples, contents, write_job

from onnxcshap import (
    Difference,
    Explainer,
    PerSample,
    Store,
    Weights,
    explain_dataset,
    summarize,
)
from onnxcshap.cli.main import main
from onnxcshap.dataset import inputs, work
from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.readers import open_data

X, BACKGROUND = complex_samples(10), complex_samples(3, seed=1)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "store_v1.zarr"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(model=None, inputs=X, background=BACKGROUND, path="s.zarr", **options):
    options = {"device": "cpu", "chunk_size": 4} | options
    return explain_dataset(model or classifier(), inputs, path, background, **options)


def stop_after(samples):
    def progress(done, total):
        if done >= samples:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (None, {}),
        ("all", {"polar": True, "groups": "channel"}),
        (PerSample(np.arange(10) % 3), {"method": "lrp-epsilon"}),
        (np.arange(20).reshape(10, 2) % 3, {"background": "phase-scrambled:copies=2"}),
        (Difference(2, 0), {"dtype": "float64"}),
        (Weights(np.eye(3)[:2]), {"method": "expected-gradients", "samples": 8, "seed": 3}),
        (1, {"method": "shapley", "samples": 6, "seed": 3}),
        (1, {"method": "kernel-shap", "samples": 40, "seed": 3}),
        (1, {"method": "lime", "samples": 40, "seed": 3}),
    ],
)
def test_a_store_equals_one_call_however_it_is_divided(targets, options):
    options = {"background": BACKGROUND, "device": "cpu"} | options
    expected = Explainer(classifier(), **options)(X, targets)
    for size in (3, 7):
        store = run(path=f"{size}.zarr", targets=targets, chunk_size=size, **options)
        assert_same_explanation(store.read(), expected)
    assert xarray.open_datatree("3.zarr", engine="zarr")["values"].sizes["sample"] == 10


@pytest.mark.filterwarnings("error")
def test_unfinished_samples_are_nan_in_zarr_and_xarray():
    with pytest.raises(KeyboardInterrupt):
        run(progress=stop_after(4))
    for opened in (zarr.open("s.zarr", mode="r"), xarray.open_zarr("s.zarr")):
        assert np.asarray(opened["status"]).tolist() == [1] * 4 + [0] * 6
        assert opened.attrs["format_version"] == 3
        assert (np.asarray(opened["targets"])[4:] == -2).all()
        for name in ("values", "data", "outputs", "base_values", "residual"):
            array = np.asarray(opened[name])
            assert np.isfinite(array[:4]).all() and np.isnan(array[4:]).all()
    assert opened["values"].dims == ("sample", "feature_0", "feature_1", "target")
    with pytest.raises(InputError, match="sample 4 .* still pending"):
        Store("s.zarr").read()
    calls = []
    run(progress=lambda *call: calls.append(call))
    assert calls == [(0, 6), (4, 6), (6, 6)]


def test_any_input_name_stays_a_name():
    names = ["../up", "/a/b:0", "zarr.json", "..", "__x", "sample", "Größe 复数", "%2F", "n" * 300]
    graph = Graph()
    first, *others = (graph.input(name, [2]) for name in names)
    model = graph.model(sum((each * each for each in others), first), [2])
    given = {name: normal(3, 2, seed=seed) for seed, name in enumerate(names)}
    store = run(model, given, None, layout="real")
    assert_same_explanation(store.read(), Explainer(model, device="cpu", layout="real")(given))
    assert os.listdir() == ["s.zarr"]
    stored = xarray.open_zarr("s.zarr", group="values").values()
    assert sorted(each.attrs["input"] for each in stored) == sorted(names)


def test_inputs_may_be_on_disk_bare_or_shared():
    expected = run().read()
    with h5py.File("x.h5", "w") as file:
        file["iq"] = X
        with pytest.raises(InputError, match="paths or NumPy arrays"):
            run(inputs=file["iq"], ray="local")
        assert_same_explanation(run(inputs=file["iq"], path="h.zarr").read(), expected)
    assert len(run(inputs="x.h5:iq", path="h.zarr")) == 10  # the same samples, so the same store
    assert_same_explanation(run(inputs=X[0], path="one.zarr").read(), Store("s.zarr").read(0))
    one_for_all = {"re": X.real, "im": X.imag[:1]}
    with pytest.raises(InputError, match="different numbers of samples"):
        run(inputs=one_for_all, background=None, path="f.zarr")
    options = {"background": None, "fixed": "im", "device": "cpu"}
    found = run(inputs=one_for_all, path="f.zarr", **options).read()
    assert_same_explanation(found, Explainer(classifier(), **options)(one_for_all))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_mapped_file_does_not_stay_in_memory():
    def resident():
        return 1024 * int(Path("/proc/self/status").read_text().split("RssFile:")[1].split()[0])

    np.save("large.npy", np.ones((64, 2**18), np.float32))
    rows, before = open_data("large.npy"), resident()
    assert all(rows[[number]].all() for number in range(64))
    assert resident() - before < 2**24


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"model": classifier(seed=1)}, "model"),
        ({"inputs": np.concatenate([X[:-1], X[:1]])}, "data"),
        ({"inputs": X[:9]}, r"data, sample_count \(10, now 9\)"),
        ({"background": BACKGROUND[:2]}, "background"),
        ({"method": "shapley"}, r'method \("lime", now "shapley"\)'),
        ({"seed": 1}, r"seed \(0, now 1\)"),
        ({"targets": 1}, r"targets \(null, now \[1\]\)"),
        ({"dtype": "float64"}, r'dtype \("float32", now "float64"\)'),
        ({"groups": np.arange(10).reshape(2, 5) % 2}, r"groups \(null, now .*\)"),
    ],
)
def test_a_different_run_is_refused_by_name(changed, named):
    usual = {"method": "lime", "samples": 30}
    with pytest.raises(KeyboardInterrupt):
        run(progress=stop_after(4), **usual)
    before = contents("s.zarr")
    with pytest.raises(InputError, match=rf"differs from this one in: {named}\. "):
        run(**usual | changed)
    assert contents("s.zarr") == before


def test_what_cannot_change_the_result_does_not_count():
    with pytest.raises(KeyboardInterrupt):
        run(progress=stop_after(4))
    store = run(threads=1, memory_limit=2**20, chunk_size=3, method="deep-shap", polar=False)
    assert store.counts() == {"done": 10, "failed": 0, "pending": 0}


def test_external_weights_count():
    onnx.save(classifier(), "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    run("m.onnx")
    (2 * np.fromfile("w", np.float32)).tofile("w")
    with pytest.raises(InputError, match="in: model"):
        run("m.onnx")


def test_an_untouched_file_is_not_read_again_and_a_changed_one_is_noticed(monkeypatch):
    np.save("x.npy", X)
    monkeypatch.setattr(inputs, "_CLOCK_TICK", 0)
    reads = []
    for expected in (True, os.name == "nt"):  # where times do not show every change
        reads.clear()
        run(inputs="x.npy", reading_progress=lambda *call: reads.append(call))
        assert bool(reads) == expected
    before = os.stat("x.npy")
    np.save("x.npy", X[::-1])
    os.utime("x.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="in: data"):
        run(inputs="x.npy")
    with pytest.raises(InputError, match="x.npy changed while"):
        run(inputs="x.npy", path="t.zarr", progress=lambda *_: np.save("x.npy", X[:5]))
    assert Store("t.zarr").counts()["done"] == 0


@pytest.mark.parametrize("taken_by", ["file", "folder", "zarr", "store without metadata"])
def test_a_place_that_is_not_our_store_is_left_alone(taken_by, tmp_path):
    if taken_by == "zarr":
        zarr.create_group("s.zarr")
    elif taken_by == "store without metadata":
        os.remove(run().path / "zarr.json")
    else:
        path = Path("s.zarr" if taken_by == "file" else "s.zarr/notes.txt")
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="is not an onnxcshap store"):
        run()
    assert contents(tmp_path) == before


def test_bad_samples_are_recorded_and_the_rest_go_on(tmp_path, capsys):
    bad, good = [0, 4, 5, 6, 7], [1, 2, 3, 8, 9]
    arguments = [*write_job(tmp_path, 10, bad), "--chunk-size", "4", "-o", "s.zarr", "--json"]
    for _ in range(2):
        assert main(arguments) == 1
        out, err = capsys.readouterr()
        assert "5 samples failed" in err and "sample 5: the input has NaN at index (5, 1, 2)" in err
        assert [each["sample"] for each in json.loads(out)["failures"]] == bad
        store = Store("s.zarr")
        assert np.isnan(store.array("values")[bad]).all() and (store.status[bad] == 2).all()
        expected = Explainer("model.onnx", "b.npy", device="cpu")(X[good])
        assert_same_explanation(store.read(good), expected)


def test_a_sample_at_which_the_model_is_not_finite_fails_alone():
    samples = np.float32([[1, 2], [3, 4], [-1, 2], [5, 6]])
    store = run(model_of(lambda x: x.op("Log"), [2]), samples, np.ones((1, 2)), targets=0)
    assert list(store.failures()) == [2] and "sample 2" in store.failures()[2]


def test_unreadable_and_misshapen_files_of_a_folder_fail_alone():
    graph = Graph()
    model = graph.model(graph.input("x", ["length"]).op("Relu"), ["length"])
    os.mkdir("data")
    for number in range(6):
        np.save(f"data/{number}.npy", normal(1, 4 if number == 4 else 3, seed=number))
    Path("data/0.npy").write_bytes(b"junk")
    store = run(model, "data", None, layout="real")
    assert store.status.tolist() == [2, 1, 1, 1, 2, 1]
    assert f"{Path('data/0.npy')}: it is not a .npy" in store.failures()[0]
    assert "shape" in store.failures()[4]
    np.testing.assert_array_equal(store.read(5).data, normal(1, 3, seed=5))


def test_a_passing_fault_is_cured_by_running_again(monkeypatch):
    read = work.Inputs.read

    def flaky(self, numbers):
        if 6 in numbers:
            raise InputError("cannot read: Input/output error")
        return read(self, numbers)

    with monkeypatch.context() as patch:
        patch.setattr(work.Inputs, "read", flaky)
        assert list(run().failures()) == [6]
    assert_same_explanation(run().read(), run(path="whole.zarr").read())
    assert not any(Store("s.zarr").array("cause"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o s.zarr --target 7", "target 7 is out of range"),
        ("-o s.zarr --target labels.npy", "10 samples, but targets for 3"),
        ("-o s.zarr --input b.npy --background labels.npy", "labels.npy"),
        ("-o s.zarr --class-names a,b", "the model has 3 outputs"),
        ("-o s.zarr --workers 2", "--ray"),
        ("-o s.zarr --graph", "--graph does not go with"),
        ("-o s.zarr --ray nowhere", "HOST:PORT"),
        ("-o s.zarr --ray local --device cuda:1", "gives each worker its GPU"),
        ("-o s.npz --ray local", "--ray needs -o OUT.zarr"),
        ("-o missing/s.zarr", "cannot write"),
    ],
)
def test_a_wrong_command_leaves_no_store(options, words, tmp_path, capsys):
    np.save("labels.npy", [0, 1, 2])
    assert main([*write_job(tmp_path, 10), *options.split()]) == 2
    assert words in capsys.readouterr().err and not os.path.exists("s.zarr")


def test_damage_and_newer_formats_are_reported():
    chunk = run().path / "values" / "c.1.0.0.0"
    chunk.write_bytes(b"\0" * 4 + chunk.read_bytes()[4:])
    with pytest.raises(InputError, match="values: it is truncated or damaged"):
        Store("s.zarr").read()
    zarr.open_group("s.zarr").attrs["format_version"] = 4
    with pytest.raises(InputError, match="upgrade onnxcshap"):
        Store("s.zarr")


def test_a_version_1_store_still_opens():
    """Never rewrite this fixture: it stands for the stores that users have kept."""
    store = Store(shutil.copytree(FIXTURE, "kept.zarr"))
    assert store.status.tolist() == [1, 1, 2, 0] and store.failures() == {2: "made up"}
    assert_same_explanation(store.read([0, 1]), made_up())
    assert summarize(store).counts.tolist() == [2, 2]
    np.testing.assert_array_equal(xarray.open_zarr(FIXTURE)["values"][:2], made_up().values)


def test_a_version_2_store_still_opens():
    """Never rewrite this fixture either. Its model is 1·x₀ + 2·x₁, against zeros and ones."""
    store = Store(shutil.copytree(FIXTURE.with_name("store_v2.zarr"), "kept.zarr"))
    found = store.read()
    assert found.values[..., 0].tolist() == [[0.5, 3], [2.5, 7]]
    assert found.standard_errors[..., 0].tolist() == [[0.5, 1], [0.5, 1]]
    assert found.distance.tolist() == [[0], [0]] and found.refined.tolist() == [False, False]


@pytest.mark.parametrize(("output", "imported"), [("e.npz", "[]"), ("s.zarr", "['zarr']")])
def test_zarr_and_ray_are_imported_only_when_used(output, imported, tmp_path):
    code = (
        "import sys; from onnxcshap.cli.main import main; assert not main(sys.argv[1:]); "
        "print(sorted({'zarr', 'ray', 'xarray'} & set(sys.modules)))"
    )
    arguments = [*write_job(tmp_path, 2), "-q", "-o", output]
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert printed == f"{imported}\n"


def test_a_version_3_store_still_opens():
    """Never rewrite this fixture either. Its model is 2·x, on frames of 2 from a WAV at 4 Hz."""
    found = Store(shutil.copytree(FIXTURE.with_name("store_v3.zarr"), "kept.zarr")).read()
    assert found.values[..., 0].tolist() == [[0, 0.5], [0, 1.5]]
    assert found.model_outputs.tolist() == [[0, 0.5], [1, 1.5]] and found.starts.tolist() == [
        0,
        0.5,
    ]
    assert found.legend.features[""][0].coordinates().tolist() == [0, 0.25]
