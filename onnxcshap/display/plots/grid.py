"""Values over two axes with coordinates: cut to a box, summed over patches, and given a scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxcshap.legend import SECONDS, Axis
from onnxcshap.plumbing.arrays import Array

Span = tuple[float, float]
Box = tuple[Span, Span]  # along the rows, and along the columns
Pooling = Literal["sum", "mean", "max", "first"]

_FEWEST_ZOOMED, _WORTH_ZOOMING = 48, 0.6
_OUTLIERS = 8
_CLIPPED_CELLS = 0.01  # at most this share of the cells lies beyond a robust scale
_CLIPPED_MASS = 0.2
_ROUNDING = 1e-5  # of the largest value. A scale below this would magnify noise.


def ends(axis: Axis) -> Span:
    """The outer edges of its first and last entries."""
    centres = axis.coordinates()
    return float(centres.min() - axis.step / 2), float(centres.max() + axis.step / 2)


@dataclass(frozen=True)
class Grid:
    """Coordinates ascend along both axes. A signal has one row, and colours have a third axis."""

    values: Array
    rows: Axis
    columns: Axis

    @classmethod
    def ascending(cls, values: Array, rows: Axis, columns: Axis) -> Grid:
        """From axes that may be in an FFT's order."""
        axes = [rows, columns]
        for place, axis in enumerate(axes):
            if axis.wraps:
                values = np.fft.fftshift(values, place)
                axes[place] = replace(axis, start=float(axis.coordinates().min()), wraps=False)
        return cls(values, *axes)

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    @property
    def box(self) -> Box:
        return ends(self.rows), ends(self.columns)

    def with_values(self, values: Array) -> Grid:
        return replace(self, values=values)

    def within(self, box: Box) -> Grid:
        """The cells that reach into the box, and at least one."""
        cuts, axes = [], []
        for axis, span in zip(self.axes, box, strict=True):
            low, high = ((end - axis.start) / axis.step + 0.5 for end in span)
            first = min(max(math.floor(low + 1e-6), 0), axis.length - 1)
            stop = max(min(math.ceil(high - 1e-6), axis.length), first + 1)
            cuts.append(slice(first, stop))
            axes.append(replace(axis, length=stop - first, start=axis.start + first * axis.step))
        return Grid(self.values[tuple(cuts)], *axes)

    def pooled(self, sizes: tuple[int, int], how: Pooling = "sum") -> Grid:
        """One cell for each patch of these sizes. The last along an axis may be part of one."""
        values, axes = self.values, list(self.axes)
        for place, (axis, size) in enumerate(zip(self.axes, sizes, strict=True)):
            if size == 1:
                continue
            starts = np.arange(0, axis.length, size)
            if how == "first":
                values = values.take(starts, place)
            else:
                values = (np.fmax if how == "max" else np.add).reduceat(values, starts, place)
            if how == "mean":
                counts = np.diff(starts, append=axis.length)
                values = values / counts.reshape(-1, *[1] * (values.ndim - place - 1))
            centre = axis.start + (size - 1) / 2 * axis.step
            axes[place] = replace(axis, length=len(starts), start=centre, step=size * axis.step)
        return Grid(values, *axes)

    def at_most(self, rows: int, columns: int, how: Pooling = "sum") -> Grid:
        return self.pooled((run_length(self.rows, rows), run_length(self.columns, columns)), how)

    def profile(self, along: Literal["rows", "columns"]) -> Grid:
        """A signal: the sum of each row, or of each column. NaN stands for a gap."""
        axis, across = (self.rows, 1) if along == "rows" else (self.columns, 0)
        sums = np.nansum(self.values, across, dtype=float)
        return Grid(np.where(np.isnan(self.values).all(across), np.nan, sums)[None], Axis(1), axis)


def run_length(axis: Axis, most: int) -> int:
    """How many entries to join, so that at most so many cells are left. Long spans are round."""
    size = max(1, math.ceil(axis.length / most))
    if axis.unit != SECONDS or size < 8:
        return size
    decade = 10.0 ** math.floor(math.log10(size * axis.step))
    span = next(n * decade for n in (1, 2, 4, 5, 10) if n * decade >= size * axis.step * (1 - 1e-9))
    return max(size, round(span / axis.step))


def core(sizes: Grid, share: float = 0.99) -> Box:
    """The box that holds this share of the sizes along each axis, with equal tails left out."""

    def span(profile: Grid) -> Span:
        sums, axis = np.nancumsum(profile.values[0]), profile.columns
        if not 0 < sums[-1] < np.inf:
            return ends(axis)
        tail = sums[-1] * (1 - share) / 2
        first, last = np.searchsorted(sums, tail, "right"), np.searchsorted(sums, sums[-1] - tail)
        return axis.start + (first - 0.5) * axis.step, axis.start + (last + 0.5) * axis.step

    return span(sizes.profile("rows")), span(sizes.profile("columns"))


def joined(spans: Sequence[Span]) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def widened(span: Span, length: float, whole: Span) -> Span:
    """To this length about its middle, as far as the whole allows."""
    length = min(max(length, span[1] - span[0]), whole[1] - whole[0])
    low = min(max((span[0] + span[1] - length) / 2, whole[0]), whole[1] - length)
    return low, low + length


def zoomed(axis: Axis, spans: Sequence[Span], room: float) -> Span:
    """Around the spans, with so many times their length, or all of the axis if that is near."""
    span, whole = joined(spans), ends(axis)
    length = max(room * (span[1] - span[0]), _FEWEST_ZOOMED * axis.step)
    is_worth = length < _WORTH_ZOOMING * (whole[1] - whole[0])
    return widened(span, length, whole) if is_worth else whole


def largest(maps: Sequence[Array]) -> float:
    return max(float(np.abs(each).max(where=np.isfinite(each), initial=0)) for each in maps)


def robust_limit(maps: Sequence[Array]) -> float:
    """The end of a colour scale that a few outliers cannot wash out.

    Beyond it lie the cells that hold a fifth of Σ|values|, or eight if that is more, but never
    more than one in a hundred of those that are not zero.
    """
    sizes = np.concatenate([np.abs(each).ravel() for each in maps])
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > _ROUNDING * largest(maps))])[::-1]
    if not sizes.size:
        return 0.0
    sums = np.cumsum(sizes, dtype=float)
    heaviest = int(np.searchsorted(sums, _CLIPPED_MASS * sums[-1]))
    return float(sizes[min(max(heaviest, _OUTLIERS), int(_CLIPPED_CELLS * sizes.size))])
