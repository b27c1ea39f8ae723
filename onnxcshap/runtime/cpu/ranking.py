"""A `Ranked` routine as a kernel. Each lane takes one list, and a network sorts them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.graph.formula import Op, where
from onnxcshap.graph.ranking import Ranked
from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.compiler import Compiler
from onnxcshap.runtime.cpu.operands import FIELDS, operand_arguments, operand_pointers
from onnxcshap.runtime.cpu.vectors import Vector
from onnxcshap.runtime.device import Launch, Operand
from onnxcshap.runtime.planning.memory import Counts

LONGEST = 2**24  # places are counted in the kernel's own number type


class _Entry(NamedTuple):
    key: Vector
    place: Vector

    def beats(self, other: _Entry) -> Vector:
        return (other.key < self.key) | (self.key.equals(other.key) & (self.place < other.place))

    def unless(self, condition: Vector, other: _Entry) -> _Entry:
        return _Entry(*[where(condition, b, a) for a, b in zip(self, other, strict=True)])


class _Running:
    """A `Sweep` in the loop that comes next. Its totals are on the stack."""

    def __init__(self, asm: Assembler) -> None:
        self.asm, self.start = asm, len(asm.lines)
        asm.lines.append("")

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return where(condition, chosen, otherwise)

    def _before(self, op: Op, value: Vector, initial: float) -> Vector:
        asm, total = self.asm, f"%{self.asm.name()}"
        asm.lines[0] += f"\n{total} = alloca {asm.vector}"
        asm.lines[self.start] += f"store {asm.vector} {asm.number(initial)}, ptr {total}\n"
        before = Vector(asm, asm.load(total))
        asm.store(before.apply(op, value).name, total)
        return before

    def sum_before(self, value: Vector) -> Vector:
        return self._before("add", value, 0)

    def product_before(self, value: Vector) -> Vector:
        return self._before("mul", value, 1)


class _Lists:
    """A vector of lists, and the workspace in which their entries are ranked."""

    def __init__(self, asm: Assembler, routine: Ranked, first: str, sizes: Sequence[str]) -> None:
        self.asm, self.routine, (self.lists, self.length) = asm, routine, sizes
        self.present = asm.first_lanes(asm.int("sub", self.lists, first))
        self.nothing = _Entry(self._number(-math.inf), self._number(math.inf))

    def _number(self, value: float) -> Vector:
        return Vector(self.asm, self.asm.number(value))

    def _spread(self, integer: str) -> Vector:
        asm = self.asm
        return Vector(asm, asm.splat(asm.scalar, asm.let(f"sitofp i64 {integer} to {asm.scalar}")))

    def _in_row(self, array: str, row: str) -> str:
        return self.asm.offset(self.asm.scalar, array, self.asm.int("mul", row, self.lists))

    def _each_lane(self, array: str, rows: Vector, stride: object) -> str:
        """A pointer for each lane, into its own row."""
        asm = self.asm
        row = asm.once(f"fptosi {asm.vector} {rows.name} to {asm.integers}")
        row = asm.once(f"freeze {asm.integers} {row}")
        across = asm.splat("i32", asm.once(f"trunc i64 {stride} to i32"))
        start = asm.once(f"mul {asm.integers} {row}, {across}")
        offsets = asm.once(f"add {asm.integers} {start}, {asm.lane_numbers}")
        return asm.let(f"getelementptr {asm.scalar}, ptr {array}, {asm.integers} {offsets}")

    def _slot(self, ranking: str, row: str, field: int) -> str:
        return self.asm.offset(
            self.asm.vector, ranking, self.asm.int("add", self.asm.int("mul", row, 2), field)
        )

    def _ranked(self, ranking: str, row: str) -> _Entry:
        return _Entry(
            *[Vector(self.asm, self.asm.load(self._slot(ranking, row, i))) for i in (0, 1)]
        )

    def _rank(self, ranking: str, row: str, entry: _Entry) -> None:
        for field, value in enumerate(entry):
            self.asm.store(value.name, self._slot(ranking, row, field))

    def _given(self, keys: str, row: str) -> _Entry:
        key = self.asm.load(self._in_row(keys, row), self.present)
        return _Entry(Vector(self.asm, key), self._spread(row))

    def second_floor(self, keys: str, labels: str) -> _Entry:
        asm = self.asm
        with asm.loop(0, self.length, 1, [value.name for value in self.nothing] * 2) as row:
            values = [Vector(asm, name) for name in row.values]
            first, second = _Entry(*values[:2]), _Entry(*values[2:])
            label = Vector(asm, asm.load(self._in_row(labels, row.counter), self.present))
            entry = self.nothing.unless(
                self.routine.is_floor(label), self._given(keys, row.counter)
            )
            is_best = entry.beats(first)
            second = second.unless(entry.beats(second), entry).unless(is_best, first)
            row.values = [value.name for value in (*first.unless(is_best, entry), *second)]
        return _Entry(*[Vector(asm, name) for name in row.values[2:]])

    def collect(self, keys: str, floor: _Entry, ranking: str) -> str:
        """Lists what is not below the floor. Returns the longest count; a blank row follows."""
        asm = self.asm
        with asm.loop(0, self.length, 1, ["zeroinitializer"]) as row:
            count, entry = Vector(asm, row.values[0]), self._given(keys, row.counter)
            stays = ~floor.beats(entry) & Vector(asm, self.present, is_mask=True)
            with asm.only_if(asm.any_lane(stays.mask)):
                for field, value in enumerate(entry):
                    start = asm.offset(asm.vector, ranking, field)
                    asm.scatter(
                        value.name, self._each_lane(start, count, 2 * asm.lanes), stays.mask
                    )
            row.values = [where(stays, count + 1, count).name]
        count = Vector(asm, row.values[0])
        most = asm.call(
            asm.scalar, f"llvm.vector.reduce.fmax.{asm.suffix}", (asm.vector, count.name)
        )
        rows = asm.let(f"fptosi {asm.scalar} {most} to i64")
        with asm.loop(0, asm.int("add", rows, 1)) as row:
            is_used = self._spread(row.counter) < count
            entry = self.nothing.unless(is_used, self._ranked(ranking, row.counter))
            self._rank(ranking, row.counter, entry)
        return rows

    def sort(self, ranking: str, rows: str) -> None:
        """Batcher's bitonic network, in the form whose comparisons all point one way."""
        asm = self.asm
        highest = asm.int("or", asm.int("sub", rows, 1), 1)
        levels = asm.int("sub", 64, asm.call("i64", "llvm.ctlz.i64", ("i64", highest), ("i1", 0)))
        with asm.loop(0, levels) as level, asm.loop(0, asm.int("add", level.counter, 1)) as step:
            gap = asm.int("shl", 1, asm.int("sub", level.counter, step.counter))
            twice = asm.int("add", gap, gap)
            is_first = asm.int("icmp eq", step.counter, 0)
            flip = asm.select(is_first, "i64", asm.int("sub", twice, 1), gap)
            with asm.loop(0, rows, twice) as run:
                end = asm.smaller(asm.int("add", run.counter, gap), rows)
                with asm.loop(run.counter, end) as row:
                    other = asm.smaller(asm.int("xor", row.counter, flip), rows)
                    upper, lower = self._ranked(ranking, row.counter), self._ranked(ranking, other)
                    swaps = lower.beats(upper)
                    self._rank(ranking, row.counter, upper.unless(swaps, lower))
                    self._rank(ranking, other, lower.unless(swaps, upper))

    def _fetched(self, ranking: str, row: str, arrays: Sequence[str]) -> list[Vector]:
        """The arrays' values at this rank, and 0 in lanes whose list has ended."""
        asm, place = self.asm, self._ranked(ranking, row).place
        mask = (place < math.inf).mask
        pointers = (self._each_lane(array, place, self.lists) for array in arrays)
        return [Vector(asm, asm.gather(each, mask)) for each in pointers]

    def sweep(
        self, ranking: str, rows: str, labels: str, columns: Sequence[str], result: str
    ) -> None:
        asm, routine = self.asm, self.routine
        kept = self._slot(ranking, asm.int("add", self.length, 1), 0)

        def passed_at(row: str) -> list[str]:
            start = asm.offset(f"[{routine.passed} x {asm.vector}]", kept, row)
            return [asm.offset(asm.vector, start, i) for i in range(routine.passed)]

        running = _Running(asm)
        with asm.loop(0, rows) as down:
            (label,) = self._fetched(ranking, down.counter, [labels])
            asm.store(label.name, self._slot(ranking, down.counter, 0))  # the key is done with
            values = routine.downwards(running, label)
            for value, pointer in zip(values, passed_at(down.counter), strict=True):
                asm.store(value.name, pointer)
        with asm.loop(0, asm.int("mul", self.length, routine.results)) as every:
            asm.store("zeroinitializer", self._in_row(result, every.counter), self.present)
        running = _Running(asm)
        with asm.loop(1, asm.int("add", rows, 1)) as up:
            row = asm.int("sub", rows, up.counter)
            label, place = self._ranked(ranking, row)
            passed = [Vector(asm, asm.load(pointer)) for pointer in passed_at(row)]
            found = routine.upwards(running, label, passed, self._fetched(ranking, row, columns))
            for i, value in enumerate(found):
                start = self._in_row(result, asm.int("mul", self.length, i))
                pointers = self._each_lane(start, place, self.lists)
                asm.scatter(value.name, pointers, (place < math.inf).mask)


def _source(routine: Ranked, dtype: np.dtype[Any], lanes: int) -> str:
    """A unit of work is one vector of lists."""
    asm, operands = Assembler(dtype, lanes), routine.columns + 4
    *counts, lists, length = (asm.argument(operands * FIELDS + i) for i in range(5))
    with asm.loop("%begin", "%end") as unit:
        place = asm.digits(unit.counter, counts)
        keys, labels, *columns, ranking, result = operand_pointers(asm, operands, place)
        some = _Lists(asm, routine, asm.int("mul", place[-1], lanes), (lists, length))
        rows = some.collect(keys, some.second_floor(keys, labels), ranking)
        some.sort(ranking, rows)
        some.sweep(ranking, rows, labels, columns, result)
    return asm.source()


class CompiledRanking:
    def __init__(self, routine: Ranked, dtype: np.dtype[Any], compiler: Compiler) -> None:
        self.routine, self.lanes = routine, compiler.processor.registers(dtype).lanes
        self.function = compiler.address(_source(routine, dtype, self.lanes))

    def __call__(self, operands: Sequence[Operand], counts: Counts) -> Launch:
        routine, lanes = self.routine, self.lanes
        steps = [lanes] * len(operands)
        steps[-2] *= (routine.length + 1) * (2 + routine.passed)
        vectors = -(-routine.lists // lanes)
        arguments = operand_arguments(operands, steps)
        arguments += [*counts.shape[1:], vectors, routine.lists, routine.length]
        work = 64 * routine.size * counts.total
        return Launch(self.function, np.array(arguments, np.int64), counts.total * vectors, 1, work)
