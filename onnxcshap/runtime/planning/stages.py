"""Runs the parts of a program that have large values and small weights on a few examples at a time.

A tile must be large enough to repay reading the deep layers' weights. At that size, the shallow
layers' values would pass through main memory.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from onnxcshap.plumbing.spans import even_slices
from onnxcshap.runtime.planning.memory import ARENA, Buffer, Counts, arena_offsets
from onnxcshap.runtime.planning.plan import Operation


class Stage(NamedTuple):
    """Operations, for these counts, with each buffer starting so many elements into its slot."""

    operations: Sequence[Operation]
    counts: Counts
    offsets: dict[Buffer, int]


class _Sliced(NamedTuple):
    """The buffers that no other operation uses need room only for one slice, in `room`."""

    operations: Sequence[Operation]
    axis: int
    slices: list[slice]
    own: dict[Buffer, int]
    room: Buffer

    @property
    def buffers(self) -> list[Buffer]:
        used = (buffer for operation in self.operations for buffer in operation.buffers)
        return [self.room, *[buffer for buffer in used if buffer not in self.own]]

    def stages(self, counts: Counts, offsets: dict[Buffer, int]) -> Iterator[Stage]:
        own = {buffer: offsets[self.room] + offset for buffer, offset in self.own.items()}
        for span in self.slices:
            moved = {
                buffer: offsets.get(buffer, 0) + span.start * buffer.strides(counts)[self.axis]
                for buffer in self.buffers
            }
            yield Stage(
                self.operations, _with(counts, self.axis, span.stop - span.start), moved | own
            )


def _with(counts: Counts, axis: int, count: int) -> Counts:
    return Counts._make((*counts[:axis], count, *counts[axis + 1 :]))


def _sliced(
    run: Sequence[Operation], others: Collection[Buffer], counts: Counts, cached: int
) -> _Sliced | None:
    """Slices the outermost axis, so that no stride changes. Targets share slopes, so stay whole."""
    axis = 0 if counts.samples > 1 else 1
    uses = [
        [b for b in operation.buffers if b.slot == ARENA and b not in others] for operation in run
    ]
    each = arena_offsets(uses, _with(counts, axis, 1))[1]
    most = max(1 + (_with(counts, axis, 1).total == 1), cached // max(each, 1))
    if 2 * most > counts[axis]:
        return None
    own, size = arena_offsets(uses, _with(counts, axis, most))
    return _Sliced(run, axis, even_slices(counts[axis], most), own, Buffer(size, 0))


def in_stages(
    operations: Sequence[Operation], heavy: Collection[Operation], counts: Counts, cached: int
) -> tuple[list[Stage], int]:
    """The stages and their arena's size. `heavy` operations take all the examples at once, and the
    others about as many as keep `cached` numbers in use."""
    runs = [list(run) for _, run in itertools.groupby(operations, heavy.__contains__)]
    used = [{buffer for operation in run for buffer in operation.buffers} for run in runs]
    sharers = Counter(itertools.chain.from_iterable(used))
    shared = {buffer for buffer, count in sharers.items() if count > 1}
    parts: list[Operation | _Sliced] = []
    for run in runs:
        sliced = None if run[0] in heavy else _sliced(run, shared, counts, cached)
        parts += [sliced] if sliced else run
    offsets, size = arena_offsets([part.buffers for part in parts], counts)
    stages: list[Stage] = []
    for part in parts:
        if isinstance(part, _Sliced):
            stages += part.stages(counts, offsets)
        else:
            stages.append(Stage([part], counts, offsets))
    return stages, size
