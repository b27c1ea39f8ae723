"""Prints a fused kernel as LLVM IR. A unit of work is one row of one sample-reference pair."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.vectors import Vector
from onnxcshap.runtime.planning.kernels import HEADER, Code, Instruction, argument_position

_LARGE_RECORD, _NEARBY = 2**19, 2**13  # bytes


@dataclass
class _Cursor:
    """One vector's place in a kernel."""

    asm: Assembler
    code: Code
    starts: dict[int, str]  # of each buffer, for this sample and reference
    ahead: dict[int, str]  # in bytes, how far to prefetch in each cold buffer
    rows: str
    length: str
    row: str
    column: str
    mask: str | None
    target: str | None = None

    def _field(self, access: int, field: str, kind: str = "i64") -> str:
        return self.asm.argument(argument_position(access, field), kind)

    def _pointer(self, access: int, element: object) -> str:
        asm, pattern = self.asm, self.code.patterns[access]
        if self.target:
            stride = asm.int(
                "udiv", self._field(pattern.same_stride, "by_target"), asm.dtype.itemsize
            )
            element = asm.int("add", asm.int("mul", self.target, stride), element)
        shared = asm.offset(asm.scalar, self.starts[pattern.same_buffer], element)
        return asm.offset("i8", shared, self._field(access, "offset"))

    def _address(self, access: int, row: str) -> tuple[str, str | None]:
        """A pointer (or, through a table, a vector of them) and the lanes that may use it."""
        asm, pattern = self.asm, self.code.patterns[access]
        element = asm.int("add", asm.int("mul", row, self.length), self.column)
        if pattern.mode == "direct":
            return self._pointer(access, element), self.mask
        table = self._field(pattern.same_index, "table", "ptr")
        if pattern.mode == "each":
            args = (
                ("ptr", asm.offset("i32", table, element)),
                ("i32", 4),
                (asm.mask, self.mask or "splat (i1 1)"),
                (asm.integers, "splat (i32 -1)"),
            )
            entries = asm.call(asm.integers, f"llvm.masked.load.v{asm.lanes}i32.p0", *args)
            start = self._pointer(access, 0)
            pointers = asm.let(f"getelementptr {asm.scalar}, ptr {start}, {asm.integers} {entries}")
            return pointers, asm.let(f"icmp sge {asm.integers} {entries}, zeroinitializer")
        entry, mask = asm.once(f"sext i32 {asm.read('i32', table, row)} to i64"), self.mask
        if pattern.padded:
            present = asm.int("icmp sge", entry, 0)
            mask = asm.once(f"and {asm.mask} {asm.splat('i1', present)}, {mask or 'splat (i1 1)'}")
            # Masked lanes that point outside mapped memory are harmless, but very slow.
            entry = asm.select(present, "i64", entry, 0)
        if pattern.mode == "run":
            entry = asm.int("add", entry, self.column)
        return self._pointer(access, entry), mask

    def _read(self, access: int, row: str, fill: str) -> str:
        asm, pattern = self.asm, self.code.patterns[access]
        pointer, mask = self._address(access, row)
        if pattern.mode == "each":
            assert mask
            return asm.gather(pointer, mask, fill)
        if pattern.mode != "same":
            if pattern.is_cold:
                asm.prefetch(asm.offset("i8", pointer, self.ahead[pattern.same_buffer]))
            return asm.load(pointer, mask, fill)
        value = asm.splat(asm.scalar, asm.read(asm.scalar, pointer, 0))
        return asm.select(mask, asm.vector, value, fill) if mask else value

    def _load(self, access: int) -> str:
        asm, pattern = self.asm, self.code.patterns[access]
        fill = asm.number(-math.inf if pattern.combine == "max" else 0)
        if not pattern.combine:
            return self._read(access, self.row, fill)
        end = asm.int("mul", self._field(access, "terms"), self.rows)
        with asm.loop(self.row, end, self.rows, [fill]) as term:
            value = Vector(asm, self._read(access, term.counter, fill))
            term.values = [Vector(asm, term.values[0]).apply(pattern.combine, value).name]
        return term.values[0]

    def _store(self, access: int, value: str) -> None:
        asm, pattern = self.asm, self.code.patterns[access]
        pointer, mask = self._address(access, self.row)
        if pattern.mode == "each":
            assert mask
            asm.scatter(value, pointer, mask)
        else:
            asm.store(value, pointer, mask)

    def run(self, instruction: Instruction, values: Sequence[Vector]) -> Vector:
        operands = [values[i] for i in instruction.operands]
        if instruction.op == "literal":
            return Vector(self.asm, self.asm.number(instruction.number))
        if instruction.op == "load":
            return Vector(self.asm, self._load(instruction.access))
        if instruction.op == "store":
            self._store(instruction.access, operands[0].numbers)
            return operands[0]
        return operands[0].apply(instruction.op, *operands[1:])


def _start(asm: Assembler, access: int, pair: str, references: str) -> str:
    pointer = asm.operand(argument_position(access, "slot"), with_offset=False)
    for field, op in (("by_sample", "udiv"), ("by_reference", "urem")):
        stride = asm.argument(argument_position(access, field))
        pointer = asm.offset("i8", pointer, asm.int("mul", asm.int(op, pair, references), stride))
    return pointer


def _ahead(asm: Assembler, access: int, references: str) -> str:
    """The same place in the next record, unless a cache could not keep it that long."""
    by_sample, by_reference = (
        asm.argument(argument_position(access, field)) for field in ("by_sample", "by_reference")
    )
    stride = asm.select(asm.int("icmp sgt", references, 1), "i64", by_reference, by_sample)
    return asm.select(asm.int("icmp sgt", stride, _LARGE_RECORD), "i64", _NEARBY, stride)


def fused_source(code: Code, dtype: np.dtype[Any], lanes: int) -> str:
    asm = Assembler(dtype, lanes)
    rows, length, references, targets = (asm.argument(i) for i in range(len(HEADER)))
    last_pair = asm.int("udiv", asm.int("sub", "%end", 1), rows)
    with asm.loop(asm.int("udiv", "%begin", rows), asm.int("add", last_pair, 1)) as pair:
        buffers = sorted({pattern.same_buffer for pattern in code.patterns})
        starts = {access: _start(asm, access, pair.counter, references) for access in buffers}
        ahead = {access: _ahead(asm, access, references) for access in buffers}
        before = asm.int("mul", pair.counter, rows)
        first_row = asm.int("sub", 0, asm.smaller(asm.int("sub", before, "%begin"), 0))
        end_row = asm.smaller(asm.int("sub", "%end", before), rows)
        with asm.loop(first_row, end_row) as row, asm.loop(0, length, lanes) as column:
            left = asm.int("sub", length, column.counter)
            mask = None if code.whole_vectors else asm.first_lanes(left)
            cursor = _Cursor(
                asm, code, starts, ahead, rows, length, row.counter, column.counter, mask
            )
            values: list[Vector] = []
            for instruction in code.instructions[: code.shared]:
                values.append(cursor.run(instruction, values))
            with asm.loop(0, targets) as target:
                cursor.target, asm.contracts = target.counter, code.contracts
                for instruction in code.instructions[code.shared :]:
                    values.append(cursor.run(instruction, values))
    return asm.source()
