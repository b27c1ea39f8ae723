"""Reading and writing through an index, on NumPy arrays of shape (batch, size)."""

from __future__ import annotations

import numpy as np

from onnxcshap.graph.index import Index
from onnxcshap.plumbing.arrays import Array


def _as_view(array: Array, index: Index) -> Array | None:
    """With an axis for each digit, if the index is strides alone."""
    if index.is_empty or any(digit.table for digit in index.digits):
        return None
    if not 0 <= index.bounds[0] <= index.bounds[1] < array.shape[1]:
        raise IndexError(f"{index} reads outside {array.shape[1]} elements")
    shape = (len(array), *[digit.length for digit in index.digits])
    strides = (array.strides[0], *[digit.stride * array.strides[1] for digit in index.digits])
    return np.lib.stride_tricks.as_strided(array[:, index.start :], shape, strides)


def gathered(source: Array, index: Index, fill: float = 0) -> Array:
    """source[:, index], with `fill` for padding. A source of one element stands for any size."""
    if index.is_identity(source.shape[1]):
        return source
    index = index.scaled(0) if source.shape[1] == 1 else index
    if (view := _as_view(source, index)) is not None:
        return view.reshape(len(source), -1)
    width, rows = index.in_rows(source.shape[1])
    taken = source.reshape(len(source), -1, width).take(rows, axis=1, mode="wrap")
    if index.padded:
        taken = taken.astype(np.result_type(taken, fill), copy=False)
        taken[:, rows < 0] = fill
    return taken.reshape(len(source), -1)


def write(target: Array, index: Index, values: Array) -> None:
    """target[:, index] = values, except at padding."""
    values = np.broadcast_to(values, (len(values), index.size))
    if (view := _as_view(target, index)) is not None:
        view[...] = values.reshape(len(values), *view.shape[1:])
        return
    width, rows = index.in_rows(target.shape[1])
    kept = rows >= 0 if index.padded else slice(None)
    in_rows = values.reshape(len(values), -1, width)
    target.reshape(len(target), -1, width)[:, rows[kept]] = in_rows[:, kept]
