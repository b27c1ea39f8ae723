"""The picture of a summary: classes by channels, each class's mean, and then the odd samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxcshap.dataset import tables
from onnxcshap.dataset.summary import DatasetSummary, Standing
from onnxcshap.dataset.tables import Crossing
from onnxcshap.display.labels import printable
from onnxcshap.display.plots import captions, charts, panels
from onnxcshap.display.plots.grid import Grid
from onnxcshap.display.plots.levels import Level, level_of
from onnxcshap.display.plots.sheet import (
    COLOURS,
    SMALL_PRINT,
    Item,
    Panel,
    Scale,
    column,
    inches_of,
    row,
    save,
    sheet,
    shortened,
)
from onnxcshap.display.plots.view import MAX_BARS, View, signed_parts
from onnxcshap.explanation import by_input
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath

_COLUMNS = 5
_MOST_MAPS, _MOST_INPUTS = 20, 4
_MOST_CELLS = 64  # along a side of a map
_SIDE, _ROW_INCHES = 1.7, 0.24
_LABEL_LETTERS = 32


def summary_figure(
    summary: DatasetSummary,
    path: StrPath | None,
    class_names: Sequence[str] | None,
    with_tables: bool = True,
) -> Figure:
    """`with_tables` is false for a page that has them as text."""
    mapped = [view for view in summary.views if view.kind != "bars"]
    views, names = mapped[:_MOST_INPUTS], summary.names(class_names)
    shown = tables.commonest(summary, _MOST_MAPS // max(len(views), 1))
    labels, rows = [names[at] for at in shown], summary.rows
    crossed = [_crossing(each, labels) for each in tables.crossings(summary, shown)]
    sections = [
        *(crossed if with_tables else ()),
        *(_class_maps(summary, view, shown, labels) for view in views),
        row(_charts(summary, shown, labels, class_names)),
        _unusual(summary, (views or summary.views)[0], class_names),
    ]
    counts = (rows.plural, len(shown), len(names)), ("inputs", len(views), len(mapped))
    cuts = [f"Showing {count} of {of:,} {noun}." for noun, count, of in counts if count < of]
    heading = tables.headline(summary) if with_tables else ""
    scoring = [" ".join(["Unusual:", *tables.scoring(summary)])] if summary.unusual else []
    notes = [*tables.notes(summary), *scoring] if with_tables else []
    figure = sheet(heading, [*cuts, *notes], column(sections))
    if path is not None:
        save(figure, path)
    return figure


def _room(labels: Sequence[str]) -> float:
    return 0.2 + max(inches_of(shortened(each, _LABEL_LETTERS), SMALL_PRINT) for each in labels)


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    texts = [shortened(each, _LABEL_LETTERS) for each in labels]
    axes.set_yticks(range(len(texts)), texts, parse_math=False)


def _crossing(crossing: Crossing, classes: Sequence[str]) -> Item:
    texts, shades = np.array(crossing.texts()), crossing.shades
    cell = max(0.8, _room(texts.ravel().tolist()))
    is_slanted = _room(crossing.labels) - 0.15 > cell

    def draw(axes: Axes) -> None:
        axes.imshow(shades, COLOURS, vmin=-1.25, vmax=1.25, aspect="auto", interpolation="none")
        for (y, x), text in np.ndenumerate(texts):
            ink = "white" if abs(shades[y, x]) > 0.75 else "black"
            axes.text(x, y, text.replace("-", "−"), size=9, c=ink, ha="center", va="center")
        _label_rows(axes, classes)
        labels = [shortened(each, _LABEL_LETTERS) for each in crossing.labels]
        axes.set_xticks(range(len(labels)), labels, parse_math=False)
        for label in axes.get_xticklabels() if is_slanted else ():
            label.set(rotation=40, ha="right", rotation_mode="anchor")

    width, height = cell * len(crossing.labels), 1.4 * _ROW_INCHES * len(classes)
    slant = 0.7 * _room(crossing.labels) * is_slanted
    title, left = "Each row's colours have their own scale.", max(_room(classes), slant)
    panel = Panel(title, draw, None, width, height, left, below=0.4 + slant, overhang=2)
    return row([panel], crossing.title)


def _map(view: View, plane: Array, title: str, under: Level | None = None) -> Panel:
    """On a scale of its own."""
    whole = view.grid(plane)
    cells = whole.at_most(_MOST_CELLS, _MOST_CELLS * (1 + view.is_signal))
    cell = captions.cell_text(cells, whole)
    label = "contribution" + f" per {cell}" * bool(cell)
    if whole.rows.length == 1:
        draw = partial(_sums, cells, label)
        return Panel(title, draw, None, _SIDE + 0.7, 0.8 * _SIDE, 0.8, overhang=0.1)
    scale = Scale([cells.values], label, robust=True, colours=panels.OVERLAY)
    draw = partial(panels.overlay, cells, scale, under, whole.box, view.is_signal)
    shape = 1 if view.is_signal else float(np.clip(np.divide(*plane.shape), 1 / 3, 3))
    width, height = _SIDE * min(1, 1 / shape), _SIDE * min(1, shape)
    return Panel(title, draw, scale, width, height, right=0.1, overhang=0.7 + _SIDE - width)


def _sums(cells: Grid, label: str, axes: Axes) -> None:
    panels.sums(axes, cells)
    panels.rule(axes.xaxis, cells.columns, cells.box[1])
    axes.set_ylabel(label.replace(" per", "\nper"))


def _wrapped(drawn: Sequence[Panel], caption: str) -> Item:
    per_row = -(-len(drawn) // -(-len(drawn) // _COLUMNS))
    return column((row(drawn[at : at + per_row]) for at in range(0, len(drawn), per_row)), caption)


def _class_maps(summary: DatasetSummary, view: View, shown: Array, labels: Sequence[str]) -> Item:
    means = view.planes(by_input(summary.signed_mean)[view.name][shown]).sum(1)
    drawn = [
        _map(view, plane, "class " * label.isdecimal() + f"{label}: mean of {count:,}")
        for label, count, plane in zip(labels, summary.counts[shown], means, strict=True)
    ]
    about = f" of {printable(view.name)}" * bool(view.name)
    along = "position" if view.rows.length > 1 else view.columns.name or "position"
    caption = f"Mean contribution{about} by {summary.rows.noun} and {along}, each on its own scale"
    return _wrapped(drawn, caption)


def _charts(
    summary: DatasetSummary, shown: Array, labels: Sequence[str], class_names: Sequence[str] | None
) -> Iterator[Panel]:
    noun = summary.rows.noun
    if summary.magnitude is not None and summary.phase is not None:
        sizes = np.array([summary.magnitude[shown], summary.phase[shown]])
        shares = 100 * sizes / np.where(sizes.any(0), sizes.sum(0), 1)
        series = dict(zip(("by magnitude", "by phase"), shares, strict=True))
        panel = _bars("magnitude against phase", series, labels, "% of the mean absolute sum")
        yield replace(panel, right=1.1)

    def ranking(title: str, unit: str, ranked: Sequence[Standing]) -> Panel:
        kept = ranked[:MAX_BARS]
        texts = [_standing(summary, each, class_names) for each in kept]
        return _bars(title, {"": np.array([each.score for each in kept])}, texts, unit)

    if summary.unusual:
        unit = f"distance from the others' mean,\n{tables.UNUSUAL}"
        yield ranking(f"most unusual for their {noun}", unit, summary.unusual)
    yield ranking("worst residuals", "absolute residual", summary.worst_residuals)


def _standing(summary: DatasetSummary, each: Standing, class_names: Sequence[str] | None) -> str:
    """Without its folders, for which a picture has no room."""
    name, rows = f"sample {printable(each.name.rpartition('/')[2])}", summary.rows
    return f"{name} ({rows.name(each.row, class_names)})" if len(rows.kept) > 1 else name


def _bars(title: str, series: dict[str, Array], labels: Sequence[str], unit: str) -> Panel:
    """Several series are stacked."""

    def draw(axes: Axes) -> None:
        colours, starts = panels.palette(list(series)), np.zeros(len(labels))
        for name, lengths in series.items():
            axes.barh(range(len(labels)), lengths, 0.72, starts, color=colours[name])
            starts = starts + lengths
        _label_rows(axes, labels)
        axes.set(xlabel=unit, xlim=(0, 1.03 * starts.max() or 1), ylim=(len(labels) - 0.4, -0.6))
        panels.legend(axes, colours if len(series) > 1 else {})

    height = max(0.5, 0.8 * _ROW_INCHES * len(labels))
    return Panel(title, draw, None, 2.2, height, _room(labels), right=0.3, below=0.7)


def _unusual(summary: DatasetSummary, view: View, class_names: Sequence[str] | None) -> Item | None:
    """Their contributions, over their inputs where those are pictures."""
    if not (ranked := summary.unusual[: _COLUMNS - 2 * (view.kind == "bars")]):
        return None
    e, drawn = summary.store.read([each.sample for each in ranked]), []
    for at, each in enumerate(ranked):
        values = by_input(e.values)[view.name][at, ..., each.column]
        (signed,) = signed_parts(values, e.outputs[at, each.column]).values()
        plane, title = view.planes(signed).sum(0), _standing(summary, each, class_names)
        if view.kind == "bars":
            drawn.append(charts.bars(title, plane[0], view.bar_labels))
            continue
        under = level_of(view, view.planes(by_input(e.data)[view.name][at]))
        drawn.append(_map(view, plane, title, under))
    return row(drawn, "The most unusual samples")
