"""The shortcuts that keep compiling quick, against the plain forms, and the work that they save."""

import gc
import itertools
import tracemalloc

import numpy as np
import pytest
from small_models import model_of, normal

import onnxcshap
from onnxcshap.exporting.builder import Builder
from onnxcshap.frontend.model import load_model
from onnxcshap.frontend.windows import window_table
from onnxcshap.graph import layer
from onnxcshap.graph.evaluate import evaluate, one_period
from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.node import variable
from onnxcshap.graph.primitives import constant, pack, take
from onnxcshap.inputs import intake
from onnxcshap.inputs.intake import SHAPES_KEPT, Intake
from onnxcshap.structure import slopes
from onnxcshap.structure.network import Example
from onnxcshap.structure.phase import Skeleton


def views():
    whole = positions(4, 1, 6, 2)
    cuts = np.s_[:, 1:, :2, ::2, ::-1, :1]
    for first, third, last in itertools.product(cuts, repeat=3):
        part = whole[first, :, third, last]
        for order in itertools.permutations(range(4)):
            yield np.broadcast_to(part, (len(part), 3, *part.shape[2:])).transpose(order)
        yield part


def calls_to(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_a_view_has_the_runs_of_its_copy():
    for view in views():
        found, expected = Index(view), Index(view.copy())
        assert found == expected
        assert (found.run, found.step) == (expected.run, expected.step)
        np.testing.assert_array_equal(found.dense(), view.ravel())


def test_tables_made_run_by_run_equal_those_written_out():
    rng = np.random.default_rng(0)

    def drawn(size):
        length = rng.choice([n for n in (1, 2, 4, 6) if n <= size])
        spacing = rng.choice([1, length])
        starts = rng.integers(-1, (size - length) // spacing + 1, rng.integers(1, 5)) * spacing
        table = np.where(starts[:, None] < 0, PAD, starts[:, None] + np.arange(length)).ravel()
        return Index.of_runs(starts, length), table

    for _ in range(2000):
        inner, inner_table = drawn(12)
        outer, table = drawn(inner.size)
        both = np.where(table < 0, PAD, inner_table[table])
        for found, expected in ((inner, Index(inner_table)), (outer.through(inner), Index(both))):
            assert found == expected
            assert (found.run, found.padded) == (expected.run, expected.padded)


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


def test_a_layer_in_blocks_is_its_formula(monkeypatch):
    monkeypatch.setattr(layer, "_PATCH_NUMBERS", 0)
    monkeypatch.setattr(layer, "_FEWEST_PATCHES", 7)
    table = window_table([5, 7], [3, 4], [3, 3], [2, 2], [1, 1], [1, 1]).reshape(9, -1).T
    weights, bias, x = normal(2, 9, 3, 4), normal(2, 4), normal(3, 35, 2, 3)
    patches = np.where(table[..., None, None] < 0, 0, x[:, table])
    expected = np.einsum("bptgk,gtkn->bpgn", patches, weights) + bias
    found = layer.Layer(layer.Stencil.of(table, 35), weights, bias)(x.reshape(3, -1))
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
    np.testing.assert_array_equal(np.resize(found, 96), np.sign(a * b))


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
