"""The words around a picture: what was explained, against what, and along which axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.display.labels import printable
from onnxcshap.display.plots.grid import Grid, Span
from onnxcshap.display.plots.view import axes_of, group_count, group_extent, later
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import FREQUENCY, TIME, Axis, extent_text, prefixed


def headline(e: Explanation, method: str) -> str:
    model = e.legend.model if e.legend else ""
    return printable(f"{model}: " * bool(model) + f"{method} contributions".strip())


def setting(e: Explanation, compared: Sequence[tuple[str, Explanation]] = ()) -> str:
    """The output and the background, or each title's if those differ. Old results do not say."""
    if not e.legend:
        return ""
    backgrounds = {title: own.legend.background for title, own in compared if own.legend}
    listed = "; ".join(f"{text} for {title}" for title, text in backgrounds.items())
    background = listed if len(set(backgrounds.values())) > 1 else e.legend.background
    known = {"Output": e.legend.output_name, "Background": background}
    return " ".join(f"{word}: {printable(text)}." for word, text in known.items() if text)


def number(value: float, sign: str = "") -> str:
    sign *= bool(value)
    return f"{value + 0:{sign}.{4 if abs(value) >= 10 else 3}g}".replace("-", "−")


def target_unit(e: Explanation, column: int) -> str:
    return e.legend.targets[column].unit if e.legend and e.legend.targets else ""


def totals(output: float, base_value: float, total: float, unit: str) -> str:
    """Such as "output 0.98, base value 0.1, sum +0.88"."""
    numbers = {"output": number(output), "base value": number(base_value)}
    numbers["sum"] = number(total, "+")
    return ", ".join(f"{word} {text} {unit}".strip() for word, text in numbers.items())


@dataclass(frozen=True)
class Ruler:
    """An axis's title, and how its coordinates are written."""

    title: str
    factor: float = 1.0
    is_whole: bool = False  # whether only whole numbers make sense

    @classmethod
    def of(cls, axis: Axis, span: Span) -> Ruler:
        if not axis.unit:
            names = {FREQUENCY: "frequency bin", TIME: "time step", "": "index"}
            return cls(names.get(axis.name, axis.name), is_whole=True)
        # A narrow band far from zero reads better as 2399.5 MHz than as 2.3995 GHz.
        size = min(max(map(abs, span)), 500 * (span[1] - span[0]))
        unit, factor = prefixed(axis.unit, size)
        return cls(f"{axis.name} ({unit})", factor)

    def tick(self, coordinate: float, _position: object = None) -> str:
        return f"{round(coordinate / self.factor, 9) + 0:.10g}".replace("-", "−")


def cell_text(cells: Grid, whole: Grid) -> str:
    """What one cell sums, such as "4×4 pixels" or "32 ms × 62.5 Hz". Empty for one feature."""
    pairs = list(zip(cells.axes, whole.axes, strict=True))
    if all(math.isclose(axis.step, own.step) for axis, own in pairs):
        return ""
    if whole.rows.length > 1 and not any(axis.unit for axis in whole.axes):
        return "×".join(f"{axis.step / own.step:.0f}" for axis, own in pairs) + " patch"
    return " × ".join(step_text(axis) for axis, own in pairs[::-1] if own.length > 1)


def step_text(axis: Axis) -> str:
    unit, factor = prefixed(axis.unit, axis.step)
    return f"{axis.step / factor:.4g} {unit or ('bins' if axis.name == FREQUENCY else 'steps')}"


def group_name(e: Explanation, group: int, names: list[str] | None, start: float = 0.0) -> str:
    """The user's name for it, or its channel's, or else where it lies.

    `start` is when the sample begins in its recording.
    """
    if names is not None and len(names) == group_count(e):
        return names[group]
    if e.legend and e.legend.groups:
        return f"{group}: {printable(e.legend.groups[group])}"
    masks = {} if e.groups is None else by_input(e.groups)
    places = {name: np.nonzero(mask == group) for name, mask in masks.items()}
    words = []
    for name, own in ((name, own) for name, own in places.items() if own[0].size):
        axes = tuple(later(axis, start) for axis in axes_of(e, name))
        if not any(axis.name for axis in axes):
            return f"{group}: {printable(group_extent(e, group))}"
        words.append(printable(f"{name} {extent_text(axes, own)}".strip()))
    return f"{group}: {' and '.join(words) or 'all'}" if words else f"group {group}"
