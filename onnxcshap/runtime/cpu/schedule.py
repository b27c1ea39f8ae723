"""The order in which a layer's kernel visits its rows and taps, as tables that it walks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.graph.layer import Stencil

# Products are added in registers this many at a time, and those sums are then added in memory.
# That keeps a panel's weights in cache, and rounding errors from growing with the fan-in.
DEPTH = 128
_BLOCKS_IN_A_CHUNK = 16


@dataclass(frozen=True)
class Blocking:
    """A layer in blocks of `rows` positions by `width` channels, each tap in slices of `depth`."""

    stencil: Stencil
    groups: int
    fan_in: int
    fan_out: int
    rows: int
    width: int
    depth: int

    def blocks(self, x_stride: int, y_stride: int, examples: int) -> tuple[Array, Array]:
        """Each block's output offsets (blocks, rows) and input offsets (blocks, taps, rows).

        Rows with the same taps on padding are put together, so that whole blocks can skip them.
        """
        table = self.stencil.table.astype(np.int64)
        kinds = (table >= 0) @ np.sqrt(np.arange(table.shape[1]) + np.pi)
        order = np.argsort(np.tile(-kinds, examples), kind="stable")
        example, position = np.divmod(np.pad(order, (0, -order.size % self.rows)), len(table))
        writes = example * y_stride + position * (self.groups * self.fan_out)
        sources = table[position]
        reads = example[:, None] * x_stride + sources * (self.groups * self.fan_in)
        reads[sources < 0] = reads[order.size :] = writes[order.size :] = -1
        blocked = reads.reshape(-1, self.rows, table.shape[1]).swapaxes(1, 2)
        return writes.reshape(-1, self.rows), blocked

    def ordered(self, writes: Array, reads: Array) -> tuple[Array, Array, Array]:
        slices = self.fan_in // self.depth
        active = np.repeat((reads >= 0).any(2), slices, axis=1)
        active[~active.any(1), 0] = True  # a block that reads nothing still writes its bias
        block, piece = np.nonzero(active)
        chunk, batch = block // _BLOCKS_IN_A_CHUNK, piece // max(1, DEPTH // self.depth)
        order = np.argsort(chunk * active.shape[1] + batch, kind="stable")
        block, piece, chunk, batch = block[order], piece[order], chunk[order], batch[order]
        rows = reads[block, piece // slices]
        rows = np.where(rows < 0, -1, rows + (piece % slices * self.depth)[:, None])
        taps = np.column_stack([piece * (self.depth * self.width), rows])
        starts = np.flatnonzero(np.diff(block, prepend=-1) | np.diff(batch, prepend=-1))
        is_first = piece[starts] == active.argmax(1)[block[starts]]
        ends = np.append(starts[1:], len(block))
        sums = np.column_stack([starts, ends, is_first, writes[block[starts]]])
        return np.searchsorted(chunk[starts], np.arange(chunk[-1] + 2)), sums, taps


@lru_cache(2)  # the layers of one Winograd form come in a row, and share a schedule
def schedule(blocking: Blocking, x_stride: int, y_stride: int, examples: int) -> list[Array]:
    """The chunks, which list partial sums, which list the slices of taps that they add."""
    tables = blocking.ordered(*blocking.blocks(x_stride, y_stride, examples))
    return [np.ascontiguousarray(table, np.int64) for table in tables]
