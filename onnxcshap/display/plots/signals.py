"""One signal's tracks: the input, the model's output with its target, and the contributions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from matplotlib.axes import Axes

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import captions, charts, images, maps, panels
from onnxcshap.display.plots.grid import Grid, Span, ends, run_length, zoomed
from onnxcshap.display.plots.levels import Level, level_of, shows_phase, spectrogram
from onnxcshap.display.plots.maps import Cells
from onnxcshap.display.plots.outputs import Output, Place, annotations_of
from onnxcshap.display.plots.sheet import Item, Panel, column, row
from onnxcshap.display.plots.subject import Scene
from onnxcshap.display.plots.tracks import Track, Tracks
from onnxcshap.display.plots.view import FEW_CHANNELS, MAX_BARS, View, has_phase
from onnxcshap.legend import FREQUENCY, HERTZ, TIME, Axis, Mark
from onnxcshap.plumbing.arrays import Array
from onnxcshap.regions import is_waveform

MOST_SPANS, MOST_BANDS = 260, 130
_LONG = 2048  # samples. A longer signal gets its spectrogram too.
_NEAR_DECIBELS = 20
_IQ = {"I": panels.INK, "Q": "#e0a000"}
_CORE = 0.95


class Signal:
    def __init__(self, scene: Scene, width: float) -> None:
        self.scene, self.view, self.axis = scene, scene.view, scene.view.columns
        self.legend, self.width = scene.subject.e.legend, width
        self.centre = self.legend.centre_frequency if self.legend else None
        output = scene.output
        own = output.view.columns if output and output.view.is_signal else None
        self.shares_axis = bool(own and (own.name, own.unit) == (self.axis.name, self.axis.unit))
        self.shares_axis &= bool(own and (own.unit or own.length == self.axis.length))
        self.places = output.places if output and self.shares_axis else []
        self.tracks = Tracks(self.axis, self._span(), width)
        self.marks = self._annotations()
        self._decibels: Span | None = None

    def _annotations(self) -> list[Mark]:
        scene, axis = self.scene, self.axis
        if axis.name == FREQUENCY and axis.unit == HERTZ:  # those of the frame's own time
            return annotations_of(scene.subject.e, (scene.start, scene.start + 1 / axis.step))
        is_timed = axis.name == TIME and axis.unit
        return annotations_of(scene.subject.e, self.tracks.span) if is_timed else []

    def _span(self) -> Span:
        """Around the contributions and their targets, if those fill a small part of the time."""
        if not self.scene.subject.zooms or self.axis.name != TIME or self.axis.length <= MOST_SPANS:
            return ends(self.axis)
        marked = [place.spans[TIME] for place in self.places if TIME in place.spans]
        return zoomed(self.axis, [*(box[1] for box in self.scene.core(_CORE)), *marked], 1.5)

    @cached_property
    def band(self) -> Span:
        """Likewise along a spectrogram's frequency, for the contributions alone."""
        if not self.scene.subject.zooms:
            return ends(self.view.rows)
        return zoomed(self.view.rows, [box[0] for box in self.scene.core()], 1.2)

    def block(self) -> Item:
        scene, count = self.scene, self.view.channels
        channels: Sequence[int | None] = scene.channels or [None]
        if scene.channels is None and 1 < count <= FEW_CHANNELS:
            channels = range(count)
        output = scene.output if scene.is_first else None
        labels = [printable(mark.label) for mark in self.marks]
        tracks = [*self.tracks.annotations(self.marks, panels.palette(labels))]
        tracks += [Track(panel) for channel in channels for panel in self._inputs(channel)]
        apart: list[Item] = []
        if output and output.view.is_signal and output.planes is not None:
            if self.shares_axis:
                tracks += map(Track, self._outputs(output, self.tracks))
            else:
                own = Tracks(output.view.columns, ends(output.view.columns), self.width)
                apart = [own.stacked([*map(Track, self._outputs(output, own))])]
        tracks += self._contributions(channels)
        most = MAX_BARS // len(scene.quantities)
        side: list[Item | None] = [charts.totals(scene, each, most) for each in scene.quantities]
        if output and output.view.kind == "image":
            side.insert(0, images.output_panel(scene, output, 2.2))
        side += self._constellations()
        main = column([self._overview(), self.tracks.stacked(tracks), *apart])
        return row([main, column(side)])

    def _overview(self) -> Panel | None:
        """The whole input, and a detector's output, where the other tracks show only a part."""
        if (shown := self.tracks.span) == (whole := ends(self.axis)):
            return None
        planes, output = self.scene.planes, self.scene.output
        is_real = planes.shape[:2] == (1, 1) and not has_phase(planes)
        signal = planes[0, 0].real if is_real else np.linalg.norm(planes, axis=(0, 1))
        lines = [(Grid(signal[None], Axis(1), self.axis), "0.6")]
        if output and output.planes is not None and self.shares_axis:
            own = output.view.grid(output.planes[0].real)
            if output.planes.shape[:2] == (1, 1) and own.columns.step > self.axis.step * 0.999:
                is_slow = own.columns.length < self.axis.length or not is_real
                fitted = np.interp(own.values, _range(own.values), _range(signal))
                lines += [(own.with_values(fitted), panels.INK)] * is_slow

        def draw(axes: Axes) -> None:
            for each, colour in lines:
                panels.line(axes, each, colour)
            axes.axvspan(*shown, facecolor=("black", 0.07), edgecolor="black", ls=(0, (3, 2)))
            axes.set_yticks([])

        what = "input (grey) and output (black)" if len(lines) > 1 else "input"
        held = min(
            each.share_within((ends(self.view.rows), shown)) for each in self.scene.quantities
        )
        title = f"the whole {what}; below is the dashed part, with {held}% of Σ|contributions|"
        return replace(Tracks(self.axis, whole, self.width).track(title, draw, 0.4), below=0.42)

    def _inputs(self, channel: int | None) -> Iterator[Panel]:
        has_label = channel is not None or len(self.view.labels or ()) == 1
        title = self.scene.input_title(self.view.label(channel or 0) * has_label)
        return self._signal(self.tracks, title, self.view, self.scene.planes, channel, True)

    def _signal(
        self,
        tracks: Tracks,
        title: str,
        view: View,
        planes: Array,
        channel: int | None,
        is_sampled: bool,
    ) -> Iterator[Panel]:
        """`is_sampled` tells that its time axis has a recording's own samples."""
        level = level_of(view, planes, channel)
        title = ", ".join(filter(None, [title, level.about]))
        chosen = planes if channel is None else planes[channel : channel + 1]
        first = view.grid(chosen[0])
        if view.kind == "spectrogram":
            yield tracks.picture(title, self._on_one_scale(level), self.marks)
        elif view.kind == "spectrum":
            yield tracks.lines(title, {"": level.grid}, level.unit)
            if len(chosen) == 1 and shows_phase(view, chosen[0]):
                phase = first.with_values(np.angle(first.values))
                yield tracks.lines(f"{title}, phase", {"": phase}, "rad")
        else:
            if len(chosen) == 1 and has_phase(chosen):
                parts = {"I": first.values.real, "Q": first.values.imag}
                lines = {label: first.with_values(part) for label, part in parts.items()}
                yield tracks.lines(title, lines, "amplitude", _IQ)
            else:
                unit = "amplitude" if is_sampled and view.columns.unit else level.unit
                yield tracks.lines(title, {"": level.grid}, unit)
            rows = Grid(chosen[:, 0], replace(view.rows, length=len(chosen)), view.columns)
            shown = rows.within(tracks.box(rows))
            if is_sampled and view.columns.name == TIME and shown.columns.length >= _LONG:
                yield tracks.picture(
                    "", self._on_one_scale(spectrogram(shown, self.centre)), self.marks
                )

    def _on_one_scale(self, level: Level) -> Level:
        """That of the first spectrogram, so that an output compares with its input."""
        if not level.in_decibels:
            return level
        self._decibels = self._decibels or level.limits
        is_near = abs(level.limits[1] - self._decibels[1]) < _NEAR_DECIBELS
        return replace(level, limits=self._decibels) if is_near else level

    def _outputs(self, output: Output, tracks: Tracks) -> Iterator[Panel]:
        view, planes, names = output.view, output.planes, self.scene.subject.names
        assert planes is not None and self.legend
        if view.kind == "series" and view.channels > 1:
            label = names.of_class if names.classes else view.label
            lines = {label(number): view.grid(plane) for number, plane in enumerate(planes)}
            drawn = [tracks.lines("output", lines, "value")]
        else:
            is_sampled = is_waveform(view.columns, self.legend)
            drawn = [*self._signal(tracks, "output", view, planes, None, is_sampled)]
        for panel in drawn:
            has_bands = bool(panel.scale) and (view.rows.name == FREQUENCY or view.rows.length == 1)
            yield maps.amended(panel, partial(_mark, output.places, tracks.axis, has_bands))

    def _contributions(self, channels: Sequence[int | None]) -> Iterator[Track]:
        tracks, box = self.tracks, (self.band, self.tracks.span)
        shown = self.view.grid(self.scene.planes[0]).within(box)
        sizes = run_length(shown.rows, MOST_BANDS), run_length(shown.columns, MOST_SPANS)
        pairs = itertools.product(self.scene.quantities, channels)
        everything = [Cells.of(each, channel, box, sizes) for each, channel in pairs]
        for cells in everything:
            each, channel = cells.quantity, cells.channel
            title = f"{each.method} contributions to {each.name}: {each.totals}".strip()
            if channel is not None:
                total = captions.number(each.planes[channel].sum(), "+")
                title += f"; {total} from {self.view.label(channel)}"
            places = self.places[each.column : each.column + 1]
            mark = partial(_mark, places, self.axis, self.view.rows.name == FREQUENCY)
            if self.view.kind != "spectrogram":
                own = [c.grid.values for c in everything if c.quantity.method == each.method]
                panel = tracks.sums(title, cells.grid, cells.label, own)
                yield Track(maps.amended(maps.amended(panel, mark), partial(_error_bars, cells)))
                continue
            under: Level = level_of(self.view, self.scene.planes, channel)
            scale = maps.scale_of(cells, everything)
            panel = maps.amended(tracks.overlay(title, cells.grid, scale, under, self.band), mark)
            if cells.groups:
                yield Track(maps.amended(panel, cells.number_groups))
            else:
                yield from tracks.with_profiles(panel, cells.grid, self.band)

    def _constellations(self) -> Iterator[Panel]:
        planes, quantities = self.scene.planes, self.scene.quantities
        if self.view.kind == "iq" and has_phase(planes):
            for each in (own for own in quantities if not own.share):
                title = "constellation" + f"\n{each.label}" * (len(quantities) > 1)
                yield charts.constellation(planes.ravel(), each.planes.ravel(), title)


def _range(values: Array) -> Span:
    return float(values.min()), float(values.max())


def _mark(places: Sequence[Place], along: Axis, has_bands: bool, axes: Axes) -> None:
    """An outline where the panel and the target both have frequencies, and else a span."""
    for place in places:
        if has_bands and (FREQUENCY in place.spans or place.mask):
            low, high = axes.get_ylim()
            band = Axis(1, FREQUENCY, (low + high) / 2, high - low)
            panels.mark(axes, place, band, along)
        elif span := place.spans.get(along.name):
            panels.mark_span(axes, span)


def _error_bars(cells: Cells, axes: Axes) -> None:
    """Of single features. Those of a sum would need their covariances."""
    each = cells.quantity
    is_single = cells.grid.columns == cells.whole.columns and each.group_values is None
    if (
        each.errors is not None
        and is_single
        and (cells.channel is not None or len(each.planes) == 1)
    ):
        errors = each.view.grid(each.errors[cells.channel or 0]).within(cells.grid.box).values[0]
        at = cells.grid.columns.coordinates()
        axes.errorbar(at, cells.grid.values[0], errors, fmt="none", ecolor="black", elinewidth=0.5)
        axes.set_ylabel(f"{cells.label}\n± standard error")
