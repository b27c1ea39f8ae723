"""Indexes: the one form that every view and layout takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from onnxcshap.graph.composition import composed, coordinates, inverted
from onnxcshap.graph.digits import (
    GAP,
    Digit,
    Digits,
    cut,
    factored,
    is_gap,
    length_of,
    merged,
    widths,
    written_out,
)
from onnxcshap.plumbing.arrays import Array

PAD = -1


def positions(*shape: int) -> Array:
    """The flat position of each element of an array of this shape."""
    return np.arange(math.prod(map(int, shape)), dtype=np.int32).reshape(shape)


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Index:
    """Flat positions in another value, or PAD: a start, plus an offset for each digit.

    A strided view has no table at all. A padded or gathered axis has one as long as that axis.
    """

    start: int
    digits: Digits
    size: int

    def __init__(self, table: Array) -> None:
        """From the positions, written out."""
        table = np.asarray(table)
        stored = table[tuple(slice(None if step else 1) for step in table.strides)]
        offsets = stored.ravel().astype(np.int64)
        offsets[offsets < 0] = GAP
        index = Index.of(0, [offsets])
        if stored.size < table.size:
            index = Index.spreading(stored.shape, table.shape).through(index)
        self._set(index.start, index.digits)

    def _set(self, start: int, digits: Digits) -> None:
        self.start, self.digits, self.size = start, digits, length_of(digits)
        self._hash = hash((start, digits))

    @classmethod
    def of(cls, start: int, axes: Iterable[Digit | Array]) -> Index:
        """From each axis's offsets, the slowest first. An array of them has GAP for padding."""
        digits: list[Digit] = []
        for axis in axes:
            if isinstance(axis, Digit):
                digits.append(axis)
            elif is_gap(axis.max()):
                start, digits = GAP, [*digits, Digit(axis.size)]
            else:
                first, found = factored(axis)
                start, digits = start + first, [*digits, *found]
        if start < GAP // 2:
            start, digits = GAP, [Digit(length_of(digits))]
        index = cls.__new__(cls)
        index._set(start, merged(digits))
        return index

    @classmethod
    def strided(cls, *axes: tuple[int, int], start: int = 0) -> Index:
        """From the length and the stride of each axis."""
        return cls.of(int(start), [Digit(int(length), int(stride)) for length, stride in axes])

    @classmethod
    def counting(cls, size: int, start: int = 0) -> Index:
        return cls.strided((size, 1), start=start)

    @classmethod
    def repeating(cls, period: int, size: int) -> Index:
        return cls.strided((size // period, 0), (period, 1))

    @classmethod
    def spreading(cls, shape: Sequence[int], to: Sequence[int]) -> Index:
        """The elements of an array, broadcast to a larger shape."""
        shape = [1] * (len(to) - len(shape)) + list(shape)
        strides = [s * (dim > 1) for s, dim in zip(strides_of(shape), shape, strict=True)]
        return cls.strided(*zip(to, strides, strict=True))

    @classmethod
    def transposing(cls, shape: Sequence[int], order: Iterable[int]) -> Index:
        strides = strides_of(shape)
        return cls.strided(*[(shape[axis], strides[axis]) for axis in order])

    @classmethod
    def grid(cls, *axes: tuple[Index, int]) -> Index:
        """Every combination of coordinates, from each axis's coordinates and its stride."""
        scaled = [index.scaled(stride) for index, stride in axes]
        return cls.of(sum(each.start for each in scaled), [d for e in scaled for d in e.digits])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.start, self.digits) == (other.start, other.digits)

    def __repr__(self) -> str:
        axes = [f"{d.length} by {'table' if d.table else d.stride}" for d in self.digits]
        return " × ".join(axes or ["1"]) + " padded" * self.padded

    @property
    def is_empty(self) -> bool:
        """Whether all is padding."""
        return self.start == GAP

    @cached_property
    def padded(self) -> bool:
        return self.is_empty or any(digit.padded for digit in self.digits)

    @cached_property
    def count(self) -> int:
        """Of the entries that are not padding."""
        lengths = (len(digit.kept) if digit.padded else digit.length for digit in self.digits)
        return 0 if self.is_empty else math.prod(lengths)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest position."""
        low, high = (sum(digit.bounds[end] for digit in self.digits) for end in (0, 1))
        return self.start + low, self.start + high

    @property
    def run(self) -> int:
        """The length of the rows that all count up."""
        return self.digits[-1].length if self.digits and self.digits[-1].stride == 1 else 1

    def is_identity(self, size: int) -> bool:
        return self.size == size and not self.start and self.run == size

    @cached_property
    def injective(self) -> bool:
        """Whether no position appears twice."""
        if self.count < 2:
            return True
        spans = []
        for digit in self.digits:
            low, high = digit.bounds
            closest = abs(digit.stride)
            if digit.table is not None:
                closest = int(np.diff(np.sort(digit.offsets[digit.kept])).min(initial=high + 1))
            if not closest:
                return False
            spans += [(closest, high - low)] * (high > low)
        reach, is_nested = 0, True
        for closest, span in sorted(spans):
            reach, is_nested = reach + span, is_nested and closest > reach
        if is_nested or self.count > reach + 1:
            return is_nested
        rows = self.in_rows(0)[1]
        ordered = np.sort(rows[rows >= 0])  # np.unique hashes, which is a hundred times slower
        return bool((ordered[1:] != ordered[:-1]).all())

    def dense(self) -> Array:
        """Written out. For what is small, or truly irregular."""
        return np.maximum(written_out(self.digits, self.start), PAD).astype(np.int32)

    def at(self, entries: Array) -> Array:
        """Some entries. Padding among them stays padding."""
        found = np.where(entries < 0, GAP, np.int64(self.start))
        places = coordinates(np.maximum(entries, 0).astype(np.int64), self.digits)
        for digit, along in zip(self.digits, places, strict=False):
            found += along * digit.stride if digit.table is None else digit.offsets[along]
        return np.maximum(found, PAD)

    def scaled(self, factor: int) -> Index:
        if factor == 1 or self.is_empty:
            return self
        return Index.of(self.start * factor, [digit.scaled(factor) for digit in self.digits])

    def shifted(self, offset: int) -> Index:
        return Index.of(self.start + offset, self.digits)

    def widened(self, width: int) -> Index:
        """Each position as a row of this width."""
        return Index.grid((self, width), (Index.counting(width), 1))

    def row_width(self, size: int) -> int:
        """Of the widest rows of a source of this size that it reads whole."""
        units = [
            d.stride if d.table is None else int(np.gcd.reduce(np.maximum(d.offsets, 0)))
            for d in self.digits[:-1]
        ]
        return math.gcd(self.run, size, self.start, *units)

    def rows(self, width: int) -> Index:
        """Which rows of this width it reads, where `width` divides `row_width`."""
        parts = cut(self.digits, width)
        assert parts is not None
        axes = [
            Digit(d.length, d.stride // width)
            if d.table is None
            else np.where(d.offsets < 0, GAP, d.offsets // width)
            for d in parts[0]
        ]
        return Index.of(GAP if self.is_empty else self.start // width, axes)

    def in_rows(self, size: int) -> tuple[int, Array]:
        """`row_width`, and those rows written out."""
        width = self.row_width(size)
        return width, self.rows(width).dense()

    def through(self, inner: Index) -> Index:
        """inner[self], with the padding of both."""
        if self.is_empty or inner.is_empty:
            return Index.of(GAP, [Digit(self.size)])
        if self.is_identity(inner.size):
            return inner
        if len(inner.digits) < 2 and not any(digit.table for digit in inner.digits):
            return self.scaled(sum(digit.stride for digit in inner.digits)).shifted(inner.start)
        start, axes = composed(self.start, self.digits, inner.digits)
        return Index.of(start + inner.start, axes)

    def inverse(self, size: int) -> Index:
        """For each of `size` positions, an entry that has it, or PAD."""
        if self.is_empty:
            return Index.of(GAP, [Digit(size)])
        return (
            self if self.is_identity(size) else Index.of(*inverted(self.start, self.digits, size))
        )

    def _places(self) -> list[Digit]:
        places = [1, *widths(self.digits)][-2::-1]
        return [Digit(d.length, place) for d, place in zip(self.digits, places, strict=True)]

    def present(self) -> Index:
        """The entries that are not padding, of which there must be some."""
        pairs = zip(self.digits, self._places(), strict=True)
        return Index.of(0, [d.kept * own.stride if d.padded else own for d, own in pairs])

    def absent(self) -> list[Index]:
        """The entries that are padding, in a few boxes."""
        if self.is_empty:
            return [Index.counting(self.size)]
        boxes, axes = [], list[Digit | Array](places := self._places())
        for i, (digit, own) in enumerate(zip(self.digits, places, strict=True)):
            if digit.padded:
                axes[i] = np.flatnonzero(digit.offsets < 0) * own.stride
                boxes.append(Index.of(0, axes))
                axes[i] = digit.kept * own.stride
        return boxes

    def without_repeats(self) -> tuple[Index, Index]:
        """The index less its broadcast axes, and the entry of that for each of its own."""
        kept = Index.of(self.start, [digit for digit in self.digits if not digit.repeats])
        shape = [1 if digit.repeats else digit.length for digit in self.digits]
        return kept, Index.spreading(shape, [digit.length for digit in self.digits])

    def repeats_first(self) -> Index:
        """Its entries in rows, each of which has `without_repeats` once."""
        order = sorted(range(len(self.digits)), key=lambda axis: not self.digits[axis].repeats)
        return Index.transposing([digit.length for digit in self.digits], order)
