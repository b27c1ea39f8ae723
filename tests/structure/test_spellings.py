"""Unusual spellings of complex layers get the defined values, and real look-alikes stay real."""

import numpy as np
import pytest
from definitions import MODRELU_THRESHOLD, MagnitudePool, deepcshap, sigmoid
from graphs import Graph
from measures import relative_error
from networks import END, LAYOUTS, Value, feed, magnitude, pack, write_layers
from onnx import TensorProto
from specimens import MODRELU, Draw

from onnxcshap import Explainer, inspect

SHAPE = (2, 8)
WINDOW = 4
POOL = MagnitudePool((WINDOW,), WINDOW)


def stacked(parts):
    real, imag = (part.op("Unsqueeze", [-1]) for part in parts)
    return real.op("Concat", imag, axis=-1)


def unstacked(pairs):
    return [pairs.op("Gather", part, axis=-1) for part in (0, 1)]


def spelled_model(before, layer, spelling, after):
    """The model in which `spelling`, from two parts to two parts, writes this layer."""
    graph, layout, zeros = Graph(), LAYOUTS["two-inputs"], np.zeros((1, *SHAPE), complex)
    value = Value([graph.input(name, SHAPE) for name in ("re", "im")], "apart", zeros)
    value = write_layers(before, value, layout)
    value = pack(spelling(*value.parts), "apart", np.zeros_like(layer(value.zeros)))
    return graph.model(write_layers(after, value, layout).tensors[0], [3])


def assert_defined_values(before, layer, spelling, after, samples, references):
    model = spelled_model(before, layer, spelling, after)
    explainer = Explainer(model, feed(references, "two-inputs"), dtype="float64")
    found = explainer(feed(samples, "two-inputs"), targets="all").parts
    real, imag = deepcshap([*before, layer, *after], samples, references).real
    assert relative_error(found, {"re": real, "im": imag}) <= 1e-10


def in_windows(*parts):
    return [part.op("Reshape", [0, 0, -1, WINDOW]) for part in parts]


def one_hot_pool(one_hot, masked=lambda hot, part: part * hot):
    def spelling(real, imag):
        parts = in_windows(real, imag)
        hot = one_hot(magnitude(*parts).op("ArgMax", axis=-1, keepdims=0))
        return [masked(hot, part).op("ReduceSum", [-1], keepdims=0) for part in parts]

    return spelling


def equals_place(winner):
    return winner.op("Unsqueeze", [-1]).op("Equal", np.arange(WINDOW))


def as_float(mask):
    return mask.op("Cast", to=TensorProto.FLOAT)


def top_k_pool(real, imag, k=1):
    parts = in_windows(real, imag)
    _, winner = magnitude(*parts).op("TopK", [k], results=2)
    return [part.op("GatherElements", winner, axis=-1).op("Reshape", [0, 0, -1]) for part in parts]


def places(real, imag):
    return [[p.op("Slice", [k], [END], [2], [WINDOW]) for p in (real, imag)] for k in range(WINDOW)]


def by_where(held, rival):
    wins = magnitude(*rival).op("Greater", magnitude(*held))
    return [wins.op("Where", new, old) for new, old in zip(rival, held, strict=True)]


def by_masks(held, rival):
    stays = magnitude(*held).op("GreaterOrEqual", magnitude(*rival))
    keep, take = as_float(stays), as_float(stays.op("Not"))
    return [old * keep + take * new for new, old in zip(rival, held, strict=True)]


def on_pair_axis(held, rival):
    held, rival = stacked(held), stacked(rival)
    wins = rival.op("ReduceL2", [-1]).op("Greater", held.op("ReduceL2", [-1]))
    return unstacked(wins.op("Where", rival, held))


def knockout(larger):
    def spelling(real, imag):
        a, b, c, d = places(real, imag)
        return larger(larger(a, b), larger(c, d))

    return spelling


def ladder(next_key):
    def spelling(real, imag):
        best, *rivals = places(real, imag)
        key = magnitude(*best)
        for rival in rivals:
            wins = key.op("Less", magnitude(*rival))
            best = [wins.op("Where", new, old) for new, old in zip(rival, best, strict=True)]
            key = next_key(wins, magnitude(*rival), key)
        return best

    return spelling


POOLS = {
    "one-hot": one_hot_pool(lambda winner: winner.op("OneHot", WINDOW, [0.0, 1.0])),
    "equal-to-place": one_hot_pool(lambda winner: as_float(equals_place(winner))),
    "where-at-place": one_hot_pool(equals_place, lambda hot, part: hot.op("Where", part, 0.0)),
    "top-k": top_k_pool,
    "knockout-by-where": knockout(by_where),
    "knockout-by-masks": knockout(by_masks),
    "knockout-on-pair-axis": knockout(on_pair_axis),
    "ladder-with-chosen-key": ladder(lambda wins, new, old: wins.op("Where", new, old)),
    "ladder-with-greater-key": ladder(lambda _, new, old: old.op("Max", new)),
}


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_after_an_activation_gets_its_shapley_values(name):
    draw = Draw(0)
    before = [draw.conv(2, 3, (3,), padding=1), MODRELU]
    data = draw.complex(2, 2, *SHAPE)
    assert_defined_values(before, POOL, POOLS[name], draw.logits(6), *data)


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_breaks_ties_as_it_is_spelled(name):
    draw = Draw(1)
    assert_defined_values([], POOL, POOLS[name], draw.logits(4), *draw.tied(2, 3, *SHAPE))


def test_a_matrix_product_may_sum_the_pair_axis():
    def modrelu(real, imag):
        pairs = stacked([real, imag])
        size = ((pairs * pairs).op("MatMul", np.ones((2, 1))) + 2.0**-40).op("Sqrt")
        return unstacked(pairs * ((size - MODRELU_THRESHOLD).op("Relu") / size))

    draw = Draw(2)
    before, data = [draw.conv(2, 3, (3,))], draw.complex(2, 2, *SHAPE)
    assert_defined_values(before, MODRELU, modrelu, draw.logits(18), *data)


def complementary_masks(a, b):
    gate = b.op("Sigmoid")
    return [a * gate, a * (-1.0 * gate + 1.0)]


def cross_gates(a, b):
    return [a * b.op("Sigmoid"), b * a.op("Sigmoid")]


def product_rule(u, v):
    """What each factor contributes, from (value at x, value at r) of both."""
    return np.array([(u[0] - u[1]) * v.mean(0), (v[0] - v[1]) * u.mean(0)])


REAL_GATES = {
    complementary_masks: lambda a, b: (
        product_rule(a, sigmoid(b)),
        product_rule(a, 1 - sigmoid(b)),
    ),
    cross_gates: lambda a, b: (product_rule(a, sigmoid(b)), product_rule(b, sigmoid(a))[::-1]),
}


@pytest.mark.parametrize("gates", REAL_GATES, ids=lambda gates: gates.__name__)
def test_real_gates_get_the_product_rule(gates):
    graph = Graph()
    first, second = gates(graph.input("a", [1]), graph.input("b", [1]))
    model = graph.model(first.op("Concat", second, axis=1), [2])
    a, b = np.random.default_rng(3).standard_normal((2, 2, 1))
    explainer = Explainer(model, {"a": a[1:], "b": b[1:]}, dtype="float64")
    values = explainer({"a": a[:1], "b": b[:1]}, targets="all").values
    expected = dict(zip("ab", np.stack(REAL_GATES[gates](a, b), -1)[:, None], strict=True))
    assert relative_error(values, expected) <= 1e-12


def layouts_of(model):
    return [tensor.layout for tensor in inspect(model).inputs]


def test_twins_that_share_their_weights_are_not_parts():
    graph, weights = Graph(), np.random.default_rng(4).standard_normal((6, 5))
    a, b = (graph.input(name, [6]).op("MatMul", weights) for name in ("left", "right"))
    features = a.op("Max", b).op("Concat", a.op("Min", b), a * b, axis=1)
    assert layouts_of(graph.model(features, [15])) == ["real", "real"]


def spectrum_2d(graph):
    image = graph.input("x", [4, 8]).op("Unsqueeze", [-1])
    return image.op("DFT", axis=2).op("DFT", axis=1)


@pytest.mark.parametrize(
    "read", [lambda z: z.op("ReduceL2", [-1], keepdims=0), lambda z: unstacked(z)[0].op("Relu")]
)
def test_a_short_dft_does_not_make_a_real_signal_complex(read):
    graph = Graph()
    assert layouts_of(graph.model(read(spectrum_2d(graph)), [4, 8])) == ["real"]


def test_the_real_part_of_an_inverse_dft_is_shown_as_real():
    graph = Graph()
    image, _ = unstacked(spectrum_2d(graph).op("DFT", axis=1, inverse=1))
    model = graph.model((image + graph.input("skip", [4, 8])).op("Relu"), [4, 8])
    assert inspect(model).layers[-1].name == "ReLU"


@pytest.mark.parametrize(("with_cross_term", "layout"), [(True, "axis:-2"), (False, "real")])
def test_a_product_with_the_conjugate_shows_the_layout(with_cross_term, layout):
    """Without the imaginary part, it is as well the autocorrelation of a stereo signal."""
    graph = Graph()
    channels = graph.input("x", [2, 9]).op("Split", [1, 1], axis=1, results=2)
    (a, b), (c, d) = ([p.op("Slice", [k], [k + 8], [2]) for p in channels] for k in (1, 0))
    other = b * c - a * d if with_cross_term else b * c + a * d
    model = graph.model((a * c + b * d).op("Concat", other, axis=2).op("Relu"), [1, 16])
    assert layouts_of(model) == [layout]
