"""One fused kernel, described so that any back end can print it.

Sizes and addresses are arguments, so layers of
the same form share their code, and no name from the model can reach it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnxcshap.graph.digits import Digits
from onnxcshap.graph.formula import Op
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Axes, Combine, Node
from onnxcshap.runtime.planning.loop_nest import LEVELS, PLANE, Leg, best_nest
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Place

# A kernel's arguments are int64: the header, then the fields of each access.
HEADER = ("planes", "rows", "length", "references", "targets")
# The stride or the table of each leg stands at its last level.
LEG_FIELDS = tuple(f"by_{level}" for level in LEVELS)
FIELDS = ("slot", "offset", "step", "by_sample", "by_reference", "by_target", "terms", *LEG_FIELDS)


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
    legs: tuple[Leg, ...]
    combine: Combine | None
    # The first access with the same buffer, index and row size: they share address arithmetic.
    same_buffer: int
    same_index: int
    same_stride: int
    is_cold: bool  # it reads the caller's records, which no cache is likely to hold

    @property
    def padded(self) -> bool:
        return any(leg.padded for leg in self.legs)


@dataclass(frozen=True)
class Code:
    """All that a kernel's source depends on. Targets share the instructions before `shared`."""

    instructions: tuple[Instruction, ...]
    shared: int
    patterns: tuple[Pattern, ...]
    whole_vectors: bool  # whether a row fills one. Its last vector then overlaps the one before.
    # Whether the targets' part may use multiply-adds. Elsewhere, equal values must round alike.
    contracts: bool

    @property
    def has_planes(self) -> bool:
        return any(PLANE in leg.levels for leg in self.patterns[0].legs)

    @property
    def stores(self) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.op == "store"]


def argument_position(access: int, field: str) -> int:
    return len(HEADER) + access * len(FIELDS) + FIELDS.index(field)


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
        self.indexes = [access.index or Index.counting(size) for access in self.accesses]
        pairs = zip(self.indexes, self.accesses, strict=True)
        shapes = tuple((index.digits, a.terms if a.combine else None) for index, a in pairs)
        self.nest = best_nest(size, shapes, len(formula), lanes)
        legs = {shape: self.nest.legs(*shape) for shape in set(shapes)}
        self.legs = [legs[shape] for shape in shapes]
        instructions, shared = _instructions(formula, list(loads), [node for node, _ in stores])
        patterns = tuple(self._patterns())
        whole_vectors, contracts = self.nest.length >= lanes, bool(self.axes & Axes.TARGET)
        self.code = Code(instructions, shared, patterns, whole_vectors, contracts)

    def _patterns(self) -> Iterator[Pattern]:
        first: dict[object, int] = {}
        for number, (access, legs) in enumerate(zip(self.accesses, self.legs, strict=True)):
            buffer = access.place.buffer
            stride = buffer.size if buffer.axes & Axes.TARGET else 0
            keys = (buffer, access.place.step), tuple(legs), stride
            same_buffer, same_index, same_stride = (first.setdefault(key, number) for key in keys)
            is_cold = buffer.slot >= FIRST_OPEN and bool(self.axes & Axes.TARGET) and not stride
            shape = tuple(leg for leg, _ in legs)
            yield Pattern(shape, access.combine, same_buffer, same_index, same_stride, is_cold)

    @property
    def tables(self) -> set[Digits]:
        return {digits for legs in self.legs for leg, digits in legs if leg.mode == "table"}

    @property
    def rows(self) -> int:
        """Of all planes."""
        return self.size // self.nest.length

    @property
    def work(self) -> int:
        """Roughly the arithmetic for one example."""
        return self.size * (len(self.code.instructions) + sum(4 * a.terms for a in self.accesses))

    @property
    def buffers(self) -> list[Buffer]:
        return [access.place.buffer for access in self.accesses]
