"""The forms that inputs, backgrounds, outputs and targets can take."""

import numpy as np
import pytest
from graphs import Graph
from measures import relative_error
from networks import build_model, feed
from onnx import TensorProto, helper
from specimens import expected_parts, specimen

from onnxcshap import Difference, Explainer, PerSample, Weights, inspect
from onnxcshap.errors import InputError

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(6, 3)).astype(np.float32)
X, R = RNG.normal(size=(2, 5, 6)).astype(np.float32)
CONTRIBUTIONS = (X - R.mean(0))[..., None] * WEIGHTS


def linear_model(batch="batch", baked=False):
    graph = Graph()
    x = graph.input("x", [6], batch)
    logits = (x.op("Reshape", [batch, 6]) if baked else x).op("MatMul", WEIGHTS)
    return graph.model(logits, [3])


@pytest.mark.parametrize(
    "layout", ["two-inputs", "imag-input-first", "trailing", "halves", "interleaved"]
)
def test_complex_arrays_fit_every_layout(layout):
    case = specimen("crelu")
    explainer = Explainer(build_model(case.layers, case.shape, layout), case.references)
    expected = expected_parts("crelu", "real-first").sum(0)
    for given in (case.samples, case.samples[:, None], feed(case.samples, layout)):
        explanation = explainer(given, "all")
        assert relative_error(explanation.values, expected) <= 1e-5
        np.testing.assert_allclose(explanation.data, case.samples)
    assert relative_error(explainer(case.samples[0], "all").values, expected[:1]) <= 1e-5


def test_an_ambiguous_layout_names_the_choices():
    explainer, z = Explainer(linear_model()), X[:, :3] + 1j * X[:, 3:]
    with pytest.raises(InputError, match="'halves:-1', 'interleaved:-1'"):
        explainer(z)
    values = Explainer(linear_model(), R, layout="halves:1")(z, "all").values
    np.testing.assert_allclose(values, CONTRIBUTIONS[:, :3] + CONTRIBUTIONS[:, 3:], atol=1e-5)
    with pytest.raises(InputError, match="'axis:1' does not fit"):
        Explainer(linear_model(), layout="axis:1")


def test_the_spectrum_of_a_real_signal_does_not_make_the_signal_complex():
    graph, turns = Graph(), np.outer(np.arange(16), np.arange(9)) * np.pi / 8
    x = graph.input("x", [16])
    real, imaginary = x.op("MatMul", np.cos(turns)), x.op("MatMul", -np.sin(turns))
    model = graph.model((real * real + imaginary * imaginary).op("Sqrt"), [9])
    assert Explainer(model)(RNG.normal(size=16)).values.shape == (1, 16, 1)


@pytest.mark.parametrize(("batch", "baked"), [(1, True), (8, False), (8, True), (5, True)])
def test_a_fixed_batch(batch, baked):
    values = Explainer(linear_model(batch, baked), R)(X, "all").values
    np.testing.assert_allclose(values, CONTRIBUTIONS, atol=1e-5)


@pytest.mark.parametrize(
    ("targets", "weights"),
    [
        (None, np.eye(3)[(X @ WEIGHTS).argmax(1)][..., None]),
        (np.int64(2), np.eye(3)[:, [2]]),
        ((2, 0), np.eye(3)[:, [2, 0]]),
        (PerSample([0, 1, 2, 1, 0]), np.eye(3)[[0, 1, 2, 1, 0]][..., None]),
        (np.array([[0], [1], [2], [1], [0]]), np.eye(3)[[0, 1, 2, 1, 0]][..., None]),
        (Difference(2, 1), np.array([[0], [-1], [1]])),
        (Weights([0.5, 0, 2]), np.array([[0.5], [0], [2]])),
        (np.array([0.5, 0, 2]), np.array([[0.5], [0], [2]])),
        (Weights(WEIGHTS), WEIGHTS.T),
    ],
)
def test_every_form_of_target(targets, weights):
    explanation = Explainer(linear_model(), R)(X, targets)
    np.testing.assert_allclose(explanation.values, CONTRIBUTIONS @ weights, atol=1e-5)
    np.testing.assert_allclose(
        explanation.outputs, ((X @ WEIGHTS)[:, None] @ weights)[:, 0], atol=1e-5
    )


@pytest.mark.parametrize(
    "targets",
    [3, -1, [], 1.5, "top", [[0], [1]], PerSample([0]), Weights([1, 2]), Weights([1, np.nan, 2])],
)
def test_a_wrong_target(targets):
    with pytest.raises(InputError, match="target"):
        Explainer(linear_model())(X, targets)


def test_complex_weights_over_a_complex_output():
    case, weights = specimen("complex-output"), np.array([1, 2j, -1 + 1j])
    explainer = Explainer(build_model(case.layers, case.shape, "halves"), case.references)
    expected = expected_parts("complex-output", "real-first").sum(0) @ weights[:, None]
    assert relative_error(explainer(case.samples, Weights(weights)).values, expected) <= 1e-5


def masked_model():
    graph = Graph()
    x, mask = graph.input("x", [6]), graph.input("mask", [6])
    keep = graph.input("keep", [6], element_type=TensorProto.BOOL).op("Cast", to=TensorProto.FLOAT)
    return graph.model((x * mask * keep).op("MatMul", WEIGHTS).op("Softmax"), [3])


def test_fixed_inputs_keep_each_samples_value_and_an_inner_tensor_can_be_explained():
    mask, keep = X[[0, 0, 1, 2, 2]], np.arange(6) != 2
    explainer = Explainer(masked_model(), {"x": R}, fixed=["mask"], output="MatMul3_0")
    explanation = explainer({"x": X, "mask": mask, "keep": keep}, "all")
    assert list(explanation.parts) == ["x"]
    np.testing.assert_allclose(
        explanation.values, CONTRIBUTIONS * (mask * keep)[..., None], atol=1e-5
    )


def test_separate_inputs_give_a_dict():
    values = Explainer(masked_model(), output="MatMul3_0")(
        {"x": X, "mask": R, "keep": X > -9}, 0
    ).values
    for name in ("x", "mask"):
        np.testing.assert_allclose(values[name][..., 0], X * R * WEIGHTS[:, 0] / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({}, X, "as a dict"),
        ({}, {"x": X, "mask": X}, "lacks the model's input 'keep'"),
        ({}, {"x": X, "mask": X[:2], "keep": X > 0}, "different numbers of samples"),
        ({}, {"x": X, "musk": X}, "'musk'"),
        ({}, {"x": X.T, "mask": X, "keep": X > 0}, r"shape \(6, 5\)"),
        ({"fixed": "musk"}, X, "'musk'"),
        ({"output": "logits"}, X, "no tensor 'logits'"),
        ({"memory_limit": "1G"}, X, "number of bytes"),
        ({"threads": 0}, X, "threads"),
        ({"dtype": "float16"}, X, "float32, float64"),
    ],
)
def test_wrong_inputs_and_options(options, inputs, message):
    with pytest.raises(InputError, match=message):
        Explainer(masked_model(), **options)(inputs)


def test_dynamic_sizes_follow_the_data():
    graph = Graph()
    model = graph.model(
        graph.input("x", [1, "height", "width"]).op("Relu").op("GlobalAveragePool"), [1, 1, 1]
    )
    explainer = Explainer(model)
    for x in (X[None], R.T[None], X[None, :2]):
        np.testing.assert_allclose(explainer(x).values[0, ..., 0], np.maximum(x, 0) / x.size, 1e-6)
    with pytest.raises(InputError, match="in the background"):
        Explainer(model, X[None])(X.T[None])


def test_initializers_listed_as_inputs_are_weights():
    model = linear_model()
    model.graph.input.append(helper.make_tensor_value_info("constant0", TensorProto.FLOAT, [6, 3]))
    np.testing.assert_allclose(Explainer(model, R)(X, "all").values, CONTRIBUTIONS, atol=1e-5)


def test_a_sample_that_misses_in_float32_is_redone_in_float64():
    graph = Graph()
    model = graph.model((graph.input("x", [1]) + 2.0**14).op("Relu") - 2.0**14, [1])
    explanation = Explainer(model)(np.array([[2.0], [1e-3]], np.float32))
    np.testing.assert_allclose(explanation.outputs.ravel(), [2, 1e-3], 1e-6)
    np.testing.assert_allclose(explanation.values.ravel(), [2, 1e-3], 1e-6)


def test_the_background_is_copied():
    references = R.copy()
    explainer = Explainer(linear_model(), references)
    references[:] = 0
    np.testing.assert_allclose(explainer(X, "all").values, CONTRIBUTIONS, atol=1e-5)


@pytest.mark.parametrize("mask_dims", [["h", "w"], ["rows", "columns"], [None, None]])
def test_a_fixed_mask_of_dynamic_size_needs_no_background(mask_dims):
    graph = Graph()
    kept = graph.input("k", ["h", "w", 2]) * graph.input("mask", [*mask_dims, 1])
    model = graph.model(kept.op("ReduceL2", [3], keepdims=0).op("ReduceSum", [1, 2]), [1, 1])
    k, reference, mask = (X + 1j * R)[None], (R - 2j * X)[None], X[None] > 0
    explainer = Explainer(model, {"k": reference}, fixed="mask")
    e = explainer({"k": k, "mask": mask[..., None]})
    np.testing.assert_allclose(e.values[..., 0], mask * (abs(k) - abs(reference)), atol=1e-5)
    with pytest.raises(InputError, match="lacks the model's input 'mask'"):
        explainer({"k": k})
    assert inspect(model, {"k": k}).inputs[1].shape == (1, 5, 6, 1)


def test_a_complex_array_may_have_the_name_of_its_real_part_at_dynamic_sizes():
    graph = Graph()
    re, im = (graph.input(name, ["h", "w"]) for name in ("re", "im"))
    model = graph.model((re * re + im * im).op("Sqrt").op("ReduceSum", [1, 2]), [1, 1])
    z = (X + 1j * R)[None]
    np.testing.assert_allclose(Explainer(model)({"re": z}).values[..., 0], abs(z), 1e-5)
