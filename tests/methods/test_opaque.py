"""Models that only ONNX Runtime can run."""

import numpy as np
import onnx
import pytest
from method_cases import complex_layer, complex_normal, modulus
from shapley import exact_values
from small_models import TypedGraph, model_of, normal
from streams import FrameByFrame, with_outputs

from onnxcshap import Explainer, explain_dataset
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError, OnnxCShapWarning, UnsupportedError

X, R = normal(2, 6), normal(2, 6, seed=1)
pytestmark = pytest.mark.filterwarnings("ignore:ONNX Runtime runs the model")


def sum_of_positives(x):
    """`Compress` has a shape that depends on the data."""
    flat = x.op("Reshape", [-1])
    return flat.op("Compress", flat.op("Greater", 0.0)).op("ReduceSum").op("Reshape", [1, 1])


def hidden(x):
    return x.op("MatMul", normal(6, 9)).op("Tanh")


MODEL = model_of(lambda x: sum_of_positives(hidden(x)), [6])
TWIN = model_of(lambda x: hidden(x).op("Relu").op("ReduceSum"), [6])


def test_its_shapley_values_are_exact_and_one_warning_says_how_it_ran():
    explainer = Explainer(MODEL, R, "shapley", "cpu")
    with pytest.warns(OnnxCShapWarning, match="ONNX Runtime runs the model.*Compress") as caught:
        e, _ = explainer(X), explainer(X)
    assert len(caught) == 1
    np.testing.assert_allclose(e.values[0, :, 0], exact_values(MODEL, X[0], R), atol=1e-5)


@pytest.mark.parametrize("method", ["occlusion", "occlusion-patch", "kernel-shap", "lime"])
def test_each_method_gives_what_it_does_on_an_equal_model_that_is_lowered(method, tmp_path):
    found = explain_dataset(MODEL, X, tmp_path / "s.zarr", R, method=method, device="cpu").read()
    np.testing.assert_allclose(found.values, Explainer(TWIN, R, method, "cpu")(X).values, atol=1e-5)


def test_the_part_before_the_refused_node_still_shows_a_complex_input():
    def body(x):
        parts = [x.op("Gather", np.array(k), axis=-1) for k in (0, 1)]
        return sum_of_positives(
            modulus(*complex_layer("MatMul", *parts, complex_normal(0, 4, 5).astype("F"))) - 1.0
        )

    e = Explainer(model_of(body, [4, 2]), method="shapley", device="cpu")(normal(1, 4, 2))
    assert e.values.shape == (1, 4, 1) and np.iscomplexobj(e.data)


def test_a_stream_of_it():
    graph = TypedGraph()
    x, h = graph.input("x", [2], 1), graph.input("h", [1], 1)
    new = sum_of_positives(x + h)
    model, x = (
        with_outputs(graph, {"y": (new, [1, 1]), "hn": (new * 0.5, [1, 1])}),
        normal(1, 3, 2) + 1,
    )
    e = Explainer(model, None, "shapley", "cpu", stream=True)(x, [2])
    np.testing.assert_allclose(e.values.sum(), FrameByFrame(model, {"h": "hn"})(x[0])[2], 1e-5)


def test_a_refusal_names_the_ways_on_and_each_works(tmp_path, capsys):
    onnx.save(MODEL, path := tmp_path / "m.onnx")
    assert main(["explain", str(path)]) == 2
    *_, tensors, methods = capsys.readouterr().err.splitlines()
    assert "--method shapley" in methods
    assert not main(["explain", str(path), "--output-tensor", tensors.split("'")[-2]])


def test_an_output_whose_size_varies_and_an_operator_that_nobody_runs_are_refused():
    model = model_of(lambda x: (x + 9.0).op("Relu").op("NonZero").op("Cast", to=1), [6])
    with pytest.raises(InputError, match="depends on the data.*--output-tensor"):
        Explainer(model, None, "occlusion", "cpu")(X * 20)
    model = model_of(lambda x: hidden(x).op("Mystery", domain="com.acme"), [6])
    with pytest.raises(UnsupportedError, match="ONNX Runtime cannot run it either"):
        Explainer(model, None, "occlusion", "cpu")
