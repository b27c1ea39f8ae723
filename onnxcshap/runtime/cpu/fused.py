"""Prints a fused kernel as LLVM IR. A unit of work is one row of one sample-reference pair."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.vectors import Vector
from onnxcshap.runtime.kernels import HEADER, Code, Instruction, argument_position


@dataclass
class _Cursor:
    """One vector's place in a kernel."""

    asm: Assembler
    code: Code
    pointers: Sequence[str]  # each access's start, for this sample and reference
    rows: str
    length: str
    row: str
    column: str
    mask: str | None

    def _field(self, access: int, field: str, kind: str = "i64") -> str:
        return self.asm.argument(argument_position(access, field), kind)

    def _both(self, mask: str) -> str:
        return self.asm.let(f"and {self.asm.mask} {mask}, {self.mask}") if self.mask else mask

    def _address(self, access: int, start: str, row: str) -> tuple[str, str | None]:
        """A pointer (or, through a table, a vector of them) and the lanes that may use it."""
        asm, pattern = self.asm, self.code.patterns[access]
        element = asm.int("add", asm.int("mul", row, self.length), self.column)
        if pattern.mode == "direct":
            return asm.offset(asm.scalar, start, element), self.mask
        table = self._field(access, "table", "ptr")
        if pattern.mode == "each":
            live = self.mask or "splat (i1 1)"
            args = (
                ("ptr", asm.offset("i32", table, element)),
                ("i32", 4),
                (asm.mask, live),
                (asm.integers, "splat (i32 -1)"),
            )
            entries = asm.call(asm.integers, f"llvm.masked.load.v{asm.lanes}i32.p0", *args)
            pointers = asm.let(f"getelementptr {asm.scalar}, ptr {start}, {asm.integers} {entries}")
            return pointers, asm.let(f"icmp sge {asm.integers} {entries}, zeroinitializer")
        entry, mask = asm.let(f"sext i32 {asm.read('i32', table, row)} to i64"), self.mask
        if pattern.padded:
            present = asm.int("icmp sge", entry, 0)
            mask = self._both(asm.splat("i1", present))
            # Masked lanes that point outside mapped memory are harmless, but very slow.
            entry = asm.select(present, "i64", entry, 0)
        if pattern.mode == "run":
            entry = asm.int("add", entry, self.column)
        return asm.offset(asm.scalar, start, entry), mask

    def _read(self, access: int, start: str, row: str, fill: str) -> str:
        asm, pattern = self.asm, self.code.patterns[access]
        pointer, mask = self._address(access, start, row)
        if pattern.mode == "each":
            args = (
                (f"<{asm.lanes} x ptr>", pointer),
                ("i32", 4),
                (asm.mask, mask),
                (asm.vector, fill),
            )
            return asm.call(asm.vector, f"llvm.masked.gather.{asm.suffix}.v{asm.lanes}p0", *args)
        if pattern.mode != "same":
            return asm.load(pointer, mask, fill)
        value = asm.splat(asm.scalar, asm.read(asm.scalar, pointer, 0))
        return asm.select(mask, asm.vector, value, fill) if mask else value

    def load(self, access: int, start: str) -> str:
        asm, pattern = self.asm, self.code.patterns[access]
        fill = asm.number(-math.inf if pattern.combine == "max" else 0)
        if not pattern.combine:
            return self._read(access, start, self.row, fill)
        end = asm.int("mul", self._field(access, "terms"), self.rows)
        with asm.loop(self.row, end, self.rows, [fill]) as term:
            value = Vector(asm, self._read(access, start, term.counter, fill))
            term.values = [Vector(asm, term.values[0]).apply(pattern.combine, value).name]
        return term.values[0]

    def store(self, access: int, start: str, value: str) -> None:
        asm = self.asm
        pointer, mask = self._address(access, start, self.row)
        if self.code.patterns[access].mode == "each":
            args = (
                (asm.vector, value),
                (f"<{asm.lanes} x ptr>", pointer),
                ("i32", 4),
                (asm.mask, mask),
            )
            asm.call("void", f"llvm.masked.scatter.{asm.suffix}.v{asm.lanes}p0", *args)
        else:
            asm.store(value, pointer, mask)

    def run(self, instruction: Instruction, values: Sequence[Vector], target: str | None) -> Vector:
        asm, operands = self.asm, [values[i] for i in instruction.operands]
        if instruction.op == "literal":
            return Vector(asm, asm.number(instruction.number))
        if instruction.op not in ("load", "store"):
            return operands[0].apply(instruction.op, *operands[1:])
        start = self.pointers[instruction.access]
        if target is not None:
            start = asm.offset(
                "i8", start, asm.int("mul", target, self._field(instruction.access, "by_target"))
            )
        if instruction.op == "load":
            return Vector(asm, self.load(instruction.access, start))
        self.store(instruction.access, start, operands[0].numbers)
        return operands[0]


def fused_source(code: Code, dtype: np.dtype[Any], lanes: int) -> str:
    asm = Assembler(dtype, lanes)
    rows, length, references, targets = (asm.argument(i) for i in range(len(HEADER)))
    pairs = (
        asm.int("udiv", "%begin", rows),
        asm.int("add", asm.int("udiv", asm.int("sub", "%end", 1), rows), 1),
    )
    with asm.loop(*pairs) as pair:
        batch = {
            "by_sample": asm.int("udiv", pair.counter, references),
            "by_reference": asm.int("urem", pair.counter, references),
        }
        pointers = []
        for access in range(len(code.patterns)):
            pointer = asm.operand(argument_position(access, "slot"))
            for field, count in batch.items():
                pointer = asm.offset(
                    "i8",
                    pointer,
                    asm.int("mul", count, asm.argument(argument_position(access, field))),
                )
            pointers.append(pointer)
        before = asm.int("mul", pair.counter, rows)
        first_row = asm.int("sub", 0, asm.smaller(asm.int("sub", before, "%begin"), 0))
        end_row = asm.smaller(asm.int("sub", "%end", before), rows)
        with asm.loop(first_row, end_row) as row, asm.loop(0, length, lanes) as column:
            mask = (
                None
                if code.whole_vectors
                else asm.first_lanes(asm.int("sub", length, column.counter))
            )
            cursor = _Cursor(asm, code, pointers, rows, length, row.counter, column.counter, mask)
            values: list[Vector] = []
            for instruction in code.instructions[: code.shared]:
                values.append(cursor.run(instruction, values, None))
            with asm.loop(0, targets) as target:
                for instruction in code.instructions[code.shared :]:
                    values.append(cursor.run(instruction, values, target.counter))
    return asm.source()
