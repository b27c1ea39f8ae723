"""How a routine's kernel finds its operands, whose batch axes broadcast."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.device import Operand

FIELDS = 7  # slot, offset, step, and elements by sample, reference, target and piece


def operand_arguments(operands: Sequence[Operand], piece_sizes: Sequence[int]) -> list[int]:
    return [
        field
        for operand, size in zip(operands, piece_sizes, strict=True)
        for field in (operand.slot, operand.offset, operand.step, *operand.strides, size)
    ]


def operand_pointers(asm: Assembler, count: int, place: Sequence[str]) -> list[str]:
    """Each operand at this sample, reference, target and piece."""
    return [
        asm.advanced(asm.operand(at), *[(n, asm.argument(at + 3 + i)) for i, n in enumerate(place)])
        for at in range(0, count * FIELDS, FIELDS)
    ]
