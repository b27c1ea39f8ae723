"""One fused kernel, described so that any back end can print it.

A kernel covers `rows` rows of `length` elements. Along a row, each access reads consecutive
elements, repeats one, or goes through a table. Sizes and addresses are arguments, so layers of
the same form share their code, and no name from the model can reach it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Axes, Node
from onnxcshap.runtime.memory import Buffer, Place

# A kernel's arguments are int64: the header, then the fields of each access.
HEADER = ("rows", "length", "references", "targets")
FIELDS = ("slot", "offset", "step", "by_sample", "by_reference", "by_target", "table", "terms")

_LONGEST_ROW = 2048  # so that threads can share a large kernel
_TABLE_COST = 12  # of a vector read through a table, in plain reads


@dataclass(frozen=True)
class Access:
    place: Place
    index: Index | None = None
    combine: str = ""  # "add" or "max", over the index's `terms` rows
    terms: int = 1


class Instruction(NamedTuple):
    """`load` and `store` use access number `access`; the rest are elementwise or `literal`."""

    op: str
    operands: tuple[int, ...] = ()
    number: float = 0
    access: int = 0


class Pattern(NamedTuple):
    mode: str  # "direct", "run", "same" or "each"
    padded: bool
    combine: str
    # The first access with the same place, index and row size: they share address arithmetic.
    same_place: int
    same_index: int
    same_stride: int


@dataclass(frozen=True)
class Code:
    """All that a kernel's source depends on. Targets share the instructions before `shared`."""

    instructions: tuple[Instruction, ...]
    shared: int
    patterns: tuple[Pattern, ...]
    whole_vectors: bool


def argument_position(access: int, field: str) -> int:
    return len(HEADER) + access * len(FIELDS) + FIELDS.index(field)


def _row_length(size: int, accesses: Sequence[Access], work: int, lanes: int) -> int:
    runs = [(math.gcd(a.index.run, size) if a.index else size, a.terms) for a in accesses]

    def cost(length: int) -> float:
        reads = sum(terms * (_TABLE_COST if run % length else 1) for run, terms in runs)
        return (-(-length // lanes) * (work / 2 + reads) + len(runs)) / length

    length = min(sorted({size, *[run for run, _ in runs]}), key=cost)
    if length > _LONGEST_ROW:
        shorter = [n for n in range(_LONGEST_ROW, 4 * lanes, -1) if length % n == 0]
        return min(shorter, key=cost, default=length)
    return length


class Kernel:
    def __init__(
        self,
        formula: Sequence[Node],
        loads: Mapping[Node, Access],
        stores: Sequence[tuple[Node, Access]],
        size: int,
        lanes: int,
    ) -> None:
        """`formula` lists the nodes to load or compute, arguments first."""
        self.size, self.axes = size, stores[0][1].place.buffer.axes
        self.accesses = [*loads.values(), *[access for _, access in stores]]
        self.length = _row_length(size, self.accesses, len(formula), lanes)
        ordered = sorted(formula, key=lambda node: bool(node.axes & Axes.TARGET))
        numbers = {node: i for i, node in enumerate(ordered)}
        load_numbers = {node: i for i, node in enumerate(loads)}
        instructions = [
            Instruction("load", access=load_numbers[node])
            if node in loads
            else Instruction(node.op, tuple(numbers[arg] for arg in node.args), node.attr or 0)
            for node in ordered
        ]
        for i, (node, _) in enumerate(stores):
            instructions.append(Instruction("store", (numbers[node],), access=len(loads) + i))
        shared = sum(not node.axes & Axes.TARGET for node in formula)
        patterns = tuple(self._patterns())
        self.code = Code(tuple(instructions), shared, patterns, self.length % lanes == 0)

    def _patterns(self) -> Iterator[Pattern]:
        first: dict[object, int] = {}
        for number, access in enumerate(self.accesses):
            index, buffer = access.index, access.place.buffer
            stride = buffer.size if buffer.axes & Axes.TARGET else 0
            alike = [first.setdefault(key, number) for key in (access.place, index, stride)]
            mode = "direct"
            if index:
                mode = "each" if index.run % self.length else "run" if index.step else "same"
            yield Pattern(mode, bool(index and index.padded), access.combine, *alike)

    def table_of(self, access: Access) -> tuple[Index, int] | None:
        """The access's index, and how many elements each entry of its table stands for."""
        index = access.index
        return None if index is None else (index, 1 if index.run % self.length else self.length)

    @property
    def rows(self) -> int:
        return self.size // self.length

    @property
    def work(self) -> int:
        """Roughly the arithmetic for one example."""
        return self.size * (len(self.code.instructions) + sum(4 * a.terms for a in self.accesses))

    @property
    def buffers(self) -> list[Buffer]:
        return [access.place.buffer for access in self.accesses]
