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
from functools import lru_cache
from typing import TypeVar

import numpy as np

from onnxcshap.graph.index import PAD, Index, positions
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
from onnxcshap.plumbing.arrays import Array

T = TypeVar("T")

_SHORT_RUN = 16  # below this, a constant is cheaper written out than read through a table
_LONG_SUM = 128  # above this, a reduction goes in two rounds, the first on whole vectors


def _period(values: Array) -> int:
    returns = np.flatnonzero(values == values[0])
    for period in returns[(returns >= _SHORT_RUN) & (values.size % np.maximum(returns, 1) == 0)]:
        if (
            values[period + 1 - values.size] == values[1]
            and (values[period:] == values[:-period]).all()
        ):
            return int(period)
    return values.size


@lru_cache(16)
def repeating(period: int, size: int) -> Index:
    return Index.of_runs(np.zeros(size // period, np.int32), period)


def constant(values: Array) -> Node:
    """Equal numbers give the same node. Those that repeat, as a bias does, are stored once."""
    flat = np.ravel(values)
    if (flat == flat[0]).all():
        return literal(flat[0])
    flat = flat if flat.dtype == np.float32 else flat.astype(np.float64)
    period = _period(flat)
    stored = Node("constant", (), period, Numbers(flat[:period].tobytes(), flat.dtype))
    if period == flat.size:
        return stored
    return Node("take", (stored,), flat.size, repeating(period, flat.size))


def sized(node: Node, size: int) -> Node:
    """The node, with a literal written out as a vector."""
    return node if node.size else Node("pack", (node,), size, (Index(positions(size)),))


def _indexed(index: Index | Array) -> Index:
    return index if isinstance(index, Index) else Index(index)


def take(source: Node, index: Index | Array) -> Node:
    index = _indexed(index)
    if index.is_identity(source.size) or source is ZERO:
        return source
    if index.starts.max() < 0:
        return ZERO
    if source.op == "literal":
        return constant(np.where(index.dense() < 0, 0, source.number)) if index.padded else source
    if source.op == "constant":
        return constant(
            np.append(source.stored.array, source.stored.array.dtype.type(0))[index.dense()]
        )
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
    if not kept:
        return ZERO
    sources = {node.args[0] if node.op == "take" else node for node, _ in kept}
    whole = len(kept) == 1 and kept[0][1].is_identity(size)
    if whole or (len(sources) == 1 and any(node.op == "take" for node, _ in kept)):
        table = np.full(size + 1, PAD, np.int32)  # the extra entry takes the padding's writes
        for node, index in kept:
            table[index.dense()] = (
                node.index.dense() if node.op == "take" else positions(index.size)
            )
        return take(sources.pop(), table[:-1])
    nodes, indexes = zip(*kept, strict=True)
    return Node("pack", nodes, size, indexes)


def concatenate(nodes: Sequence[Node], sizes: Sequence[int] | None = None) -> Node:
    sizes = sizes or [node.size for node in nodes]
    places = np.split(positions(sum(sizes)), np.cumsum(sizes)[:-1])
    return pack(list(zip(nodes, places, strict=True)), sum(sizes))


def split(node: Node, count: int) -> list[Node]:
    """Equal consecutive parts."""
    return [take(node, row) for row in positions(node.size).reshape(count, -1)]


def reduce(combine: Combine, source: Node, table: Array) -> Node:
    """Combines the rows of source[table], a table of shape (rows, size). Padding is left out."""
    rows, size = table.shape
    if rows == 1:
        return take(source, table)
    if source is ZERO:
        return source
    source = sized(source, int(table.max()) + 1)
    if source.op == "take" and not (source.index.padded and combine == "max"):
        table = np.where(table < 0, PAD, source.index.dense()[table])
        source = source.args[0]
    along_memory = rows >= 2 * _SHORT_RUN and table[1, 0] - table[0, 0] == 1
    if along_memory or (rows > _LONG_SUM and size < _SHORT_RUN):
        table = np.pad(table, ((0, -rows % _SHORT_RUN), (0, 0)), constant_values=PAD)
        table = table.reshape(-1, _SHORT_RUN, size).swapaxes(1, 2)
        partial = Reduction(combine, Index(table), len(table))
        source = Node("reduce", (source,), size * _SHORT_RUN, partial)
        table = positions(size, _SHORT_RUN).T
    return Node("reduce", (source,), size, Reduction(combine, Index(table), len(table)))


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
    if node.op in ("reduce", "call") and ZERO in args and getattr(node.attr, "linear", True):
        return ZERO
    if node.op != "step":
        pairs = zip(args, node.args, strict=True)
        args = [sized(new, old.size) if old.size else new for new, old in pairs]
    return Node(node.op, args, node.size, node.attr)


def rewrite(
    outputs: Sequence[Node],
    change: Callable[[Node, list[Node]], Node] = rebuild,
    replaced: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """Builds the graph again, with `change(node, its new arguments)` in place of each node."""
    new = dict(replaced or {})
    for node in ancestors(outputs, new.__contains__ if new else None):
        if node not in new:
            with originating_in(node.origin):
                new[node] = change(node, [new[arg] for arg in node.args])
    return [new[output] for output in outputs]


def substitute(outputs: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
    return rewrite(outputs, rebuild, replaced)


def inside_scans(
    outputs: Sequence[Node], run: Callable[[Sequence[Node]], list[Node]]
) -> list[Node]:
    """Runs a pass on the body of each scan."""
    if not any(node.op == "scan" for node in ancestors(outputs)):
        return list(outputs)

    def change(node: Node, args: list[Node]) -> Node:
        if node.op == "scan":
            args = list(rebuild(node, args).args)
            return Node(
                "scan", args, 0, scan_of(node).with_outputs(run(scan_of(node).body.outputs))
            )
        return rebuild(node, args)

    return rewrite(outputs, change)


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
