"""The CPU back end: its arithmetic, its cache on disk, its threads, and other processors."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from measures import relative_error
from onnxcshap.rules.sorted_pooling import _sums
from stencils import stencil_of

from onnxcshap import Explainer, Explanation
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import MEANINGS
from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes, total, variable
from onnxcshap.graph.primitives import Function, concatenate, linear, pack, reduce, split, take
from onnxcshap.graph.routines import MatMul
from onnxcshap.graph.stencil import Stencil, Window
from onnxcshap.multipliers.registry import legs
from onnxcshap.runtime.cpu import device as cpu
from onnxcshap.runtime.cpu.approximations import FLOAT32
from onnxcshap.runtime.forms.basic import as_elementwise, as_patches, as_scatter
from onnxcshap.runtime.forms.gauss import Gauss
from onnxcshap.runtime.forms.neighbours import in_phases, in_rows
from onnxcshap.runtime.forms.winograd import winograd_forms
from onnxcshap.runtime.machine import open_device
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Counts, Place
from onnxcshap.runtime.program import Program
from onnxcshap.runtime.scratch import Scratch
from onnxcshap.structure.selections import Selection

DIGITS = Path(__file__).parents[2] / "models" / "digits"


def compiled(x, y, rows):
    """y at each row of x, through the real kernels."""
    places = [
        Place(Buffer(node.size, Axes.SAMPLE, FIRST_OPEN + i)) for i, node in enumerate((x, y))
    ]
    scratch = Scratch(open_device("cpu", None), rows.dtype)
    result = np.full((len(rows), y.size), np.nan, rows.dtype)
    program = Program({x: places[0]}, [(y, places[1], y.size)], scratch)
    program.run(Counts(len(rows)), [rows.ravel(), result.ravel()], True)
    return result


@pytest.mark.parametrize("op", FLOAT32)
def test_vectorised_functions_are_right_to_a_few_roundings(op):
    rng = np.random.default_rng(0)
    largest = 4 if op in ("sin", "cos") else 38
    sizes = np.concatenate([10 ** rng.uniform(-37, largest, 4000), rng.uniform(0, 6, 8000)])
    special = [0, 1, 88.7, np.inf, np.nan]
    points = np.concatenate([sizes, special, -sizes, np.negative(special)]).astype(np.float32)
    x = variable("x", points.size)
    with np.errstate(all="ignore"):
        expected = MEANINGS[op](points.astype(np.float64)).astype(np.float32)
    absolute = 1e-9 if op in ("sin", "cos") else 1e-44
    np.testing.assert_allclose(compiled(x, x.apply(op), points[None])[0], expected, 5e-7, absolute)


@pytest.mark.parametrize("seed", range(24))
def test_layers_of_any_shape_match_their_definition(seed):
    rng = np.random.default_rng(seed)
    groups, windows = rng.choice([1, 1, 3]), []
    for inputs, outputs, stride, spacing in rng.integers(1, [7, 7, 3, 3], (2, 4)).tolist():
        offsets = rng.choice(np.arange(-3, 4), rng.integers(1, 4), replace=False).tolist()
        windows.append(Window(inputs, outputs, tuple(offsets), stride, spacing))
    stencil = Stencil(tuple(windows))
    fan_in, fan_out = rng.choice([1, 2, 7, 33, 131, 260], 2)
    weights = rng.normal(size=(groups, stencil.taps, fan_in, fan_out))
    x = variable("x", stencil.inputs * groups * fan_in)
    y = linear(x, Layer(stencil, weights, rng.normal(size=(groups, fan_out))))
    rows = rng.normal(size=(rng.integers(1, 9), x.size))
    assert relative_error(compiled(x, y, rows), evaluate([y], {x: rows})[0]) <= 1e-13


@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [((150, 61), (3, 5), 1), ((9001,), (7,), 3), ((5, 47, 90), (2, 3, 3), 2)],
)
def test_a_layer_of_many_bands_matches_its_definition(shape, kernel, stride):
    rng, stencil = np.random.default_rng(0), stencil_of(shape, kernel, 2, stride)
    forward = Layer(stencil, rng.normal(size=(1, stencil.taps, 17, 16)))
    for layer in (forward, forward.transposed):
        x = variable("x", layer.stencil.inputs * layer.weights.shape[2])
        rows = rng.normal(size=(2, x.size))
        assert relative_error(compiled(x, linear(x, layer), rows), layer(rows)) <= 1e-13


@pytest.mark.parametrize("combine", ["add", "max"])
@pytest.mark.parametrize("shape", [(3, 197), (5, 32), (2, 5001), (300, 18), (9001, 3), (700, 40)])
def test_long_reductions_match_numpy(shape, combine):
    x = variable("x", shape[0] * shape[1])
    rows, join = (
        np.random.default_rng(0).normal(size=(2, x.size)) - 9,
        {"add": np.sum, "max": np.max},
    )
    for order in ([0, 1], [1, 0]):
        y = reduce(combine, x, Index.transposing(shape, order), shape[order[0]])
        expected = join[combine](rows.reshape(2, *shape), 1 + order[0])
        assert relative_error(compiled(x, y, rows), expected) <= 1e-13


@pytest.mark.parametrize("seed", range(12))
def test_kernels_read_and_write_through_views_of_large_values(seed):
    """Large enough for planes, with padding, reversal and repeats on each axis."""
    rng = np.random.default_rng(seed)
    shape = [int(n) for n in rng.permutation([rng.choice([2, 5, 18]), 70, 61, 3])]
    x = variable("x", int(np.prod(shape)))
    table = positions(*shape).transpose(rng.permutation(4) if seed % 2 else range(4))
    table = np.pad(
        table[:, :: rng.choice([1, 2, -1])], rng.integers(2, size=(4, 2)), constant_values=PAD
    )
    rows, repeated = rng.normal(size=(2, x.size)), np.repeat(table, 2, rng.integers(4)).ravel()
    expected = np.where(repeated < 0, 0, rows[:, repeated])
    np.testing.assert_array_equal(compiled(x, take(x, repeated), rows), expected)
    y = pack([(take(x, table) * 2, table)], x.size)
    expected = 2 * rows * np.isin(positions(x.size), table)
    np.testing.assert_array_equal(compiled(x, y, rows), expected)


@pytest.mark.parametrize("seed", range(16))
def test_products_of_any_shape_match_numpy(seed):
    rng = np.random.default_rng(seed)
    stack, (rows, inner, columns) = rng.integers(1, 4), rng.choice([1, 3, 16, 37, 130, 530], 3)
    product = MatMul(int(stack), int(rows), int(inner), int(columns), seed % 2 == 1, seed % 4 > 1)
    x = variable("x", int(stack * inner * (rows + columns)))
    left, right = np.split(positions(x.size), [stack * inner * rows])
    y = product(take(x, left), take(x, right))
    given = rng.normal(size=(2, x.size))
    expected = evaluate([y], {x: given})[0]
    assert relative_error(compiled(x, y, given), expected) <= 1e-13
    assert relative_error(compiled(x, y, given.astype(np.float32)), expected) <= 1e-5


def plane_layer(rng, shape, padding, fan_in, fan_out, stride=1):
    stencil = stencil_of(shape, (3, 3), padding, stride)
    return Layer(stencil, rng.normal(size=(1, 9, fan_in, fan_out)), rng.normal(size=(1, fan_out)))


@pytest.mark.parametrize(
    ("shape", "padding"), [((7, 5), 1), ((4, 4), 1), ((6, 11), 0), ((3, 9), 2)]
)
def test_every_form_of_a_layer_gives_the_same(shape, padding):
    rng = np.random.default_rng(0)
    forward = plane_layer(rng, shape, padding, 5, 3)
    strided = plane_layer(rng, shape, 1, 2, 3, stride=2)
    for layer in (forward, forward.transposed, strided.transposed):
        x = variable("x", layer.stencil.inputs * layer.weights.shape[2])
        forms = [form(x, layer) for form in (as_scatter, as_patches, as_elementwise)]
        wider = filter(None, [in_rows(layer, 2), in_rows(layer, 3), in_phases(layer)])
        forms += [each.result(linear(x, each.layer)) for each in wider]
        assert len(forms) >= 5
        rows = {x: rng.normal(size=(2, x.size))}
        for values in evaluate(forms, rows):
            assert relative_error(values, layer(rows[x])) <= 1e-13


@pytest.mark.parametrize(
    ("shape", "window", "padding", "forms"),
    [
        ((7, 5), (3, 3), 1, 6),
        ((4, 4), (3, 3), 1, 6),
        ((6, 11), (3, 3), 0, 6),
        ((3, 9), (3, 3), 2, 6),
        ((9, 8), (5, 5), 2, 3),
        ((5, 12), (2, 4), 1, 4),
        ((23,), (3,), 1, 3),
        ((20,), (7,), 3, 1),
        ((4, 5, 6), (3, 3, 3), 1, 6),
    ],
)
def test_winograds_forms_give_the_same(shape, window, padding, forms):
    rng, stencil = np.random.default_rng(0), stencil_of(shape, window, padding)
    forward = Layer(stencil, rng.normal(size=(1, stencil.taps, 5, 3)), rng.normal(size=(1, 3)))
    assert len(list(winograd_forms(forward))) == forms
    for layer in (forward, forward.transposed):
        x = variable("x", layer.stencil.inputs * layer.weights.shape[2])
        rows = rng.normal(size=(2, x.size))
        found = [form.convolve(x, rows.dtype) for form in winograd_forms(layer)]
        for values in [*evaluate(found, {x: rows}), compiled(x, found[0], rows)]:
            assert relative_error(values, layer(rows)) <= 1e-13


def test_the_transpose_of_stride_two_becomes_a_plain_convolution():
    rng = np.random.default_rng(0)
    stem = Layer(stencil_of((20, 28), (7, 7), 3, 2), rng.normal(size=(1, 49, 2, 3)))
    squares, x = in_phases(stem.transposed), variable("x", stem.size)
    form, rows = list(winograd_forms(squares.layer))[-1], rng.normal(size=(2, x.size))
    assert [window.taps for window in squares.layer.stencil.windows] == [4, 4]
    found = compiled(x, squares.result(form.convolve(x, rows.dtype)), rows)
    assert relative_error(found, stem.transposed(rows)) <= 1e-13


def complex_layer(rng, whitened, dtype):
    shape = plane_layer(rng, (5, 6), 1, 1, 1)
    a, b = rng.normal(size=(2, 9, 4, 3))
    parts = np.stack([np.concatenate([a, -b], 1), np.concatenate([b, a], 1)])
    mixing = rng.normal(size=(2, 2, 3)) if whitened else np.eye(2)[..., None]
    weights = np.concatenate(list((mixing[:, :, None, None] * parts).sum(1)), -1)
    return Layer(shape.stencil, weights[None].astype(dtype), rng.normal(size=(1, 6)))


@pytest.mark.parametrize("whitened", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_three_products_give_the_same_as_four(whitened, dtype, tolerance):
    rng = np.random.default_rng(0)
    forward = complex_layer(rng, whitened, dtype)

    def filtered(x, layer):
        return list(winograd_forms(layer))[-1].convolve(x, np.dtype(float))

    for layer in (forward, forward.transposed):
        x = variable("x", layer.stencil.inputs * layer.weights.shape[2])
        rows = rng.normal(size=(2, x.size))
        for multiply in (linear, filtered):
            form = Gauss.of(layer, np.dtype(dtype)).apply(x, multiply)
            assert relative_error(compiled(x, form, rows), layer(rows)) <= tolerance


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_a_layer_that_is_nearly_complex_keeps_its_four_products(scale):
    layer = complex_layer(np.random.default_rng(0), True, np.float32)
    layer.weights[...] *= scale
    layer.weights[0, 7, 5, 4] *= 1 + 1e-4
    for each in (layer, layer.transposed):
        assert Gauss.of(each, np.dtype(np.float32)) is None


def test_three_products_are_not_taken_where_they_would_round_worse():
    single, double = np.dtype(np.float32), np.dtype(np.float64)
    whitened = complex_layer(np.random.default_rng(0), True, np.float32)
    assert Gauss.of(whitened, single) and not Gauss.of(whitened, double)
    nearly_real = complex_layer(np.random.default_rng(0), False, np.float32)
    assert Gauss.of(nearly_real, single)
    nearly_real.weights[:, :, 4:, :3] *= 1e-4
    nearly_real.weights[:, :, :4, 3:] *= 1e-4
    assert not Gauss.of(nearly_real, single)


@pytest.mark.parametrize(("stride", "dilation"), [(2, 1), (1, 2)])
def test_a_window_that_skips_positions_has_no_winograd_form(stride, dilation):
    layer = Layer(stencil_of([40], [3], 1, stride, dilation), np.ones((1, 3, 2, 2)))
    assert not list(winograd_forms(layer))


@pytest.fixture(scope="module")
def digits():
    inputs = dict(np.load(DIGITS / "inputs.npz"))
    explainer = Explainer(
        DIGITS / "model.onnx", dict(np.load(DIGITS / "background.npz")), device="cpu"
    )
    return explainer, inputs, explainer(inputs).values


def explain_in_a_process(result, **environment):
    command = [sys.executable, "-m", "onnxcshap", "explain", DIGITS / "model.onnx", "-q"]
    command += ["--input", DIGITS / "inputs.npz", "--background", DIGITS / "background.npz"]
    subprocess.run(
        [*command, "--device", "cpu", "-o", result], env=os.environ | environment, check=True
    )
    return Explanation.load(result).values


def test_processes_share_the_cache_and_survive_its_damage(digits, tmp_path):
    cache, expected = tmp_path / "cache", digits[2]

    def explain(number):
        return explain_in_a_process(tmp_path / f"{number}.npz", ONNXCSHAP_CACHE=str(cache))

    with ThreadPoolExecutor(3) as pool:
        for values in pool.map(explain, range(3)):
            np.testing.assert_array_equal(values, expected)
    files = sorted(cache.iterdir())
    assert files and {file.suffix for file in files} == {".o"}
    whole, untouched = files[0].read_bytes(), files[1].stat().st_mtime_ns
    files[0].write_bytes(whole[:200])
    np.testing.assert_array_equal(explain(3), expected)
    assert len(files[0].read_bytes()) == len(whole)
    assert files[1].stat().st_mtime_ns == untouched


@pytest.mark.parametrize("features", ["avx512", "avx"])
def test_narrower_vectors_and_an_unwritable_cache(digits, tmp_path, features):
    (tmp_path / "file").touch()
    values = explain_in_a_process(
        tmp_path / "result.npz",
        ONNXCSHAP_DISABLE_CPU_FEATURES=features,
        ONNXCSHAP_CACHE=str(tmp_path / "file" / "cache"),
    )
    assert relative_error(values, digits[2]) <= 1e-4


def test_one_explainer_serves_several_threads(digits):
    explainer, inputs, expected = digits
    with ThreadPoolExecutor(4) as pool:
        for explanation in pool.map(explainer, [inputs] * 8):
            np.testing.assert_array_equal(explanation.values, expected)


def test_the_multiplier_graph_prints(digits):
    lines = digits[0].multiplier_graph().splitlines()
    assert sum(" = linear(" in line for line in lines) == 5  # each complex layer is one product
    assert lines[-1].startswith("return 'x' = %")


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(("players", "windows"), [(2, 1), (11, 19), (50, 40), (700, 3)])
def test_a_large_pools_kernel_matches_the_array_library(parts, players, windows):
    rng = np.random.default_rng(players)
    table = positions(players, windows).copy()
    table[1:][rng.random((players - 1, windows)) < 0.1] = PAD
    key = Function.traced(lambda *p: [total(part * part for part in p)], [1] * parts)
    given = variable("x", 2 * parts * table.size)
    sides = [take(side, table) for side in split(given, 2 * parts)]
    r, x = sides[:parts], sides[parts:]
    points = [r, *[end for _, _, end in legs(x, r, range(parts))]]
    sums = concatenate(
        [s for each in _sums(points, Selection(Index(table), players, key)) for s in each]
    )
    levels = np.array([[1], [3], [30], [4000]])  # few levels make many ties
    rows = np.floor(rng.random((4, given.size)) * levels)
    rows = np.vstack([rows, rows * (np.arange(given.size) >= given.size // 2)])  # r is zero
    expected = evaluate([sums], {given: rows})[0]
    for found, wanted in zip(compiled(given, sums, rows), expected, strict=True):
        assert relative_error(found, wanted) <= 1e-12


@pytest.mark.parametrize("examples", [1, 3])
def test_a_large_image_goes_through_winograds_form_in_strips(examples, monkeypatch):
    rng, chains = np.random.default_rng(0), []
    layer = plane_layer(rng, (43, 50), 1, 16, 8)
    x = variable("x", layer.stencil.inputs * 16)
    form = list(winograd_forms(layer))[-1]
    rows, strip_launch = rng.normal(size=(examples, x.size)), cpu.strip_launch
    monkeypatch.setattr(cpu, "strip_launch", lambda *a: chains.append(a[1]) or strip_launch(*a))
    found = compiled(x, form.convolve(x, rows.dtype), rows)
    assert [sizes.positions % sizes.length > 0 for sizes in chains] == [True]
    assert relative_error(found, layer(rows)) <= 1e-13
