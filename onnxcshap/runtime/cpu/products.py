"""Products of two matrices that both vary, as in attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from onnxcshap.graph.routines import MatMul
from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.blocks import DEPTH, Accumulators, add_rows
from onnxcshap.runtime.cpu.compiler import Compiler
from onnxcshap.runtime.cpu.operands import FIELDS, operand_arguments, operand_pointers
from onnxcshap.runtime.device import Launch, Operand
from onnxcshap.runtime.planning.memory import Counts

_BLOCKS_IN_A_UNIT = 64


def _copy_panel(
    asm: Assembler, block: Accumulators, panel: str, right: str, stride: str, depth: str, left: str
) -> None:
    """Lays `depth` rows of the right matrix end to end, with 0 past the `left` columns."""
    masks = block.masks(asm, left)
    with asm.loop(0, depth) as k:
        row = asm.offset(asm.scalar, right, asm.int("mul", k.counter, stride))
        line = asm.offset(f"[{block.vectors} x {asm.vector}]", panel, k.counter)
        for j, mask in enumerate(masks):
            value = asm.load(asm.offset(asm.vector, row, j), mask)
            asm.store(value, asm.offset(asm.vector, line, j))


def _turn_panel(
    asm: Assembler, block: Accumulators, panel: str, right: str, stride: str, depth: str, left: str
) -> None:
    """The same from a transposed matrix, a square at a time. Spare columns repeat the last."""
    last = asm.int("sub", left, 1)
    with asm.loop(0, block.width, asm.lanes) as column, asm.loop(0, depth, asm.lanes) as k:
        mask = asm.first_lanes(asm.int("sub", depth, k.counter))
        start, square = asm.offset(asm.scalar, right, k.counter), []
        for i in range(asm.lanes):
            row = asm.smaller(asm.int("add", column.counter, i), last)
            square.append(
                asm.load(asm.offset(asm.scalar, start, asm.int("mul", row, stride)), mask)
            )
        for _ in range(asm.lanes.bit_length() - 1):
            evens, odds = zip(*map(asm.unzipped, square[::2], square[1::2]), strict=True)
            square = [*evens, *odds]
        corner = asm.int("add", asm.int("mul", k.counter, block.width), column.counter)
        for i, value in enumerate(square):
            asm.store(value, asm.offset(asm.scalar, panel, asm.int("add", corner, i * block.width)))


@cache
def _source(dtype: np.dtype[Any], block: Accumulators, right_transposed: bool) -> str:
    """A unit of work is a band of rows in one panel of columns of one matrix."""
    asm = Assembler(dtype, block.lanes)
    line_type, band_rows = f"[{block.vectors} x {asm.vector}]", block.rows * _BLOCKS_IN_A_UNIT
    panel = asm.let(f"alloca [{DEPTH} x {line_type}], align 64")
    spare, zeros = (asm.let(f"alloca {line_type}, align 64") for _ in range(2))
    asm.lines.append(f"store {line_type} zeroinitializer, ptr {zeros}")
    *counts, rows, inner, columns, by_row, by_inner = (
        asm.argument(3 * FIELDS + i) for i in range(10)
    )

    with asm.loop("%begin", "%end") as unit:
        *matrix, band, number = asm.digits(unit.counter, counts)
        left, right, result = operand_pointers(asm, 3, matrix)
        column, first_row = asm.int("mul", number, block.width), asm.int("mul", band, band_rows)
        end_row = asm.smaller(asm.int("add", first_row, band_rows), rows)
        columns_left = asm.int("sub", columns, column)
        with asm.loop(0, inner, DEPTH) as first:
            depth = asm.smaller(asm.int("sub", inner, first.counter), DEPTH)
            if right_transposed:
                corner = asm.advanced(right, (column, inner), (first.counter, 1))
                _turn_panel(asm, block, panel, corner, inner, depth, columns_left)
            else:
                corner = asm.advanced(right, (first.counter, columns), (column, 1))
                _copy_panel(asm, block, panel, corner, columns, depth, columns_left)
            with asm.loop(first_row, end_row, block.rows) as top:
                numbers = [asm.int("add", top.counter, i) for i in range(block.rows)]
                start, last = asm.advanced(left, (first.counter, by_inner)), asm.int("sub", rows, 1)
                inputs = [asm.advanced(start, (asm.smaller(n, last), by_row)) for n in numbers]
                with asm.loop(0, depth, 1, block.cleared) as k:
                    line = asm.offset(line_type, panel, k.counter)
                    channel = asm.int("mul", k.counter, by_inner)
                    block.accumulate(asm, k.values, line, inputs, channel)
                is_first, results = asm.int("icmp eq", first.counter, 0), []
                for n, values in zip(numbers, block.by_row(asm, k.values), strict=True):
                    row = asm.advanced(result, (n, columns), (column, 1))
                    row = asm.select(asm.int("icmp slt", n, rows), "ptr", row, spare)
                    results.append((values, asm.select(is_first, "ptr", zeros, row), row))
                add_rows(asm, block, results, columns_left)
    return asm.source()


class CompiledProduct:
    def __init__(self, product: MatMul, dtype: np.dtype[Any], compiler: Compiler) -> None:
        block = Accumulators.wide(product.columns, compiler.processor.registers(dtype))
        self.product, self.block = product, replace(block, rows=min(block.rows, 8))
        self.function = compiler.address(_source(dtype, self.block, product.right_transposed))

    def __call__(self, operands: Sequence[Operand], counts: Counts) -> Launch:
        product, block = self.product, self.block
        rows, inner, columns = product.rows, product.inner, product.columns
        arguments = operand_arguments(operands, [rows * inner, inner * columns, rows * columns])
        bands, panels = -(-rows // (block.rows * _BLOCKS_IN_A_UNIT)), -(-columns // block.width)
        arguments += [*counts.shape[1:], product.stack, bands, panels, rows, inner, columns]
        arguments += [1, rows] if product.left_transposed else [inner, 1]
        units, work = counts.total * product.stack * bands * panels, product.size * inner
        return Launch(self.function, np.array(arguments, np.int64), units, 1, work * counts.total)
