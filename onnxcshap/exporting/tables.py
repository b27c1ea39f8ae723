"""Reads through index tables, as few and as large copies as each table allows."""

from __future__ import annotations

import itertools

import numpy as np

from onnxcshap.exporting.tracing import Traced
from onnxcshap.graph.index import Index
from onnxcshap.plumbing.arrays import Array

_LONG_RUN = 16  # Gather copies run by run, so shorter ones go faster as a strided view
_MAX_AXES = 5


def _strides(table: Array) -> list[tuple[int, int]] | None:
    """The length and the stride of each axis, outermost first, if the table is a strided view."""
    axes: list[tuple[int, int]] = []
    while table.size > 1:
        steps = np.diff(table)
        length = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else table.size
        if table.size % length or (np.diff(table.reshape(-1, length)) != steps[0]).any():
            return None
        axes.insert(0, (length, int(steps[0])))
        table = table[::length]
    return axes


def _as_view(source: Traced, table: Array) -> Traced | None:
    """source[:, table] by Reshape, Slice, Transpose and Expand, if those can say it."""
    axes, (batch, size) = _strides(table), source.shape
    if axes is None or len(axes) > _MAX_AXES or any(stride < 0 for _, stride in axes):
        return None
    lengths = {stride: length for length, stride in axes if stride}
    if len(lengths) < sum(stride > 0 for _, stride in axes):
        return None
    strides = sorted({*lengths, 1}, reverse=True)
    nesting = list(itertools.pairwise([size, *strides]))
    if any(outer % inner for outer, inner in nesting):
        return None
    dims = [outer // inner for outer, inner in nesting]
    starts = [int(start) for start in np.unravel_index(table[0], dims)]
    ends = [start + lengths.get(stride, 1) for start, stride in zip(starts, strides, strict=True)]
    if any(end > dim for end, dim in zip(ends, dims, strict=True)):
        return None
    view = source.reshape(batch, *dims)[(slice(None), *map(slice, starts, ends))]
    order = [1 + strides.index(stride) for _, stride in axes if stride]
    view = view.transpose(0, *order, *[a for a in range(1, view.ndim) if a not in order])
    view = view.reshape(batch, *[length if stride else 1 for length, stride in axes])
    return source.xp.broadcast_to(view, (batch, *[length for length, _ in axes]))


def gather(source: Traced, index: Index, fill: float = 0) -> Traced:
    """source[:, index] of a (batch, size) array, with `fill` where the index is padding."""
    xp, (batch, size) = source.xp, source.shape
    if index.step == 0 and index.run > 1:
        once = gather(source, Index(index.starts), fill)[..., None]
        return xp.broadcast_to(once, (*once.shape[:2], index.run)).reshape(batch, -1)
    run = int(np.gcd.reduce(index.starts[index.starts >= 0], initial=np.gcd(index.run, size)))
    if not index.padded and (run < _LONG_RUN or index.run == index.size):
        view = _as_view(source, index.dense())
        if view is not None:
            return view.reshape(batch, -1)
    rows = source.reshape(batch, -1, run)
    if index.padded:  # padding is −1, which is the last row
        filling = xp.broadcast_to(xp.asarray(fill, source.dtype), (batch, 1, run))
        rows = xp.concatenate([rows, filling], 1)
    chosen = xp.asarray(index.every(run) // run, np.int32)
    if run > 1:
        return rows.take(chosen, 1).reshape(batch, -1)
    return xp.take_along_axis(rows[..., 0], xp.broadcast_to(chosen, (batch, index.size)), 1)
