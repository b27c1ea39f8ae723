"""Layers as matrix products that read their patches in place.

A block of output rows by a panel of channels stays in registers. A schedule, made for each number
of examples, tells the kernel which input rows each block reads at each tap. So no patch is ever
copied, and the taps that fall on padding or between the steps of a stride are skipped.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.graph.layer import Layer
from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.compiler import Compiler
from onnxcshap.runtime.cpu.memory import aligned_zeros
from onnxcshap.runtime.device import Launch, Operand

# Products are added in registers this many at a time, and those sums are then added in memory.
# That keeps a panel's weights in cache, and rounding errors from growing with the fan-in.
_DEPTH = 128
_BLOCKS_IN_A_CHUNK = 16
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
        self.stencil, self.products = layer.stencil, layer.products
        self.groups, taps, self.fan_in, self.fan_out = layer.weights.shape
        lanes = compiler.vector_bytes // dtype.itemsize
        self.rows, vectors = _block_shape(self.fan_out, lanes, compiler.registers)
        self.width = width = vectors * lanes
        self.panels = -(-self.fan_out // width)
        divisors = [d for d in range(_DEPTH, _DEPTH // 8, -1) if self.fan_in % d == 0]
        self.depth = self.fan_in if self.fan_in <= _DEPTH else next(iter(divisors), self.fan_in)
        self.weights = aligned_zeros((self.groups, self.panels, taps, self.fan_in, width), dtype)
        self.bias = aligned_zeros((self.groups, self.panels * width), dtype)
        self.zeros = aligned_zeros((self.depth,), dtype)
        for panel in range(self.panels):
            columns = layer.weights[..., panel * width : (panel + 1) * width]
            self.weights[:, panel, ..., : columns.shape[-1]] = columns
        if layer.bias is not None:
            self.bias[:, : self.fan_out] = layer.bias
        unroll = 1 if self.depth % _UNROLL else _UNROLL
        ragged = self.fan_out % width != 0
        self.function = compiler.address(_source(dtype, lanes, self.rows, vectors, unroll, ragged))

    def _blocks(self, x: Operand, y: Operand, examples: int) -> tuple[Array, Array]:
        """Each block's output offsets (blocks, rows) and input offsets (blocks, taps, rows).

        Rows with the same taps on padding are put together, so that whole blocks can skip them.
        """
        table = self.stencil.table.astype(np.int64)
        kinds = (table >= 0) @ np.random.default_rng(0).random(table.shape[1])
        order = np.argsort(np.tile(-kinds, examples), kind="stable")
        example, position = np.divmod(np.pad(order, (0, -order.size % self.rows)), len(table))
        writes = example * y.stride + position * (self.groups * self.fan_out)
        reads = example[:, None] * x.stride + table[position] * (self.groups * self.fan_in)
        reads[table[position] < 0] = reads[order.size :] = writes[order.size :] = -1
        return writes.reshape(-1, self.rows), reads.reshape(-1, self.rows, table.shape[1]).swapaxes(
            1, 2
        )

    def _schedule(self, writes: Array, reads: Array) -> tuple[Array, Array, Array]:
        """The chunks, which list partial sums, which list the slices of taps that they add."""
        slices = self.fan_in // self.depth
        active = np.repeat((reads >= 0).any(2), slices, axis=1)
        active[~active.any(1), 0] = True  # a block that reads nothing still writes its bias
        block, piece = np.nonzero(active)
        chunk, batch = block // _BLOCKS_IN_A_CHUNK, piece // max(1, _DEPTH // self.depth)
        order = np.lexsort((piece, block, batch, chunk))
        block, piece, chunk, batch = block[order], piece[order], chunk[order], batch[order]
        rows = reads[block, piece // slices]
        rows = np.where(rows < 0, -1, rows + (piece % slices * self.depth)[:, None])
        taps = np.column_stack([piece * (self.depth * self.width), rows])
        starts = np.flatnonzero(np.diff(block, prepend=-1) | np.diff(batch, prepend=-1))
        is_first = piece[starts] == active.argmax(1)[block[starts]]
        ends = np.append(starts[1:], len(block))
        sums = np.column_stack([starts, ends, is_first, writes[block[starts]]])
        return np.searchsorted(chunk[starts], np.arange(chunk[-1] + 2)), sums, taps

    def __call__(self, x: Operand, y: Operand, examples: int) -> Launch:
        schedule = [
            np.ascontiguousarray(t, np.int64) for t in self._schedule(*self._blocks(x, y, examples))
        ]
        tables = (self.weights, self.bias, self.zeros, *schedule)
        all_panels = self.groups * self.panels
        arguments = [x.slot, x.offset, x.step, y.slot, y.offset, y.step]
        arguments += [table.ctypes.data for table in tables]
        arguments += [self.depth, self.fan_in, self.fan_out, self.panels, all_panels]
        arguments += [self.weights[0, 0].size]
        units = (len(schedule[0]) - 1) * all_panels
        work = self.products * max(examples, self.rows // self.stencil.outputs)
        return Launch(self.function, np.array(arguments, np.int64), units, 1, work, tables)
