"""Exported explainers give Explainer's values, for every kind of primitive and for real models."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from exported import assert_matches_explainer
from judge import run_one_at_a_time
from networks import build_model, feed
from small_models import model_of, normal, samples_for
from specimens import specimen
from test_loops import WIDTH, looped_model, recurrent_model
from test_operators import embedding_model

ROOT = Path(__file__).resolve().parents[2]
# Found while collecting. The fixture `shared` skips the test where the folder is absent.
SHARED_MODELS = [
    f"{group}/{model.parent.name}"
    for group in ("cases", "exports", "public")
    for model in sorted((ROOT.parent / "shared" / group).glob("*/model.onnx"))
] or ["absent"]


QONNX_MODEL = "public/radioml_vgg10"  # which ONNX Runtime cannot run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "explainer.onnx"


def load(folder):
    inputs, background = (dict(np.load(folder / f"{n}.npz")) for n in ("inputs", "background"))
    return folder / "model.onnx", inputs, background


def assert_returns_the_outputs(model, inputs, found):
    names = [output.name for output in onnx.load(model).graph.output]
    assert list(found)[: len(names)] == names
    for name, expected in zip(names, run_one_at_a_time(model, inputs), strict=True):
        error = abs(found[name] - expected.reshape(found[name].shape)).max()
        assert error <= 1e-4 * abs(expected).max()


def test_a_qonnx_model_becomes_standard_onnx(shared, path):
    """On one pair. Elsewhere, a few activations round to other levels than in the kernels."""
    model, *arrays = load(shared / QONNX_MODEL)
    inputs, background = ({"inp.1": each["inp.1"][1:2]} for each in arrays)
    assert_matches_explainer(model, inputs, background, path)


@pytest.mark.parametrize("name", [name for name in SHARED_MODELS if name != QONNX_MODEL])
def test_shared_models(shared, name, path, capfd):
    model, inputs, background = load(shared / name)
    found = assert_matches_explainer(model, inputs, background, path)
    assert capfd.readouterr().err == ""  # ONNX Runtime has nothing to warn of
    assert_returns_the_outputs(model, inputs, found)
    onnx.checker.check_model(path, full_check=True)
    assert [(each.domain, each.version) for each in onnx.load(path).opset_import] == [("", 18)]


def test_the_digits_model(path):
    model, inputs, background = load(ROOT / "models/digits")
    inputs, background = {"x": inputs["x"][:2]}, background["x"][:20]
    found = assert_matches_explainer(model, inputs, background, path, [3, 8])
    assert_returns_the_outputs(model, inputs, found)


@pytest.mark.parametrize("name", ["public/silero_vad", "exports/pt_mri_dynamo_b1"])
def test_fixed_inputs_reach_the_references(shared, name, path):
    model, inputs, background = load(shared / name)
    found = assert_matches_explainer(model, inputs, background, path, fixed=list(inputs)[1:])
    assert [name for name in found if name.endswith("_shap")] == [f"{next(iter(inputs))}_shap"]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("pool-4x4", "real-first"),
        ("pool-4x4", "symmetric"),
        ("tied-pool", "symmetric"),
        ("tied-padded-pool", "real-first"),
        ("dilated-grouped-conv", "real-first"),
        ("complex-output", "real-first"),
    ],
)
def test_complex_networks(name, split, path):
    case = specimen(name)
    model = build_model(case.layers, case.shape, "trailing")
    inputs, background = feed(case.samples, "trailing"), feed(case.references, "trailing")
    assert_matches_explainer(model, inputs, background, path, [1, 0], split=split)


def spectrum(inverse):
    return lambda x: (
        x.op("DFT", None, np.int64(1), inverse=inverse).op("Tanh").op("Gather", [3], axis=1)
    )


def masked_root(x):
    return x.graph.op("Where", x.op("Greater", 0.0), x.op("Sqrt"), x * 0.5)


def masked_quotient(x):
    kept = x.op("Relu")
    return x.graph.op("Where", kept.op("Greater", 0.0), x.op("Sin") / kept, x)


SMALL = {
    "short FFT": (spectrum(0), (12, 2)),
    "long FFT": (spectrum(0), (512, 2)),
    "long inverse FFT of odd length": (spectrum(1), (1001, 2)),
    "cumulative sum": (lambda x: x.op("CumSum", np.int64(1), reverse=1).op("Sin"), (7, 3)),
    "varying product": (lambda x: x.op("MatMul", x.op("Transpose", perm=[0, 2, 1])), (3, 4)),
    "saturated softmax": (lambda x: (x * 9.0).op("Softmax") + x.op("LogSoftmax"), (6,)),
    "large pool with ties": (lambda x: x.op("Relu").op("GlobalMaxPool"), (2, 5, 5)),
    "large padded pool": (lambda x: x.op("MaxPool", kernel_shape=[11], pads=[3, 3]), (2, 14)),
    "softplus": (lambda x: (x * 5.0).op("Softplus"), (9,)),
    "remainder": (lambda x: (x * 3.0).op("Mod", 0.7, fmod=1).op("ReduceSum"), (9,)),
    "whole numbers": (lambda x: (x * 4.0).op("Cast", to=6).op("Cast", to=1).op("ReduceSum"), (9,)),
    "masked NaN": (lambda x: masked_root(x).op("ReduceSum"), (9,)),
    "masked infinity": (lambda x: masked_quotient(x).op("ReduceSum"), (9,)),
    "broadcast": (lambda x: x.op("Expand", [1, 3, 5]).op("Tanh").op("ReduceMean"), (1, 5)),
}


@pytest.mark.parametrize("name", SMALL)
def test_each_kind_of_primitive(name, path):
    model = model_of(*SMALL[name])
    inputs, background = samples_for(model)
    assert_matches_explainer(model, {"x": inputs}, background, path, [0, 0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: recurrent_model("GRU", 6, direction="bidirectional", lengths=4),
        lambda: recurrent_model("LSTM", 6, result=1),
        lambda: looped_model("scan"),
    ],
)
def test_loops_stay_loops(build, path):
    inputs, background = normal(2, 6, WIDTH), normal(3, 6, WIDTH)
    assert_matches_explainer(build(), {"x": inputs}, background, path)
    assert path.read_bytes().count(b"Scan") > 2  # those over samples and references, and more


def test_tokens(path):
    inputs, background = np.array([[1, 4, 2, 8], [0, 3, -1, 5]]), np.array([[0, 0, 2, 7]] * 2)
    assert_matches_explainer(embedding_model(), {"tokens": inputs}, background, path)
