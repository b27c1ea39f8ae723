"""Loops as scans: the body is lowered once, however many turns there are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, flat_node, from_node, stack
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, ancestors, dependents, variable
from onnxcshap.graph.primitives import Function, Scan, concatenate, substitute, take
from onnxcshap.plumbing.arrays import Array

_LONGEST_HISTORY = 2**24  # numbers


class NeedsUnrolling(UnsupportedError):
    """The turns of a loop differ in a way that one body cannot express."""


def in_chunks(scan: Scan, args: Sequence[Node], with_histories: bool = False) -> list[Node]:
    """The scan's results. The backward pass keeps the carries of each turn, so a long scan becomes
    a loop of shorter ones: it then keeps those of each chunk, and runs a chunk again."""

    def run(own: Scan, *given: Node) -> list[Node]:
        whole = own.with_histories(own.body.outputs) if with_histories else own
        return whole(*given)[: len(own.sizes)]

    count, params = scan.carries, scan.body.params
    if scan.length * sum(param.size for param in params[:count]) <= _LONGEST_HISTORY:
        return run(scan, *args)
    turns = math.isqrt(scan.length)
    chunks, rest = divmod(scan.length, turns)
    sizes = [param.size * (1 if i < count else turns) for i, param in enumerate(params)]
    inner = Function.traced(partial(run, replace(scan, length=turns)), sizes)
    outer = Scan(inner, count, chunks, tuple(n * turns for n in scan.row_sizes), scan.backwards)
    parts = [(outer, range(chunks * turns))]
    parts += [(replace(scan, length=rest), range(chunks * turns, scan.length))] * bool(rest)
    carries, stacks = args[:count], {}
    for part, span in parts[:: -1 if scan.backwards else 1]:
        rows = [
            take(arg, Index.counting(len(span) * param.size, span.start * param.size))
            for arg, param in zip(args[count:], params[count:], strict=True)
        ]
        values = run(part, *carries, *rows)
        carries, stacks[span.start] = values[:count], values[count:]
    return [
        *carries,
        *map(concatenate, zip(*[stacks[start] for start in sorted(stacks)], strict=True)),
    ]


class LoopBuilder:
    """Hands out stand-ins for the carries and the rows of sequences, and then builds the scan."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._carries: dict[Node, Tensor] = {}
        self._sequences: dict[Node, Tensor] = {}

    def _stand_in(
        self, given: dict[Node, Tensor], tensor: Tensor, shape: Sequence[int]
    ) -> Addressed:
        check_size([self.length, *shape])
        param = variable("turn", int(np.prod(shape)))
        given[param] = tensor
        return Addressed.of(param, shape, tensor.dtype)

    def carry(self, initial: Tensor) -> Addressed:
        return self._stand_in(self._carries, initial, initial.shape)

    def row(self, sequence: Tensor) -> Addressed:
        return self._stand_in(self._sequences, sequence, sequence.shape[1:])

    def _inside(self, nodes: Sequence[Node]) -> set[Node]:
        return dependents(ancestors(nodes), {*self._carries, *self._sequences})

    def is_outside(self, tensor: Tensor) -> bool:
        """Whether the tensor is the same at every turn."""
        sources = tensor.addressed().sources
        return self._inside(sources).isdisjoint(sources)

    def finish(
        self, carries: Sequence[Tensor], rows: Sequence[Tensor], backwards: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """From the next carries and each turn's rows, the last carries and the rows stacked."""
        if [t.shape for t in carries] != [t.shape for t in self._carries.values()]:
            raise NeedsUnrolling("a carried value changes its shape")
        outputs = [flat_node(tensor) for tensor in (*carries, *rows)]
        inside = self._inside(outputs)
        # What the body reads from outside is carried along unchanged.
        read = [
            *outputs,
            *[arg for node in ancestors(outputs) if node in inside for arg in node.args],
        ]
        outer = {
            node: variable("outer", node.size) for node in read if node.axes and node not in inside
        }
        outputs = substitute(outputs, outer)
        body = Function(
            (*outer.values(), *self._carries, *self._sequences), (*outer.values(), *outputs)
        )
        sizes = tuple(row.size for row in rows)
        scan = Scan(body, len(outer) + len(carries), self.length, sizes, backwards)
        given = [*self._carries.values(), *self._sequences.values()]
        nodes = in_chunks(scan, [*outer, *map(flat_node, given)])[len(outer) :]
        shapes = [t.shape for t in carries] + [(self.length, *row.shape) for row in rows]
        values = [
            from_node(node, shape, tensor.dtype)
            for node, shape, tensor in zip(nodes, shapes, (*carries, *rows), strict=True)
        ]
        return values[: len(carries)], values[len(carries) :]


Body = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def scan(
    body: Body, carries: Sequence[Tensor], sequences: Sequence[Tensor], backwards: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `body(carries, rows) -> (carries, rows)` along axis 0 of the sequences."""
    length = sequences[0].shape[0]
    if any(sequence.shape[0] != length for sequence in sequences):
        raise ValueError("its sequences have different lengths")
    if length > 1:
        loop = LoopBuilder(length)
        try:
            return loop.finish(
                *body([*map(loop.carry, carries)], [*map(loop.row, sequences)]), backwards
            )
        except NeedsUnrolling:
            pass
    turns: dict[int, Sequence[Tensor]] = {}
    for t in range(length)[:: -1 if backwards else 1]:
        carries, turns[t] = body(carries, [sequence[t] for sequence in sequences])
    return list(carries), [
        stack(rows, 0) for rows in zip(*[turns[t] for t in range(length)], strict=True)
    ]


class PerTurn(Tensor):
    """Numbers that are known for each turn of a loop before the model runs, as its counter is."""

    def __init__(self, loop: LoopBuilder, values: Array) -> None:
        self.loop, self.values = loop, values
        self.shape, self.dtype = values.shape[1:], values.dtype

    @property
    def value(self) -> Array:
        raise NeedsUnrolling("a shape or an index differs from turn to turn")

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        return PerTurn(self.loop, np.stack([rearrange(np.asarray(row)) for row in self.values]))

    def addressed(self) -> Addressed:
        return self.loop.row(Constant(self.values))


def lower_each_turn(lower: Callable[..., Any], inputs: Sequence[Tensor | None]) -> Tensor | None:
    """A node on the loop's counter, taken out of the loop: x[i] becomes a row of a sequence.

    None if the node has to stay inside.
    """
    loop = next((t.loop for t in inputs if isinstance(t, PerTurn)), None)
    data = [t for t in inputs if t is not None and not isinstance(t, PerTurn | Constant)]
    if loop is None or not all(map(loop.is_outside, data)):
        return None

    def at(turn: int) -> Any:
        return lower(*[Constant(t.values[turn]) if isinstance(t, PerTurn) else t for t in inputs])

    first = at(0)
    if isinstance(first, Constant):
        check_size([loop.length, first.size])
        values = np.stack([at(turn).value for turn in range(loop.length)])
        return first if (values == values[0]).all() else PerTurn(loop, values)
    sources = {source for tensor in data for source in tensor.addressed().sources}
    if not isinstance(first, Addressed) or not sources.issuperset(first.sources):
        return None
    rows = [at(turn) for turn in range(loop.length)]
    if any(row.shape != first.shape for row in rows):
        raise NeedsUnrolling("a shape differs from turn to turn")
    return loop.row(stack(rows, 0))
