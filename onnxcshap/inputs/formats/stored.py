"""Arrays that stay in their files until some of their samples are asked for."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.numpy_files import native
from onnxcshap.inputs.formats.timing import Clock, Recorded, Timing
from onnxcshap.plumbing.arrays import Array

Kind = Literal["array", "matlab", "picture", "recording"]
Key = slice | Array


@dataclass(frozen=True)
class Stored:
    """One array as its format defines it.

    A picture is (height, width, channels), and a recording is (time, channels).
    """

    shape: tuple[int, ...]
    is_complex: bool
    read: Callable[[tuple[Key, ...]], Array]  # takes slices, and at most one sorted index array
    kind: Kind = "array"
    full_scale: int | None = None  # what scale=unit divides whole numbers by
    default_scale: str | None = "none"  # None where no convention settles it
    clock: Clock = field(default_factory=Clock)  # of a recording

    @classmethod
    def of(cls, array: Array, kind: Kind = "array") -> Stored:
        check_numbers(array.dtype)
        return cls(array.shape, array.dtype.kind == "c", partial(part_of, array), kind)


# A file's arrays by name, each opened only if it is chosen. A nameless array is "".
Contents = dict[str, Callable[[], Stored]]


@dataclass(frozen=True)
class Rows:
    """Samples that are read on demand. A slice or an array of indices gives a NumPy array."""

    count: int
    fetch: Callable[[Array], Array]  # takes sorted, distinct indices
    name: Callable[[int], str] = str  # where a sample is found: its row, or its file in a folder
    timing: Timing | None = None
    starts: Callable[[Array], Array] | None = None  # as `Recorded` has them, from indices

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, slice):
            key = np.arange(*key.indices(self.count))
        indices = np.asarray(key)
        if indices.dtype.kind not in "iu" or np.any(
            (indices < -self.count) | (indices >= len(self))
        ):
            raise IndexError(f"{key!r} is not an index into {self.count} samples")
        distinct, order = np.unique(indices % self.count, return_inverse=True)
        found = native(self.fetch(distinct if distinct.size else np.zeros(1, int)))
        return found if np.array_equal(distinct, indices) and distinct.size else found[order]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def read(self, key: slice | Array = slice(None)) -> Array | Recorded:
        """These samples, with their timing if they have one."""
        if self.timing is None:
            return self[key]
        indices = np.arange(*key.indices(self.count)) if isinstance(key, slice) else key
        return Recorded(self[key], self.timing, self.starts(indices) if self.starts else None)

    def subset(self, indices: Array) -> Rows:
        starts = self.starts
        return replace(
            self,
            count=len(indices),
            fetch=lambda chosen: self[indices[chosen]],
            name=lambda n: self.name(int(indices[n])),
            starts=starts and (lambda chosen: starts(indices[chosen])),
        )


def sample_names(found: Rows | Mapping[str, Rows], numbers: Iterable[int]) -> list[str]:
    """Such as "235", "cats/7.png", or "day2.npy[5]" in a file of several samples."""
    rows = found if isinstance(found, Rows) else max(found.values(), key=len)
    # A file's name may not be Unicode.
    return [rows.name(int(n)).encode(errors="backslashreplace").decode() for n in numbers]


def part_of(array: Any, key: Any) -> Array:
    """`array[key]`. The pages of a mapped file are let go, or a long read would pile them up."""
    found: Array = array[key]
    if isinstance(array, np.memmap) and array.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        found, owner = np.array(found), array.base
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)
    return found


def as_key(indices: Array) -> Key:
    """A run of sorted indices as a slice, which every format reads faster."""
    first, last = int(indices[0]), int(indices[-1])
    return slice(first, last + 1) if last - first + 1 == len(indices) else indices


def joined(real: Array, imaginary: Array) -> Array:
    values = np.empty(np.shape(real), np.result_type(real, imaginary, np.complex64))
    values.real, values.imag = real, imaginary
    return values


def check_numbers(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biufc" and "float" not in dtype.name:
        raise InputError(f"it holds an array of type {dtype}, and not of numbers")
