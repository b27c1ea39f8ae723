"""Prints a fused kernel as LLVM IR. A unit of work is one row of one sample-reference pair."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.vectors import Vector
from onnxcshap.runtime.planning.kernels import (
    HEADER,
    LEG_FIELDS,
    Code,
    Instruction,
    argument_position,
)
from onnxcshap.runtime.planning.loop_nest import COLUMN, TERM, Leg

_LARGE_RECORD, _NEARBY = 2**19, 2**13  # bytes
_ALL = "splat (i1 1)"


@dataclass
class _Cursor:
    """One vector's place in a kernel."""

    asm: Assembler
    code: Code
    starts: dict[int, str]  # of each buffer, for this sample and reference
    ahead: dict[int, str]  # in bytes, how far to prefetch in each cold buffer
    counts: Sequence[str]  # of each level's loop
    counters: list[str]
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

    def _position(self, leg: Leg) -> str:
        asm, position = self.asm, self.counters[leg.levels[0]]
        for level in leg.levels[1:]:
            position = asm.int("mul", position, self.counts[level])
            position = asm.int("add", position, self.counters[level])
        return position

    def _along_row(self, leg: Leg, argument: int) -> tuple[str, str | None]:
        """Each lane's own offset, and the lanes that have one."""
        asm, position = self.asm, self._position(leg)
        if leg.mode == "stride":
            first, stride = (
                asm.splat("i32", asm.once(f"trunc i64 {number} to i32"))
                for number in (position, asm.argument(argument))
            )
            columns = asm.once(f"add {asm.integers} {first}, {asm.lane_numbers}")
            return asm.once(f"mul {asm.integers} {columns}, {stride}"), self.mask
        args = (
            ("ptr", asm.offset("i32", asm.argument(argument, "ptr"), position)),
            ("i32", 4),
            (asm.mask, self.mask or _ALL),
            (asm.integers, "splat (i32 -1)"),
        )
        entries = asm.call(asm.integers, f"llvm.masked.load.v{asm.lanes}i32.p0", *args)
        if not leg.padded:
            return entries, self.mask
        return entries, asm.let(f"icmp sge {asm.integers} {entries}, zeroinitializer")

    def _address(self, access: int, otherwise: Callable[[], str]) -> tuple[str, str | None]:
        """A pointer, or a vector of them, and the lanes that may use it.

        Where masks are slow, a row of padding gets the pointer that `otherwise` gives.
        """
        asm, pattern = self.asm, self.code.patterns[access]
        arguments = [
            argument_position(pattern.same_index, LEG_FIELDS[leg.levels[-1]])
            for leg in pattern.legs
        ]
        (*outer, last), terms, checked = pattern.legs, [], []
        for leg, argument in zip(outer, arguments, strict=False):
            if leg.mode == "stride":
                terms.append(asm.int("mul", self._position(leg), asm.argument(argument)))
            else:
                entry = asm.read("i32", asm.argument(argument, "ptr"), self._position(leg))
                terms.append(asm.once(f"sext i32 {entry} to i64"))
                checked += terms[-1:] * leg.padded
        element, mask = reduce(partial(asm.int, "add"), terms or ["0"]), self.mask
        offsets = None
        if last.mode not in ("run", "same"):
            offsets, mask = self._along_row(last, arguments[-1])
        present = checked and asm.int("icmp sge", reduce(partial(asm.int, "or"), checked), 0)
        if present and last.mode == "run" and not mask and not asm.has_masks:
            pointer = self._pointer(access, asm.int("add", element, self.counters[COLUMN]))
            return asm.select(present, "ptr", pointer, otherwise()), None
        if present:
            mask = asm.once(f"and {asm.mask} {asm.splat('i1', present)}, {mask or _ALL}")
            # Masked lanes that point outside mapped memory are harmless, but very slow.
            element = asm.select(present, "i64", element, 0)
        if last.mode == "run":
            element = asm.int("add", element, self.counters[COLUMN])
        pointer = self._pointer(access, element)
        if offsets and mask:  # every lane may then be read, which needs no branches
            offsets = asm.select(mask, asm.integers, offsets, "zeroinitializer")
        if offsets:
            pointer = asm.let(
                f"getelementptr {asm.scalar}, ptr {pointer}, {asm.integers} {offsets}"
            )
        return pointer, mask

    def _read(self, access: int, fill: str) -> str:
        asm, pattern = self.asm, self.code.patterns[access]
        (pointer, mask), mode = (
            self._address(access, lambda: asm.on_stack(fill)),
            pattern.legs[-1].mode,
        )
        if mode not in ("run", "same"):
            value = asm.gather(pointer, _ALL)
        elif mode == "same":
            value = asm.splat(asm.scalar, asm.read(asm.scalar, pointer, 0))
        else:
            if pattern.is_cold:
                asm.prefetch(asm.offset("i8", pointer, self.ahead[pattern.same_buffer]))
            return asm.load(pointer, mask, fill)
        return asm.select(mask, asm.vector, value, fill) if mask else value

    def _load(self, access: int) -> str:
        asm, pattern = self.asm, self.code.patterns[access]
        fill = asm.number(-math.inf if pattern.combine == "max" else 0)
        if not pattern.combine:
            return self._read(access, fill)
        with asm.loop(0, self._field(access, "terms"), 1, [fill]) as term:
            self.counters[TERM] = term.counter
            value = Vector(asm, self._read(access, fill))
            term.values = [Vector(asm, term.values[0]).apply(pattern.combine, value).name]
        return term.values[0]

    def _store(self, access: int, value: str) -> None:
        asm, pattern = self.asm, self.code.patterns[access]
        pointer, mask = self._address(access, asm.on_stack)
        if pattern.legs[-1].mode == "run":
            asm.store(value, pointer, mask)
        elif mask and not asm.has_masks:
            asm.scatter(value, asm.or_spare(pointer, mask), _ALL)
        else:
            asm.scatter(value, pointer, mask or _ALL)

    def run_all(
        self, numbers: range, products: Mapping[int, Instruction], values: list[Vector]
    ) -> None:
        for number in numbers:
            instruction = self.code.instructions[number]
            if number in products:
                values.append(values[instruction.operands[0]])  # which nothing reads
            elif products.keys().isdisjoint(instruction.operands):
                values.append(self._run(instruction, values))
            else:
                values.append(_multiply_add(instruction, products, values))

    def _run(self, instruction: Instruction, values: Sequence[Vector]) -> Vector:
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


def _fusable_products(code: Code) -> dict[int, Instruction]:
    """For each sum, at most one product that nothing else reads. It is in the targets' part, or
    has a masked weight as a factor: nothing that the forward pass must round alike.

    Left to LLVM, this choice would make a draft round otherwise than the optimised kernel.
    """
    steps, found = code.instructions, {}
    readers = Counter(number for each in steps for number in each.operands)

    def is_masked(step: Instruction) -> bool:
        return step.op == "where" and steps[step.operands[2]] == Instruction("literal")

    for place, each in enumerate(steps if code.contracts else ()):
        for number in each.operands[::-1] if each.op in ("add", "sub") else ():
            product = steps[number]
            is_free = number >= code.shared or any(is_masked(steps[n]) for n in product.operands)
            is_near = (number < code.shared) == (place < code.shared)
            if product.op == "mul" and readers[number] == 1 and is_free and is_near:
                found[number] = product
                break
    return found


def _multiply_add(
    total: Instruction, products: Mapping[int, Instruction], values: Sequence[Vector]
) -> Vector:
    is_last = total.operands[1] in products
    a, b = (values[number] for number in products[total.operands[is_last]].operands)
    other = values[total.operands[not is_last]]
    if total.op == "sub":
        a, other = (-a, other) if is_last else (a, -other)
    return a.apply("fma", b, other)


@lru_cache(512)
def fused_source(code: Code, dtype: np.dtype[Any], lanes: int) -> str:
    asm = Assembler(dtype, lanes)
    planes, rows, length, references, targets = (asm.argument(i) for i in range(len(HEADER)))
    products = _fusable_products(code)
    last_vector = asm.int("sub", length, lanes)
    mask = None if code.whole_vectors else asm.first_lanes(length)
    last = asm.int("udiv", asm.int("sub", "%end", 1), rows)
    with asm.loop(asm.int("udiv", "%begin", rows), asm.int("add", last, 1)) as outer:
        pair, plane = (
            asm.digits(outer.counter, [planes]) if code.has_planes else (outer.counter, "0")
        )
        buffers = sorted({pattern.same_buffer for pattern in code.patterns})
        starts = {access: _start(asm, access, pair, references) for access in buffers}
        cold = [access for access in buffers if code.patterns[access].is_cold]
        ahead = {access: _ahead(asm, access, references) for access in cold}
        before = asm.int("mul", outer.counter, rows)
        first_row = asm.int("sub", 0, asm.smaller(asm.int("sub", before, "%begin"), 0))
        end_row = asm.smaller(asm.int("sub", "%end", before), rows)
        with asm.loop(first_row, end_row) as row, asm.loop(0, length, lanes) as column:
            first = asm.smaller(column.counter, last_vector) if code.whole_vectors else "0"
            counters = ["", plane, row.counter, first]
            cursor = _Cursor(asm, code, starts, ahead, ["", planes, rows, length], counters, mask)
            values: list[Vector] = []
            cursor.run_all(range(code.shared), products, values)
            with asm.loop(0, targets) as target:
                cursor.target = target.counter
                cursor.run_all(range(code.shared, len(code.instructions)), products, values)
    return asm.source()
