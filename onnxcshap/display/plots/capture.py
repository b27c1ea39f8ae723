"""The frames of one capture, laid back along the recording's own time."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.display.plots.grid import Grid, Span, ends
from onnxcshap.display.plots.levels import Level, in_decibels, spectra
from onnxcshap.display.plots.view import View
from onnxcshap.legend import FREQUENCY, SAMPLES, SECONDS, TIME, Axis, Legend
from onnxcshap.plumbing.arrays import Array

_SPECTRA = 900


@dataclass(frozen=True)
class Capture:
    """Arrays are (frames, rows, columns), as `view` has them."""

    starts: Array
    view: View
    legend: Legend

    @property
    def is_timed(self) -> bool:
        """Whether a frame has a time axis of its own, and is not one spectrum."""
        return self.view.columns.name == TIME and bool(self.view.columns.unit)

    @property
    def hop(self) -> float:
        steps = np.diff(np.unique(self.starts))
        return float(steps.min()) if steps.size else np.inf

    @property
    def frame(self) -> Span:
        """What one covers, from its start."""
        axis = self.view.columns
        if self.is_timed:
            return ends(axis)
        if axis.name == FREQUENCY and axis.unit:
            return 0, 1 / axis.step
        return 0, self.hop if len(self.starts) > 1 else 1

    @property
    def overlaps(self) -> bool:
        return self.hop < (self.frame[1] - self.frame[0]) * (1 - 1e-6)

    @property
    def has_gaps(self) -> bool:
        return bool((np.diff(np.sort(self.starts)) > (self.frame[1] - self.frame[0]) * 1.001).any())

    @property
    def slot(self) -> Axis:
        """The part of a frame that its output stands for: its middle, where frames overlap."""
        low, high = self.frame
        unit = SECONDS if self.legend.sample_rate else SAMPLES
        return Axis(1, TIME, (low + high) / 2, min(self.hop, high - low), unit)

    @property
    def span(self) -> Span:
        return self.starts.min() + self.frame[0], self.starts.max() + self.frame[1]

    @property
    def centres(self) -> Array:
        return np.asarray(self.starts + self.slot.start)

    def sums(self, planes: Array, most: int, mean: bool = False) -> Grid:
        """In at most about so many spans of time. Those that no frame reaches are NaN."""
        if self.is_timed:
            return self._laid_out(planes, self.view.rows, self.view.columns, most, mean)
        if self.view.kind != "spectrum":
            return self.by_frame(planes.sum((1, 2)), most, mean)
        return self._laid_out(planes.swapaxes(1, 2), self.view.columns, self.slot, most, mean)

    def by_frame(self, values: Array, most: int, mean: bool = False) -> Grid:
        """Of one value for each frame, or of one row."""
        rows = Axis(values[0].size)
        return self._laid_out(values.reshape(len(values), -1, 1), rows, self.slot, most, mean)

    def spectrogram(self, planes: Array) -> Level | None:
        """Of all channels, from (frames, channels, rows, columns)."""
        rows, time = self.view.rows, self.view.columns
        if FREQUENCY in (rows.name, time.name):
            if not self.view.in_decibels:
                grid = self.sums(planes.real.mean(1), _SPECTRA, mean=True)
                return Level(grid, (np.nanmin(grid.values), np.nanmax(grid.values)), "value")
            power = self.sums((abs(planes) ** 2).sum(1), _SPECTRA, mean=True)
        elif self.is_timed:
            shown = round(min(len(planes) * time.length, np.ptp(self.span) / time.step))
            found, bins, times = spectra(planes, time, self.legend.centre_frequency, shown)
            # Each spectrum stands for an equal part of its frame, so that frames meet.
            step = time.length * time.step / times.length
            times = replace(times, start=self.frame[0] + step / 2, step=step)
            power = self._laid_out(found.sum((1, 2)), bins, times, _SPECTRA, mean=True)
        else:
            return None
        return in_decibels(power.with_values(np.sqrt(power.values)))

    def _laid_out(self, values: Array, rows: Axis, time: Axis, most: int, mean: bool) -> Grid:
        first = self.starts.min() + time.start
        length = round(np.ptp(self.starts) / time.step) + time.length
        # Cells that hold uneven shares of the frames would show a pattern that is not there.
        hop = max(round(min(self.hop / time.step, time.length)), 1)
        least = -(-length // most)
        parts = [each for each in range(least, 2 * least + 1) if hop % each == 0]
        size = hop * -(-least // hop) if hop <= 2 * least else parts[0] if parts else least
        offsets = np.rint((self.starts - self.starts.min()) / time.step).astype(int)
        cells = ((offsets[:, None] + np.arange(time.length)) // size).ravel()
        counts = np.bincount(cells)
        sums = np.stack([np.bincount(cells, row.ravel()) for row in values.swapaxes(0, 1)])
        sums = np.where(counts, sums / np.maximum(counts, 1) if mean else sums, np.nan)
        start, step = first + (size - 1) / 2 * time.step, size * time.step
        return Grid.ascending(sums, rows, replace(time, length=len(counts), start=start, step=step))

    def runs(self, decisions: Array) -> list[tuple[Span, int]]:
        """The stretches of frames that follow one another and have one decision."""
        order = np.argsort(self.starts, kind="stable")
        centres, decisions, width = self.centres[order], decisions[order], self.slot.step
        is_new = (np.diff(decisions) != 0) | (np.diff(centres) > width * 1.001)
        firsts = np.r_[0, np.flatnonzero(is_new) + 1]
        lasts = np.r_[firsts[1:], len(order)] - 1
        return [
            ((centres[first] - width / 2, centres[last] + width / 2), int(decisions[first]))
            for first, last in zip(firsts, lasts, strict=True)
        ]
