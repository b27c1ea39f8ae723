"""What is real is described as real, though its weights have a complex layer's symmetries."""

import numpy as np
import pytest
from graphs import Graph
from small_models import normal

from onnxcshap import inspect, validate

N, K = np.ogrid[:64, :16]
BANKS = {
    "triangles": np.maximum(0, 1 - abs(N - 4 * K - 1.5) / 4),
    "broad triangles": np.maximum(0, 1 - abs(N - 4 * K - 1.5) / 64),
    "a ring of triangles": np.maximum(0, 1 - abs((N - 4 * K + 32) % 64 - 32) / 16),
    "bells": np.exp(-((N - 4 * K - 1.5) ** 2) / 8),
    "Walsh": (-1.0) ** np.bitwise_count(N & K),
    "tones": np.hstack([wave(np.pi * N * (K[:, :8] + 1) / 32) for wave in (np.cos, np.sin)]),
}


def findings(model, check):
    return [finding for finding in validate(model).findings if finding.check == check]


def assert_real(model):
    assert [each.evidence for each in findings(model, "complex")] == [
        "no layer is a complex product"
    ]
    assert not any("complex" in layer.name for layer in inspect(model).layers)


@pytest.mark.parametrize("name", BANKS)
def test_a_filter_bank(name):
    graph = Graph()
    assert_real(graph.model(graph.input("x", [64]).op("MatMul", BANKS[name]).op("Relu"), [16]))


@pytest.mark.parametrize("seed", range(6))
def test_a_layer_whose_results_are_repeated(seed):
    """As attention repeats its values for each query."""
    graph = Graph()
    values = graph.input("x", [4]).op("MatMul", normal(4, 4, seed=seed))
    repeated = values.op("Gather", np.arange(4).repeat(5), axis=1)
    assert_real(graph.model(repeated * graph.input("weights", [20]), [20]))


def test_rotary_positions():
    graph = Graph()
    angles = np.arange(1, 7)[:, None] * 0.3 ** np.arange(4)
    x = graph.input("x", [6, 8]).op("MatMul", normal(8, 8))
    u, v = (x.op("Slice", [start], [8], [2], [2]) for start in (0, 1))
    cos, sin = np.cos(angles), np.sin(angles)
    turned = (u * cos - v * sin).op("Concat", u * sin + v * cos, axis=2)
    scores = turned.op("MatMul", x.op("Transpose", perm=[0, 2, 1]))
    assert_real(graph.model(scores.op("Softmax"), [6, 6]))


def test_an_enhancer_is_judged_after_turning_back():
    graph = Graph()
    x = graph.input("x", [8, 2])
    enhanced = x * x.op("ReduceL2", [2]).op("Sigmoid") + x.op("Tanh") * 0.1
    (finding,) = findings(graph.model(enhanced, [8, 2]), "phase")
    error = finding.figures["change_beyond_the_turn"]
    assert error < 0.1 and f"turned back, it is within {error:.2g}" in finding.evidence
