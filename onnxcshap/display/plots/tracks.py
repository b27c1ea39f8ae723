"""Wide panels on one horizontal axis, for a signal, a spectrum or a spectrogram."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import maps, panels
from onnxcshap.display.plots.grid import Box, Grid, Span
from onnxcshap.display.plots.levels import Level
from onnxcshap.display.plots.sheet import Item, Key, Panel, Scale, column, inches_of, shortened
from onnxcshap.legend import FREQUENCY, HERTZ, TIME, Axis, Mark
from onnxcshap.plumbing.arrays import Array

LINE_INCHES, PICTURE_INCHES = 0.95, 1.55
_LANE_INCHES, _MOST_LANES = 0.2, 4
_MOST_BOXES = 40  # more would hide the spectrogram
_MOST_LISTED = 6
_LEFT, _RIGHT, _BETWEEN = 0.8, 0.25, 0.1


@dataclass(frozen=True)
class Track:
    panel: Panel
    beside: Callable[[Panel], Item] = lambda panel: panel  # adds what goes on its right


@dataclass(frozen=True)
class Tracks:
    """Makes tracks over one span of an axis, and stacks them."""

    axis: Axis
    span: Span
    width: float

    def track(
        self, title: str, draw: Callable[[Axes], object], height: float, key: Key | None = None
    ) -> Panel:
        def ruled(axes: Axes) -> None:
            panels.rule(axes.xaxis, self.axis, self.span)
            draw(axes)
            panels.rule(axes.xaxis, self.axis, self.span)
            axes.yaxis.set_label_coords(-0.52 / self.width, 0.5)

        return Panel(title, ruled, key, self.width, height, _LEFT, 0.1 if key else _RIGHT)

    def stacked(self, tracks: Sequence[Track]) -> Item:
        """Only the last has the ticks' labels."""
        upper = [each.beside(maps.without_ticks(each.panel, _BETWEEN)) for each in tracks[:-1]]
        return column([*upper, tracks[-1].beside(tracks[-1].panel)])

    def box(self, grid: Grid) -> Box:
        return grid.box[0], self.span

    def lines(
        self, title: str, signals: dict[str, Grid], unit: str, colours: dict[str, str] | None = None
    ) -> Panel:
        """Several get a legend."""
        own = colours or panels.palette(list(signals))

        def draw(axes: Axes) -> None:
            for label, signal in signals.items():
                colour = own.get(label, panels.OTHER) if label else panels.INK
                panels.line(axes, signal.within(self.box(signal)), colour, label)
            values = np.concatenate([signal.values for signal in signals.values()])
            if values.min() >= 0 and 0.5 < values.max() <= 1:  # such as a probability
                axes.set_ylim(-0.05, 1.05)
            axes.set_ylabel(unit)
            if any(signals):
                panels.legend(axes, {label: own[label] for label in signals if label in own})

        panel = self.track(title, draw, max(LINE_INCHES, 0.14 * min(len(signals), len(own))))
        return replace(panel, right=panels.legend_room(signals))

    def picture(self, title: str, level: Level, boxes: Sequence[Mark] = ()) -> Panel:
        key = panels.level_key(level, True)

        def draw(axes: Axes) -> None:
            panels.picture(level, key, self.box(level.grid), True, axes)
            own = [each.spans for each in boxes if FREQUENCY in each.spans]
            if 0 < len(own) <= _MOST_BOXES and level.grid.rows.unit == HERTZ:
                wide = [panels.visible(axes, (spans[FREQUENCY], spans[TIME])) for spans in own]
                corners = [_corners(span, band) for band, span in wide]
                style = {"facecolors": "none", "edgecolors": "white", "linewidths": 0.7}
                axes.add_collection(PolyCollection(corners, **style), autolim=False)  # type: ignore[arg-type]

        return self.track(title, draw, PICTURE_INCHES, key)

    def sums(self, title: str, signal: Grid, label: str, among: Sequence[Array]) -> Panel:
        def draw(axes: Axes) -> None:
            panels.sums(axes, signal, among)
            axes.set_ylabel(label)

        return self.track(title, draw, 1.3)

    def overlay(
        self, title: str, cells: Grid, scale: Scale, under: Level | None, rows: Span
    ) -> Panel:
        draw = partial(panels.overlay, cells, scale, under, (rows, self.span), True)
        return self.track(title, draw, 1.25 * PICTURE_INCHES, scale)

    def with_profiles(self, panel: Panel, whole: Grid, rows: Span) -> Iterator[Track]:
        box = rows, self.span
        yield Track(panel, lambda own: maps.with_row_sums(own, whole, box, True))
        beneath = maps.column_sums(panel, whole, box)
        yield Track(self.track("", beneath.draw, beneath.height))

    def strip(self, title: str, runs: Sequence[tuple[Span, str]], colours: dict[str, str]) -> Panel:
        """Coloured spans, with their labels where those fit. Spans that overlap get more lanes."""
        runs, lanes = sorted(runs), _lanes([span for span, _ in sorted(runs)])
        count, per_inch = max(lanes, default=0) + 1, np.ptp(self.span) / self.width

        def draw(axes: Axes) -> None:
            corners = [
                _corners(span, (lane + 0.06, lane + 0.94))
                for (span, _), lane in zip(runs, lanes, strict=True)
            ]
            fills = [colours.get(label, panels.OTHER) for _, label in runs]
            edges = [0.2 if high > low else 2 for (low, high), _ in runs]  # a marker is all edge
            axes.add_collection(
                PolyCollection(corners, facecolors=fills, edgecolors=fills, lw=edges)
            )
            for ((low, high), label), lane, fill in zip(runs, lanes, fills, strict=True):
                low, high = max(low, self.span[0]), min(high, self.span[1])
                if inches_of(text := shortened(label, 40), 7) < (high - low) / per_inch:
                    style = {"ha": "center", "va": "center_baseline", "parse_math": False}
                    axes.text((low + high) / 2, lane + 0.5, text, size=7, c=_ink_on(fill), **style)  # type: ignore[arg-type]
            axes.set(ylim=(count, 0), yticks=[], ylabel="")
            axes.spines[:].set_visible(False)
            axes.tick_params(length=0)

        return self.track(title, draw, _LANE_INCHES * count)

    def annotations(self, marks: Sequence[Mark], colours: dict[str, str]) -> Iterator[Track]:
        """Labels with no room in any of their spans are listed in a legend."""
        name = self.axis.name
        runs = [(mark.spans[name], printable(mark.label)) for mark in marks if name in mark.spans]
        if not runs:
            return
        per_inch = np.ptp(self.span) / self.width
        written = {
            label
            for (low, high), label in runs
            if inches_of(shortened(label, 40), 7) * per_inch
            < min(high, self.span[1]) - max(low, self.span[0])
        }
        unwritten = list(dict.fromkeys(label for _, label in runs if label not in written))
        listed = [label for label in unwritten if label in colours][:_MOST_LISTED]
        rest = {label: colours[label] for label in listed}
        rest |= {"others": panels.OTHER} if len(listed) < len(unwritten) else {}
        known = {label: colours[label] for label in colours.keys() & {*written, *listed}}
        panel = self.strip("annotations", runs, known)
        yield Track(maps.amended(panel, partial(panels.legend, colours=rest, is_above=True)))


def _corners(across: Span, up: Span) -> list[tuple[float, float]]:
    return [(across[0], up[0]), (across[1], up[0]), (across[1], up[1]), (across[0], up[1])]


def _lanes(spans: Sequence[Span]) -> list[int]:
    """For spans in order, the first lane that is free, or else the one that is free soonest."""
    ends, lanes = np.full(_MOST_LANES, -np.inf), []
    for low, high in spans:
        is_free = ends <= low + 1e-6 * (high - low)
        lanes.append(int(is_free.argmax() if is_free.any() else ends.argmin()))
        ends[lanes[-1]] = high
    return lanes


def _ink_on(colour: str) -> str:
    return "black" if np.dot(to_rgb(colour), [0.3, 0.6, 0.1]) > 0.55 else "white"
