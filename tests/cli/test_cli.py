"""`onnxcshap explain`, as a user meets it."""

import argparse
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest
from explanations import made_up
from graphs import Graph
from onnx import helper

from onnxcshap.cli import terminal
from onnxcshap.cli.main import main
from onnxcshap.cli.options import byte_size
from onnxcshap.cli.summary import Summary
from onnxcshap.errors import LocalAccuracyError
from onnxcshap.explanation import Explanation

X, BACKGROUND = np.random.default_rng(1).normal(size=(2, 5, 5)).astype(np.float32)
EXPLAIN = "explain model.onnx --input x.npy"
CLASSES = np.eye(4)


@pytest.fixture(autouse=True)
def weights(linear_model, tmp_path, monkeypatch):
    """Work in a folder that holds model.onnx, x.npy and background.npz."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.savez("background.npz", x=BACKGROUND)
    return linear_model[1]


@pytest.fixture
def succeeds(capsys):
    def run(command):
        status = main(command.split(" "))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


@pytest.fixture
def fails(capsys):
    def run(command, status=2):
        assert main(command.split(" ")) == status
        out, err = capsys.readouterr()
        assert out == ""
        assert err.startswith("onnxcshap: error: ")
        assert err.count("\n") == 1
        return err

    return run


@pytest.fixture
def engine_raises(monkeypatch):
    def arrange(error):
        def explainer(*arguments, **options):
            raise error

        monkeypatch.setattr("onnxcshap.explainer.Explainer", explainer)

    return arrange


def in_a_process(command, *python_options, **streams):
    argv = [sys.executable, *python_options, "-m", "onnxcshap", *command.split()]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(argv, text=True, **streams)


def imported_by(command):
    process = in_a_process(command, "-X", "importtime")
    assert process.returncode == 0, process.stderr
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_explains_summarises_saves_and_draws(succeeds, weights):
    out, _ = succeeds(f"{EXPLAIN} --background background.npz --device cpu -o e.npz --plot p.png")
    top = (X @ weights).argmax(1)
    expected = (X - BACKGROUND.mean(0)) * weights.T[top]
    np.testing.assert_allclose(Explanation.load("e.npz").values[..., 0], expected, atol=1e-5)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert f"sample 0: prediction {top[0]}" in out
    assert f"top features: [{np.abs(expected[0]).argmax()}]" in out
    for words in ("base value", "residual", "and 2 more samples", "deepcshap on cpu", "wrote p"):
        assert words in out


@pytest.mark.parametrize(
    ("target", "mixture"),
    [
        ("3", CLASSES[[3]]),
        ("3,1", CLASSES[[3, 1]]),
        ("all", CLASSES),
        ("3-1", CLASSES[[3]] - CLASSES[[1]]),
        ("each.npy", CLASSES[[[0], [1], [2], [3], [0]]]),
        ("weights.npy", np.array([[0.5, 0, 2, -1]])),
    ],
)
def test_every_form_of_target(succeeds, weights, target, mixture):
    np.save("each.npy", [0, 1, 2, 3, 0])
    np.save("weights.npy", [0.5, 0, 2, -1])
    succeeds(f"{EXPLAIN} --target {target} -o e.npz")
    expected = X[..., None] * (weights @ mixture.mT)
    np.testing.assert_allclose(Explanation.load("e.npz").values, expected, atol=1e-5)


def test_a_difference_is_named_as_one(succeeds):
    assert "target 3 minus 1:" in succeeds(f"{EXPLAIN} --target 3-1").out


def test_options_reach_the_engine(monkeypatch, fails):
    received = {}

    def explainer(model, background, **options):
        received.update(options)
        raise KeyboardInterrupt

    monkeypatch.setattr("onnxcshap.explainer.Explainer", explainer)
    monkeypatch.setattr("onnxcshap.inputs.intake.Intake", MagicMock())
    fails(
        f"{EXPLAIN} --method gradient --device cuda:1 --dtype float64 --split symmetric --layout "
        "axis:-1 --output-tensor logits --fixed a --fixed b --memory-limit 512M --threads 3 "
        "--groups band:4 --layer h --time-limit 2 --reduce abs --tf32 "
        "--output-layout channels --state h=g --history 1s --domain fft --sample-rate 8k --hop 4"
    )
    assert received == {
        "method": "gradient",
        "device": "cuda:1",
        "dtype": "float64",
        "split": "symmetric",
        "layout": "axis:-1",
        "output_layout": "channels",
        "output": "logits",
        "fixed": ["a", "b"],
        "memory_limit": 512 * 2**20,
        "threads": 3,
        "tf32": True,
        "groups": "band:4",
        "layer": ["h"],
        "time_limit": 2,
        "reduce": "abs",
        "stream": {"h": "g"},
        "history": "1s",
        "domain": "fft",
        "sample_rate": 8000,
        "hop": 4,
        "eager": False,
        "class_names": None,
    }


def test_sizes():
    assert list(map(byte_size, ["100", "4k", "1.5G", "2GiB"])) == [100, 4096, 3 << 29, 2 << 30]
    for text in ("", "0", "-1G", "4X", "inf"):
        with pytest.raises(argparse.ArgumentTypeError):
            byte_size(text)


def test_json_is_one_document_with_every_sample(succeeds, weights):
    document = json.loads(succeeds(f"{EXPLAIN} --target 2 --json --graph").out)
    outputs = [sample["targets"][0]["output"] for sample in document["samples"]]
    np.testing.assert_allclose(outputs, X @ weights[:, 2], atol=1e-5)
    assert document["graph"]
    assert not document["dry_run"]


def test_json_is_strict_about_complex_numbers_and_nan():
    e = made_up({"a": (3,)}, dtype=np.complex64, residual=np.full((2, 2), np.nan))
    text = Summary(e, None, 1.0, None, None).as_json(dry_run=False, graph=None)
    first = json.loads(text, parse_constant=pytest.fail)["samples"][0]["targets"][0]
    assert first["residual"] is None
    top = {"input": "a", "index": [0], "coordinates": {}, "value": {"real": -0.75, "imag": 1.5}}
    assert first["top_features"][0] == top


def test_quiet_prints_only_what_is_asked_for(succeeds):
    assert tuple(succeeds(f"{EXPLAIN} --quiet")) == ("", "")
    graph = succeeds(f"{EXPLAIN} --quiet --graph").out
    assert graph.strip()
    assert "prediction" not in graph


def test_a_dry_run_always_says_so(succeeds):
    assert "Dry run" in succeeds("explain model.onnx").out
    assert "Dry run" in succeeds("explain model.onnx --quiet").err
    assert json.loads(succeeds("explain model.onnx --json").out)["dry_run"]


def test_the_zoo_folders_are_the_default_input(succeeds):
    for number in range(2):
        os.mkdir(f"test_data_set_{number}")
        tensor = onnx.numpy_helper.from_array(X[[number]])
        onnx.save_tensor(tensor, f"test_data_set_{number}/input_0.pb")
    assert "2 test_data_set_* folders" in succeeds("explain model.onnx -o e.npz").out
    np.testing.assert_array_equal(Explanation.load("e.npz").data, X[:2])


def test_progress_reaches_a_log_only_when_slow(capsys, monkeypatch):
    with terminal.progress_bar(quiet=False) as progress:
        progress(5, 10)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(terminal, "SLOW_SECONDS", 0)
    with terminal.progress_bar(quiet=False) as progress:
        progress(5, 10)
    assert "5/10" in capsys.readouterr().err


def test_version_and_help(succeeds):
    assert succeeds("--version").out == f"onnxcshap {version('onnxcshap')}\n"
    assert "--background" in succeeds("explain --help").out


def test_only_what_is_needed_is_imported():
    assert "numpy" not in imported_by("explain --help")
    modules = imported_by(EXPLAIN)
    assert "numpy" in modules
    assert not modules & {"matplotlib", "torch", "onnxruntime", "PIL", "h5py", "scipy", "shap"}


def test_every_unsupported_node_is_listed(capsys):
    model = onnx.load("model.onnx")
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    model.graph.node[0].output[0] = "a"
    model.graph.node.extend(
        [
            helper.make_node("Twist", ["a"], ["b"], name="first_odd", domain="com.example"),
            helper.make_node("Warp", ["b"], ["y"], name="second_odd", domain="com.example"),
        ]
    )
    onnx.save(model, "model.onnx")
    assert main(EXPLAIN.split()) == 2
    err = capsys.readouterr().err
    assert err.count("onnxcshap: error") == 1
    for name in ("Twist", "first_odd", "Warp", "second_odd"):
        assert name in err


@pytest.mark.parametrize("damage", [os.remove, lambda name: os.truncate(name, 100)])
@pytest.mark.parametrize("name", ["model.onnx", "x.npy", "background.npz"])
def test_a_missing_or_truncated_file(fails, name, damage):
    damage(name)
    assert name in fails(f"{EXPLAIN} --background background.npz")


@pytest.mark.parametrize("option", ["--input", "--background"])
@pytest.mark.parametrize(
    ("array", "word"), [(np.ones((2, 7)), "shape"), (np.where(X > 1, np.nan, X), "NaN")]
)
def test_a_wrong_shape_or_nan(fails, option, array, word):
    np.save("bad.npy", array)
    assert word in fails(f"{EXPLAIN} {option} bad.npy -o e.npz")
    assert not Path("e.npz").exists()


def test_an_empty_background(fails):
    np.save("none.npy", X[:0])
    assert "background" in fails(f"{EXPLAIN} --background none.npy")


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("--target 44", "44"),
        ("--target 1-", "--target"),
        ("--target=-1", "--target"),
        ("--target table.npy", "mask=FILE is a region"),
        ("--threads 0", "--threads"),
        ("--memory-limit lots", "512M"),
        ("--nonsense", "--nonsense"),
    ],
)
def test_a_bad_option(fails, options, word):
    np.save("table.npy", np.ones((2, 2), int))
    assert word in fails(f"{EXPLAIN} {options}")


def test_cuda_without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = in_a_process(f"{EXPLAIN} --device cuda")
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1
    assert "cuda" in process.stderr.lower()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o absent/e.npz", "cannot write absent/e.npz"),
        ("--plot absent/p.png", "cannot write absent/p.png"),
        ("-o x.npy/e.npz", "cannot write x.npy/e.npz"),
        ("-o .", "Not a regular file"),
        ("-o e.csv", "must end in .npz"),
        ("--plot p.doc", ".png"),
        ("-o model.onnx", "is the model file"),
        ("-o ./x.npy", "is the input file"),
        ("--background background.npz -o link.npz", "is the background file"),
    ],
)
def test_a_bad_destination_is_found_before_the_work(fails, engine_raises, options, words):
    os.symlink("background.npz", "link.npz")
    engine_raises(AssertionError("the work started"))
    assert words in fails(f"{EXPLAIN} {options}")


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (LocalAccuracyError("node 7 loses the sum"), 1, "node 7"),
        (MemoryError(), 2, "--memory-limit"),
        (KeyboardInterrupt(), 2, "interrupted"),
    ],
)
def test_failures_during_the_work(fails, engine_raises, error, status, words):
    engine_raises(error)
    assert words in fails(EXPLAIN, status)


def test_a_full_disk_keeps_the_old_result(fails, monkeypatch):
    def fill(file, **arrays):
        file.write(b"a part")
        raise OSError(28, "No space left on device")

    Path("e.npz").write_bytes(b"old")
    before = set(os.listdir())
    monkeypatch.setattr(np, "savez", fill)
    assert "cannot write e.npz: No space left" in fails(f"{EXPLAIN} -o e.npz")
    assert Path("e.npz").read_bytes() == b"old"
    assert set(os.listdir()) == before


def test_a_closed_pipe_loses_no_result():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        process = in_a_process(f"{EXPLAIN} -o e.npz", stdout=pipe)
    assert process.returncode == 2
    assert process.stderr == "onnxcshap: error: cannot print: Broken pipe\n"
    assert len(Explanation.load("e.npz").values) == len(X)


def test_control_characters_never_reach_the_terminal(succeeds, fails):
    name = "a\x1b[2J\n\x9b\u202e"
    escaped = r"a\x1b[2J\n\x9b\u202e"
    assert escaped in fails(f"explain model.onnx --input {name}.npy")
    assert escaped in fails(f"{EXPLAIN} {name}")
    assert escaped in succeeds(f"{EXPLAIN} -o {name}.npz").out


def test_with_groups_the_summary_lists_groups_and_where_they_lie(succeeds):
    np.save("mask.npy", [0, 1, 1, 1, 2])
    command = f"{EXPLAIN} --groups mask.npy --target 0"
    lines = succeeds(f"{command} -o e.npz").out
    values, extents = Explanation.load("e.npz").group_values[0, :, 0], ["[0]", "[1:4]", "[4]"]
    order = np.argsort(-abs(values)).tolist()
    listed = ", ".join(f"{n} in {extents[n]} {values[n]:+.3g}" for n in order)
    assert f"top groups: {listed}\n" in lines and "top features" not in lines
    (target,) = json.loads(succeeds(f"{command} --json").out)["samples"][0]["targets"]
    assert target["top_groups"] == [
        {"group": n, "extent": extents[n], "value": values[n]} for n in order
    ]


def test_options_after_a_comma_are_shown_their_colon(fails):
    assert "as in x.npy:only=0" in fails(f"{EXPLAIN},only=0")
    assert "colon" not in fails("explain model.onnx --input absent.npy,only=0")


@pytest.mark.parametrize("option", ["--output-tensor", "--layer"])
@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("Tanh0", "that is a node, which makes 'Tanh0_0'"),
        ("logits", "the logits before its Softmax are 'Tanh0_0'"),
        ("tanh", "similar names are 'Tanh0_0'"),
    ],
)
def test_an_unknown_tensor_gets_the_name_that_was_meant(fails, option, name, hint):
    graph = Graph()
    model = graph.model(graph.input("x", [5]).op("Tanh").op("Softmax"), [5])
    onnx.save(model, "model.onnx")
    assert hint in fails(f"{EXPLAIN} {option} {name}")
