"""An image's row of panels: the input, the output with its target, and contributions over both."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Rectangle

from onnxcshap.display.plots import captions, charts, maps, panels
from onnxcshap.display.plots.grid import Box, Grid, joined, widened
from onnxcshap.display.plots.levels import Level, level_of, shows_phase
from onnxcshap.display.plots.maps import Cells
from onnxcshap.display.plots.outputs import Output
from onnxcshap.display.plots.sheet import (
    Item,
    Key,
    Panel,
    Scale,
    column,
    flowed,
    row,
)
from onnxcshap.display.plots.subject import Quantity, Scene
from onnxcshap.display.plots.view import FEW_CHANNELS, Names
from onnxcshap.legend import SLICE, Axis
from onnxcshap.plumbing.arrays import Array

_SMALL = 64  # pixels a side. Larger images get more room, profiles and patches.
_MOST_PIXELS, _MOST_PATCHES = 128, 48  # a side
_WORTH_ZOOMING = 0.4  # of the longer side
_CORE = 0.9
_ZOOM = "#ffcc00"
_BARS = 12
_WIDEST, _WIDEST_OF_MAPS = 15.7, 17  # inches


def sized_panel(title: str, box: Box, side: float) -> Panel:
    """An empty one, with square pixels unless the picture would be a sliver."""
    height, width = (high - low for low, high in box)
    shape = float(np.clip(height / width, 1 / 3, 3)) ** 0.5
    scale = side / max(shape, 1 / shape) ** 0.5
    return Panel(title, lambda _: None, None, scale / shape, scale * shape, overhang=0.3)


def picture_panel(title: str, level: Level, box: Box, side: float) -> Panel:
    key = panels.level_key(level, False)
    draw = partial(panels.picture, level, key, box, False)
    return replace(sized_panel(title, box, side), draw=draw, scale=key)


def output_panel(scene: Scene, output: Output, side: float) -> Panel:
    view, names = output.view, scene.subject.names
    box = view.grid(np.empty(view.planes_shape[1:], bool)).box
    if output.planes is None:
        blank = Level(view.grid(np.full(view.planes_shape[1:], np.nan, np.float32)))
        panel = picture_panel("the target's place in the output", blank, box, side)
    elif classes := output.class_map(names, scene.planes):
        top = "top class" if names.classes else "top channel"
        title = ", ".join(filter(None, ["output", view.slice_text, top]))
        panel = class_panel(sized_panel(title, box, side), classes, names)
    else:
        level = level_of(view, output.planes)
        title = ", ".join(filter(None, ["output", view.slice_text, level.about]))
        panel = picture_panel(title, level, box, side)
    return maps.amended(panel, partial(_mark_all, output))


def _mark_all(output: Output, axes: Axes) -> None:
    for place in output.places:
        panels.mark(axes, place, output.view.rows, output.view.columns)


def class_panel(panel: Panel, classes: Grid, names: Names) -> Panel:
    """The commonest classes get a colour each."""
    counts = np.bincount(classes.values[~np.isnan(classes.values)].astype(int))
    present = np.flatnonzero(counts)
    kept = np.sort(present[charts.strongest(counts[present], len(panels.PALETTE))])
    colours = np.full(len(counts), panels.OTHER)
    # A class keeps its colour from sample to sample, where there are colours for all.
    own = kept if len(counts) <= len(panels.PALETTE) else np.arange(len(kept))
    colours[kept] = np.array(panels.PALETTE)[own]
    named = {names.of_class(int(each)): colours[each] for each in kept}
    named |= {"others": panels.OTHER} if len(kept) < len(present) else {}

    def draw(axes: Axes) -> None:
        key = Key((-0.5, len(counts) - 0.5), ListedColormap(colours.tolist()), "")
        panels.paint(axes, classes, classes.box, key, "first")
        panels.frame(axes, classes, classes.box, False)
        panels.legend(axes, named)

    return replace(panel, draw=draw, right=panels.legend_room(named))


def _slices_panel(each: Quantity) -> Panel:
    assert each.by_slice is not None
    signal = Grid(each.by_slice[None], Axis(1), Axis(len(each.by_slice), SLICE))

    def draw(axes: Axes) -> None:
        panels.sums(axes, signal)
        panels.rule(axes.xaxis, signal.columns, signal.box[1])

    return Panel(f"sum by slice\n{each.label}", draw, None, 2.6, 1.3)


class Image:
    def __init__(self, scene: Scene) -> None:
        self.scene, self.view = scene, scene.view
        self.level = level_of(self.view, scene.planes)
        self.whole = self.level.grid.box
        self.is_large = max(self.view.planes_shape[1:]) > _SMALL
        self.side = 2.9 if self.is_large else 2.1
        output = scene.output
        self.places = output.places if output and output.lies_over(self.view) else None

    @cached_property
    def box(self) -> Box:
        """Around the contributions and their targets, if those fill a small part."""
        if not (self.scene.subject.zooms and (self.is_large or self.places)):
            return self.whole
        marked = [place.box(self.view.rows, self.view.columns) for place in self.places or ()]
        rows, columns = (
            joined(spans) for spans in zip(*self.scene.core(_CORE), *marked, strict=True)
        )
        length = max(np.ptp(rows), np.ptp(columns), 24 if self.is_large else 9)
        if length > _WORTH_ZOOMING * max(map(np.ptp, self.whole)):
            return self.whole
        down, across = (
            np.floor(widened(span, round(1.3 * length), whole)) + 0.5
            for span, whole in zip((rows, columns), self.whole, strict=True)
        )
        return (down[0], down[1]), (across[0], across[1])

    def block(self) -> Item:
        chosen = self.scene.channels
        if chosen:
            cells = {channel: self._cells(channel) for channel in chosen}
            everything = [*itertools.chain(*cells.values())]
            return column(
                row([*self._inputs(channel, channel == chosen[0]), *self._maps(own, everything)])
                for channel, own in cells.items()
            )
        sums = self._cells(None)
        is_photograph = self.level.is_photograph
        has_totals = not is_photograph or sums[0].quantity.group_values is not None
        inputs, drawn = [*self._inputs(None, True)], [*self._maps(sums, sums)]
        totals = [
            charts.totals(self.scene, each, _BARS, is_titled=False) if has_totals else None
            for each in self.scene.quantities
        ]
        slices = [
            _slices_panel(each)
            for each in self.scene.quantities
            if not each.share and self.view.depth is not None
        ]
        if len(drawn) == 1:
            rows = flowed([inputs, drawn, [*slices, *filter(None, totals)]], _WIDEST)
        else:
            rows = flowed(
                [inputs, [*map(column, zip(drawn, totals, strict=True))]], _WIDEST_OF_MAPS
            )
            rows += [row(slices)] if slices else []
        if chosen is None and 1 < self.view.channels <= FEW_CHANNELS and not is_photograph:
            rows += self._channel_rows()
        return column(rows)

    def _channel_rows(self) -> list[Item]:
        """One for each quantity, with its channels side by side."""
        cells = [self._cells(channel) for channel in range(self.view.channels)]
        everything = [*itertools.chain(*cells)]
        return [row(self._maps([*own], everything, True)) for own in zip(*cells, strict=True)]

    def _cells(self, channel: int | None) -> list[Cells]:
        side = max(map(np.ptp, self.box))
        most = _MOST_PIXELS if side <= _MOST_PIXELS or self.view.is_kspace else _MOST_PATCHES
        size = 2 ** max(0, int(np.ceil(np.log2(side / most))))
        return [Cells.of(each, channel, self.box, (size, size)) for each in self.scene.quantities]

    def _inputs(self, channel: int | None, with_output: bool) -> Iterator[Panel]:
        scene, view = self.scene, self.view
        level = self.level if channel is None else level_of(view, scene.planes, channel)
        label = (
            view.label(channel or 0) if channel is not None or len(view.labels or ()) == 1 else ""
        )
        panel = picture_panel(scene.input_title(label, level.about), level, self.whole, self.side)
        output = scene.output if scene.is_first and with_output else None
        if output and output.planes is None and self.places:
            panel, output = maps.amended(panel, partial(_mark_all, output)), None
        yield maps.amended(panel, self._outline_zoom)
        plane = scene.planes[channel or 0]
        if (channel is not None or view.channels == 1) and shows_phase(view, plane):
            yield self._phase(plane, label)
        if output and output.view.kind == "image":
            yield output_panel(scene, output, self.side)

    def _outline_zoom(self, axes: Axes) -> None:
        if self.box != self.whole:
            (bottom, top), (left, right) = self.box
            box = Rectangle((left, bottom), right - left, top - bottom, fill=False, linewidth=1.2)
            axes.add_artist(box).set(linestyle=(0, (3, 1.5)), edgecolor=_ZOOM)

    def _phase(self, plane: Array, label: str) -> Panel:
        """Phases are thinned, because a mean across ±π would invent new ones. Zero has none."""
        angles = self.view.grid(np.where(plane == 0, np.nan, np.angle(plane)))
        key = Key((-np.pi, np.pi), "twilight", "rad", panels.PHASE_TICKS)

        def draw(axes: Axes) -> None:
            axes.set_facecolor(panels.GAP)
            panels.paint(axes, angles, self.whole, key, "first")
            panels.frame(axes, angles, self.whole, False)

        panel = sized_panel(self.scene.input_title(label, "phase"), self.whole, self.side)
        return replace(panel, draw=draw, scale=key)

    def _maps(
        self, shown: list[Cells], everything: list[Cells], are_channels: bool = False
    ) -> Iterator[Item]:
        for cells, after in itertools.zip_longest(shown, shown[1:]):
            each, channel = cells.quantity, cells.channel
            title = each.title
            if self.view.depth is not None:
                title += f"\n{self.view.slice_text if cells.groups else 'summed over the slices'}"
            if self.box != self.whole and not are_channels:
                title += (
                    f"\nthe dashed box, with {each.share_within(self.box)}% of Σ|contributions|"
                )
            if channel is not None:
                total = captions.number(each.planes[channel].sum(), "+")
                own = f"{self.view.label(channel)}: sum {total}"
                is_plain = are_channels and len(self.scene.quantities) == 1
                title = own if is_plain else f"{each.label if are_channels else title}\n{own}"
            scale = maps.scale_of(cells, everything)
            panel = sized_panel(title, self.box, 2.1 if are_channels else self.side)
            is_last = after is None or after.quantity.method != each.method
            draw = partial(self._draw_map, cells, scale)
            panel = replace(
                panel, draw=draw, scale=scale if is_last else None, overhang=0.45 + 0.35 * is_last
            )
            has_profiles = (self.is_large or self.view.is_kspace) and not are_channels
            if has_profiles and not cells.groups:
                # Each line of k-space is measured on its own, so each gets its own sum.
                lines = cells.whole if self.view.is_kspace else cells.grid
                yield maps.with_profiles(panel, lines, self.box, False)
            else:
                yield panel

    def _draw_map(self, cells: Cells, scale: Scale, axes: Axes) -> None:
        channel = cells.channel
        under = self.level if channel is None else level_of(self.view, self.scene.planes, channel)
        panels.overlay(cells.grid, scale, under, self.box, False, axes)
        if self.is_large and self.box == self.whole:
            panels.ring_peaks(axes, cells.grid)
        cells.number_groups(axes)
        if self.places:
            place = self.places[cells.quantity.column]
            panels.mark(axes, place, self.view.rows, self.view.columns)
