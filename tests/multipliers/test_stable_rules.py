"""Norms, quotients and masks stay near their Shapley values, with the guard switched off."""

import numpy as np
import pytest
from exported import assert_matches_explainer
from graphs import Graph
from onnx import TensorProto
from shapley import distance, exact_values, excess

from onnxcshap import Explainer, inspect

WIDTH = 8


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def mean(x):
    return x.op("ReduceMean", [-1])


def spelled(scaled):
    def norm(x):
        centred = x - mean(x)
        return scaled(centred, mean(centred * centred) + 1e-5)

    return norm


def gain_in_decibels(power):
    level = power.op("Log") * (10 / np.log(10))
    gain = power.graph.op("Sub", 20.0, level).op("Min", 90.0)
    return power.graph.op("Pow", 10.0, gain / 20.0) / 10.0


NORMS = {
    "operator": lambda x: x.op("LayerNormalization", np.ones(WIDTH)),
    "Div": spelled(lambda c, v: c / v.op("Sqrt")),
    "Reciprocal": spelled(lambda c, v: v.op("Sqrt").op("Reciprocal") * c),
    "Pow": spelled(lambda c, v: c * v.op("Pow", -0.5)),
    "Sqrt of Reciprocal": spelled(lambda c, v: c * v.op("Reciprocal").op("Sqrt")),
    "Exp of Log": spelled(lambda c, v: c * (v.op("Log") * -0.5).op("Exp")),
    "decibels": spelled(lambda c, v: c * gain_in_decibels(v)),
    "moments": lambda x: (x - mean(x)) * (mean(x * x) - mean(x) * mean(x) + 1e-5).op("Pow", -0.5),
}


def stack_of(norm, depth):
    graph = Graph()
    hidden = graph.input("x", [WIDTH])
    for layer in range(depth):
        hidden = norm(hidden.op("MatMul", np.eye(WIDTH) + normal(layer, WIDTH, WIDTH) / 8))
    return graph.model(hidden.op("MatMul", normal(9, WIDTH, 2)), [2])


def values(model, x, background=None, **options):
    return Explainer(model, background, guard=False, **options)(x, 0).values[0, ..., 0]


@pytest.mark.parametrize("depth", [1, 6])
@pytest.mark.parametrize("name", NORMS)
def test_norms_against_zeros_in_any_spelling(name, depth):
    model, x = stack_of(NORMS[name], depth), normal(20, WIDTH)
    found = values(model, x)
    assert excess(found, exact_values(model, x, [0 * x])) < 0.6
    if name != "moments":  # whose variance shares its change out in another way
        np.testing.assert_allclose(found, values(stack_of(NORMS["Div"], depth), x), 0, 1e-4)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_step_and_is_exported(name, tmp_path):
    model = stack_of(NORMS[name], 2)
    layers = [layer for layer in inspect(model).layers if "dense" not in layer.name]
    assert len(layers) == 2 and all({"quotient", "gain"} & set(each.rules) for each in layers)
    assert_matches_explainer(model, {"x": normal(20, 2, WIDTH)}, None, tmp_path / "e.onnx")


def test_one_norm_of_many_inputs_has_its_closed_form():
    graph, x = Graph(), normal(0, 400)
    c = graph.input("x", [400])
    model = graph.model(c / (c.op("ReduceL2", [-1]) + 1e-9), [400])
    y = x / np.linalg.norm(x)
    np.testing.assert_allclose(values(model, x), y[0] * (2 * np.eye(400)[0] - y * y), 0, 1e-6)


def test_normalising_and_then_denormalising_is_nearly_nothing():
    graph, x = Graph(), normal(0, WIDTH)
    c = graph.input("x", [WIDTH])
    size = (mean(c * c) + 1e-12).op("Sqrt")
    model = graph.model((c / size).op("MatMul", normal(1, WIDTH, 2)) * size, [2])
    np.testing.assert_allclose(values(model, x), x * normal(1, WIDTH, 2)[:, 0], 0, 1e-4)


def whitened(z, graph):
    """By the inverse root of the parts' covariance, through Det."""
    centred = z - mean(z)
    covariance = centred.op("MatMul", centred.op("Transpose", perm=[0, 2, 1])) / 5.0
    covariance = covariance + 1e-5 * np.eye(2)
    root = covariance.op("Det").op("Sqrt").op("Reshape", [-1, 1, 1])
    trace = (covariance * np.eye(2)).op("ReduceSum", [1, 2])
    adjugate = trace * np.eye(2) - covariance
    scale = (root * (trace + root * 2.0).op("Sqrt")).op("Reciprocal")
    return ((adjugate + root * np.eye(2)) * scale).op("MatMul", centred)


def test_whitening_in_a_row_against_zeros():
    graph, x = Graph(), normal(3, 2, 5)
    hidden = graph.input("x", [2, 5])
    for layer in range(3):
        hidden = whitened(hidden.op("MatMul", np.eye(5) + normal(layer, 5, 5) / 8), graph)
    model = graph.model(hidden.op("Reshape", [-1, 10]).op("MatMul", normal(9, 10, 2)), [2])
    assert excess(values(model, x, layout="real"), exact_values(model, x, [0 * x])) < 1


def test_conjugate_gradients_against_a_faint_reference():
    graph, x, faint = Graph(), normal(0, WIDTH), 1e-3 * normal(1, 1, WIDTH)
    matrix = normal(2, WIDTH, WIDTH) @ normal(2, WIDTH, WIDTH).T / WIDTH + np.eye(WIDTH)
    residual = direction = graph.input("x", [WIDTH])
    solution, size = residual * 0.0, mean(residual * residual)
    for _ in range(4):
        image = direction.op("MatMul", matrix)
        step = size / mean(direction * image)
        solution, residual = solution + step * direction, residual - step * image
        size, before = mean(residual * residual), size
        direction = residual + size / before * direction
    model = graph.model(solution, [WIDTH])
    assert distance(values(model, x, faint), exact_values(model, x, faint)) < 0.1


@pytest.mark.parametrize("power", [-1.0, -0.7])
def test_a_phasor_is_bounded_where_a_real_part_is_tiny(power):
    graph, x = Graph(), normal(0, 4, 2)
    x[:, 0] = [1, -1 + 1e-4, 0.5, -0.5]  # their sum is nearly imaginary
    z = graph.input("x", [4, 2]).op("ReduceSum", [1], keepdims=0)
    model = graph.model(z * (z.op("ReduceL2", [-1]) + 1e-8).op("Pow", power), [2])
    assert inspect(model).layers[-1].rules == ("phasor",)
    found = Explainer(model, guard=False, output=None)(x, 0).parts["x"][0, ..., 0].real
    assert excess(found.sum(1), exact_values(model, x, [0 * x], np.arange(4)[:, None])) < 1.5


def softmax_by_hand(logits):
    weights = (logits - logits.op("ReduceMax", [-1])).op("Exp")
    return weights / weights.op("ReduceSum", [-1])


def attention(masked, softmax):
    graph = Graph()
    tokens = graph.input("t", [6], element_type=TensorProto.INT64)
    rows = graph.op("Gather", normal(0, 9, 4), tokens)
    scores = rows.op("MatMul", normal(1, 4, 4) / 2).op(
        "MatMul", rows.op("Transpose", perm=[0, 2, 1])
    )
    weights = softmax(masked(scores, tokens.op("Equal", 0).op("Unsqueeze", [1])))
    return graph.model(weights.op("MatMul", rows).op("ReduceMean", [1], keepdims=0), [4])


def filled(value):
    return lambda scores, padding: padding.op("Where", value, scores)


def added(value):
    return lambda scores, padding: scores + padding.op("Where", value, 0.0)


def scaled(value):
    return lambda scores, padding: scores + padding.op("Cast", to=TensorProto.FLOAT) * value


@pytest.mark.parametrize(
    "softmax", [lambda z: z.op("Softmax"), softmax_by_hand], ids=["op", "hand"]
)
@pytest.mark.parametrize(
    ("masked", "value"),
    [(m, v) for m in (filled, added, scaled) for v in (-1e4, -1e9, -3.4e38)]
    + [(filled, -np.inf), (added, -np.inf)],
)
def test_a_mask_that_differs_from_the_references(masked, value, softmax):
    model, x = attention(masked(value), softmax), np.array([3, 1, 4, 7, 5, 0])
    r = np.array([[3 * np.isinf(value), 0, 0, 0, 0, 0]])  # all padding, where that is finite
    assert excess(values(model, x, r), exact_values(model, x, r)) < 1


def test_an_unchanged_mask_leaves_the_plain_rule():
    x, r = np.array([3, 1, 4, 7, 5, 2]), np.array([[8, 2, 6, 1, 1, 3]])
    masked, plain = (
        values(attention(mask, lambda z: z.op("Softmax")), x, r, dtype="float64")
        for mask in (added(-np.inf), lambda scores, padding: scores)
    )
    np.testing.assert_allclose(masked, plain, 0, 1e-12)


def test_a_masked_softmax_is_exported(tmp_path):
    model = attention(filled(-1e9), lambda z: z.op("Softmax"))
    assert ("masked-softmax",) in [layer.rules for layer in inspect(model).layers]
    assert_matches_explainer(
        model, {"t": np.array([[3, 1, 4, 7, 5, 0]])}, None, tmp_path / "e.onnx"
    )
