"""The shortcuts that keep compiling quick, against the plain forms, and the work that they save."""

import gc
import tracemalloc

import numpy as np
import pytest
from small_models import model_of, normal
from stencils import stencil_of

import onnxcshap
from onnxcshap.exporting.builder import Builder
from onnxcshap.frontend.model import load_model
from onnxcshap.graph import layer
from onnxcshap.graph.evaluate import evaluate, one_period
from onnxcshap.graph.index import PAD
from onnxcshap.graph.node import variable
from onnxcshap.graph.primitives import constant, pack, take
from onnxcshap.inputs import intake
from onnxcshap.inputs.intake import SHAPES_KEPT, Intake
from onnxcshap.structure import slopes
from onnxcshap.structure.example import Example
from onnxcshap.structure.phase import Skeleton


def calls_to(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize("starts", [[8, 0, 16], [4, PAD, 14], [3, 12, PAD], [PAD, 0, PAD]])
def test_takes_and_packs_by_rows_move_the_same_elements(starts):
    starts = np.array(starts)[:, None]
    table = np.where(starts < 0, PAD, starts + np.arange(8)).ravel()
    x, numbers = variable("x", 24), normal(2, 24)
    taken, packed = evaluate([take(x, table), pack([(x, table)], 24)], {x: numbers})
    np.testing.assert_array_equal(taken, np.where(table < 0, 0, numbers[:, table]))
    expected = np.zeros((2, 25))
    expected[:, table] = numbers
    np.testing.assert_array_equal(packed, expected[:, :-1])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_layer_is_its_formula(is_transposed):
    stencil = stencil_of([5, 7], [3, 3], 1, 2)
    stencil = stencil.transposed() if is_transposed else stencil
    table = stencil.table()
    weights, bias, x = normal(2, 9, 3, 4), normal(2, 4), normal(3, stencil.inputs, 2, 3)
    patches = np.where(table[..., None, None] < 0, 0, x[:, table])
    expected = np.einsum("bptgk,gtkn->bpgn", patches, weights) + bias
    found = layer.Layer(stencil, weights, bias)(x.reshape(3, -1))
    np.testing.assert_allclose(found, expected.reshape(3, -1), atol=1e-5)


def test_evaluating_a_chain_keeps_few_of_its_values():
    x = y = variable("x", 100_000)
    for _ in range(50):
        y = y.apply("sin")
    numbers = np.ones((1, x.size))
    tracemalloc.start()
    try:
        evaluate([y], {x: numbers})
        assert tracemalloc.get_traced_memory()[1] < 5 * numbers.nbytes
    finally:
        tracemalloc.stop()


def test_an_export_shares_only_constants_that_are_equal_in_every_bit():
    builder, zeros = Builder(()), np.zeros(100_000, np.float32)
    other = zeros.copy()
    other[1] = -0.0
    assert builder.constant(zeros) is builder.constant(zeros.copy())
    assert builder.constant(zeros) is not builder.constant(other)


def test_constants_of_different_periods_meet_at_every_element():
    a, b = np.tile(normal(16), 6), np.tile(normal(24), 4)
    x = variable("x", 96)
    assert one_period(constant(a)).size == 16
    found = slopes.Slopes()((x * constant(a) * constant(b)).apply("tanh"), (x,))
    np.testing.assert_array_equal(np.resize(one_period(found[0]), 96), np.sign(a * b))


def test_a_long_activation_takes_work_in_proportion(monkeypatch):
    def chain(x, length):
        for _ in range(length):
            x = x.op("Tanh") + 0.1
        return x

    counts, calls = [], calls_to(monkeypatch, slopes, "evaluate_node")
    for length in (20, 200):
        calls.clear()
        onnxcshap.inspect(model_of(lambda x, length=length: chain(x, length), [8]))
        counts.append(len(calls))
    assert 0 < counts[1] <= 11 * counts[0]


def test_the_probes_answers_go_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        onnxcshap.inspect(model_of(lambda x: x.op("Relu"), [4, 2]))
        assert not [each for each in gc.get_objects() if type(each) is Skeleton]
    finally:
        gc.enable()


def test_all_who_bind_a_model_share_its_latest_analyses(monkeypatch):
    calls = calls_to(monkeypatch, intake, "analyse")
    model = load_model(model_of(lambda x: x.op("Relu"), ["length"]))

    def analyses_after(*lengths):
        for length in lengths:
            Intake(model).analysed({"x": Example((length,), 1)}, None, ())
        return len(calls)

    assert analyses_after(*range(1, SHAPES_KEPT + 1), 1) == SHAPES_KEPT
    assert analyses_after(100, 1) == SHAPES_KEPT + 1
    assert analyses_after(2) == SHAPES_KEPT + 2
