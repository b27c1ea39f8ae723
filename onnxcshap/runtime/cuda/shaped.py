"""Prints a fused kernel for one shape, with its sizes and strides as constants.

A thread takes an item: a few consecutive elements, its lanes, of one sample-reference pair. All
addresses in one place then differ by constants, and neighbouring ones are read as one vector.
The counts stay parameters, so one compilation serves every call. Results are those of the general
kernel, to the last bit.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.graph.digits import Digit, Digits, cut, is_gap, length_of, written_out
from onnxcshap.graph.node import Axes
from onnxcshap.runtime.cuda.source import (
    FUSED_THREADS,
    NAME,
    VECTOR_BYTES,
    arithmetic,
    combined,
    real_type,
    unread,
)
from onnxcshap.runtime.planning.kernels import Instruction, Kernel
from onnxcshap.runtime.planning.memory import Counts, Place

MOST_THREADS = 2**31
_MOST_WORK, _MOST_ACCESSES = 320, 48  # of an item; more would take registers and compiling time
_MOST_PARAMETERS = 480  # every card takes 4,096 bytes of them
_UNROLLED = 16  # terms of a reduction
_PAIR = Axes.SAMPLE | Axes.REFERENCE
_COUNTS = ("count", "inverse", "shift", "shared", "targets")


class _Address(NamedTuple):
    """Up to a constant."""

    pointer: str
    offset: str
    condition: str  # that it is no padding, or ""
    alignment: int  # elements


_Cells = dict[_Address, dict[int, str]]  # the value at each constant from each address


def can_be_shaped(kernel: Kernel) -> bool:
    places = {access.place for access in kernel.accesses}
    tables = {digit for index in kernel.indexes for digit in index.digits if digit.table}
    fits = 2 * len(places) + len(tables) <= _MOST_PARAMETERS
    return fits and not any(place.buffer.axes & ~kernel.axes for place in places)


def count_words(items: int, counts: Counts, own_references: bool) -> list[int]:
    """The first parameters. A product and a shift divide any pair's number by the references."""
    shift = 31 + (counts.references - 1).bit_length()
    shared = 0 if own_references else counts.references
    threads = items * counts.samples * counts.references
    return [threads, -(-(2**shift) // counts.references), shift, shared, counts.targets]


def unrolling(terms: int) -> int:
    return terms if terms <= _UNROLLED else _UNROLLED // 2


def _lanes(kernel: Kernel) -> int:
    for lanes in (8, 4, 2):
        work, accesses = lanes * len(kernel.code.instructions), lanes * len(kernel.accesses)
        # Past a vector's length, more lanes only serve to spread a short formula's addressing.
        is_light = work <= (_MOST_WORK if lanes <= 4 else _MOST_WORK // 8)
        divides = kernel.size % lanes == 0 and all(cut(i.digits, lanes) for i in kernel.indexes)
        if is_light and accesses <= _MOST_ACCESSES and divides:
            return lanes
    return 1


def _as_stride(digit: Digit) -> tuple[int, int, range] | None:
    """The start, the stride and the entries that are no padding, as a window's taps have them."""
    if digit.table is None:
        return 0, digit.stride, range(digit.length)
    kept = digit.kept
    steps = np.unique(np.diff(digit.offsets[kept]))
    if len(steps) > 1 or kept[-1] - kept[0] >= len(kept):
        return None
    stride, first = int(steps.sum()), int(kept[0])
    return int(digit.offsets[first]) - stride * first, stride, range(first, first + len(kept))


class Shaped:
    """The parameters are `count_words`, a pointer for each of `places`, and one for each of
    `tables`. If some places move with a loop, their row sizes, its turn and its counter follow."""

    def __init__(self, kernel: Kernel, dtype: np.dtype[Any]) -> None:
        self._kernel, self._vector = kernel, VECTOR_BYTES // dtype.itemsize
        self.lanes = _lanes(kernel)
        self.items = kernel.size // self.lanes
        self.places = list(dict.fromkeys(access.place for access in kernel.accesses))
        self.moving = [place for place in self.places if place.step]
        self.tables: list[Digit] = []
        self._integers: dict[str, str] = {}  # the names of what depends on the item alone
        self.source = self._printed(dtype)
        del self._kernel

    def slack(self, place: Place) -> int:
        """The elements by which a place's pointer lies before it, so that it is aligned."""
        return place.offset % self._vector

    def _named(self, expression: str) -> str:
        if "term" in expression:
            return f"({expression})"
        return self._integers.setdefault(expression, f"i{len(self._integers)}")

    def _offsets(self, digits: Digits, position: str) -> tuple[int, list[str], list[str], int]:
        """A constant, the terms to add to it, the conditions, and what divides all the terms."""
        constant, terms, conditions, divisor = 0, list[str](), list[str](), 0
        for i, digit in enumerate(digits):
            entry = f"{position} / {length_of(digits[i + 1 :])}u" + f" % {digit.length}u" * (i > 0)
            if strided := _as_stride(digit):
                start, stride, kept = strided
                constant, divisor = constant + start, math.gcd(divisor, stride)
                if stride:
                    terms.append(f"{self._named(entry)} * {stride}")
                if len(kept) < digit.length:
                    conditions.append(f"{self._named(entry)} - {kept.start}u < {len(kept)}u")
                continue
            if digit not in self.tables:
                self.tables.append(digit)
            terms.append(self._named(f"table{self.tables.index(digit)}[{self._named(entry)}]"))
            conditions += [f"{terms[-1]} >= 0"] * digit.padded
            divisor = math.gcd(divisor, int(np.gcd.reduce(digit.offsets[digit.kept])))
        return constant, terms, conditions, divisor

    def _pointer(self, place: Place, target: str) -> str:
        number, axes = self.places.index(place), place.buffer.axes
        rows: dict[int, str] = {Axes.SAMPLE: "sample", Axes.REFERENCE: "reference"}
        row = (rows | {self._kernel.axes & _PAIR: "pair", 0: "0u"})[axes & _PAIR]
        row = f"({row} * (unsigned)targets + {target})" if axes & Axes.TARGET else row
        if place.step:  # its size grows with a stream's length, which must not change the source
            return f"(place{number} + {row} * size{number} + turn * {place.step})"
        return f"(place{number} + {row} * {place.buffer.size * bool(axes)}ll)"

    def _cells(self, number: int, target: str) -> tuple[_Address, list[int | None]]:
        """An access's address, and each lane's constant from there. Padding has none."""
        access, index = self._kernel.accesses[number], self._kernel.indexes[number]
        outer, inner = cut(index.digits, self.lanes) or ((), ())
        if not access.combine:
            parts = [(outer, "item")]
        elif apart := cut(outer, self.items):
            parts = [(apart[1], "item"), (apart[0], "term")]
        else:
            parts = [(outer, f"(term * {self.items}u + item)")]
        constants, terms, conditions, divisors = zip(
            *[self._offsets(*part) for part in parts], strict=True
        )
        place, buffer = access.place, access.place.buffer
        address = _Address(
            self._pointer(place, target),
            self._named(" + ".join(sum(terms, [])) or "0"),
            " && ".join(sum(conditions, [])),
            math.gcd(self._vector, *divisors, place.step, buffer.size * bool(buffer.axes)),
        )
        lanes = written_out(inner, index.start + sum(constants) + self.slack(place))
        return address, [None if is_gap(at) else int(at) for at in lanes]

    def _vectors(self, cells: _Cells) -> Iterator[tuple[str, str, list[str]]]:
        """For the longest aligned runs: the guard, the memory, and the values."""
        for address, values in cells.items():
            guard, left = f"if ({address.condition}) " * bool(address.condition), dict(values)
            while left:
                first, width = min(left), address.alignment
                while first % width or any(first + i not in left for i in range(width)):
                    width //= 2
                memory = f"*(Run<{width}>*)({address.pointer} + {address.offset} + {first})"
                yield guard, memory, [left.pop(first + i) for i in range(width)]

    def _reads(self, cells: _Cells, blank: str) -> Iterator[str]:
        for guard, memory, names in self._vectors(cells):
            run, blanks = f"{names[0]}_run", ", ".join([blank] * len(names))
            yield f"Run<{len(names)}> {run} = {{{{{blanks}}}}}; {guard}{run} = {memory};"
            yield from (f"const real {name} = {run}.at[{i}];" for i, name in enumerate(names))

    def _read(self, cells: _Cells, number: int, name: str, target: str) -> Iterator[str | None]:
        """Adds an access to the cells, and gives each lane's value."""
        address, lanes = self._cells(number, target)
        for lane, at in enumerate(lanes):
            yield None if at is None else cells[address].setdefault(at, f"{name}_{lane}_read")

    def _reduction(self, instruction: Instruction, name: str, target: str) -> Iterator[str]:
        access, cells = self._kernel.accesses[instruction.access], defaultdict[_Address, Any](dict)
        assert access.combine
        values = list(self._read(cells, instruction.access, name, target))
        yield from (f"real {name}_{i} = {unread(access.combine)};" for i in range(self.lanes))
        yield f"#pragma unroll {unrolling(access.terms)}"
        yield f"for (unsigned term = 0; term < {access.terms}u; ++term) {{"
        yield from self._reads(cells, unread(access.combine))
        for lane, value in enumerate(values):
            total = f"{name}_{lane}"
            yield f"{total} = {combined(access.combine, total, value)};" if value else ""
        yield "}"

    def _statements(self, numbers: Sequence[int], target: str) -> Iterator[str]:
        """All loads come first and all stores last, so that no load waits for another."""
        loads: _Cells = defaultdict(dict)
        stores: _Cells = defaultdict(dict)
        lines, lanes = list[str](), range(self.lanes)
        for number in numbers:
            instruction, name = self._kernel.code.instructions[number], f"v{number}"
            if instruction.op == "store":
                address, places = self._cells(instruction.access, target)
                value = f"v{instruction.operands[0]}"
                stores[address] |= {
                    at: f"{value}_{i}" for i, at in enumerate(places) if at is not None
                }
                continue
            if instruction.op != "load":
                values = [arithmetic(instruction, f"_{lane}") for lane in lanes]
            elif self._kernel.accesses[instruction.access].combine:
                lines += self._reduction(instruction, name, target)
                continue
            else:
                values = [v or "0" for v in self._read(loads, instruction.access, name, target)]
            lines += [f"const real {name}_{lane} = {values[lane]};" for lane in lanes]
        yield from self._reads(loads, "0")
        yield from lines
        for guard, memory, values in self._vectors(stores):
            yield f"{guard}{memory} = Run<{len(values)}>{{{{{', '.join(values)}}}}};"

    def _printed(self, dtype: np.dtype[Any]) -> str:
        code, numbers = self._kernel.code, range(len(self._kernel.code.instructions))
        if self._kernel.axes & Axes.TARGET:
            body = [
                *self._statements(numbers[: code.shared], "0u"),
                "unsigned target = 0;\n#pragma unroll 1\ndo {",
                *self._statements(numbers[code.shared :], "target"),
                "} while (++target < (unsigned)targets);",
            ]
        else:
            body = list(self._statements(numbers, "0u"))
        parameters = [
            *[f"long long {name}" for name in _COUNTS],
            *[f"real* place{i}" for i in range(len(self.places))],
            *[f"const int* __restrict__ table{i}" for i in range(len(self.tables))],
            *[f"long long size{self.places.index(place)}" for place in self.moving],
            *["long long turn, const long long* counter"] * bool(self.moving),
        ]
        lines = [
            real_type(dtype),
            "template <int N> struct alignas(N * sizeof(real)) Run { real at[N]; };",
            f'extern "C" __global__ void __launch_bounds__({FUSED_THREADS}) {NAME}(',
            ", ".join(parameters) + ") {",
            f"const unsigned thread = blockIdx.x * {FUSED_THREADS} + threadIdx.x;",
            "if (thread >= (unsigned)count) return;",
            *["if (counter) turn = *counter;"] * bool(self.moving),
            f"const unsigned pair = thread / {self.items}u, item = thread % {self.items}u;",
            "const unsigned sample = (unsigned long long)pair * (unsigned)inverse >> shift;",
            "const unsigned reference = pair - sample * (unsigned)shared;",
            *[f"const int {name} = {value};" for value, name in self._integers.items()],
            *body,
            "}",
        ]
        return "\n".join(lines)
