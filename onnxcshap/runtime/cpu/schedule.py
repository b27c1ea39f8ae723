"""The order in which a layer's kernel visits its rows and taps, as tables that it walks.

The outputs are cut into bands. All bands that meet the padding in the same way share their visits,
so the tables hardly grow with the image.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from onnxcshap.graph.index import strides_of
from onnxcshap.graph.stencil import Stencil, Window
from onnxcshap.plumbing.arrays import Array

_BLOCKS_IN_A_BAND = 320  # few enough that their inputs stay in cache


class Schedule(NamedTuple):
    """Blocks of one shape share their sums and taps, whose offsets count from the block's own."""

    chunks: Array  # its first and end visit, and how far its band's input and output are moved
    visits: Array  # a partial sum, and its block's input and output offsets
    sums: Array  # its first and end tap, whether it is the block's first, and each row's output
    taps: Array  # the slice of the weights, and each row's input


class _Kind(NamedTuple):
    """Bands that differ only in where they lie. Offsets are in elements."""

    writes: Array  # of the first: (positions,)
    reads: Array  # (positions, taps), or −1
    shifts: Array  # (bands, 2): of each one's input and output

    def times(self, inner: _Kind) -> _Kind:
        outer, reads = self.reads[:, None, :, None], inner.reads[None, :, None, :]
        writes = np.add.outer(self.writes, inner.writes).ravel()
        reads = np.where((outer < 0) | (reads < 0), -1, outer + reads).reshape(len(writes), -1)
        return _Kind(writes, reads, (self.shifts[:, None] + inner.shifts).reshape(-1, 2))


def _kinds_along(window: Window, length: int, strides: Sequence[int]) -> Iterator[_Kind]:
    """Of bands of this length along one axis, whose input and output have these strides."""
    starts = np.arange(0, window.outputs, length)
    origins, phases = np.divmod(starts * window.stride, window.spacing)
    before = max(0, -min(window.offsets))
    after = length * window.stride + max(0, *window.offsets) + 1
    lengths = np.minimum(window.outputs - starts, length)
    room = np.minimum(origins, before), np.minimum(window.inputs - origins, after)
    bands: dict[tuple[int, ...], list[int]] = {}
    for number, key in enumerate(np.column_stack([lengths, phases, *room]).tolist()):
        bands.setdefault(tuple(key), []).append(number)
    for (count, *_), numbers in bands.items():
        outputs = starts[numbers[0]] + np.arange(count)
        reads, places = window.reads(outputs), np.column_stack([origins, starts])[numbers]
        reads = np.where(reads < 0, -1, reads * strides[0])
        yield _Kind(outputs * strides[1], reads, (places - places[0]) * strides)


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

    def kinds(self, x_stride: int, y_stride: int, examples: int) -> Iterator[_Kind]:
        stencil, along = self.stencil, []
        windows = Window(examples, examples), *stencil.windows
        inner = [stencil.outputs, *strides_of(stencil.output_shape)]
        reads = [n * self.groups * self.fan_in for n in strides_of(stencil.input_shape)]
        writes = [n * self.groups * self.fan_out for n in inner[1:]]
        strides = zip([x_stride, *reads], [y_stride, *writes], strict=True)
        for window, positions, both in zip(windows, inner, strides, strict=True):
            length = max(1, self.rows * _BLOCKS_IN_A_BAND // positions)
            length -= length % window.spacing * (length > window.spacing)
            along.append(list(_kinds_along(window, length, both)))
        return (reduce(_Kind.times, kinds) for kinds in itertools.product(*along))

    def _blocks(self, kind: _Kind) -> Array:
        """Each block's output offsets and then, tap by tap, its input offsets; −1 past the last.

        Rows with the same taps on padding go together, so that whole blocks can skip them.
        """
        patterns = (kind.reads >= 0) @ np.sqrt(np.arange(kind.reads.shape[1]) + np.pi)
        rows = np.column_stack([kind.writes, kind.reads])[np.argsort(-patterns, kind="stable")]
        rows = np.concatenate([rows, np.full((-len(rows) % self.rows, rows.shape[1]), -1)])
        count = len(rows) // self.rows
        return rows.reshape(count, self.rows, -1).swapaxes(1, 2).reshape(count, -1)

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

    def in_order(self, kinds: Sequence[_Kind]) -> Schedule:
        """Within a chunk of blocks, those that use the same weights follow each other."""
        by_kind, distinct = list(map(self._blocks, kinds)), dict[bytes, int]()
        blocks = np.concatenate(by_kind)
        y_offsets, x_offsets = map(_from_lowest, np.split(blocks, [self.rows], axis=1))
        shape_of = np.array([distinct.setdefault(b.tobytes(), len(distinct)) for b in blocks])
        shapes = np.frombuffer(b"".join(distinct), np.int64).reshape(len(distinct), -1)
        sums, taps, shape, batch = self._sums(shapes)
        numbers = np.full((len(shapes), batch.max() + 1), -1)
        numbers[shape, batch] = np.arange(len(sums))
        block, batch = np.nonzero(numbers[shape_of] >= 0)
        firsts = [np.arange(len(each)) % self.chunk == 0 for each in by_kind]
        chunk = (np.cumsum(np.concatenate(firsts)) - 1)[block]
        order = np.argsort(chunk * numbers.shape[1] + batch, kind="stable")
        block, batch = block[order], batch[order]
        visits = [numbers[shape_of[block], batch], x_offsets[block], y_offsets[block]]
        ends = np.searchsorted(chunk, np.arange(chunk[-1] + 2))
        spans = np.split(
            np.column_stack([ends[:-1], ends[1:]]), np.cumsum([each.sum() for each in firsts])
        )
        tables = _all_chunks(kinds, spans), np.column_stack(visits), sums, taps
        return Schedule(*[np.ascontiguousarray(table, np.int64) for table in tables])


def _all_chunks(kinds: Sequence[_Kind], spans: Sequence[Array]) -> Array:
    """Each kind's chunks for each of its bands, and the bands in the order of their outputs."""
    chunks, places = [], []
    for kind, own in zip(kinds, spans, strict=False):
        shifts = np.repeat(kind.shifts, len(own), 0)
        chunks.append(np.column_stack([np.tile(own, (len(kind.shifts), 1)), shifts]))
        places.append(shifts[:, 1] + kind.writes[0])
    return np.concatenate(chunks)[np.argsort(np.concatenate(places), kind="stable")]


@lru_cache(64)
def schedule(blocking: Blocking, x_stride: int, y_stride: int, examples: int) -> Schedule:
    return blocking.in_order(list(blocking.kinds(x_stride, y_stride, examples)))
