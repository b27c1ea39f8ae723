"""Layers as matrix products that read their patches in place.

A block of output rows by a panel of channels stays in registers. A schedule, made for each number
of examples, tells the kernel which input rows each block reads at each tap. So no patch is ever
copied, and the taps that fall on padding or between the steps of a stride are skipped.
"""

from __future__ import annotations

import itertools
from functools import cache
from typing import Any

import numpy as np

from onnxcshap.graph.layer import Layer
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.spans import even_slices
from onnxcshap.runtime.cpu.assembler import Assembler
from onnxcshap.runtime.cpu.blocks import DEPTH, Accumulators, add_rows
from onnxcshap.runtime.cpu.compiler import Compiler
from onnxcshap.runtime.cpu.memory import aligned_zeros
from onnxcshap.runtime.cpu.processor import Registers
from onnxcshap.runtime.cpu.schedule import Blocking, schedule
from onnxcshap.runtime.device import Device, Launch, Operand

_NARROW_PRODUCT = 1.2  # in vector multiply-adds; it has more loads and pointers
_ADDING_LANES = 4
_CACHED_WEIGHTS = 160_000
_BLOCKS_IN_A_CHUNK = 16


@cache
def _source(dtype: np.dtype[Any], block: Accumulators, unroll: int, ragged: bool) -> str:
    """A unit of work is one chunk of blocks in one panel of one group. `ragged` is whether the
    channels that lie along a vector can fall short of filling it."""
    asm = Assembler(dtype, block.lanes)
    scalar, rows, width = asm.scalar, block.rows, block.width
    line_type, channels = f"[{block.vectors} x {asm.vector}]", block.lanes if block.narrow else 1
    at_once = block.lanes if block.by_lane and unroll % block.lanes == 0 else 1  # lines
    spare = asm.let(f"alloca {line_type}, align 64")  # takes the rows past the last
    x, y = asm.operand(0), asm.operand(3)
    weights, bias, zeros, chunks, visits, sums, taps = (
        asm.argument(i, "ptr") for i in range(6, 13)
    )
    depth, lines, fan_in, fan_out, panels, panel_size, together, chunk_count = (
        asm.argument(i) for i in range(13, 21)
    )

    def row_pointer(base: str, table: str, position: int, otherwise: str) -> str:
        offset = asm.read("i64", table, position)
        present = asm.int("icmp sge", offset, 0)
        return asm.select(present, "ptr", asm.offset(scalar, base, offset), otherwise)

    with asm.loop("%begin", "%end") as unit:
        outer, chunk, inner, panel = asm.digits(unit.counter, [chunk_count, together, panels])
        group = asm.int("add", outer, inner)
        number = asm.int("add", asm.int("mul", group, panels), panel)
        column = asm.int("mul", panel, width)
        source = asm.offset(scalar, x, asm.int("mul", group, fan_in))
        target = asm.offset(scalar, y, asm.int("add", asm.int("mul", group, fan_out), column))
        panel = asm.offset(scalar, weights, asm.int("mul", number, panel_size))
        panel_bias = asm.offset(scalar, bias, asm.int("mul", number, width))
        band = asm.offset("[4 x i64]", chunks, chunk)
        source = asm.offset(scalar, source, asm.read("i64", band, 2))
        target = asm.offset(scalar, target, asm.read("i64", band, 3))
        with asm.loop(asm.read("i64", band, 0), asm.read("i64", band, 1)) as turn:
            visit = asm.offset("[3 x i64]", visits, turn.counter)
            entry = asm.offset(f"[{3 + rows} x i64]", sums, asm.read("i64", visit, 0))
            source = asm.offset(scalar, source, asm.read("i64", visit, 1))
            first, end = asm.read("i64", entry, 0), asm.read("i64", entry, 1)
            with asm.loop(first, end, 1, block.cleared) as tap:
                reads = asm.offset(f"[{1 + rows} x i64]", taps, tap.counter)
                filters = asm.offset(
                    line_type, panel, asm.int("mul", asm.read("i64", reads, 0), lines)
                )
                inputs = [row_pointer(source, reads, 1 + i, zeros) for i in range(rows)]
                # The blocks that share these weights take turns to fetch the next ones.
                piece, pieces = (line_type, at_once) if at_once > 1 else (asm.vector, block.vectors)
                share = asm.int("urem", turn.counter, pieces)
                coming = asm.offset(line_type, asm.offset(piece, filters, share), lines)
                with asm.loop(0, lines, unroll, tap.values) as k:
                    for step in range(0, unroll, at_once):
                        line, mask = asm.int("add", k.counter, step), None
                        channel = asm.int("mul", line, channels)
                        if not block.narrow:
                            asm.prefetch(asm.offset(line_type, coming, line))
                        elif ragged:
                            mask = asm.first_lanes(asm.int("sub", depth, channel))
                        factors = asm.offset(line_type, filters, line)
                        if at_once > 1:
                            block.accumulate_by_lane(asm, k.values, factors, inputs, channel)
                        else:
                            block.accumulate(asm, k.values, factors, inputs, channel, mask)
                tap.values = k.values
            is_first = asm.int("icmp ne", asm.read("i64", entry, 2), 0)
            target, results = asm.offset(scalar, target, asm.read("i64", visit, 2)), []
            for i, values in enumerate(block.by_row(asm, tap.values)):
                row = row_pointer(target, entry, 3 + i, spare)
                results.append((values, asm.select(is_first, "ptr", panel_bias, row), row))
            left = asm.int("sub", fan_out, column) if ragged or block.narrow else None
            add_rows(asm, block, results, left)
    return asm.source()


def best_block(layer: Layer, registers: Registers) -> tuple[float, Accumulators]:
    """The layer's cost for one group and example, in vector multiply-adds, and its block."""
    _, _, fan_in, fan_out = layer.weights.shape
    reads, lanes = layer.stencil.reads, registers.lanes
    narrow = Accumulators.for_few(fan_out, registers)
    wide_cost = reads * fan_in * -(-fan_out // lanes)
    narrow_cost = (-(-fan_out // narrow.width) * narrow.width) * (
        reads * -(-fan_in // lanes) * _NARROW_PRODUCT + layer.stencil.outputs * _ADDING_LANES
    )
    if narrow_cost < wide_cost and not (registers.is_neon and fan_in % lanes):  # it needs masks
        return narrow_cost, narrow
    return wide_cost, Accumulators.wide(fan_out, registers)


def _in_panels(layer: Layer, block: Accumulators, dtype: np.dtype[Any], device: Device) -> Array:
    """The weights in the order that they are read: (groups, panels, taps, lines, the line)."""
    groups, taps, fan_in, fan_out = layer.weights.shape
    width, channels = block.width, block.lanes if block.narrow else 1
    shape = groups, -(-fan_out // width), taps, -(-fan_in // channels), width, channels
    weights = aligned_zeros(shape, dtype)

    def copy(panels: slice) -> None:
        for panel, lane in itertools.product(range(shape[1])[panels], range(channels)):
            given = layer.weights[:, :, lane::channels, panel * width : (panel + 1) * width]
            weights[:, panel, :, : given.shape[2], : given.shape[3], lane] = given

    shares = device.threads if weights.size > _CACHED_WEIGHTS else 1
    device.map(copy, even_slices(shape[1], shape[1], shares))
    return weights


class CompiledLayer:
    def __init__(
        self, layer: Layer, dtype: np.dtype[Any], compiler: Compiler, device: Device
    ) -> None:
        groups, _, fan_in, fan_out = layer.weights.shape
        _, block = best_block(layer, compiler.processor.registers(dtype))
        lanes = block.lanes
        weights, channels = _in_panels(layer, block, dtype, device), lanes if block.narrow else 1
        most = DEPTH * channels
        divisors = (d for d in range(most, most // 8, -channels) if fan_in % d == 0)
        depth = fan_in if fan_in <= most else next(divisors, fan_in)
        lines, self.panels = -(-depth // channels), weights.shape[1]
        batch = max(1, DEPTH * (4 if block.narrow else 1) // lines)  # adding lanes is dear
        # Where the weights stay in cache, a block takes all groups, and so reads its rows in order.
        together = groups if weights.size <= min(_CACHED_WEIGHTS, layer.size) else 1
        chunk = 1 if together > 1 else _BLOCKS_IN_A_CHUNK
        self.blocking = Blocking(
            layer.stencil, groups, fan_in, fan_out, block.rows, depth, batch, chunk
        )
        self.products = layer.products

        bias = aligned_zeros((groups, self.panels * block.width), dtype)
        bias[:, :fan_out] = 0 if layer.bias is None else layer.bias
        self.tables = weights, bias, aligned_zeros((depth,), dtype)
        self.sizes = depth, lines, fan_in, fan_out, self.panels, weights[0, 0].size, together
        unroll = 2 if block.narrow else 4
        ragged = bool(depth % lanes if block.narrow else fan_out % block.width)
        source = _source(dtype, block, 1 if lines % unroll else unroll, ragged)
        self.function = compiler.address(source)

    def __call__(self, x: Operand, y: Operand, examples: int) -> Launch:
        blocking = self.blocking
        order = schedule(blocking, *[each.stride * (examples > 1) for each in (x, y)], examples)
        tables, chunks = (*self.tables, *order), len(order.chunks)
        arguments = [x.slot, x.offset, x.step, y.slot, y.offset, y.step]
        arguments += [*[table.ctypes.data for table in tables], *self.sizes, chunks]
        work = self.products * max(examples, blocking.rows // blocking.stencil.outputs)
        units = blocking.groups * chunks * self.panels
        return Launch(self.function, np.array(arguments, np.int64), units, 1, work, tables)
