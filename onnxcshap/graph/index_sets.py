"""Several indexes at once. Only the digits in which they differ are ever written out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxcshap.graph.digits import GAP, Digit, Digits, cut, is_gap, widths, written_out
from onnxcshap.graph.index import PAD, Index
from onnxcshap.plumbing.arrays import Array

_FEW = 16  # indexes. More are merged in one table, since each pair would cost a comparison.


def aligned(indexes: Sequence[Index]) -> list[list[Digits]]:
    """Each index's digits in groups, cut wherever all of them can be. The slowest comes first."""
    distinct = {index.digits for index in indexes}
    ends = {width for digits in distinct for width in widths(digits)}
    ends |= set(itertools.starmap(math.gcd, itertools.combinations(sorted(ends)[:_FEW], 2)))
    groups: dict[Digits, list[Digits]] = {digits: [digits] for digits in distinct}
    done = 1
    for end in sorted(ends - {1}):
        parts = [] if end % done else [cut(own[0], end // done) for own in groups.values()]
        if parts and all(parts):
            for own, pair in zip(groups.values(), parts, strict=True):
                own[:1] = pair or ()
            done = end
    return [groups[index.digits] for index in indexes]


class Difference(NamedTuple):
    """The digits that some indexes share, and each index's offsets along the rest."""

    before: list[Digit]
    cores: list[Array]
    after: list[Digit]

    @classmethod
    def of(cls, indexes: Sequence[Index], from_the_front: bool = False) -> Difference:
        groups = aligned(indexes)
        differing = [i for i, each in enumerate(zip(*groups, strict=True)) if len(set(each)) > 1]
        first = 0 if from_the_front else min(differing, default=0)
        end = max(differing, default=-1) + 1
        cores = [
            written_out([*itertools.chain(*own[first:end])], index.start)
            for own, index in zip(groups, indexes, strict=True)
        ]
        return cls(
            [*itertools.chain(*groups[0][:first])], cores, [*itertools.chain(*groups[0][end:])]
        )

    def around(self, core: Array) -> Index:
        return Index.of(0, [*self.before, core, *self.after])


def are_equal(a: Index, b: Index) -> bool:
    """Padding can be laid out in digits in more than one way, which `==` does not see through."""
    return a == b or not np.ptp(Difference.of([a, b]).cores, 0).any()


def added(a: Index, b: Index) -> Index:
    """Entry by entry, with the padding of both."""
    axes: list[Digit | Array] = []
    for first, second in zip(*aligned([a, b]), strict=True):
        if all(digit.repeats for digit in second):
            axes += first
        elif len(first) == len(second) == 1 and not (first[0].table or second[0].table):
            axes.append(Digit(first[0].length, first[0].stride + second[0].stride))
        else:
            axes.append(written_out(first) + written_out(second))
    return Index.of(a.start + b.start, axes)


def joined(indexes: Sequence[Index]) -> Index:
    """End to end."""
    difference = Difference.of(indexes, from_the_front=True)
    return difference.around(np.concatenate(difference.cores))


def overlaid(indexes: Sequence[Index]) -> Index:
    """Each entry from whichever index has no padding there."""
    indexes = [index for index in indexes if not index.is_empty] or indexes[:1]
    if len(indexes) == 1:
        return indexes[0]
    difference = Difference.of(indexes)
    return difference.around(np.max(difference.cores, 0))


def scattered(pieces: Sequence[tuple[Index, Index]], size: int) -> Index:
    """From places and the positions to put there, an index with padding elsewhere."""
    if len(pieces) <= _FEW:
        return overlaid([places.inverse(size).through(values) for places, values in pieces])
    table = np.full(size + 1, PAD, np.int32)  # the extra entry takes the padding's writes
    for places, values in pieces:
        table[places.dense()] = values.dense()
    return Index(table[:-1])


def support(index: Index, size: int) -> Index:
    """Of `size` positions, 0 for those that the index reads, and padding for the others."""
    return index.inverse(size).scaled(0)


def covered(places: Sequence[Index], size: int) -> Index:
    """The same for several indexes together."""
    return scattered([(each, Index.strided((each.size, 0))) for each in places], size)


def are_disjoint(places: Sequence[Index], size: int) -> bool:
    """Of injective indexes."""
    count = sum(each.count for each in places)
    return len(places) == 1 or (count <= size and covered(places, size).count == count)


def enclosing(supports: Sequence[Index]) -> Index:
    """A support that holds all of these, and is still a box."""
    axes: list[Digit | Array] = []
    for group in zip(*aligned(supports), strict=True):
        if len(set(group)) == 1:
            axes += group[0]
        else:
            axes.append(np.where(np.all([is_gap(written_out(own)) for own in group], 0), GAP, 0))
    return Index.of(0, axes)
