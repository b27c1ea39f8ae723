"""Arrays that stay in their files until some of their samples are asked for."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.georeference import Georeference
from onnxcshap.inputs.formats.grid import Grid
from onnxcshap.inputs.formats.numpy_files import native
from onnxcshap.inputs.formats.timing import Clock, Recorded, Timing
from onnxcshap.legend import Axes
from onnxcshap.plumbing.arrays import Array

Kind = Literal["array", "matlab", "pages", "picture", "raster", "recording", "slices", "volume"]
Key = slice | Array
OWN_SCALE = "file"  # as scale= names the scales and offsets that a raster's file has
PART_NAMES = (("real", "imag"), ("real", "imaginary"), ("re", "im"), ("r", "i"), ("i", "q"))


@dataclass(frozen=True)
class Stored:
    """One array as its format defines it.

    A picture or a raster is (rows, columns, channels), and a recording is (time, channels).
    Pages may count samples along their first axis, slices do, and a volume may along its last.
    """

    shape: tuple[int, ...]
    is_complex: bool
    read: Callable[[tuple[Key, ...]], Array]  # takes slices, and at most one sorted index array
    kind: Kind = "array"
    full_scale: int | None = None  # what scale=unit divides whole numbers by
    default_scale: str | None = "none"  # None where no convention settles it
    clock: Clock = field(default_factory=Clock)  # of a recording
    channel_names: tuple[str, ...] = ()  # of a raster, if its file has them
    georeference: Georeference | None = None
    corner: tuple[int, int] = (0, 0)  # of a crop, in its raster
    no_data: float | None = None  # the value that a raster has for missing pixels
    coil_axis: int | None = None  # it may lie past the last axis, for one coil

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
    axes: Axes = ()  # as `Recorded` has them
    grid: Grid | None = None  # if they are all the patches of a scene
    source: Rows | None = None  # its rows of pixels, which are far less to read
    gaps: Callable[[Array], Array] | None = None  # which of a scene's patches lack a pixel
    cut: Grid | None = None  # as `Recorded` has it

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
        """These samples, with what their file says of them, if anything."""
        if self.timing is None and not (self.axes or self.cut):
            return self[key]
        indices = np.arange(*key.indices(self.count)) if isinstance(key, slice) else key
        starts = self.starts(indices) if self.starts else None
        return Recorded(self[key], self.timing, starts, self.axes, self.cut)

    def subset(self, indices: Array) -> Rows:
        starts = self.starts
        return replace(
            self,
            count=len(indices),
            fetch=lambda chosen: self[indices[chosen]],
            name=lambda n: self.name(int(indices[n])),
            starts=starts and (lambda chosen: starts(indices[chosen])),
            grid=None,
            source=None,
            gaps=None,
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


def whole_key(key: tuple[Key, ...], rank: int) -> tuple[Key, ...]:
    return (*key, *[slice(None)] * (rank - len(key)))


def in_window(
    key: tuple[Key, ...], shape: tuple[int, ...], read: Callable[[tuple[slice, ...]], Array]
) -> Array:
    """For a format that reads only whole boxes: the one around the key, less what is not asked."""
    places = [np.arange(n)[each] for n, each in zip(shape, whole_key(key, len(shape)), strict=True)]
    box = tuple(slice(int(p.min()), int(p.max()) + 1) if len(p) else slice(0, 1) for p in places)
    values = read(box)
    for axis, (own, span) in enumerate(zip(places, box, strict=True)):
        if not np.array_equal(own, np.arange(span.start, span.stop)):
            values = values.take(own - span.start, axis)
    return values


def raster(
    shape: tuple[int, ...],
    is_complex: bool,
    read: Callable[[slice, slice, list[int]], Array],
    **fields: Any,
) -> Stored:
    """`read` is given rows and columns from a start to a stop, and a list of channels."""

    def read_key(key: tuple[Key, ...]) -> Array:
        *plane, chosen = whole_key(key, 3)
        channels = np.arange(shape[2])[chosen].tolist()
        return in_window(tuple(plane), shape[:2], lambda box: read(box[0], box[1], channels))

    return Stored(shape, is_complex, read_key, "raster", **fields)


def with_gaps(stored: Stored) -> Stored:
    """Missing pixels become NaN, which no sample may have. A zero is as often a real value."""

    def read(key: tuple[Key, ...]) -> Array:
        values = stored.read(key)
        return np.where(values == stored.no_data, np.float32("nan"), values)

    return replace(stored, read=read) if stored.no_data else stored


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
