"""The picture of a scene: its pixels, classes and margin, and below, what each channel gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import panels
from onnxcshap.display.plots.grid import Grid
from onnxcshap.display.plots.images import class_panel, picture_panel, sized_panel
from onnxcshap.display.plots.levels import level_of
from onnxcshap.display.plots.sheet import Key, Panel, Scale, column, row, save, sheet
from onnxcshap.display.plots.view import Names, view_of
from onnxcshap.legend import CHANNEL, COLUMN, ROW, Axis
from onnxcshap.plumbing.files import StrPath

if TYPE_CHECKING:
    from onnxcshap.dataset.scene import SceneMaps

_SIDE, _BETWEEN = 3.0, 0.95  # inches; as much as a colour bar takes, so that the columns line up
_ACROSS, _MOST_CHANNELS = 3, 12


def _map_panel(title: str, grid: Grid, key: Key, has_bar: bool) -> Panel:
    def draw(axes: Axes) -> None:
        axes.set_facecolor(panels.GAP)
        panels.paint(axes, grid, grid.box, key, "mean")
        panels.frame(axes, grid, grid.box, False)

    panel = replace(sized_panel(title, grid.box, _SIDE), draw=draw)
    return replace(panel, scale=key) if has_bar else replace(panel, right=_BETWEEN)


def scene_figure(
    maps: SceneMaps, path: StrPath | None, class_names: Sequence[str] | None
) -> Figure:
    """Of the first target, and the channels that contribute most."""
    legend, grid, channels = maps.legend, maps.grid, maps.channel_names
    rows, columns = (
        Axis(len(centres), name, float(centres[0]), grid.spacing)
        for centres, name in zip(grid.centres(), (ROW, COLUMN), strict=True)
    )
    planes = np.moveaxis(np.nan_to_num(maps.pixels), 2, 0)
    axes = Axis(len(planes), CHANNEL, labels=legend.features[""][0].labels), rows, columns
    level = level_of(view_of("", planes, axes, "image"), planes)
    level = replace(level, grid=Grid(level.grid.values, rows, columns))
    top = [
        picture_panel(", ".join(filter(None, ["scene", level.about])), level, level.grid.box, _SIDE)
    ]
    top = [panel if panel.scale else replace(panel, right=_BETWEEN) for panel in top]
    margin = Grid(maps.margin, rows, columns)
    if legend.has_classes:
        names = Names(class_names or legend.output[0].labels or None)
        classes = Grid(np.where(maps.classes < 0, np.nan, maps.classes), rows, columns)
        panel = class_panel(sized_panel("predicted class", classes.box, _SIDE), classes, names)
        top.append(replace(panel, right=max(panel.right, _BETWEEN)))
    low, high = float(np.nanmin(maps.margin)), float(np.nanmax(maps.margin))
    low = 0.0 if legend.has_classes else low
    limits = low, high if high > low else low + 1
    title = "margin over the next class" if legend.has_classes else "output"
    top.append(_map_panel(title, margin, Key(limits, "viridis", ""), True))

    values = np.moveaxis(maps.contributions[..., 0], 2, 0)
    shown = np.sort(np.argsort(-np.nansum(abs(values), (1, 2)), kind="stable")[:_MOST_CHANNELS])
    scale, below = Scale(list(np.nan_to_num(values[shown])), robust=True), []
    for first in range(0, len(shown), _ACROSS):
        some = shown[first : first + _ACROSS]
        grids = {i: Grid(values[i], rows, columns) for i in some}
        below.append(
            row(_map_panel(printable(channels[i]), grids[i], scale, i == some[-1]) for i in some)
        )
    cut = f", the strongest {len(shown)} of {len(values)}" * (len(shown) < len(values))
    caption = f"Each channel's contribution to {maps.target_names[0]}{cut}"
    notes = [
        f"Output: {legend.output_name}. Background: {legend.background}. "
        f"Patches of {grid.height}×{grid.width}, {grid.spacing} apart, each drawn at its centre."
    ]
    heading = (
        f"{legend.model}: " * bool(legend.model) + f"{maps.store.attributes['method']} over a scene"
    )
    figure = sheet(heading, notes, column([row(top), column(below, printable(caption))]))
    if path is not None:
        save(figure, path)
    return figure
