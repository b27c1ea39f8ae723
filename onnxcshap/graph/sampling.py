"""Sampling a table at coordinates that depend on the data, as a step.

A gather is the case of whole coordinates; `GridSample` and `RoiAlign` interpolate between them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxcshap.graph.derivative import derivatives
from onnxcshap.graph.node import Node, literal, total
from onnxcshap.graph.picking import Pick
from onnxcshap.graph.primitives import Function, Step, StepKind

# From a coordinate, the entries that it reads along an axis of some length, with their weights.
Kernel = Callable[[Node, int], Sequence[tuple[Node, Node]]]


def traced_kernel(kernel: Kernel, length: int) -> Function:
    """Its outputs are each entry and its weight in turn."""
    return Function.traced(lambda at: list(itertools.chain(*kernel(at, length))), [1])


@dataclass(frozen=True, eq=False)
class Sampling:
    """From a table (rows, *lengths, width) and, for each of those axes, coordinates (rows,
    points), to (rows, points, width)."""

    rows: int
    lengths: tuple[int, ...]
    points: int
    width: int
    kernels: tuple[Function, ...]
    holds_indices: bool = False  # whether the table has whole numbers, which may be read by in turn

    @property
    def pick(self) -> Pick:
        return Pick(self.rows, math.prod(self.lengths), self.points, self.width)

    def terms(self, table: Node, at: Sequence[Node], slope_along: int | None = None) -> list[Node]:
        """Each neighbour times its weight, or times the weight's derivative along one axis."""
        neighbours = [(literal(0), literal(1))]
        for axis, (kernel, length) in enumerate(zip(self.kernels, self.lengths, strict=True)):
            weights = kernel.outputs[1::2]
            if axis == slope_along:
                weights = tuple(derivatives(weights, kernel.params[0]))
            entries = kernel(at[axis])[::2]
            taps = zip(entries, Function(kernel.params, weights)(at[axis]), strict=True)
            pairs = itertools.product(neighbours, taps)
            neighbours = [(place * length + i, share * w) for (place, share), (i, w) in pairs]
        pick = self.pick
        return [pick.read(table, place) * pick.spread(weight) for place, weight in neighbours]

    def read(self, table: Node, at: Sequence[Node], slope_along: int | None = None) -> Node:
        return total(self.terms(table, at, slope_along))

    def __call__(self, table: Node, *at: Node) -> Node:
        pick = self.pick
        sizes = [self.rows * pick.length * self.width, *[self.rows * self.points] * len(at)]
        body = Function.traced(lambda first, *others: [self.read(first, others)], sizes)
        return Step(StepKind.SAMPLING, body, (pick.size,), self)(table, *at)[0]
