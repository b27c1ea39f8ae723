"""Reads through an index, in as few and as large copies as it allows."""

from __future__ import annotations

import itertools

import numpy as np

from onnxcshap.exporting.tracing import Traced
from onnxcshap.graph.index import Index

_LONG_RUN = 16  # Gather copies run by run, so shorter ones go faster as a strided view
_MAX_AXES = 5


def _as_view(source: Traced, index: Index) -> Traced | None:
    """source[:, index] by Reshape, Slice, Transpose and Expand, if those can say it."""
    axes, (batch, size) = [(digit.length, digit.stride) for digit in index.digits], source.shape
    if len(axes) > _MAX_AXES or any(digit.table or digit.stride < 0 for digit in index.digits):
        return None
    lengths = {stride: length for length, stride in axes if stride}
    if len(lengths) < sum(stride > 0 for _, stride in axes):
        return None
    strides = sorted({*lengths, 1}, reverse=True)
    nesting = list(itertools.pairwise([size, *strides]))
    if any(outer % inner for outer, inner in nesting):
        return None
    dims = [outer // inner for outer, inner in nesting]
    starts = [int(start) for start in np.unravel_index(index.start, dims)]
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
    if index.digits and (last := index.digits[-1]).repeats:
        once = gather(source, Index.of(index.start, index.digits[:-1]), fill)[..., None]
        return xp.broadcast_to(once, (*once.shape[:2], last.length)).reshape(batch, -1)
    run = index.row_width(size)
    if not index.padded and (run < _LONG_RUN or index.run == index.size):
        view = _as_view(source, index)
        if view is not None:
            return view.reshape(batch, -1)
    rows = source.reshape(batch, -1, run)
    if index.padded:  # padding is −1, which is the last row
        filling = xp.broadcast_to(xp.asarray(fill, source.dtype), (batch, 1, run))
        rows = xp.concatenate([rows, filling], 1)
    chosen = xp.asarray(index.rows(run).dense(), np.int32)
    if run > 1:
        return rows.take(chosen, 1).reshape(batch, -1)
    return xp.take_along_axis(rows[..., 0], xp.broadcast_to(chosen, (batch, index.size)), 1)
