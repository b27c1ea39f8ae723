"""One fused kernel, described so that any back end can print it.

A kernel covers `rows` rows of `length` elements. Along a row, each access reads consecutive
elements, repeats one, or goes through a table. Sizes and addresses are arguments, so layers of
the same form share their code, and no name from the model can reach it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from onnxcshap.graph.formula import Op
from onnxcshap.graph.index import PAD, Index
from onnxcshap.graph.node import Axes, Combine, Node
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Place

# A kernel's arguments are int64: the header, then the fields of each access.
HEADER = ("rows", "length", "references", "targets")
FIELDS = ("slot", "offset", "step", "by_sample", "by_reference", "by_target", "table", "terms")

_LONGEST_ROW = 2048  # so that threads can share a large kernel
_TABLE_COST = 12  # of a vector read through a table, in plain reads


@dataclass(frozen=True)
class Access:
    place: Place
    index: Index | None = None
    combine: Combine | None = None  # over the index's `terms` rows
    terms: int = 1


class Instruction(NamedTuple):
    """`load` and `store` use access number `access`; the rest are elementwise or `literal`."""

    op: Op | Literal["load", "store"]
    operands: tuple[int, ...] = ()
    number: float = 0
    access: int = 0


class Pattern(NamedTuple):
    mode: str  # "direct", "run", "same" or "each"
    padded: bool
    combine: Combine | None
    # The first access with the same buffer, index and row size: they share address arithmetic.
    same_buffer: int
    same_index: int
    same_stride: int
    is_cold: bool  # it reads the caller's records, which no cache is likely to hold


@dataclass(frozen=True)
class Code:
    """All that a kernel's source depends on. Targets share the instructions before `shared`."""

    instructions: tuple[Instruction, ...]
    shared: int
    patterns: tuple[Pattern, ...]
    whole_vectors: bool
    # Whether the targets' part may use multiply-adds. Elsewhere, equal values must round alike.
    contracts: bool

    @property
    def stores(self) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.op == "store"]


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


def _instructions(
    formula: Sequence[Node], loads: Sequence[Node], stores: Sequence[Node]
) -> tuple[tuple[Instruction, ...], int]:
    """The instructions, and how many of them the targets share.

    They keep the order in which the formula was written, with each store as early as can be.
    """
    instructions: list[Instruction] = []
    numbers: dict[Node, int] = {}
    load_numbers = {node: i for i, node in enumerate(loads)}
    store_numbers = defaultdict(list)
    for i, node in enumerate(stores, len(loads)):
        store_numbers[node].append(i)

    def add(node: Node) -> None:
        numbers[node] = len(instructions)
        instructions.append(
            Instruction("load", access=load_numbers[node])
            if node in load_numbers
            else Instruction(
                node.op,
                tuple(numbers[arg] for arg in node.args),
                node.attr_as(float) if node.attr else 0,
            )
        )

    def store(node: Node) -> None:
        for access in store_numbers.pop(node, ()):
            instructions.append(Instruction("store", (numbers[node],), access=access))

    for node in formula:
        if not node.axes & Axes.TARGET:
            add(node)
    shared = len(instructions)
    for node in formula:
        if node.axes & Axes.TARGET:
            add(node)
        store(node)
    return tuple(instructions), shared


def _sharing_tables(accesses: Sequence[Access]) -> list[Access]:
    """Indexes that differ by a constant, as a window's positions do, become one and an offset."""
    shapes: dict[Index, tuple[object, int]] = {}
    for index in {access.index for access in accesses if access.index}:
        present = index.starts >= 0
        lowest = int(index.starts[present].min(initial=index.starts.max()))
        relative = np.where(present, index.starts - lowest, PAD)
        shapes[index] = (index.size, index.step, relative.tobytes()), lowest
    lowest_last = sorted(shapes, key=lambda index: -shapes[index][1])
    bases = {shapes[index][0]: index for index in lowest_last}

    def shifted(access: Access) -> Access:
        if access.index is None:
            return access
        shape, lowest = shapes[access.index]
        offset = access.place.offset + lowest - shapes[bases[shape]][1]
        return replace(access, place=replace(access.place, offset=offset), index=bases[shape])

    return list(map(shifted, accesses))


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
        self.accesses = _sharing_tables([*loads.values(), *[access for _, access in stores]])
        self.length = _row_length(size, self.accesses, len(formula), lanes)
        instructions, shared = _instructions(formula, list(loads), [node for node, _ in stores])
        patterns = tuple(self._patterns())
        whole_vectors, contracts = self.length % lanes == 0, bool(self.axes & Axes.TARGET)
        self.code = Code(instructions, shared, patterns, whole_vectors, contracts)

    def _patterns(self) -> Iterator[Pattern]:
        first: dict[object, int] = {}
        for number, access in enumerate(self.accesses):
            index, buffer = access.index, access.place.buffer
            stride = buffer.size if buffer.axes & Axes.TARGET else 0
            keys = (buffer, access.place.step), index, stride
            same_buffer, same_index, same_stride = (first.setdefault(key, number) for key in keys)
            mode = "direct"
            if index:
                mode = "each" if index.run % self.length else "run" if index.step else "same"
            padded = bool(index and index.padded)
            is_cold = buffer.slot >= FIRST_OPEN and bool(self.axes & Axes.TARGET) and not stride
            yield Pattern(
                mode, padded, access.combine, same_buffer, same_index, same_stride, is_cold
            )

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
