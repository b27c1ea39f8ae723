"""Index tables: the one form that every view, window and layout takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PAD = -1


def positions(*shape: int) -> Array:
    """The flat position of each element of an array of this shape."""
    return np.arange(int(np.prod(shape)), dtype=np.int32).reshape(shape)


def inverse(permutation: Array) -> Array:
    """The permutation that undoes this one."""
    undone = np.empty(permutation.size, np.int32)
    undone[permutation.ravel()] = positions(permutation.size)
    return undone


class Index:
    """Flat positions in another value, or PAD, kept as equal runs that count up or repeat.

    Runs make the table small, and tell a kernel where it can load whole vectors.
    """

    def __init__(self, table: Array) -> None:
        flat = np.ravel(table)
        self.size = flat.size
        self.padded = bool(flat.min() < 0)
        steps = np.diff(flat)
        self.step = 0 if flat.size > 1 and np.count_nonzero(steps) * 2 <= steps.size else 1
        breaks = steps != self.step
        if self.padded:
            absent = flat < 0
            if np.count_nonzero(steps == 1) > np.count_nonzero((steps == 0) & ~absent[1:]):
                self.step, breaks = 1, steps != 1
            breaks = (breaks & ~(absent[1:] & absent[:-1])) | (absent[1:] != absent[:-1])
        self.run = int(np.gcd.reduce(np.flatnonzero(breaks) + 1, initial=flat.size))
        self.starts = flat[:: self.run].astype(np.int32)
        self._hash = hash((self.size, self.step, self.starts.tobytes()))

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
        within = np.arange(0, self.run, length, dtype=np.int32) * np.int32(self.step)
        table = self.starts[:, None] + within
        if self.padded:
            table[self.starts < 0] = PAD
        return table.ravel()

    def dense(self) -> Array:
        return self.every(1)

    def is_identity(self, size: int) -> bool:
        return self.run == self.size == size and self.starts[0] == 0 and self.step == 1

    @cached_property
    def injective(self) -> bool:
        """Whether no position appears twice."""
        starts = np.sort(self.starts[self.starts >= 0])
        return (self.step == 1 or self.run == 1) and bool((np.diff(starts) >= self.run).all())

    def mapped(self, function: Callable[[Array], Array]) -> Index:
        """This table with `function` applied to each position, and its padding kept."""
        table = self.dense()
        mapped = function(table)
        return Index(np.where(table < 0, PAD, mapped) if self.padded else mapped)
