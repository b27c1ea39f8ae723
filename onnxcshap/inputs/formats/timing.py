"""When the samples that were cut from a recording took place, and what it says of itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from onnxcshap.inputs.formats.grid import Grid
from onnxcshap.legend import TIME, Axes, Mark
from onnxcshap.plumbing.arrays import Array


@dataclass(frozen=True)
class Clock:
    rate: float | None = None  # in hertz
    centre: float | None = None
    annotations: tuple[Mark, ...] = field(default=(), hash=False)  # with times in samples
    tunings: tuple[tuple[int, float | None], ...] = ()  # where each capture begins, and its centre

    def between(self, start: int, stop: int) -> Clock:
        """With the centre of these samples. Across a retuning there is none, and so no bands."""
        if not self.tunings:
            return self
        first = max((each for each, _ in self.tunings if each <= start), default=start)
        centres = {centre for each, centre in self.tunings if first <= each < stop}
        if len(centres) < 2:
            return Clock(self.rate, next(iter(centres), None), self.annotations)
        marks = (replace(mark, spans={TIME: mark.spans[TIME]}) for mark in self.annotations)
        return Clock(self.rate, None, tuple(marks))


@dataclass(frozen=True)
class Timing:
    """Times are in the recording's samples, and frequencies in cycles for each."""

    clock: Clock
    axes: Axes  # those of a frame that are known, in their order. Its time counts from 0.
    first: float = 0  # the time of the first frame
    step: float | None = None  # from one frame to the next


@dataclass(frozen=True)
class Recorded:
    """Samples, with what their file says of them."""

    values: Array
    timing: Timing | None
    starts: Array | None  # the time of each sample, if the recording was cut into several
    axes: Axes = ()  # of a raster's sample, in their order, without those of length 1
    cut: Grid | None = None  # where a sole patch or crop lies in its raster
