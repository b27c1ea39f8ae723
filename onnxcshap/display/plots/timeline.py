"""A whole capture: its signal, the model's output for each frame, and the contributions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from onnxcshap.display.labels import counted, printable
from onnxcshap.display.plots import captions, charts, panels
from onnxcshap.display.plots.capture import Capture
from onnxcshap.display.plots.grid import Grid, core, ends, zoomed
from onnxcshap.display.plots.outputs import annotations_of
from onnxcshap.display.plots.sheet import Item, Panel, Scale
from onnxcshap.display.plots.signals import MOST_BANDS, MOST_SPANS
from onnxcshap.display.plots.subject import Subject
from onnxcshap.display.plots.tracks import LINE_INCHES, Track, Tracks
from onnxcshap.display.plots.view import ALONG, View, shares, signed_parts, view_of
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import Axis
from onnxcshap.plumbing.arrays import Array
from onnxcshap.regions import is_waveform

_WIDTH = 9.0
_MOST_SCORES = 8
_POINTS = 600


class Timeline:
    def __init__(
        self, subject: Subject, view: View, frames: Array, channels: Sequence[int] | None
    ) -> None:
        self.subject, self.e, self.view, self.frames = subject, subject.e, view, frames
        assert self.e.legend and self.e.starts is not None
        self.legend = self.e.legend
        self.channels: Sequence[int | None] = channels or [None]
        self.capture = Capture(self.e.starts[frames], view, self.legend)
        self.tracks = Tracks(self.capture.slot, self.capture.span, _WIDTH)
        self.marks = annotations_of(self.e, self.capture.span)
        self.level = self.capture.spectrogram(view.planes(by_input(self.e.data)[view.name][frames]))

    def note(self) -> str:
        words = f"{counted(len(self.frames), 'frame')}, each explained on its own."
        words += " Where they overlap, their contributions add up." * self.capture.overlaps
        return words + " Grey marks the gaps between them." * self.capture.has_gaps

    def block(self) -> Item:
        names, e = self.subject.names, self.e
        decisions = e.predictions[self.frames]
        has_decisions = names.has_classes(e) and bool(self.legend.output) and decisions.min() >= 0
        classes = self._classes(decisions) if has_decisions else {}
        # An annotation has the colour of the class that it names.
        annotated = [printable(mark.label) for mark in self.marks]
        colours = panels.palette([*classes.values(), *annotated])
        tracks = [*self.tracks.annotations(self.marks, colours)]
        if self.level:
            title = f"input {printable(self.view.name)}".strip()
            tracks.append(Track(self.tracks.picture(title, self.level, self.marks)))
        if has_decisions:
            runs = [(span, names.of_class(top)) for span, top in self.capture.runs(decisions)]
            own = {name: colours[name] for name in classes.values()}
            rest = ", grey for other classes" * any(name not in own for _, name in runs)
            tracks.append(Track(self.tracks.strip(f"prediction{rest}", runs, own)))
        tracks.append(Track(self._output(classes, colours)))
        return self.tracks.stacked([*tracks, *self._contributions()])

    def _classes(self, decisions: Array) -> dict[int, str]:
        """Those that get a line: the explained ones, then those most often predicted."""
        count, targets = self.legend.output[0].length, self.e.targets[self.frames]
        votes = np.bincount(decisions, minlength=count).astype(float)
        if (targets == targets[0]).all():
            votes[[each for each in targets[0, self.subject.targets] if each >= 0]] = np.inf
        kept = charts.strongest(votes, _MOST_SCORES)
        kept = kept if count <= _MOST_SCORES else kept[votes[kept] > 0]
        return {int(each): self.subject.names.of_class(int(each)) for each in sorted(kept)}

    def _output(self, classes: dict[int, str], colours: dict[str, str]) -> Panel:
        e, outputs = self.e, self.e.model_outputs
        if outputs is not None and classes:
            scores = outputs[self.frames]
            scores = abs(scores) if np.iscomplexobj(scores) else scores
            lines = {name: scores[:, number] for number, name in classes.items()}
            return self._by_frame(lines, colours)
        if outputs is not None and self.legend.output:
            # A mask shows itself as one only in a frame that it lets through.
            loudest = abs(outputs).reshape(len(outputs), -1).max(1).argmax()
            view = view_of("", outputs[loudest], self.legend.output)
            own = replace(self.capture, view=view)
            if (
                own.is_timed
                and view.rows.length == 1
                and not is_waveform(view.columns, self.legend)
            ):
                return self._series(own, view.planes(outputs[self.frames]))
            if view.is_signal and (level := own.spectrogram(view.planes(outputs[self.frames]))):
                return self.tracks.picture("output", level)
        shown = abs(e.outputs) if np.iscomplexobj(e.outputs) else e.outputs
        lines = {self._target(e, c): shown[self.frames, c] for c in self.subject.targets}
        return self._by_frame(lines, panels.palette(list(lines)))

    def _series(self, own: Capture, planes: Array) -> Panel:
        """Of an output that has several values in a frame's time, as a detector may."""
        planes = (abs(planes) if np.iscomplexobj(planes) else planes)[:, :, 0]
        grid = replace(own, view=replace(own.view, rows=Axis(planes.shape[1]))).sums(
            planes, _POINTS, True
        )
        lines = [
            own.view.label(n) if own.view.channels > 1 else "output"
            for n in range(own.view.channels)
        ]
        return self._lines(grid, lines, panels.palette(lines), own.view.columns.step)

    def _by_frame(self, lines: dict[str, Array], colours: dict[str, str]) -> Panel:
        grid = self.capture.by_frame(np.stack(list(lines.values()), 1), _POINTS, mean=True)
        return self._lines(grid, list(lines), colours, self.capture.slot.step)

    def _lines(self, grid: Grid, lines: list[str], colours: dict[str, str], step: float) -> Panel:
        """A step for each value, or the mean of several where they are too many."""
        axis = grid.columns
        width = 1.1 if axis.length < _POINTS / 3 else 0.7
        edges = axis.start + (np.arange(axis.length + 1) - 0.5) * axis.step

        def draw(axes: Axes) -> None:
            for label, values in zip(lines, grid.values, strict=True):
                axes.stairs(values, edges, baseline=None, color=colours[label], linewidth=width)
            panels.shade_gaps(axes, grid)
            panels.legend(axes, {label: colours[label] for label in lines})
            axes.set_ylabel(printable(self.legend.output_name)[:16] or "value", parse_math=False)

        is_mean = axis.step > 1.5 * step
        title = "output" + f", mean per {captions.step_text(axis)}" * is_mean
        panel = self.tracks.track(title, draw, max(1.2 * LINE_INCHES, 0.15 * len(lines)))
        return replace(panel, right=panels.legend_room(lines))

    def _target(self, e: Explanation, column: int) -> str:
        names, own = self.subject.names, e.targets[self.frames, column]
        if (own == own[0]).all():
            return names.of_target(e, int(self.frames[0]), column, is_placed=False)
        if (own != e.predictions[self.frames]).any():
            return names.target or "each frame's own target"
        return names.target or "each frame's " + (
            "prediction" if names.has_classes(e) else "top output"
        )

    def _contributions(self) -> Iterator[Track]:
        for method, e in self.subject.titled:
            found = list(self._sums(method, e))
            rows = found[0][-1].rows
            spans = [core(grid.with_values(abs(grid.values)))[0] for *_, grid in found]
            band = zoomed(rows, spans, 1.2) if self.subject.zooms else ends(rows)
            shown = [grid.within((band, grid.box[1])) for *_, grid in found]
            cells = [grid.at_most(MOST_BANDS, grid.columns.length) for grid in shown]
            values = [each.values for each in cells]
            for (title, unit, _), own in zip(found, cells, strict=True):
                label = f"{charts.contribution(unit)}\nper {captions.step_text(own.columns)}"
                if rows.length == 1:
                    yield Track(self.tracks.sums(title, own, label, values))
                    continue
                label += f" × {captions.step_text(own.rows)}"
                scale = Scale(values, label, True, panels.OVERLAY)
                panel = self.tracks.overlay(title, own, scale, self.level, band)
                yield from self.tracks.with_profiles(panel, own, band)

    def _evened(self, e: Explanation, values: Array) -> Array:
        """Each feature gets the mean of its group, so that groups show as blocks."""
        assert e.groups is not None
        _, groups = np.unique(by_input(e.groups)[self.view.name].ravel(), return_inverse=True)
        counts = np.bincount(groups)
        flat = values.reshape(len(values), -1)[:, np.argsort(groups, kind="stable")]
        means = np.add.reduceat(flat, np.cumsum(counts) - counts, 1) / counts
        return np.asarray(means[:, groups].reshape(values.shape))

    def _sums(self, method: str, e: Explanation) -> Iterator[tuple[str, str, Grid]]:
        """The title, the unit and the sums over spans of each track."""
        named = shares(e, self.view.name).items()
        for column, (share, values) in itertools.product(self.subject.targets, named):
            at, unit = (self.frames, ..., column), captions.target_unit(e, column)
            outputs, in_parts = e.outputs[self.frames, column], self.subject.in_parts
            bases = signed_parts(e.base_values[self.frames, column], outputs, in_parts)
            for part, own in signed_parts(values[at], outputs, in_parts).items():
                low, high = (captions.number(end(bases[part])) for end in (np.min, np.max))
                base = f"base value {low}" + f" to {high}" * (low != high) + f" {unit}".rstrip()
                name = self._target(e, column) + part.removesuffix(ALONG) + share
                title = f"{method} contributions to {name}".strip()
                planes = self.view.planes(own if e.groups is None else self._evened(e, own))
                for channel in self.channels:
                    plane = planes.sum(1) if channel is None else planes[:, channel]
                    label = "" if channel is None else f" from {self.view.label(channel)}"
                    yield f"{title}{label}; {base}", unit, self.capture.sums(plane, MOST_SPANS)
