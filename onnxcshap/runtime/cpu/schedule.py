"""The order in which a layer's kernel visits its rows and taps, as tables that it walks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.graph.layer import Stencil

_BLOCKS_IN_A_BAND = 640  # few enough that their inputs stay in cache


class Schedule(NamedTuple):
    """Blocks of one shape share their sums and taps, whose offsets count from the block's own."""

    chunks: Array  # where each one's visits begin
    visits: Array  # a partial sum, and its block's input and output offsets
    sums: Array  # its first and end tap, whether it is the block's first, and each row's output
    taps: Array  # the slice of the weights, and each row's input


def _from_lowest(offsets: Array) -> Array:
    """Makes each block's offsets count from its lowest, which it returns. Padding stays −1."""
    absent = offsets < 0
    lowest = np.where(absent.all(1), 0, offsets.view(np.uint64).min(1).view(np.int64))
    np.subtract(offsets, lowest[:, None], offsets, where=~absent)
    return lowest


@dataclass(frozen=True)
class Blocking:
    """A layer in blocks of `rows` positions. Each tap is in slices of `depth` input channels,
    and `batch` slices are added in registers before their sum is added in memory."""

    stencil: Stencil
    groups: int
    fan_in: int
    fan_out: int
    rows: int
    depth: int
    batch: int
    chunk: int  # blocks

    def _blocks(self, x_stride: int, y_stride: int, examples: int) -> Array:
        """Each block's output offsets and then, tap by tap, its input offsets.

        A band's rows with the same taps on padding go together, so whole blocks can skip them.
        """
        table = self.stencil.table
        kinds = (table >= 0) @ np.sqrt(np.arange(table.shape[1]) + np.pi)
        bands = np.arange(len(table) * examples) // (self.rows * _BLOCKS_IN_A_BAND)
        order = np.lexsort([np.tile(-kinds, examples), bands])
        padded = np.pad(order, (0, -order.size % self.rows), constant_values=-1)
        example, position = np.divmod(padded.reshape(-1, self.rows), len(table))
        blocks = np.empty((len(example), 1 + table.shape[1], self.rows), np.int64)
        writes = example * y_stride + position * (self.groups * self.fan_out)
        blocks[:, 0] = np.where(example < 0, -1, writes)
        for tap, sources in enumerate(table.T, 1):
            source = sources[position].astype(np.int64)
            reads = example * x_stride + source * (self.groups * self.fan_in)
            blocks[:, tap] = np.where((source < 0) | (example < 0), -1, reads)
        return blocks.reshape(len(blocks), -1)

    def _sums(self, shapes: Array) -> tuple[Array, Array, Array, Array]:
        """The sums and taps of these blocks, and each sum's block and batch."""
        writes, reads = np.split(shapes.reshape(len(shapes), -1, self.rows), [1], axis=1)
        slices = self.fan_in // self.depth
        active = np.repeat((reads >= 0).any(2), slices, axis=1)
        active[~active.any(1), 0] = True  # a block that reads nothing still writes its bias
        shape, piece = np.nonzero(active)
        rows, batch = reads[shape, piece // slices], piece // self.batch
        rows = np.where(rows < 0, -1, rows + (piece % slices * self.depth)[:, None])
        is_first = np.diff(shape, prepend=-1) != 0
        starts = np.flatnonzero(is_first | (np.diff(batch, prepend=-1) != 0))
        ends = np.append(starts[1:], len(shape))
        sums = np.column_stack([starts, ends, is_first[starts], writes[shape[starts], 0]])
        return sums, np.column_stack([piece, rows]), shape[starts], batch[starts]

    def schedule(self, x_stride: int, y_stride: int, examples: int) -> Schedule:
        """Within a chunk of blocks, those that use the same weights follow each other."""
        blocks = self._blocks(x_stride, y_stride, examples)
        y_offsets, x_offsets = map(_from_lowest, np.split(blocks, [self.rows], axis=1))
        as_bytes = blocks.view(f"V{blocks.strides[0]}").ravel()
        _, first, shape_of = np.unique(as_bytes, return_index=True, return_inverse=True)
        sums, taps, shape, batch = self._sums(blocks[first])
        numbers = np.full((len(first), batch.max() + 1), -1)
        numbers[shape, batch] = np.arange(len(sums))
        block, batch = np.nonzero(numbers[shape_of] >= 0)
        chunk = block // self.chunk
        order = np.argsort(chunk * numbers.shape[1] + batch, kind="stable")
        block, batch = block[order], batch[order]
        visits = [numbers[shape_of[block], batch], x_offsets[block], y_offsets[block]]
        chunks = np.searchsorted(chunk, np.arange(chunk[-1] + 2))
        tables = chunks, np.column_stack(visits), sums, taps
        return Schedule(*[np.ascontiguousarray(table, np.int64) for table in tables])
