"""Seeded random graphs, against ONNX Runtime."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
from graphs import Graph
from growth import Growth
from judge import assert_sums_match, run_one_at_a_time

from onnxcshap import Explainer


@pytest.mark.parametrize("seed", range(38))
def test_the_sums_match_onnx_runtime(seed):
    growth = Growth(seed)
    model = growth.model(14) if seed < 30 else growth.model(8, is_unusual=True)
    x, r = (growth.numbers(count, *growth.shape).astype(np.float32) for count in (2, 3))
    explanation = Explainer(model, r, dtype="float64")(x, "all")
    assert_sums_match(model, {"x": x}, {"x": r}, explanation)


BATCHES = [(0, "N"), (1, "batch"), (2, "batch"), (3, "batch"), (1, "s0"), (None, 0), (None, "n")]


def explained_with_any_batch(seed):
    """The model, its samples and references as it takes one, and their explanation."""
    axis, batch = BATCHES[seed % len(BATCHES)]
    growth = Growth(seed, axis, batch)
    model = growth.model(10)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    x, r = (growth.numbers(count, *growth.shape).astype(np.float32) for count in (2, 3))
    if axis is not None:
        x, r = (np.expand_dims(each, 1 + axis) for each in (x, r))
    return model, x, r, Explainer(model, r, device="cpu", dtype="float64")


@pytest.mark.parametrize("seed", range(100, 100 + 2 * len(BATCHES)))
def test_the_batch_may_be_on_any_axis_or_absent(seed):
    model, x, r, explainer = explained_with_any_batch(seed)
    assert_sums_match(model, {"x": x}, {"x": r}, explainer(x, "all"))
    wanted = run_one_at_a_time(model, {"x": x})[0][0]
    np.testing.assert_allclose(explainer(x[0], "all").outputs, wanted, rtol=1e-4, atol=1e-5)


def tied_parts():
    """Both operands of the magnitude begin at the same element of the input."""
    graph = Graph()
    x = graph.input("x", [2])
    a, b = x.op("Gather", [1, 0, 1, 1, 1], axis=1), x.op("Gather", [1] * 5, axis=1)
    return graph.model((a * a + b * b).op("Sqrt"), [5])


def test_parts_that_begin_at_one_place_have_one_order():
    x, r = np.random.default_rng(0).normal(size=(2, 1, 2))
    explainers = [Explainer(tied_parts(), r) for _ in range(12)]
    assert len({explainer(x, "all").values.tobytes() for explainer in explainers}) == 1


def digest():
    hashed = hashlib.sha256()
    for seed in range(100, 100 + len(BATCHES)):
        _, x, _, explainer = explained_with_any_batch(seed)
        hashed.update(explainer(x, "all").parts["x"].tobytes())
    return hashed.hexdigest()


def test_another_process_gives_the_same_bits():
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    other = subprocess.run(
        [sys.executable, "-c", "import test_random_graphs as t; print(t.digest())"],
        env=os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.strip() == digest()


def test_a_pool_of_what_a_zero_has_made_constant():
    graph = Graph()
    x = graph.input("x", [1, 4])
    model = graph.model(x + (x * 0.0 + 2.0).op("MaxPool", kernel_shape=[4]), [1, 4])
    np.testing.assert_array_equal(Explainer(model)(np.ones((1, 4)), "all").outputs, [[3] * 4])
