"""The picture of a summary: each class's mean, then the data set's charts, then its odd samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxcshap.dataset.summary import DatasetSummary, Standing
from onnxcshap.dataset.tables import channel_labels, class_name, commonest, headline, notes
from onnxcshap.display.labels import printable
from onnxcshap.display.plots import charts, panels
from onnxcshap.display.plots.figure import MAX_SHOWN
from onnxcshap.display.plots.levels import level_of
from onnxcshap.display.plots.sheet import Panel, Scale, column, row, save, sheet, shortened
from onnxcshap.display.plots.view import MAX_BARS, View, real_parts
from onnxcshap.explanation import by_input
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath

_COLUMNS = 5
_MOST_MAPS = 20
_COLOURS = "#0072b2", "#e69f00"


def summary_figure(
    summary: DatasetSummary, path: StrPath | None, class_names: Sequence[str] | None
) -> Figure:
    names = {int(each): class_name(summary, each, class_names) for each in summary.classes}
    views = summary.views[:MAX_SHOWN]
    shown = commonest(summary, _MOST_MAPS // len(views))
    sections = [
        *(list(_class_maps(summary, view, shown, names)) for view in views),
        list(_charts(summary, shown, names, class_names)),
        *_unusual(summary, views[0], names),
    ]
    rows = [each[at : at + _COLUMNS] for each in sections for at in range(0, len(each), _COLUMNS)]
    cuts = [
        f"showing {count} of {of:,} {noun}"
        for noun, count, of in (
            ("classes", len(shown), len(names)),
            ("inputs", len(views), len(summary.views)),
        )
        if count < of
    ]
    figure = sheet(headline(summary), [*cuts, *notes(summary)], column(map(row, rows)))
    if path is not None:
        save(figure, path)
    return figure


def _map(view: View, plane: Array, title: str, scale: Scale) -> Panel:
    if view.kind == "bars":
        return charts.bars(title, plane[0], view.bar_labels, limit=scale.limit)
    grid = view.grid(plane)

    def draw(axes: Axes) -> None:
        if grid.rows.length > 1:
            panels.overlay(grid, scale, None, grid.box, view.is_signal, axes)
            return
        panels.sums(axes, grid, [np.array(scale.get_clim())])
        panels.rule(axes.xaxis, grid.columns, grid.box[1])

    return Panel(title, draw, scale if grid.rows.length > 1 else None)


def _input(view: View, planes: Array, title: str) -> Panel:
    level = level_of(view, planes)
    grid, key = level.grid, panels.level_key(level, view.is_signal)

    def draw_line(axes: Axes) -> None:
        panels.line(axes, grid)
        panels.rule(axes.xaxis, grid.columns, grid.box[1])

    if grid.rows.length == 1:
        return Panel(title, draw_line)
    return Panel(title, partial(panels.picture, level, key, grid.box, view.is_signal), key)


def _class_maps(
    summary: DatasetSummary, view: View, shown: Array, names: dict[int, str]
) -> Iterator[Panel]:
    parts = real_parts(by_input(summary.by_position)[view.name])
    scale = Scale([each[shown] for each in parts.values()])
    for at, (part, planes) in itertools.product(shown, parts.items()):
        title = f"class {names[summary.classes[at]]}: mean of {summary.counts[at]:,}"
        yield _map(view, planes[at], f"{title}\n{_about(view, part)}", scale)


def _about(view: View, part: str) -> str:
    return f"{printable(view.name)}{part}".removeprefix(", ")


def _charts(
    summary: DatasetSummary, shown: Array, names: dict[int, str], class_names: Sequence[str] | None
) -> Iterator[Panel]:
    labels = [names[each] for each in summary.classes[shown]]
    for view in summary.views[:MAX_SHOWN]:
        means = by_input(summary.by_channel)[view.name][shown]
        for part, table in real_parts(means).items() if means.shape[1] > 1 else ():
            scale = Scale([table])
            draw = partial(_by_channel, table, labels, channel_labels(view), scale)
            yield Panel(f"mean by class and channel\n{_about(view, part)}", draw, scale)
    if summary.magnitude is not None and summary.phase is not None:
        shares = {"by magnitude": summary.magnitude[shown], "by phase": summary.phase[shown]}
        yield Panel("magnitude against phase", partial(_bars, shares, labels, "mean absolute sum"))

    def ranking(title: str, unit: str, ranked: Sequence[Standing]) -> Panel:
        kept = ranked[:MAX_BARS]
        texts = [
            f"{_short_name(each)} ({class_name(summary, each.target, class_names)})"
            for each in kept
        ]
        scores = {"": np.array([each.score for each in kept])}
        return Panel(f"{title}\nsample (class)", partial(_bars, scores, texts, unit))

    yield ranking("worst residuals", "absolute residual", summary.worst_residuals)
    if summary.unusual:
        yield ranking("most unusual for their class", "times the usual distance", summary.unusual)


def _short_name(standing: Standing) -> str:
    """Without its folders, for which a picture has no room."""
    return printable(standing.name.rpartition("/")[2])


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    texts = [shortened(each, 14) for each in labels]
    axes.set_yticks(range(len(texts)), texts, size=6, parse_math=False)


def _by_channel(
    table: Array, classes: Sequence[str], channels: Sequence[str], scale: Scale, axes: Axes
) -> None:
    axes.imshow(table, scale.get_cmap(), clim=scale.get_clim(), aspect="auto", interpolation="none")
    _label_rows(axes, classes)
    axes.set(xlabel="channel", ylabel="class")
    if len(channels) <= 8:
        texts = [shortened(each.removeprefix("channel "), 8) for each in channels]
        axes.set_xticks(range(len(texts)), texts, size=6, parse_math=False)


def _bars(series: dict[str, Array], labels: Sequence[str], unit: str, axes: Axes) -> None:
    height = 0.8 / len(series)
    for number, (name, lengths) in enumerate(series.items()):
        places = np.arange(len(labels)) + height * (number + 0.5) - 0.4
        axes.barh(places, lengths, height, color=_COLOURS[number], label=name)
    _label_rows(axes, labels)
    axes.set(xlabel=unit, ylim=(len(labels) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:.3g}")
    if len(series) > 1:
        axes.legend(
            fontsize=7, loc="lower center", bbox_to_anchor=(0.5, -0.3), ncols=2, frameon=False
        )


def _unusual(summary: DatasetSummary, view: View, names: dict[int, str]) -> Iterator[list[Panel]]:
    """A row of their inputs, and one of their contributions, or of the real parts of those."""
    if not (ranked := summary.unusual[:_COLUMNS]):
        return
    e, inputs, maps = summary.store.read([each.sample for each in ranked]), [], []
    for at, each in enumerate(ranked):
        data = view.planes(by_input(e.data)[view.name][at])
        inputs += [_input(view, data, f"sample {_short_name(each)}")] * (view.kind != "bars")
        values = view.planes(by_input(e.values)[view.name][at, ..., each.column]).sum(0)
        part, real = next(iter(real_parts(values).items()))
        title = f"sample {_short_name(each)}: unusual for class {names[each.target]}"
        maps.append(_map(view, real, f"{title}\n{_about(view, part)}", Scale([real])))
    yield from (inputs, maps)
