"""The rules of single steps: differences sum, the transpose is the adjoint, and the multiplier
tends to the gradient. All in float64, on the graph's NumPy evaluator. The rules that weigh a whole
layer, and LRP's, are tested in test_methods.py and test_method_peers.py."""

import math
import operator
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from stencils import stencil_of

from onnxcshap.frontend.ops.grids import _on_grid
from onnxcshap.frontend.registry import OnnxNode
from onnxcshap.frontend.sampling import by_index
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import MEANINGS, maximum, sqrt, where
from onnxcshap.graph.index import Index
from onnxcshap.graph.inversion import Inverse
from onnxcshap.graph.node import Node, ancestors, variable
from onnxcshap.graph.primitives import Function, Step, constant, inline_steps, sized
from onnxcshap.graph.routines import Embedding as Lookup
from onnxcshap.graph.routines import MatMul
from onnxcshap.graph.sampling import Sampling, traced_kernel
from onnxcshap.graph.softmax import log_softmax_step
from onnxcshap.graph.top import Top
from onnxcshap.graph.transpose import transpose
from onnxcshap.multipliers.linearise import linearise, recomputed
from onnxcshap.multipliers.registry import RULES, Settings
from onnxcshap.options import SPLITS
from onnxcshap.plumbing.plugins import load_builtins
from onnxcshap.structure.masks import find_masks
from onnxcshap.structure.quotients import Division
from onnxcshap.structure.selections import UNROLLED_PLAYERS, Selection
from onnxcshap.structure.solves import find_solves

SIZE, PAIRS = 12, 16
load_builtins()


def normal(rng, shape):
    return rng.normal(size=shape)


def between(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def tied(rng, shape):
    return rng.integers(-2, 3, shape).astype(float)


@dataclass
class Example:
    """`build(*inputs)` gives a step's results."""

    name: str
    build: object
    sizes: tuple
    draw: object = normal
    smooth: bool = True  # whether the gradient exists at the points that are drawn

    def __post_init__(self):
        self.inputs = [variable("input", size) for size in self.sizes]
        self.outputs = self.build(*self.inputs)
        self.rule = self.outputs[0].args[0].attr.rule

    def points(self, rng):
        return [self.draw(rng, (PAIRS, size)) for size in self.sizes]

    def __call__(self, point):
        return evaluate(self.outputs, dict(zip(self.inputs, point, strict=True)))


def elementwise(rule, name, formula, arity, draw=normal, smooth=True):
    def build(*inputs):
        body = Function.traced(formula, [1] * arity)
        return Step(rule, body, (SIZE,) * len(body.outputs), arity)(*inputs)

    return Example(name, build, (SIZE,) * arity, draw, smooth)


DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "log1p", "pow", "div", "fmod"], between(0.3, 3)),
    **dict.fromkeys(["asin", "acos", "atanh", "tan"], between(-0.9, 0.9)),
    "acosh": between(1.1, 3),
}


def operation(op):
    """The ways in which one of MEANINGS can be a step."""
    draw = DOMAINS.get(op, normal)

    def formula(*args):
        if op in ("and", "or", "not"):
            args = [arg > 0 for arg in args]
        return [Node.elementwise(op, [args[0] > args[1], *args] if op == "where" else args)]

    if op != "where" and getattr(MEANINGS[op], "nin", 1) == 1:
        return [elementwise("activation", op, formula, 1, draw)]
    return [elementwise(rule, op, formula, 2, draw) for rule in ("activation", "two-player")]


def mod_relu(a, b):
    magnitude = sqrt(a * a + b * b)
    return [part * maximum(magnitude - 0.8, 0) / magnitude for part in (a, b)]


def z_relu(a, b):
    return [where((a > 0) & (b > 0), part, 0) for part in (a, b)]


def matrix_product(*transposed):
    routine = MatMul(2, 3, 4, 5, *transposed)

    def build(a, b):
        body = Function.traced(lambda *params: [routine(*params)], [a.size, b.size])
        return Step("product", body, (routine.size,))(a, b)

    return Example(f"MatMul{transposed}", build, (24, 40))


def windows(kernel, stride, padding):
    return Index(stencil_of([6, 6], [kernel] * 2, padding, stride).table().T), kernel**2


KEYS = {1: lambda a: [a], 2: lambda a, b: [sqrt(a * a + b * b)]}
GEOMETRIES = [(2, 2, 0), (2, 1, 1), (3, 2, 1), (4, 2, 1), (6, 1, 0)]


def pool(geometry, parts, draw):
    selection = Selection(*windows(*geometry), Function.traced(KEYS[parts], [1] * parts))
    name = f"{geometry} of {parts} {draw.__name__}"
    return Example(name, selection, (36,) * parts, draw, smooth=draw is not tied)


def log_softmax(scale):
    def draw(rng, shape):
        return scale * rng.normal(size=shape)

    return Example(f"logits of {scale}", lambda x: [log_softmax_step(x, 4)], (SIZE,), draw)


def embedding():
    routine, table = Lookup(SIZE, 3), constant(np.random.default_rng(0).normal(size=15))

    def build(tokens):
        body = Function.traced(lambda *params: [routine(*params)], [SIZE, table.size])
        return Step("lookup", body, (routine.size,))(tokens, table)

    return Example("tokens", build, (SIZE,), tied, smooth=False)


def divided(kind, is_alone, draw):
    def build(*inputs):
        body = Function.traced(lambda a, b: [a / b if kind == "quotient" else a * b], [1, 1])
        return Step(kind, body, (SIZE,), Division(is_alone))(*inputs)

    return Example(f"alone: {is_alone}, {draw.__name__}", build, (SIZE, SIZE), draw)


def either_sign(rng, shape):
    return rng.uniform(0.3, 3, shape) * rng.choice([-1, 1], shape)


def compressed(a, b):
    return [part * (a * a + b * b).apply("pow", -0.35) for part in (a, b)]


def masked_softmax(fill):
    def build(scores, mask):
        logits = scores + Step("activation", closing, (SIZE,), 1)(mask)[0]
        (weights,) = Step("activation", exponential, (SIZE,), 1)(log_softmax_step(logits, 4))
        return find_masks([weights], [scores, mask])

    def draw(rng, shape):  # the first entry of each row stays open
        return np.where(np.arange(shape[1]) % 4, rng.normal(size=shape), 1)

    closing = Function.traced(lambda mask: [where(mask < 0, fill, 0)], [1])
    exponential = Function.traced(lambda a: [a.apply("exp")], [1])
    return Example(f"filled with {fill}", build, (SIZE, SIZE), draw)


def top(count, length, draw):
    ranking = Top(2, length, count)
    name = f"{count} of {length} {draw.__name__}"
    return Example(name, ranking.step, (2 * length,), draw, smooth=draw is not tied)


def sampling(kernel, lengths, draw, holds_indices=False):
    kernels = tuple(traced_kernel(kernel, length) for length in lengths)
    read = Sampling(2, lengths, 3, 2, kernels, holds_indices)
    sizes = (4 * math.prod(lengths), *[6] * len(lengths))
    name = f"{lengths} {draw.__name__}"
    return Example(name, lambda *args: [read(*args)], sizes, draw, smooth=draw is not tied)


def on_grid(mode, padding):
    return partial(_on_grid, OnnxNode("", 20, {"mode": mode, "padding_mode": padding}, ()))


def near_identity(rng, shape):
    """Of either sign, so that the mean of two may be the worse to invert."""
    signs = rng.choice([-1, 1], (shape[0], 1))
    return 0.3 * rng.normal(size=shape) + 2 * signs * np.tile(np.eye(3).ravel(), 2)


def solve(routine):
    def build(a, c):
        factors = Inverse(2, 3).step(a), c
        body = Function.traced(lambda *params: [routine(*params)], [18, 18])
        return find_solves(Step("product", body, (18,))(*factors))

    return Example(routine.__class__.__name__, build, (18, 18), near_identity)


POOLS = [pool(g, parts, draw) for g in GEOMETRIES for parts in (1, 2) for draw in (normal, tied)]
EXAMPLES = defaultdict(list)
for example in [
    elementwise("relu", "normal", lambda a: [maximum(a, 0)], 1),
    elementwise("relu", "tied", lambda a: [maximum(a, 0)], 1, tied, smooth=False),
    *[example for op in MEANINGS for example in operation(op)],
    elementwise("activation", "modReLU", mod_relu, 2),
    elementwise("activation", "zReLU", z_relu, 2),
    elementwise("activation", "zReLU on its edges", z_relu, 2, tied, smooth=False),
    elementwise("product", "mul", lambda a, b: [a * b], 2),
    *[matrix_product(left, right) for left in (False, True) for right in (False, True)],
    *POOLS,
    embedding(),
    *[top(*sizes, draw) for sizes in ((1, 4), (3, 12), (5, 5)) for draw in (normal, tied)],
    sampling(by_index, (3, 4), tied),
    sampling(by_index, (12,), tied, holds_indices=True),
    sampling(on_grid("linear", "zeros"), (3, 2, 3), normal),
    sampling(on_grid("cubic", "reflection"), (4, 3), normal),
    Example("3×3", lambda a: [Inverse(2, 3).step(a)], (18,), near_identity),
    *[solve(routine) for routine in (MatMul(2, 3, 3, 3), operator.mul)],
    *[
        divided(kind, alone, either_sign)
        for kind in ("quotient", "gain")
        for alone in (True, False)
    ],
    elementwise("phasor", "compressed", compressed, 2, either_sign),
    *[masked_softmax(fill) for fill in (-1e4, -np.inf)],
    *[log_softmax(scale) for scale in (1, 30, 1000)],
]:
    EXAMPLES[example.rule].append(example)


class LinearMap:
    """A rule's map between any sample and reference, and its transpose."""

    def __init__(self, example, method, split):
        inputs, outputs = example.inputs, example.outputs
        self.x, self.r, self.v = ([variable(s, node.size) for node in inputs] for s in "xrv")
        self.w = [variable("w", node.size) for node in outputs]
        sides = [recomputed(outputs, dict(zip(inputs, s, strict=True))) for s in (self.x, self.r)]
        settings = Settings(method, split, np.finfo(float).eps)
        tangents = linearise(outputs, dict(zip(inputs, self.v, strict=True)), *sides, settings)
        self.changes = inline_steps([sized(tangents[node], node.size) for node in outputs])
        self.multipliers = transpose(self.changes, self.w, self.v)

    def _run(self, nodes, variables, *arrays):
        given = zip([*self.x, *self.r, *variables], sum(arrays, []), strict=True)
        return evaluate(nodes, dict(given))

    def forwards(self, x, r, v):
        return self._run(self.changes, self.v, x, r, v)

    def backwards(self, x, r, w):
        return self._run(self.multipliers, self.w, x, r, w)


def moved(point, direction, distance):
    return [a + distance * b for a, b in zip(point, direction, strict=True)]


def inner(vectors, others):
    return sum((a * b).sum(1) for a, b in zip(vectors, others, strict=True))


def assert_close(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            *np.broadcast_arrays(a, b), tolerance, tolerance, equal_nan=False
        )


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    ("method", "example"),
    [
        pytest.param(method, example, id=f"{method}-{rule}-{example and example.name}")
        for method, rule in RULES
        if method in ("deepcshap", "deeplift") and rule != "reveal-cancel"
        for example in EXAMPLES.get(rule, [None])
    ],
)
def test_rule(method, example, split):
    assert example, "a registered rule has no example step in this file"
    rng, linear_map = np.random.default_rng(0), LinearMap(example, method, split)
    x, r = example.points(rng), example.points(rng)
    v = [rng.normal(size=a.shape) for a in x]
    w = [rng.normal(size=(PAIRS, node.size)) for node in example.outputs]

    change = moved(example(x), example(r), -1)
    assert_close(linear_map.forwards(x, r, moved(x, r, -1)), change, 1e-11)

    forwards, backwards = linear_map.forwards(x, r, v), linear_map.backwards(x, r, w)
    assert_close([inner(forwards, w)], [inner(v, backwards)], 1e-11)

    if example.smooth:
        rise = moved(example(moved(x, v, 1e-6)), example(moved(x, v, -1e-6)), -1)
        away = [rng.normal(size=a.shape) for a in x]
        for distance, tolerance in ((1e-7, 1e-4), (1e-12, 2e-6), (0, 2e-6)):
            slopes = linear_map.forwards(x, moved(x, away, distance), v)
            assert_close(slopes, [each / 2e-6 for each in rise], tolerance)


@pytest.mark.parametrize(
    "example",
    # The gradient methods never meet these two: they are found only for rules that need them.
    [
        e
        for name, some in EXAMPLES.items()
        for e in some
        if e.smooth and name not in ("masked-softmax", "solve")
    ],
    ids=lambda example: f"{example.rule}-{example.name}",
)
def test_gradient_rule(example):
    rng, linear_map = np.random.default_rng(0), LinearMap(example, "gradient", SPLITS[0])
    x = example.points(rng)
    v = [rng.normal(size=a.shape) for a in x]
    w = [rng.normal(size=(PAIRS, node.size)) for node in example.outputs]
    rise = moved(example(moved(x, v, 1e-6)), example(moved(x, v, -1e-6)), -1)
    forwards = linear_map.forwards(x, x, v)
    assert_close(forwards, [each / 2e-6 for each in rise], 2e-6)
    assert_close([inner(forwards, w)], [inner(v, linear_map.backwards(x, x, w))], 1e-11)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "example",
    [e for e in POOLS if e.outputs[0].args[0].attr.detail.players <= UNROLLED_PLAYERS],
    ids=lambda example: example.name,
)
def test_the_sorted_pool_rule_equals_the_unrolled_one(example, split, monkeypatch):
    rng = np.random.default_rng(1)
    x, r = example.points(rng), example.points(rng)
    w = [rng.normal(size=(PAIRS, node.size)) for node in example.outputs]
    unrolled = LinearMap(example, "deepcshap", split)
    monkeypatch.setattr(Selection, "is_unrolled", False)
    by_sorting = LinearMap(example, "deepcshap", split)
    assert any(node.op == "call" for node in ancestors(by_sorting.changes))
    assert_close(by_sorting.backwards(x, r, w), unrolled.backwards(x, r, w), 1e-11)
