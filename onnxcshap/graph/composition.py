"""Composes and inverts indexes digit by digit, so that the work follows their sides, not sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.graph.digits import (
    GAP,
    Digit,
    Digits,
    as_table,
    divisors,
    is_gap,
    widths,
    written_out,
)
from onnxcshap.plumbing.arrays import Array

# A start, and each axis's offsets.
Raw = tuple[int, list[Digit | Array]]

_LONG_AXIS = 2**12


def coordinates(position: Any, digits: Digits) -> list[Any]:
    """A flat position, or an array of them, along each digit."""
    found = []
    for digit in digits[:0:-1]:
        position, within = divmod(position, digit.length)
        found.append(within)
    return [position, *found[::-1]]


def _split_at(digit: Digit, rows: Sequence[int]) -> list[Digit]:
    """Parts a stride wherever it has gone through whole rows of these widths."""
    parts = []
    for width in rows if digit.stride else ():
        steps = width // math.gcd(width, digit.stride)
        if steps < digit.length and (steps := math.gcd(steps, digit.length)) > 1:
            parts.append(Digit(steps, digit.stride))
            digit = Digit(digit.length // steps, digit.stride * steps)
    return [digit, *parts[::-1]]


class _Move(NamedTuple):
    """How far one outer digit goes along an inner one: so much a step, or by a table."""

    digit: int
    steps: int | Array
    low: int
    high: int


def _moves(number: int, digit: Digit, start: int, inner: Digits) -> Iterator[tuple[int, _Move]]:
    origin = coordinates(start, inner)
    if digit.table is None:
        following, last = coordinates(start + digit.stride, inner), digit.length - 1
        steps = [b - a for a, b in zip(origin, following, strict=True)]
        if all(0 <= a + s * last < d.length for a, s, d in zip(origin, steps, inner, strict=True)):
            for level, step in enumerate(steps):
                if step:
                    yield level, _Move(number, step, min(step * last, 0), max(step * last, 0))
            return
    offsets = np.maximum(digit.offsets, 0) if digit.padded else digit.offsets
    for level, along in enumerate(coordinates(start + offsets, inner)):
        along = along - origin[level]
        if (bounds := (int(along.min()), int(along.max()))) != (0, 0):
            yield level, _Move(number, along, *bounds)


def _composed(start: int, outer: Sequence[Digit], inner: Digits) -> Raw | slice:
    """The result, or else the outer digits that do not move independently of each other."""
    moves: list[list[_Move]] = [[] for _ in inner]
    for number, digit in enumerate(outer):
        for level, move in _moves(number, digit, start, inner) if not digit.repeats else ():
            moves[level].append(move)
    origin = coordinates(start, inner)
    for digit, at, found in zip(inner, origin, moves, strict=True):
        if len(found) > 1 and (
            digit.table is not None
            or at + sum(move.low for move in found) < 0
            or at + sum(move.high for move in found) >= digit.length
        ):
            return slice(found[0].digit, found[-1].digit + 1)
    total, strides = 0, [0] * len(outer)
    tables: list[Any] = [np.minimum(d.offsets, 0) if d.padded else None for d in outer]
    for digit, at, found in zip(inner, origin, moves, strict=True):
        if digit.table is None or not found:
            total += at * digit.stride if digit.table is None else int(digit.offsets[at])
        for number, steps, _, _ in found:
            if isinstance(steps, int) and digit.table is None:
                strides[number] += steps * digit.stride
                continue
            along = np.arange(outer[number].length) * steps if isinstance(steps, int) else steps
            added = along * digit.stride if digit.table is None else digit.offsets[at + along]
            tables[number] = added if tables[number] is None else tables[number] + added
    return total, [
        Digit(own.length, stride) if table is None else table + Digit(own.length, stride).offsets
        for own, stride, table in zip(outer, strides, tables, strict=True)
    ]


def composed(start: int, outer: Digits, inner: Digits) -> Raw:
    """The offsets that `inner` has at the positions that `start` and `outer` give."""
    rows = widths(inner)[:-1]
    digits = [part for digit in outer for part in _split_at(digit, rows)]
    while isinstance(found := _composed(start, digits, inner), slice):
        low, table = as_table(written_out(digits[found]))
        start, digits[found] = start + low, [table]
    return found


class _Placed(NamedTuple):
    """A digit whose offsets are not negative, and the digit of its entries' own positions."""

    unit: int  # divides each offset
    reads: Digit
    own: Digit


def _placed(start: int, digits: Digits) -> tuple[int, int, list[_Placed]]:
    """The least position that is read, the entry that reads it, and the digits, coarsest first."""
    first, found = 0, []
    for digit, place in zip(digits[::-1], [1, *widths(digits)], strict=False):
        own = Digit(digit.length, place)
        if digit.table is not None and not digit.reach:
            first += place * int(digit.kept[0])
        elif digit.table is not None:
            found.append(_Placed(int(np.gcd.reduce(np.maximum(digit.offsets, 0))), digit, own))
        elif digit.stride < 0:
            start, first = start + digit.bounds[0], first + own.bounds[1]
            found.append(
                _Placed(-digit.stride, Digit(own.length, -digit.stride), Digit(own.length, -place))
            )
        else:
            found.append(_Placed(digit.stride, digit, own))
    return start, first, sorted(found, key=lambda placed: -placed.reads.bounds[1])


def _inverted_axis(
    group: Sequence[_Placed], unit: int, first: int, length: int
) -> list[Digit | Array]:
    """For an axis of so many units, which these digits read from its `first` on."""
    whole, reads, own = 1, [placed.reads for placed in group], [placed.own for placed in group]
    if len(group) == 1 and reads[0].stride == unit:
        if reads[0].length == length:
            return [own[0]]
        whole = math.gcd(reads[0].length, first, length)  # which keeps the table short
        reads = [Digit(reads[0].length // whole, unit)]
        own = [Digit(own[0].length // whole, own[0].stride * whole)]
    offsets = written_out(reads)
    kept = ~is_gap(offsets)
    places, length = first // whole + offsets[kept] // unit, length // whole
    # Of a long axis, only the one block that has all the places is written out.
    low, high = (int(places.min()), int(places.max())) if length > _LONG_AXIS else (0, length - 1)
    block = next(n for n in divisors(length) if low // n == high // n and n * n >= length)
    blocks, table = np.full(length // block, GAP), np.full(block, GAP)
    blocks[low // block], table[places % block] = 0, written_out(own)[kept]
    return [blocks, table, Digit(whole, group[0].own.stride if group else 0)]


def inverted(start: int, digits: Digits, size: int) -> Raw:
    """For each of `size` positions, an entry that reads it."""
    start, first, placed = _placed(start, digits)
    reach = sum(each.reads.bounds[1] for each in placed)
    axes: list[Digit | Array] = []
    group, unit = [], size
    for each in placed:
        group.append(each)
        unit, reach = math.gcd(unit, each.unit), reach - each.reads.bounds[1]
        if start % unit + reach < unit:  # the finer digits stay inside one unit
            axes += _inverted_axis(group, unit, start // unit, size // unit)
            group, start, size = [], start % unit, unit
    return first, axes + (_inverted_axis([], 1, start, size) if size > 1 else [])
