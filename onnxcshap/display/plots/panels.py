"""What is drawn in one pair of axes: pictures, lines, sums, and the marks on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis as DrawnAxis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, ListedColormap
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import AbstractPathEffect, withStroke
from matplotlib.ticker import MaxNLocator

from onnxcshap.display.plots.captions import Ruler
from onnxcshap.display.plots.grid import Box, Grid, Pooling, Span
from onnxcshap.display.plots.levels import Level
from onnxcshap.display.plots.outputs import Place
from onnxcshap.display.plots.sheet import (
    COLOURS,
    DOTS_PER_INCH,
    SMALL_PRINT,
    Key,
    Scale,
    inches_of,
    shortened,
)
from onnxcshap.legend import Axis
from onnxcshap.plumbing.arrays import Array

RED, BLUE, INK, GAP = "#c0303a", "#2a71b2", "#333333", "#e4e4e4"
MARK = "#00b050"
# Paul Tol's muted and vibrant colours, less the red and blue of contributions and the mark's green.
PALETTE = (
    *("#332288", "#ee7733", "#44aa99", "#ddcc77", "#aa4499", "#88ccee"),
    *("#999933", "#cc6677", "#117733", "#882255", "#ffaabb", "#8c613c"),
)
OTHER = "#bbbbbb"
PHASE_TICKS = {-np.pi: "−π", 0: "0", np.pi: "π"}
_SMALLEST_BOX = 0.09  # inches
_MAX_RINGS = 8
_LEGEND_LETTERS = 28
HALO: list[AbstractPathEffect] = [withStroke(linewidth=2.4, foreground="white")]


def _see_through() -> ListedColormap:
    """Red and blue that fade to nothing, so that the input shows through."""
    shares = np.linspace(-1, 1, 255)
    colours = colormaps[COLOURS](0.5 + np.sign(shares) * (0.3 + 0.14 * abs(shares)))
    colours[:, 3] = abs(shares) ** 0.8
    return ListedColormap(colours)


OVERLAY = _see_through()


def inches(axes: Axes) -> tuple[float, float]:
    """Its height and its width."""
    box = axes.get_window_extent()
    return box.height / axes.figure.dpi, box.width / axes.figure.dpi


def rule(drawn: DrawnAxis, axis: Axis, span: Span, is_falling: bool = False) -> None:
    """Ticks in the axis's own unit, over this span."""
    ruler = Ruler.of(axis, span)
    getattr(drawn.axes, f"set_{drawn.axis_name}lim")(span[::-1] if is_falling else span)  # type: ignore[attr-defined]
    drawn.set_major_formatter(ruler.tick)
    drawn.set_label_text(ruler.title)
    if isinstance(locator := drawn.get_major_locator(), MaxNLocator):
        locator.set_params(integer=ruler.is_whole)


def unlabelled(drawn: DrawnAxis) -> None:
    """Where a neighbour has the same ticks."""
    drawn.set_tick_params(label1On=False)
    drawn.set_label_text("")


def frame(axes: Axes, grid: Grid, box: Box, is_upright: bool) -> None:
    rule(axes.yaxis, grid.rows, box[0], is_falling=not is_upright)
    rule(axes.xaxis, grid.columns, box[1])


def paint(axes: Axes, grid: Grid, box: Box, key: ScalarMappable | None, how: Pooling) -> None:
    """Pooled down to the panel's pixels, since imshow is slow to, and drops narrow peaks."""
    rows, columns = (round(DOTS_PER_INCH * side) for side in inches(axes))
    grid = grid.within(box).at_most(rows, columns, how)
    (bottom, top), (left, right) = grid.box
    colours: dict[str, Any] = {"cmap": key.get_cmap(), "clim": key.get_clim()} if key else {}
    extent = left, right, bottom, top
    axes.imshow(
        grid.values, origin="lower", extent=extent, aspect="auto", interpolation="none", **colours
    )


def level_key(level: Level, is_upright: bool) -> Key | None:
    if not level.unit:
        return None
    return Key(level.limits, "magma" if is_upright else "gray", level.unit)


def picture(level: Level, key: Key | None, box: Box, is_upright: bool, axes: Axes) -> None:
    axes.set_facecolor(GAP)
    # A mean of decibels would hide a click in a long recording.
    paint(axes, level.grid, box, key, "max" if is_upright and level.in_decibels else "mean")
    frame(axes, level.grid, box, is_upright)


def overlay(
    cells: Grid, scale: Scale, under: Level | None, box: Box, is_upright: bool, axes: Axes
) -> None:
    """Contributions over a pale copy of the input: a negative, like ink, if it is mostly dark."""
    if under:
        light = under.brightness().within(box)
        is_dark = not under.is_photograph and (is_upright or (light.values < 0.5).mean() > 0.5)
        shades = LinearSegmentedColormap.from_list("", ["1", "0.7"] if is_dark else ["0.72", "1"])
        paint(axes, light, box, Key((0, 1), shades, ""), "mean")
    axes.set_facecolor(GAP if under else "white")
    paint(axes, cells, box, scale, "first")
    frame(axes, cells, box, is_upright)


def ring_peaks(axes: Axes, cells: Grid) -> None:
    """A point target is a cell or two of a large picture, whose panel would look empty."""
    sizes = np.nan_to_num(abs(cells.values))
    places = np.argwhere(sizes > sizes.max() / 10)
    if not 0 < len(places) <= _MAX_RINGS:
        return
    peaks: list[Array] = []
    for place in places[np.argsort(-sizes[tuple(places.T)])]:
        if all(abs(place - peak).max() > max(sizes.shape) / 20 for peak in peaks):
            peaks.append(place)
    rows, columns = np.transpose(peaks)
    x, y = cells.columns.coordinates()[columns], cells.rows.coordinates()[rows]
    colours = np.where(cells.values[rows, columns] > 0, RED, BLUE).tolist()
    axes.scatter(x, y, 130, facecolors="none", edgecolors=colours, linewidths=0.8)


def mark(axes: Axes, place: Place, rows: Axis, columns: Axis) -> None:
    """Outlines what a target reads."""
    if not place.spans.keys() & {rows.name, columns.name} and not place.mask:
        return
    style: dict[str, Any] = {"linewidth": 1.2, "path_effects": HALO, "zorder": 5}
    (bottom, top), (left, right) = visible(axes, place.box(rows, columns))
    if place.mask:
        axes.plot(*outline(place.mask), color=MARK, scalex=False, scaley=False, **style)
    else:
        box = Rectangle((left, bottom), right - left, top - bottom, fill=False, ec=MARK, **style)
        axes.add_artist(box)


def visible(axes: Axes, box: Box) -> Box:
    """Widened, where its outline would hide what it holds."""
    spans, shown = [], (axes.get_ylim(), axes.get_xlim())
    for (low, high), (first, last), side in zip(box, shown, inches(axes), strict=True):
        more = max(0, _SMALLEST_BOX * abs(last - first) / side - (high - low)) / 2
        spans.append((low - more, high + more))
    return spans[0], spans[1]


def outline(regions: Grid) -> tuple[Array, Array]:
    """The x and y of a line, broken by NaN, along the edges between cells that differ."""
    padded, pieces = np.pad(regions.values, 1), []
    for place in (0, 1):
        inner = padded[:, 1:-1] if place == 0 else padded[1:-1].T
        edges = np.pad(inner[1:] != inner[:-1], [(0, 0), (1, 1)])
        at, turns = np.nonzero(edges[:, 1:] != edges[:, :-1])  # where each run begins and ends
        points = np.stack([at, turns] if place == 0 else [turns, at], -1).reshape(-1, 2, 2)
        pieces.append(np.pad(points - 0.5, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan))
    rows, columns = np.concatenate(pieces).reshape(-1, 2).T
    down, across = regions.axes
    return across.start + columns * across.step, down.start + rows * down.step


def mark_span(axes: Axes, span: Span) -> None:
    """Along a signal: a line for a moment, and a band for longer."""
    low, high = span
    layer = 5 if axes.images else 0.5  # behind bars, which it would hide
    if (high - low) / np.ptp(axes.get_xlim()) * inches(axes)[1] < 2 * _SMALLEST_BOX:
        axes.axvline((low + high) / 2, color=MARK, linewidth=1.2, zorder=layer)
    else:
        axes.axvspan(low, high, facecolor=(MARK, 0.12), edgecolor=MARK, linewidth=1.2, zorder=layer)


def line(axes: Axes, signal: Grid, colour: str = INK, label: str = "") -> None:
    """A signal with more points than the panel has pixels is drawn by its envelope."""
    pixels = round(DOTS_PER_INCH * inches(axes)[1])
    if signal.columns.length <= 2 * pixels:
        width = 1.1 if signal.columns.length < pixels / 3 else 0.6
        axes.plot(
            signal.columns.coordinates(), signal.values[0], color=colour, lw=width, label=label
        )
        return
    sizes = 1, -(-signal.columns.length // pixels)
    high, low = (signal.with_values(s * signal.values).pooled(sizes, "max") for s in (1, -1))
    style: dict[str, Any] = {"color": colour, "label": label, "alpha": 0.75 if label else 1}
    axes.fill_between(high.columns.coordinates(), -low.values[0], high.values[0], lw=0.4, **style)


def sums(axes: Axes, signal: Grid, among: Sequence[Array] = (), is_lying: bool = False) -> None:
    """Contributions along one axis, as red and blue steps. A gap is grey.

    The scale also fits the values that it is `among`.
    """
    axis, values = signal.columns, signal.values[0]
    edges = axis.start + (np.arange(axis.length + 1) - 0.5) * axis.step
    way: Any = "horizontal" if is_lying else "vertical"
    known = np.nan_to_num(values, posinf=0, neginf=0)
    for part, colour in ((np.maximum(known, 0), RED), (np.minimum(known, 0), BLUE)):
        axes.stairs(part, edges, fill=True, color=colour, linewidth=0, orientation=way)
    (axes.axvline if is_lying else axes.axhline)(0, color="0.4", linewidth=0.5)
    fitted = np.nan_to_num(np.concatenate([known, *map(np.ravel, among)]), posinf=0, neginf=0)
    low, high = fitted.min(initial=0), fitted.max(initial=0)
    low, high = (low, high) if low < high else (-1, 1)
    margin = 0.06 * (high - low)
    (axes.set_xlim if is_lying else axes.set_ylim)(low - margin, high + margin)
    if not is_lying:
        shade_gaps(axes, signal)


def shade_gaps(axes: Axes, signal: Grid) -> None:
    is_gap, axis = np.isnan(signal.values[0]), signal.columns
    turns = np.flatnonzero(np.diff(is_gap, prepend=False, append=False)).reshape(-1, 2)
    if len(turns):
        spans = [(axis.start + (a - 0.5) * axis.step, (b - a) * axis.step) for a, b in turns]
        limits = axes.get_ylim()
        axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), fc=GAP, zorder=0)
        axes.set_ylim(limits)


def legend_room(labels: Iterable[str]) -> float:
    """The inches that a legend takes on a panel's right."""
    return 0.4 + max(inches_of(shortened(label, _LEGEND_LETTERS), SMALL_PRINT) for label in labels)


def legend(axes: Axes, colours: dict[str, str], is_above: bool = False) -> None:
    """On its right, or in one line level with its title."""
    if not colours:
        return
    found = axes.legend(
        [Patch(color=colour, linewidth=0) for colour in colours.values()],
        [" " + shortened(label, _LEGEND_LETTERS) for label in colours],  # a leading _ would hide it
        loc="lower right" if is_above else "upper left",
        bbox_to_anchor=(1, 1),
        ncols=len(colours) if is_above else 1,
        fontsize=SMALL_PRINT,
        frameon=False,
        handlelength=0.9,
        handletextpad=0.1,
        labelspacing=0.25,
        columnspacing=1,
        borderpad=0,
        borderaxespad=0.4,
    )
    for text in found.get_texts():
        text.set_parse_math(False)


def palette(labels: Sequence[str]) -> dict[str, str]:
    """The first few get a colour each."""
    return dict(zip(dict.fromkeys(labels), PALETTE, strict=False))
