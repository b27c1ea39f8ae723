"""The axes of an index. A position's digit along each adds an offset: by a stride, or a table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnxcshap.plumbing.arrays import Array

# Padding, among offsets. It stays far below any real offset through sums and scaling.
GAP = -(2**52)
_LOWEST = GAP // 2
_SMALL_TABLE = 2**10


def is_gap(offsets: Array) -> Array:
    return np.asarray(offsets < _LOWEST)


class Digit(NamedTuple):
    """The offsets are multiples of `stride`, or else `table`: int64, the least of them 0."""

    length: int
    stride: int = 0
    table: bytes | None = None
    padded: bool = False
    reach: int = 0  # a table's greatest offset

    @property
    def offsets(self) -> Array:
        if self.table is None:
            return np.arange(self.length, dtype=np.int64) * self.stride
        return np.frombuffer(self.table, np.int64)

    @property
    def bounds(self) -> tuple[int, int]:
        last = self.reach or self.stride * (self.length - 1)
        return min(last, 0), max(last, 0)

    @property
    def repeats(self) -> bool:
        """Whether it adds nothing, as a broadcast axis does."""
        return self.table is None and not self.stride

    @property
    def kept(self) -> Array:
        """The entries that are not padding."""
        return np.flatnonzero(self.offsets >= 0) if self.padded else np.arange(self.length)

    def scaled(self, factor: int) -> Digit | Array:
        if self.table is None:
            return Digit(self.length, self.stride * factor)
        offsets = self.offsets
        return np.where(offsets < 0, GAP, np.maximum(offsets, 0) * factor)


Digits = tuple[Digit, ...]  # the slowest first


def length_of(digits: Iterable[Digit]) -> int:
    return math.prod([digit.length for digit in digits])


def written_out(digits: Sequence[Digit], start: int = 0) -> Array:
    """The offsets of all positions, with GAP for padding."""
    offsets = np.full(1, start, np.int64)
    for digit in digits:
        offsets = (offsets[:, None] + digit.offsets).ravel()
    return np.where(is_gap(offsets), GAP, offsets) if any(d.padded for d in digits) else offsets


def as_table(offsets: Array) -> tuple[int, Digit]:
    """The least offset, and the one digit that adds the rest. Some offset must be no gap."""
    low, high = int(offsets.min()), int(offsets.max())
    if padded := low < _LOWEST:
        gaps = is_gap(offsets)
        low = int(offsets[~gaps].min())
        table = np.where(gaps, GAP, offsets - low)
    else:
        table = offsets - low
    return low, Digit(offsets.size, 0, table.tobytes(), padded, high - low)


@lru_cache(256)
def divisors(number: int) -> list[int]:
    """In rising order."""
    small = np.arange(1, math.isqrt(number) + 1)
    small = small[number % small == 0]
    return sorted({*small.tolist(), *(number // small).tolist()})


def _growing(count: int, step: int = _SMALL_TABLE) -> Iterator[slice]:
    """Spans up to a size that stays in cache. A search through them often ends in the first."""
    start, most = 0, 32 * step
    while start < count:
        yield slice(start, start := min(start + step, count))
        step = min(4 * step, most)


def _run(offsets: Array, gaps: Array, first: int) -> tuple[int, int]:
    """The length and the stride of the longest runs that all rows of a table are."""
    if first + 1 == offsets.size or gaps[first + 1]:
        return 1, 0
    stride = int(offsets[first + 1] - offsets[first])
    width = offsets.size
    for span in _growing(offsets.size - 1):
        after = slice(span.start + 1, span.stop + 1)
        breaks = (offsets[after] - offsets[span] != stride) & ~(gaps[after] & gaps[span])
        places = np.flatnonzero(breaks) + after.start
        if (width := int(np.gcd.reduce(places[places % width > 0], initial=width))) == 1:
            break
    return width, stride


def _blocks(rows: int, width: int) -> Iterator[tuple[slice, slice]]:
    """A thin grid over a table, where a wrong pattern mostly shows; and then all of it."""
    if rows * width > _SMALL_TABLE:
        yield slice(None, None, rows // 32 | 1), slice(None, None, width // 32 | 1)
    for some in _growing(rows, -(-_SMALL_TABLE // width)):
        yield some, slice(None)


def _shortest_pattern(offsets: Array, gaps: Array, first: int) -> int:
    """The shortest rows that all differ from each other by a constant."""
    last = offsets.size - 1 - int(gaps[::-1].argmin())
    for width in divisors(offsets.size)[1:-1]:
        rows, (row, column) = offsets.reshape(-1, width), divmod(first, width)
        if offsets[last] - rows[last // width, column] != rows[row, last % width] - offsets[first]:
            continue
        for some, columns in _blocks(*rows.shape):
            expected = rows[some, column, None] + (rows[row, columns] - offsets[first])
            if (np.where(is_gap(expected), GAP, expected) != rows[some, columns]).any():
                break
        else:
            return width
    return offsets.size


def _factored(offsets: Array) -> tuple[int, Digits]:
    digits, start = list[Digit](), 0
    while offsets.size > 1:
        gaps = is_gap(offsets)
        first = int(gaps.argmin())
        width, stride = _run(offsets, gaps, first)
        if width > 1:
            digits.append(Digit(width, stride))
        else:
            width = _shortest_pattern(offsets, gaps, first)
            low, digit = as_table(offsets[first - first % width :][:width])
            start += low - int(offsets[first])
            digits.append(digit)
        offsets = offsets[first % width :: width]
    return start + int(offsets[0]), tuple(digits[::-1])


@lru_cache(2048)
def _small_factored(table: bytes) -> tuple[int, Digits]:
    return _factored(np.frombuffer(table, np.int64))


def factored(offsets: Array) -> tuple[int, Digits]:
    """A start, and the finest digits that give these offsets. Some offset must be no gap."""
    offsets = np.where(is_gap(offsets), GAP, offsets)
    return (
        _small_factored(offsets.tobytes()) if offsets.size <= _SMALL_TABLE else _factored(offsets)
    )


def merged(digits: Iterable[Digit]) -> Digits:
    """With neighbours that make one stride joined. Equal tables then have equal digits."""
    found: list[Digit] = []
    for digit in digits:
        if digit.length == 1:
            continue
        outer = found[-1] if found and digit.table is None else None
        if outer and outer.table is None and outer.stride == digit.length * digit.stride:
            found[-1] = Digit(outer.length * digit.length, digit.stride)
        else:
            found.append(digit)
    return tuple(found)


def cut(digits: Digits, width: int) -> tuple[Digits, Digits] | None:
    """The digits between rows of this width and those along a row, if they part there."""
    place = len(digits)
    while width > 1 and place and width % digits[place - 1].length == 0:
        place -= 1
        width //= digits[place].length
    if width == 1:
        return digits[:place], digits[place:]
    if not place or (digit := digits[place - 1]).table is not None or digit.length % width:
        return None
    outer, inner = Digit(digit.length // width, digit.stride * width), Digit(width, digit.stride)
    return (*digits[: place - 1], outer), (inner, *digits[place:])


def widths(digits: Digits) -> list[int]:
    """The rows that end where a digit does, from the shortest to the whole."""
    found, width = [], 1
    for digit in reversed(digits):
        found.append(width := width * digit.length)
    return found
