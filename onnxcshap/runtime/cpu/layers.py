"""Layers as matrix products that read their patches in place.

A block of output rows by a panel of channels stays in registers. A schedule, made for each number
of examples, tells the kernel which input rows each block reads at each tap. So no patch is ever
copied, and the taps that fall on padding or between the steps of a stride are skipped.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from onnxcshap.graph.layer import Layer
from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.compiler import Compiler
from onnxcshap.runtime.cpu.memory import aligned_zeros
from onnxcshap.runtime.cpu.schedule import DEPTH, Blocking, schedule
from onnxcshap.runtime.device import Launch, Operand

_UNROLL = 4


@cache
def _source(
    dtype: np.dtype[Any], lanes: int, rows: int, vectors: int, unroll: int, ragged: bool
) -> str:
    """A unit of work is one chunk of blocks in one panel of one group."""
    asm = Assembler(dtype, lanes)
    scalar, width = asm.scalar, vectors * lanes
    spare = asm.let(f"alloca [{width} x {scalar}], align 64")  # takes the rows past the last
    x, y = asm.operand(0), asm.operand(3)
    weights, bias, zeros, chunks, sums, taps = (asm.argument(i, "ptr") for i in range(6, 12))
    depth, fan_in, fan_out, panels, all_panels, panel_size = (
        asm.argument(i) for i in range(12, 18)
    )

    def row_pointer(base: str, table: str, position: int, otherwise: str) -> str:
        offset = asm.read("i64", table, position)
        present = asm.int("icmp sge", offset, 0)
        return asm.select(present, "ptr", asm.offset(scalar, base, offset), otherwise)

    with asm.loop("%begin", "%end") as unit:
        chunk, number = (asm.int(op, unit.counter, all_panels) for op in ("udiv", "urem"))
        group, column = (
            asm.int("udiv", number, panels),
            asm.int("mul", asm.int("urem", number, panels), width),
        )
        source = asm.offset(scalar, x, asm.int("mul", group, fan_in))
        target = asm.offset(scalar, y, asm.int("add", asm.int("mul", group, fan_out), column))
        panel = asm.offset(scalar, weights, asm.int("mul", number, panel_size))
        panel_bias = asm.offset(scalar, bias, asm.int("mul", number, width))
        with asm.loop(
            asm.read("i64", chunks, chunk), asm.read("i64", chunks, asm.int("add", chunk, 1))
        ) as partial:
            entry = asm.offset(f"[{3 + rows} x i64]", sums, partial.counter)
            cleared = ["zeroinitializer"] * (rows * vectors)
            with asm.loop(asm.read("i64", entry, 0), asm.read("i64", entry, 1), 1, cleared) as tap:
                reads = asm.offset(f"[{1 + rows} x i64]", taps, tap.counter)
                filters = asm.offset(scalar, panel, asm.read("i64", reads, 0))
                inputs = [row_pointer(source, reads, 1 + i, zeros) for i in range(rows)]
                # The blocks that share these weights take turns to fetch the next ones.
                share = asm.offset(asm.vector, filters, asm.int("urem", partial.counter, vectors))
                coming = asm.offset(f"[{width} x {scalar}]", share, depth)
                with asm.loop(0, depth, unroll, tap.values) as k:
                    for step in range(unroll):
                        channel = asm.int("add", k.counter, step)
                        line = asm.offset(f"[{width} x {scalar}]", filters, channel)
                        asm.prefetch(asm.offset(f"[{width} x {scalar}]", coming, channel))
                        factors = [
                            asm.load(asm.offset(asm.vector, line, j)) for j in range(vectors)
                        ]
                        for i, pointer in enumerate(inputs):
                            spread = asm.splat(scalar, asm.read(scalar, pointer, channel))
                            for j, factor in enumerate(factors, i * vectors):
                                args = [(asm.vector, v) for v in (spread, factor, k.values[j])]
                                k.values[j] = asm.call(
                                    asm.vector, f"llvm.fmuladd.{asm.suffix}", *args
                                )
                tap.values = k.values
            is_first = asm.int("icmp ne", asm.read("i64", entry, 2), 0)
            left = asm.int("sub", fan_out, column)
            masks = [
                asm.first_lanes(asm.int("sub", left, j * lanes)) if ragged else None
                for j in range(vectors)
            ]
            for i in range(rows):
                row = row_pointer(target, entry, 3 + i, spare)
                so_far = asm.select(is_first, "ptr", panel_bias, row)
                for j, mask in enumerate(masks):
                    before = asm.load(asm.offset(asm.vector, so_far, j), mask)
                    value = asm.let(f"fadd {asm.vector} {before}, {tap.values[i * vectors + j]}")
                    asm.store(value, asm.offset(asm.vector, row, j), mask)
    return asm.source()


def _block_shape(fan_out: int, lanes: int, registers: int) -> tuple[int, int]:
    """The rows and vectors of a block: as wide as the registers allow, with the least waste."""
    needed = -(-fan_out // lanes)
    widths = (4, 3, 2) if registers >= 32 else (2,)
    vectors = needed if needed <= widths[0] else min(widths, key=lambda v: -needed % v)
    return min(10, (registers - vectors - 2) // vectors), vectors


class CompiledLayer:
    def __init__(self, layer: Layer, dtype: np.dtype[Any], compiler: Compiler) -> None:
        groups, taps, fan_in, fan_out = layer.weights.shape
        lanes = compiler.vector_bytes // dtype.itemsize
        rows, vectors = _block_shape(fan_out, lanes, compiler.registers)
        width = vectors * lanes
        panels = -(-fan_out // width)
        divisors = (d for d in range(DEPTH, DEPTH // 8, -1) if fan_in % d == 0)
        depth = fan_in if fan_in <= DEPTH else next(divisors, fan_in)
        self.blocking = Blocking(layer.stencil, groups, fan_in, fan_out, rows, width, depth)
        self.products, self.panels = layer.products, groups * panels

        weights = aligned_zeros((groups, panels, taps, fan_in, width), dtype)
        for panel in range(panels):
            columns = layer.weights[..., panel * width : (panel + 1) * width]
            weights[:, panel, ..., : columns.shape[-1]] = columns
        bias = aligned_zeros((groups, panels * width), dtype)
        bias[:, :fan_out] = 0 if layer.bias is None else layer.bias
        self.tables = weights, bias, aligned_zeros((depth,), dtype)
        self.sizes = depth, fan_in, fan_out, panels, self.panels, weights[0, 0].size
        unroll = 1 if depth % _UNROLL else _UNROLL
        source = _source(dtype, lanes, rows, vectors, unroll, fan_out % width != 0)
        self.function = compiler.address(source)

    def __call__(self, x: Operand, y: Operand, examples: int) -> Launch:
        chunks, sums, taps = schedule(self.blocking, x.stride, y.stride, examples)
        tables = (*self.tables, chunks, sums, taps)
        arguments = [x.slot, x.offset, x.step, y.slot, y.offset, y.step]
        arguments += [*[table.ctypes.data for table in tables], *self.sizes]
        units = (len(chunks) - 1) * self.panels
        work = self.products * max(examples, self.blocking.rows // self.blocking.stencil.outputs)
        return Launch(self.function, np.array(arguments, np.int64), units, 1, work, tables)
