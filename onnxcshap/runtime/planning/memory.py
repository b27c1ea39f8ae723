"""Where values live, and how the temporary ones share one arena."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from onnxcshap.graph.node import Axes
from onnxcshap.plumbing.arrays import Array

# A kernel finds an array through a slot. The caller fills the slots from FIRST_OPEN on.
ABSOLUTE, ARENA, FIRST_OPEN, SLOTS = 0, 1, 2, 6
# The CPU has more: a thread's memory for a strip, and where that puts the layer's position 0.
STRIP, STRIP_INPUT, STRIP_OUTPUT = range(SLOTS, SLOTS + 3)

ALIGNMENT = 16  # elements


def aligned(size: int) -> int:
    """Room for a size, in an odd number of cache lines: neighbours then do not evict each other."""
    return (-(-size // ALIGNMENT) | 1) * ALIGNMENT


class Counts(NamedTuple):
    """The length of each batch axis in one run."""

    samples: int = 1
    references: int = 1
    targets: int = 1
    own_references: bool = False  # each sample has its own, so what depends on them does on it

    @property
    def shape(self) -> tuple[int, int, int]:
        return self[:3]

    def widened(self, axes: int) -> int:
        return axes | Axes.SAMPLE if self.own_references and axes & Axes.REFERENCE else axes

    def along(self, axes: int) -> Counts:
        return _along(self, axes)

    @property
    def total(self) -> int:
        return self.samples * self.references * self.targets


@lru_cache(256)
def _along(counts: Counts, axes: int) -> Counts:
    axes = counts.widened(axes)
    s, r, t = (n if axis & axes else 1 for axis, n in zip(Axes, counts.shape, strict=True))
    return Counts(s, r, t)


@lru_cache(256)
def _strides(counts: Counts, axes: int) -> list[int]:
    """In rows."""
    (_, references, targets), axes = counts.along(axes).shape, counts.widened(axes)
    steps = references * targets, targets, 1
    return [step if axis & axes else 0 for axis, step in zip(Axes, steps, strict=True)]


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array with one row of `size` elements for each combination of its batch axes."""

    size: int
    axes: int
    slot: int = ARENA
    data: Array | None = None  # of a constant

    def strides(self, counts: Counts) -> tuple[int, int, int]:
        s, r, t = _strides(counts, self.axes)
        return s * self.size, r * self.size, t * self.size


@dataclass(frozen=True)
class Place:
    """Part of each row of a buffer. Inside a loop it moves on by `step` with each turn."""

    buffer: Buffer
    offset: int = 0
    step: int = 0


def arena_offsets(
    uses: Sequence[Iterable[Buffer]], counts: Counts
) -> tuple[dict[Buffer, int], int]:
    """Where each temporary buffer starts, and the arena's size, given each operation's buffers."""
    temporary = [[buffer for buffer in used if buffer.slot == ARENA] for used in uses]
    last_use = {buffer: i for i, used in enumerate(temporary) for buffer in used}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, in order
    peak = 0
    for i, used in enumerate(temporary):
        live = [block for block in live if block[2] >= i]
        for buffer in used:
            if buffer not in offsets:
                size, start = aligned(buffer.size * counts.along(buffer.axes).total), 0
                for block_start, block_end, _ in live:
                    if block_start - start >= size:
                        break
                    start = block_end
                offsets[buffer], peak = start, max(peak, start + size)
                insort(live, (start, start + size, last_use[buffer]))
    return offsets, peak
