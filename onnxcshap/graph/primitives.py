"""The builders of every node that is not elementwise.

constant  a vector of numbers
take      x[index], and 0 where the index is padding
pack      pieces, each written to its own positions, and 0 elsewhere
reduce    the sum or maximum over the rows of x[index]
linear    a convolution or a dense layer
guide     a difference unchanged, whose transpose lets only positive cotangents through
call      a routine of the array library
select    the value at the greatest key of each window, until structure/ makes it a step
step      a function that a rule explains as a whole
scan      a loop with a fixed trip count
result    one of the values of a step or a scan
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate
from typing import TypeVar

import numpy as np

from onnxcshap.graph.digits import divisors
from onnxcshap.graph.formula import Op
from onnxcshap.graph.gathering import gathered
from onnxcshap.graph.index import Index
from onnxcshap.graph.index_sets import scattered
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import (
    ZERO,
    Combine,
    Node,
    Numbers,
    Reduction,
    ancestors,
    literal,
    originating_in,
    variable,
)
from onnxcshap.graph.routines import routine_of
from onnxcshap.plumbing.arrays import Array

T = TypeVar("T")

_SHORT_RUN = 16  # below this, a constant is cheaper written out than read through a table


def _period(values: Array) -> int:
    for period in divisors(values.size)[1:-1]:
        if (
            values[period] == values[0]
            and values[period + 1] == values[1]
            and (values[period:] == values[:-period]).all()
        ):
            return period
    return values.size


def _spread(flat: Array, index: Index) -> Node:
    """flat[index]. Numbers that repeat, as a bias does, are stored once."""
    if (flat == flat[0]).all():
        return literal(flat[0])
    period = _period(flat)
    index, flat = index.through(Index.repeating(period, flat.size)), flat[:period]
    if period < _SHORT_RUN and index == Index.repeating(period, index.size):
        counts = divisors(index.size // period)
        flat = np.tile(flat, next((n for n in counts if n * period >= _SHORT_RUN), counts[-1]))
        index = Index.repeating(flat.size, index.size)
    flat = flat if flat.dtype == np.float32 else flat.astype(np.float64)
    stored = Node("constant", (), flat.size, Numbers(flat.tobytes(), flat.dtype))
    return stored if index.size == flat.size else Node("take", (stored,), index.size, index)


def _taken(values: Array, index: Index) -> Node:
    """values[index], with long repeats left as they are."""
    shape = [
        1 if digit.repeats and (not i or digit.length >= _SHORT_RUN) else digit.length
        for i, digit in enumerate(index.digits)
    ]
    stored = Index.of(index.start, [d for d, n in zip(index.digits, shape, strict=True) if n > 1])
    numbers = gathered(values[None], stored)[0]
    return _spread(numbers, Index.spreading(shape, [digit.length for digit in index.digits]))


def constant(values: Array) -> Node:
    """Equal numbers give the same node."""
    return _spread(np.ravel(values), Index.counting(np.size(values)))


def presence(index: Index) -> Node:
    """0 where the index is padding, and 1 elsewhere."""
    return take(literal(1), index)


def sized(node: Node, size: int) -> Node:
    """The node, with a literal written out as a vector."""
    return node if node.size else Node("pack", (node,), size, (Index.counting(size),))


def _indexed(index: Index | Array) -> Index:
    return index if isinstance(index, Index) else Index(index)


def take(source: Node, index: Index | Array) -> Node:
    index = _indexed(index)
    if index.is_identity(source.size) or source is ZERO:
        return source
    if index.is_empty:
        return ZERO
    if source.op == "literal":
        return _taken(np.array([source.number]), index.scaled(0)) if index.padded else source
    if source.op == "constant":
        return _taken(source.stored.array, index)
    if source.op == "take":
        return take(source.args[0], index.through(source.index))
    if source.op == "pack":
        for piece, place in zip(source.args, source.places, strict=True):
            if place == index and not place.padded:
                return piece
    return Node("take", (source,), index.size, index)


def pack(pieces: Sequence[tuple[Node, Index | Array]], size: int) -> Node:
    """Writes each piece to its positions, which no other piece may have."""
    kept = [(node, _indexed(index)) for node, index in pieces if node is not ZERO]
    kept = [(node, index) for node, index in kept if not index.is_empty]
    if not kept:
        return ZERO
    sources = {node.args[0] if node.op == "take" else node for node, _ in kept}
    whole = len(kept) == 1 and kept[0][1].is_identity(size)
    if whole or (len(sources) == 1 and any(node.op == "take" for node, _ in kept)):
        reads = [
            (index, node.index if node.op == "take" else Index.counting(index.size))
            for node, index in kept
        ]
        return take(sources.pop(), scattered(reads, size))
    nodes, indexes = zip(*kept, strict=True)
    return Node("pack", nodes, size, indexes)


def concatenate(nodes: Sequence[Node], sizes: Sequence[int] | None = None) -> Node:
    sizes = sizes or [node.size for node in nodes]
    places = map(Index.counting, sizes, accumulate(sizes, initial=0))
    return pack(list(zip(nodes, places, strict=True)), sum(sizes))


def split(node: Node, count: int) -> list[Node]:
    """Equal consecutive parts."""
    size = node.size // count
    return [take(node, Index.counting(size, part * size)) for part in range(count)]


def reduce(combine: Combine, source: Node, index: Index, rows: int) -> Node:
    """Combines the rows of source[index]. Padding is left out."""
    if rows == 1 and not (index.padded and combine == "max"):
        return take(source, index)
    if source is ZERO:
        return source
    source = sized(source, index.bounds[1] + 1)
    if source.op == "take" and not (source.index.padded and combine == "max"):
        source, index = source.args[0], index.through(source.index)
    return Node("reduce", (source,), index.size // rows, Reduction(combine, index, rows))


def linear(source: Node, layer: Layer) -> Node:
    if source is ZERO and layer.bias is None:
        return ZERO
    groups, _, fan_in, _ = layer.weights.shape
    source = sized(source, layer.stencil.inputs * groups * fan_in)
    return Node("linear", (source,), layer.size, layer)


def guide(source: Node, partners: Index | None = None) -> Node:
    """With `partners`, a cotangent passes only if its partner's is positive too."""
    return Node("guide", (source,), source.size, partners) if source.size else source


@dataclass(frozen=True, eq=False)
class Function:
    """A graph that can be applied to other arguments."""

    params: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @classmethod
    def traced(cls, body: Callable[..., Sequence[Node]], sizes: Sequence[int]) -> Function:
        params = tuple(variable(f"p{i}", size) for i, size in enumerate(sizes))
        return cls(params, tuple(body(*params)))

    @classmethod
    def between(cls, inputs: Sequence[Node], outputs: Sequence[Node]) -> Function:
        """The elementwise outputs, as a function of these nodes on any number of elements."""
        return cls.traced(
            lambda *params: substitute(outputs, dict(zip(inputs, params, strict=True))),
            [1] * len(inputs),
        )

    def __call__(self, *args: Node) -> list[Node]:
        return substitute(self.outputs, dict(zip(self.params, args, strict=True)))


class StepKind(StrEnum):
    """The names of the built-in rules. A user's step may have any other name."""

    RELU = "relu"
    ACTIVATION = "activation"
    TWO_PLAYER = "two-player"
    PRODUCT = "product"
    QUOTIENT = "quotient"
    GAIN = "gain"
    PHASOR = "phasor"
    MASKED_SOFTMAX = "masked-softmax"
    SELECTION = "selection"
    LOG_SOFTMAX = "log-softmax"
    LOOKUP = "lookup"
    SAMPLING = "sampling"
    TOP = "top-k"
    INVERSE = "inverse"
    SOLVE = "solve"
    GUIDE = "guide"
    REVEAL_CANCEL = "reveal-cancel"
    EPSILON = "epsilon"
    ALPHA_BETA = "alpha-beta"
    Z_PLUS = "z-plus"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, eq=False)
class Step:
    """A function, and the name of the rule that gives its multipliers."""

    rule: StepKind | str
    body: Function
    sizes: tuple[int, ...]
    detail: object = None  # whatever else its rule needs

    def __repr__(self) -> str:
        return str(self.rule)

    def detail_as(self, kind: type[T]) -> T:
        assert isinstance(self.detail, kind)
        return self.detail

    def __call__(self, *args: Node) -> list[Node]:
        return _results(Node("step", args, 0, self), self.sizes)


@dataclass(frozen=True, eq=False)
class Scan:
    """A loop. The body takes the carries and a row of each sequence, and returns the next carries
    and a row of each further result. Its results are the last carries, then those rows stacked.
    """

    body: Function
    carries: int
    length: int
    row_sizes: tuple[int, ...]
    backwards: bool = False

    def __repr__(self) -> str:
        return f"{self.length} steps" + " backwards" * self.backwards

    @property
    def sizes(self) -> tuple[int, ...]:
        carried = [param.size for param in self.body.params[: self.carries]]
        return (*carried, *[size * self.length for size in self.row_sizes])

    @property
    def order(self) -> range:
        return range(self.length)[:: -1 if self.backwards else 1]

    def with_outputs(self, outputs: Sequence[Node]) -> Scan:
        return replace(self, body=Function(self.body.params, tuple(outputs)))

    def with_histories(self, outputs: Sequence[Node]) -> Scan:
        """Also gives the carries that each turn began with, which the backward pass reads."""
        carries = self.body.params[: self.carries]
        row_sizes = (*self.row_sizes, *[carry.size for carry in carries])
        return replace(self.with_outputs([*outputs, *carries]), row_sizes=row_sizes)

    def __call__(self, *args: Node) -> list[Node]:
        written_out = [
            sized(arg, param.size * (1 if i < self.carries else self.length))
            for i, (arg, param) in enumerate(zip(args, self.body.params, strict=True))
        ]
        return _results(Node("scan", written_out, 0, self), self.sizes)


def step_of(node: Node) -> Step:
    return node.attr_as(Step)


def scan_of(node: Node) -> Scan:
    return node.attr_as(Scan)


def is_step(node: Node, *kinds: StepKind) -> bool:
    return isinstance(node.attr, Step) and step_of(node).rule in kinds


def rules_of(nodes: Collection[Node]) -> list[str]:
    """The names of the steps among these nodes, and inside their scans."""
    found = []
    for node in nodes:
        if node.op == "scan":
            found += rules_of(ancestors(scan_of(node).body.outputs))
        elif node.op == "step":
            found.append(str(step_of(node).rule))
    return list(dict.fromkeys(found))


def _results(node: Node, sizes: Sequence[int]) -> list[Node]:
    return [Node("result", (node,), size, i) for i, size in enumerate(sizes)]


def results(node: Node) -> list[Node]:
    """The values of a step or a scan."""
    return _results(node, (step_of if node.op == "step" else scan_of)(node).sizes)


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments."""
    if tuple(args) == node.args:
        return node
    if node.is_elementwise:
        return Node.elementwise(node.op, args)
    if node.op == "take":
        return take(args[0], node.index)
    if node.op == "pack":
        return pack(list(zip(args, node.places, strict=True)), node.size)
    if (node.op == "reduce" and ZERO in args) or (
        node.op == "call" and routine_of(node).vanishes(args)
    ):
        return ZERO
    if node.op != "step":
        pairs = zip(args, node.args, strict=True)
        args = [sized(new, old.size) if old.size else new for new, old in pairs]
    return Node(node.op, args, node.size, node.attr)


def rewrite(
    outputs: Sequence[Node],
    change: Callable[[Node, list[Node]], Node] = rebuild,
    replaced: Mapping[Node, Node] | None = None,
    only: Op | None = None,
) -> list[Node]:
    """Builds the graph again, with `change(node, its new arguments)` in place of each node, or of
    each with this operation."""
    new = dict(replaced or {})
    for node in ancestors(outputs, new.__contains__ if new else None):
        if node in new:
            continue
        args = [new[arg] for arg in node.args]
        if (only is not None and node.op != only) and tuple(args) == node.args:
            new[node] = node
            continue
        with originating_in(node.origin):
            new[node] = (change if only in (None, node.op) else rebuild)(node, args)
    return [new[output] for output in outputs]


def substitute(outputs: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
    return rewrite(outputs, rebuild, replaced, only="input")


def inside_scans(
    outputs: Sequence[Node], run: Callable[[Sequence[Node]], list[Node]]
) -> list[Node]:
    """Runs a pass on the body of each scan."""

    def change(node: Node, args: list[Node]) -> Node:
        scan, node = scan_of(node), rebuild(node, args)
        if (body := tuple(run(scan.body.outputs))) == scan.body.outputs:
            return node
        return Node("scan", node.args, 0, scan.with_outputs(body))

    return rewrite(outputs, change, only="scan")


def with_body(
    node: Node,
    args: Sequence[Node],
    moves: Callable[[Node], bool],
    run: Callable[[Sequence[Node], list[Node]], list[Node]],
) -> Node:
    """The scan on these arguments, with `run(outputs, the parameters that move)` as its body."""
    scan = scan_of(node)
    pairs = enumerate(zip(scan.body.params, node.args, strict=True))
    moving = [param for i, (param, arg) in pairs if i < scan.carries or moves(arg)]
    inner = scan.with_outputs(run(scan.body.outputs, moving))
    return Node("scan", rebuild(node, args).args, 0, inner)


def inline_steps(outputs: Sequence[Node]) -> list[Node]:
    """The same values, in primitives alone."""
    inlined: dict[Node, list[Node]] = {}

    def change(node: Node, args: list[Node]) -> Node:
        if node.op == "step":
            inlined[node] = step_of(node).body(*args)
            return node
        if node.op == "result" and node.args[0] in inlined:
            return inlined[node.args[0]][node.position]
        return rebuild(node, args)

    return inside_scans(rewrite(outputs, change), inline_steps)
