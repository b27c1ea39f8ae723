"""Elementwise operations on vector registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxcshap.graph.formula import Formula, Op, where
from onnxcshap.runtime.cpu.approximations import FLOAT32
from onnxcshap.runtime.cpu.assembler import Assembler

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_COMPARISONS = {"less": "olt", "less_equal": "ole", "equal": "oeq"}
_INTRINSICS = {"abs": "fabs", "fma": "fmuladd"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")
}


class Vector(Formula):
    """A register of numbers, or of truth values, which stay a mask until used as numbers."""

    def __init__(self, asm: Assembler, name: str, is_mask: bool = False) -> None:
        self.asm, self.name, self.is_mask = asm, name, is_mask

    @property
    def numbers(self) -> str:
        asm = self.asm
        if not self.is_mask:
            return self.name
        return asm.select(self.name, asm.vector, asm.number(1), "zeroinitializer")

    @property
    def mask(self) -> str:
        return (
            self.name
            if self.is_mask
            else self.asm.let(f"fcmp une {self.asm.vector} {self.name}, zeroinitializer")
        )

    @classmethod
    def elementwise(cls, op: Op, operands: Sequence[Vector | float]) -> Any:
        asm = next(a.asm for a in operands if isinstance(a, Vector))
        args = [a if isinstance(a, Vector) else Vector(asm, asm.number(a)) for a in operands]
        a, b = args[0], args[-1]
        if op in ("and", "or", "not"):
            logic = (
                f"xor {asm.mask} {a.mask}, splat (i1 1)"
                if op == "not"
                else f"{op} {asm.mask} {a.mask}, {b.mask}"
            )
            return Vector(asm, asm.let(logic), True)
        if op in _COMPARISONS:
            return Vector(
                asm, asm.let(f"fcmp {_COMPARISONS[op]} {asm.vector} {a.numbers}, {b.numbers}"), True
            )
        if op in ("max", "min"):
            return where(a < b if op == "max" else b < a, b, a)
        if op in FLOAT32 and asm.scalar == "float":
            return FLOAT32[op](*args)
        if op == "where":
            return Vector(asm, asm.select(a.mask, asm.vector, args[1].numbers, b.numbers))
        return Vector(asm, _numeric(asm, op, [arg.numbers for arg in args]))


def _numeric(asm: Assembler, op: Op, args: Sequence[str]) -> str:
    vector, integers = asm.vector, asm.integers
    if op in _ARITHMETIC:
        return asm.let(f"{_ARITHMETIC[op]} {vector} {args[0]}, {args[1]}")
    if op in _INTRINSICS:
        return asm.call(
            vector, f"llvm.{_INTRINSICS[op]}.{asm.suffix}", *[(vector, a) for a in args]
        )
    if op == "neg":
        return asm.let(f"fneg {vector} {args[0]}")
    if op == "power_of_two":  # of a whole number in float32's range
        whole = asm.let(f"freeze {integers} {asm.let(f'fptosi {vector} {args[0]} to {integers}')}")
        biased = asm.let(f"add {integers} {whole}, splat (i32 127)")
        return asm.let(
            f"bitcast {integers} {asm.let(f'shl {integers} {biased}, splat (i32 23)')} to {vector}"
        )
    if op == "exponent":  # of a positive, normal float32
        bits = asm.let(f"bitcast {vector} {args[0]} to {integers}")
        bits = asm.let(f"lshr {integers} {bits}, splat (i32 23)")
        return asm.let(
            f"sitofp {integers} {asm.let(f'sub {integers} {bits}, splat (i32 127)')} to {vector}"
        )
    return _lane_by_lane(asm, op + "f" * (asm.scalar == "float"), args)


def _lane_by_lane(asm: Assembler, function: str, args: Sequence[str]) -> str:
    """A function of the C library."""
    with asm.loop(0, asm.lanes, carried=["zeroinitializer"]) as lane:
        scalars = [asm.let(f"extractelement {asm.vector} {a}, i64 {lane.counter}") for a in args]
        result = asm.call(asm.scalar, function, *[(asm.scalar, scalar) for scalar in scalars])
        inserted = f"{asm.vector} {lane.values[0]}, {asm.scalar} {result}, i64 {lane.counter}"
        lane.values = [asm.let(f"insertelement {inserted}")]
    return lane.values[0]
