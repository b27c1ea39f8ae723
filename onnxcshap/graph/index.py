"""Index tables: the one form that every view, window and layout takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from onnxcshap.plumbing.arrays import Array

PAD = -1


# Most tables are views of these, and then their strides tell their runs without a search.
_countings: WeakValueDictionary[int, Array] = WeakValueDictionary()


def positions(*shape: int) -> Array:
    """The flat position of each element of an array of this shape. It is shared, so read-only."""
    size = math.prod(map(int, shape))
    counting = _countings.get(size)
    if counting is None:
        counting = _countings[size] = np.arange(size, dtype=np.int32)
        counting.flags.writeable = False
    return counting.reshape(shape)


def inverse(permutation: Array) -> Array:
    """The permutation that undoes this one."""
    undone = np.empty(permutation.size, np.int32)
    undone[permutation.ravel()] = positions(permutation.size)
    return undone


def same_table(a: Array, b: Array) -> bool:
    return a is b or a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b)


def _runs_by_strides(table: Array) -> tuple[int, Array] | None:
    """The step and starts of a view of `positions` whose last axes count up or repeat."""
    if table.base is None or table.base is not _countings.get(getattr(table.base, "size", -1)):
        return None
    table = table.squeeze()
    if table.size < 2 or table.strides[-1] not in (0, table.itemsize):
        return None
    step = table.strides[-1] // table.itemsize
    span = table.strides[-1]
    while table.ndim and table.strides[-1] == span:
        table, span = table[..., 0], span * table.shape[-1]
    return step, table


def _runs_by_search(flat: Array, padded: bool) -> tuple[int, Array]:
    steps = np.diff(flat)
    step = 0 if flat.size > 1 and np.count_nonzero(steps) * 2 <= steps.size else 1
    if padded:
        absent = flat < 0
        if np.count_nonzero(steps == 1) > np.count_nonzero((steps == 0) & ~absent[1:]):
            step = 1
    return step, _run_starts(flat, steps != step, padded)


def _run_starts(flat: Array, breaks: Array, padded: bool) -> Array:
    """`breaks` marks the entries that the next does not follow on from."""
    if padded:
        absent = flat < 0
        breaks = (breaks & ~(absent[1:] & absent[:-1])) | (absent[1:] != absent[:-1])
    if breaks[:1].any():
        return flat
    return flat[:: np.gcd.reduce(np.flatnonzero(breaks) + 1, initial=flat.size)]


class Index:
    """Flat positions in another value, or PAD, kept as equal runs that count up or repeat.

    Runs make the table small, and tell a kernel where it can load whole vectors.
    """

    def __init__(self, table: Array) -> None:
        table = np.asarray(table)
        runs = _runs_by_strides(table)
        padded = not runs and bool(table.min() < 0)
        self._set(table.size, padded, *(runs or _runs_by_search(table.ravel(), padded)))

    def _set(self, size: int, padded: bool, step: int, starts: Array) -> None:
        self.starts = starts.astype(np.int32, order="C").ravel()
        self.size, self.padded, self.step, self.run = size, padded, step, size // starts.size
        self._hash = hash((self.size, self.step, self.starts.tobytes()))

    @classmethod
    def of_runs(cls, starts: Array, length: int) -> Index:
        """The table that counts up `length` from each start, without writing it out."""
        flat = np.maximum(starts, PAD).ravel()
        if length == 1 or flat.max() < 0:
            return cls(flat.repeat(length))
        index, padded = cls.__new__(cls), bool(flat.min() < 0)
        index._set(
            flat.size * length, padded, 1, _run_starts(flat, np.diff(flat) != length, padded)
        )
        return index

    @classmethod
    def joined(cls, indexes: Sequence[Index]) -> Index:
        """These tables, end to end."""
        return cls(np.concatenate([index.dense() for index in indexes]))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Index)
            and (self._hash, self.size) == (other._hash, other.size)
            and np.array_equal(self.starts, other.starts)
        )

    def __repr__(self) -> str:
        return f"runs of {self.run}" + " padded" * self.padded

    def every(self, length: int) -> Array:
        """Each `length`-th entry, where `length` divides the run."""
        if length == self.run:
            return np.maximum(self.starts, PAD)
        within = np.arange(0, self.run, length, dtype=np.int32) * np.int32(self.step)
        table = self.starts[:, None] + within
        if self.padded:
            table[self.starts < 0] = PAD
        return table.ravel()

    def dense(self) -> Array:
        return self.every(1)

    def in_rows(self, size: int) -> tuple[int, Array]:
        """The widest rows of a source of this size that the table reads whole, and which."""
        width = int(np.gcd.reduce(self.starts[self.starts > 0], initial=math.gcd(self.run, size)))
        width = width if self.step else 1
        return width, self.every(width) // np.int32(width)

    def is_identity(self, size: int) -> bool:
        return self.run == self.size == size and self.starts[0] == 0 and self.step == 1

    @cached_property
    def injective(self) -> bool:
        """Whether no position appears twice."""
        starts = np.sort(self.starts[self.starts >= 0])
        return (self.step == 1 or self.run == 1) and bool((np.diff(starts) >= self.run).all())

    def through(self, inner: Index) -> Index:
        """inner[self], with the padding of both."""
        width, rows = self.in_rows(inner.run if inner.step else 1)
        return Index.of_runs(np.where(rows < 0, PAD, inner.every(width)[rows]), width)
