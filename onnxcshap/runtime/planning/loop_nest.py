"""The loops of a fused kernel, and how each access's address follows from their counters.

A kernel covers planes of rows of elements, and a reduction adds a loop over its terms. An address
is a sum with one term for each loop: its counter times a stride, or an entry of a short table.
Only loops that an index does not keep apart share one longer table.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from onnxcshap.graph.digits import Digits, cut, divisors, is_gap, widths, written_out
from onnxcshap.graph.index import PAD
from onnxcshap.plumbing.arrays import Array

LEVELS = ("terms", "planes", "rows", "length")  # named for their counts, the slowest first
TERM, PLANE, ROW, COLUMN = range(len(LEVELS))

_LONGEST_ROW = 2048  # so that threads can share a large kernel
_GATHER_COST = 12  # of a vector read element by element, in plain reads
_SHORT_TABLE = 2**11  # entries
_LONG_TABLE = 2**16


class Leg(NamedTuple):
    """One term of an address, from the counters of these loops taken as one number.

    Along a row, "run" reads consecutive elements and "same" repeats one.
    """

    levels: tuple[int, ...]
    mode: Literal["run", "same", "stride", "table"]
    padded: bool = False


class Nest(NamedTuple):
    planes: int
    rows: int
    length: int

    def legs(self, digits: Digits, terms: int | None) -> list[tuple[Leg, Digits]]:
        """An index's legs, with the digits of each. `terms` is None unless it is a reduction's."""
        counts = enumerate([terms, self.planes if self.planes > 1 else None, *self[1:]])
        found, levels, width = list[tuple[Leg, Digits]](), tuple[int, ...](), 1
        for level, count in reversed([(level, count) for level, count in counts if count]):
            levels, width = (level, *levels), width * count
            if parts := cut(digits, width):
                digits, own = parts
                found.insert(0, (_leg(levels, own), own))
                levels, width = (), 1
        return found


def _is_stride(digits: Digits) -> bool:
    return len(digits) < 2 and not any(digit.table for digit in digits)


def _leg(levels: tuple[int, ...], digits: Digits) -> Leg:
    if not _is_stride(digits):
        return Leg(levels, "table", any(digit.padded for digit in digits))
    stride = digits[0].stride if digits else 1
    if levels == (COLUMN,) and stride in (0, 1):
        return Leg(levels, "run" if stride else "same")
    return Leg(levels, "stride")


def table_of(digits: Digits) -> Array:
    """A leg's entries, counted from the least, or PAD."""
    offsets = written_out(digits, -sum(digit.bounds[0] for digit in digits))
    return np.where(is_gap(offsets), PAD, offsets).astype(np.int32)


def _row_length(size: int, reads: Mapping[Digits, int], work: int, lanes: int) -> int:
    """`reads` counts the vectors that each index loads or stores for one of the results."""
    runs = {
        digits: math.gcd(digits[-1].length, size)
        if digits and digits[-1].table is None and digits[-1].stride in (0, 1)
        else 1
        for digits in reads
    }

    def cost(length: int) -> float:
        each = work / 2
        for digits, count in reads.items():
            each += count * (_GATHER_COST if runs[digits] % length else 1)
            if size > _LONG_TABLE and not cut(digits, length):  # a table as large as the value
                each += 2 * _GATHER_COST * count
        return (-(-length // lanes) * each + len(reads)) / length

    length = min(sorted({size, *runs.values()}), key=cost)
    if length <= _LONGEST_ROW:
        return length
    ends = {width for digits in reads for width in widths(digits)}
    shorter = [n for n in divisors(length) if n > 4 * lanes and (n <= _LONGEST_ROW or n in ends)]
    return min(shorter, key=lambda n: cost(n) * (1.1 if n > _LONGEST_ROW else 1), default=length)


def _nests(size: int, length: int, indexes: list[Digits]) -> Iterator[Nest]:
    ends = {width for digits in indexes for width in widths(digits)}
    for end in sorted(ends | {size}, reverse=True):
        if end % length == 0 == size % end and (end > length or end == size):
            yield Nest(size // end, end // length, length)


@lru_cache(256)
def best_nest(
    size: int, accesses: tuple[tuple[Digits, int | None], ...], work: int, lanes: int
) -> Nest:
    """For indexes and their terms: rows that read whole vectors, and the shortest tables."""
    reads = Counter[Digits]()
    for digits, terms in accesses:
        reads[digits] += terms or 1

    def entries(nest: Nest) -> int:
        legs = [leg for access in set(accesses) for leg in nest.legs(*access)]
        tables = (widths(digits)[-1] for leg, digits in legs if leg.mode == "table")
        return nest.planes + sum(max(count, _SHORT_TABLE) for count in tables)

    nests = _nests(size, length := _row_length(size, reads, work, lanes), list(reads))
    return min(nests, key=entries) if size > length * _SHORT_TABLE else next(nests)
