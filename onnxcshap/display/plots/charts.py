"""Bars and scatter plots: of a few features, of channels, of groups, and of I against Q."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import captions
from onnxcshap.display.plots.grid import largest
from onnxcshap.display.plots.panels import BLUE, RED
from onnxcshap.display.plots.sheet import SMALL_PRINT, Panel, Scale, inches_of, shortened
from onnxcshap.display.plots.subject import Quantity, Scene
from onnxcshap.display.plots.view import MAX_BARS
from onnxcshap.plumbing.arrays import Array

_MAX_POINTS = 4000
_MOST_CHANNELS = 16
_BAR_INCHES = 0.19
_LABEL_LETTERS = 40


def contribution(unit: str) -> str:
    return "contribution" + f" ({unit})" * bool(unit)


def strongest(values: Array, most: int) -> Array:
    """The indices of the largest magnitudes, from the largest down."""
    return np.argsort(-abs(values), kind="stable")[:most]


def bars(
    title: str,
    values: Array,
    label: Callable[[Sequence[int]], Sequence[str]],
    errors: Array | None = None,
    among: Sequence[Array] = (),
    unit: str = "",
    most: int = MAX_BARS,
) -> Panel:
    """All in their order, or the largest if there are too many. `label` names those drawn.

    The scale also fits the values that they are `among`.
    """
    kept = np.arange(len(values)) if len(values) <= most else strongest(values, most)
    names = [shortened(name, _LABEL_LETTERS) for name in label(kept.tolist())]
    lengths, spread = values[kept], None if errors is None else errors[kept]
    margins = np.zeros(len(kept)) if spread is None else np.nan_to_num(spread)
    ends = np.concatenate([lengths - margins, lengths + margins, *map(np.ravel, among)])
    limit = largest([ends]) or 1.0
    # A side with short bars or none still needs room for the numbers.
    low, high = (max(largest([np.maximum(sign * ends, 0)]), 0.45 * limit) for sign in (-1, 1))
    words = contribution(unit) + " ± standard error" * (spread is not None)
    words += f"\nlargest {len(kept)} of {len(values):,}" * (len(kept) < len(values))

    def draw(axes: Axes) -> None:
        places, colours = np.arange(len(kept)), np.where(lengths > 0, RED, BLUE)
        lines = {"linewidth": 0.8, "capsize": 1.5, "capthick": 0.8}
        axes.barh(places, lengths, 0.72, xerr=spread, color=colours, error_kw=lines)
        axes.axvline(0, color="0.3", linewidth=0.6)
        for place, length, margin in zip(places.tolist(), lengths, margins, strict=True):
            # The number stands across the zero line from its bar, where there is always room.
            side = -1 if length > 0 else 1
            at = side * (max(margin - abs(length), 0) + 0.04 * limit)
            text, align = captions.number(length, "+"), "right" if side < 0 else "left"
            axes.text(at, place, text, size=7, ha=align, va="center", color="0.25", clip_on=True)
        axes.set_yticks(places, names, parse_math=False)
        axes.set(xlabel=words, xlim=(-1.05 * low, 1.05 * high), ylim=(len(kept) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)

    left = 0.25 + max(inches_of(name, SMALL_PRINT) for name in names)
    height = max(0.6, _BAR_INCHES * len(kept) + 0.1)
    overhang = 0.5 * ("\n" in title)
    return Panel(
        title, draw, None, 2.3, height, left, right=0.3 + overhang, below=0.62, overhang=overhang
    )


def feature_bars(scene: Scene) -> Iterator[Panel]:
    view, data = scene.view, scene.planes.ravel()
    digits = ".2g" if np.iscomplexobj(data) else ".3g"

    def label(kept: Sequence[int]) -> list[str]:
        pairs = zip(view.bar_labels(kept), data[list(kept)], strict=True)
        return [f"{name} = {value:{digits}}" for name, value in pairs]

    for each in scene.quantities:
        among = [own.planes for own in scene.alike(each)]
        errors = (
            None if each.errors is None or each.group_values is not None else each.errors.ravel()
        )
        yield bars(each.title, each.planes.ravel(), label, errors, among, each.unit)


def group_bars(scene: Scene, each: Quantity, title: str, most: int = MAX_BARS) -> Panel | None:
    if each.group_values is None:
        return None
    among = [own.group_values for own in scene.alike(each) if own.group_values is not None]
    label = partial(scene.group_names, each)
    return bars(title, each.group_values, label, each.errors, among, each.unit, most)


def totals(scene: Scene, each: Quantity, most: int, is_titled: bool = True) -> Panel | None:
    """By group if there are any, and else by channel."""
    name = f"\n{each.label}" * (is_titled and len(scene.quantities) > 1)
    if each.group_values is not None and scene.is_first:
        return group_bars(scene, each, f"sum by group{name}", most)
    if scene.view.channels == 1:
        return None

    def label(kept: Sequence[int]) -> list[str]:
        return [scene.view.label(channel) for channel in kept]

    among = [own.by_channel for own in scene.alike(each)]
    most = max(most, _MOST_CHANNELS)
    return bars(f"sum by channel{name}", each.by_channel, label, None, among, each.unit, most)


def input_totals(scenes: Sequence[Scene]) -> Iterator[Panel]:
    """For each quantity, what each input contributes."""

    def label(kept: Sequence[int]) -> list[str]:
        return [printable(scenes[each].view.name) for each in kept]

    for alike in zip(*(scene.quantities for scene in scenes), strict=True):
        sums = np.array([each.by_channel.sum() for each in alike])
        yield bars(f"sum by input\n{alike[0].label}", sums, label, unit=alike[0].unit, most=12)


def magnitude_against_phase(scene: Scene) -> Iterator[Panel]:
    for each in (own for own in scene.quantities if not own.share):
        key = each.method, each.column, each.part
        _, magnitude, phase = (
            own.planes.ravel()
            for own in scene.quantities
            if (own.method, own.column, own.part) == key
        )
        labels = [
            f"by {word} (sum {captions.number(own.sum(), '+')})"
            for word, own in (("magnitude", magnitude), ("phase", phase))
        ]
        sizes = abs(magnitude) + abs(phase)
        yield _points(each.title, magnitude + 1j * phase, each.planes.ravel(), sizes, labels)


def constellation(signal: Array, values: Array, title: str) -> Panel:
    return _points(title, signal, values, abs(values), ["I", "Q"])


def _points(title: str, points: Array, values: Array, sizes: Array, labels: list[str]) -> Panel:
    kept = strongest(sizes, _MAX_POINTS)[::-1]  # so that the strongest lie on top
    scale = Scale([values], robust=True)

    def draw(axes: Axes) -> None:
        for draw_axis in (axes.axhline, axes.axvline):
            draw_axis(0, color="0.75", linewidth=0.5, zorder=0)
        x, y, size = points.real[kept], points.imag[kept], float(np.clip(3000 / len(kept), 5, 22))
        axes.scatter(x, y, size, scale.to_rgba(values[kept]), edgecolors="0.55", linewidths=0.2)
        reach = 1.1 * largest([x, y]) or 1.0
        cut = f"\nstrongest {len(kept):,} of {len(values):,}" * (len(kept) < len(values))
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), xlabel=labels[0] + cut)
        axes.set_ylabel(labels[1])

    return Panel(title, draw, scale, 2.2, 2.2, below=0.62, overhang=0.5)
