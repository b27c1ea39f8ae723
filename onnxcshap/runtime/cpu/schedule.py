"""The order in which a layer's kernel visits its rows and taps, as tables that it walks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxcshap.graph.layer import Stencil
from onnxcshap.plumbing.arrays import Array

_BLOCKS_IN_A_BAND = 640  # few enough that their inputs stay in cache
_OFFSETS_AT_A_TIME = 2**17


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

    def _order(self, table: Array, examples: int) -> Array:
        """The rows of each block, and −1 past the last.

        A band's rows with the same taps on padding go together, so whole blocks can skip them.
        """
        kinds = np.zeros(len(table))
        for tap, sources in enumerate(table.T):
            kinds -= (sources >= 0) * np.sqrt(tap + np.pi)
        bands = np.arange(len(table) * examples) // (self.rows * _BLOCKS_IN_A_BAND)
        order = np.lexsort([np.tile(kinds, examples), bands])
        order = np.pad(order, (0, -order.size % self.rows), constant_values=-1)
        return order.reshape(-1, self.rows)

    def _blocks(self, table: Array, rows: Array, x_stride: int, y_stride: int) -> Array:
        """Each block's output offsets and then, tap by tap, its input offsets."""
        example, position = np.divmod(rows[:, None], len(table))
        sources = table[position[:, 0]].swapaxes(1, 2).astype(np.int64)
        writes = example * y_stride + position * (self.groups * self.fan_out)
        reads = example * x_stride + sources * (self.groups * self.fan_in)
        blocks = np.concatenate([writes, np.where(sources < 0, -1, reads)], 1)
        return np.where(example < 0, -1, blocks).reshape(len(rows), -1)

    def _shapes(self, x_stride: int, y_stride: int, examples: int) -> tuple[Array, Array]:
        """The distinct shapes of block; and each block's shape, input offset and output offset."""
        table, found = self.stencil.table, []
        order, numbers = self._order(table, examples), dict[bytes, int]()
        step = max(1, _OFFSETS_AT_A_TIME // (self.rows * table.shape[1]))
        for start in range(0, len(order), step):
            blocks = self._blocks(table, order[start : start + step], x_stride, y_stride)
            y_offsets, x_offsets = map(_from_lowest, np.split(blocks, [self.rows], axis=1))
            shapes = [numbers.setdefault(block.tobytes(), len(numbers)) for block in blocks]
            found.append(np.column_stack([shapes, x_offsets, y_offsets]))
        distinct = np.frombuffer(b"".join(numbers), np.int64).reshape(len(numbers), -1)
        return distinct, np.concatenate(found)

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
        shapes, blocks = self._shapes(x_stride, y_stride, examples)
        shape_of, x_offsets, y_offsets = blocks.T
        sums, taps, shape, batch = self._sums(shapes)
        numbers = np.full((len(shapes), batch.max() + 1), -1)
        numbers[shape, batch] = np.arange(len(sums))
        block, batch = np.nonzero(numbers[shape_of] >= 0)
        chunk = block // self.chunk
        order = np.argsort(chunk * numbers.shape[1] + batch, kind="stable")
        block, batch = block[order], batch[order]
        visits = [numbers[shape_of[block], batch], x_offsets[block], y_offsets[block]]
        chunks = np.searchsorted(chunk, np.arange(chunk[-1] + 2))
        tables = chunks, np.column_stack(visits), sums, taps
        return Schedule(*[np.ascontiguousarray(table, np.int64) for table in tables])
