"""A grid of panels at fixed places, and their colour scales.

It uses no pyplot, so it needs no display and leaves no global state.
"""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from onnxcshap.display.labels import printable
from onnxcshap.errors import InputError
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath, atomic_write

FORMATS = ("png", "jpg", "jpeg", "pdf", "svg")
COLOURS = "RdBu_r"  # ColorBrewer's red and blue, which colour-blind readers can tell apart
PANEL_INCHES = 2.9
_TITLE_LETTERS = 42

# Inches. A layout engine would take longer than all the drawing.
_WIDTH, _HEIGHT = 2.3, 2.0
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.65, 0.75, 0.6, 0.5
_LINE = 0.2


class Scale(ScalarMappable):
    """A scale of contributions, centred on zero."""

    def __init__(self, maps: Sequence[Array]) -> None:
        largest = max(np.abs(each).max(where=np.isfinite(each), initial=0) for each in maps)
        # Without a range, zeros would take the colour of the scale's lower end.
        self.limit = float(largest) or 1.0
        super().__init__(Normalize(-self.limit, self.limit), COLOURS)


class Sheet:
    def __init__(self, rows: int, columns: int, heading: Sequence[str | None]) -> None:
        width = columns * (_LEFT + _WIDTH + _RIGHT) + 0.2
        lines = [
            part
            for line in filter(None, heading)
            for part in textwrap.wrap(printable(line), int(12 * width))
        ]
        self._top = _LINE * len(lines) + 0.1
        height = rows * (_ABOVE + _HEIGHT + _BELOW) + self._top
        self.figure = Figure(figsize=(width, height))
        self.figure.suptitle("\n".join(lines), y=1 - 0.1 / height, size=11, parse_math=False)

    def panel(self, row: int, column: int, *title: str) -> Axes:
        width, height = self.figure.get_size_inches()
        left = column * (_LEFT + _WIDTH + _RIGHT) + _LEFT
        bottom = height - self._top - (row + 1) * (_ABOVE + _HEIGHT + _BELOW) + _BELOW
        axes = self.figure.add_axes(
            (left / width, bottom / height, _WIDTH / width, _HEIGHT / height)
        )
        lines = [shortened(line, _TITLE_LETTERS) for line in title if line]
        axes.set_title("\n".join(lines), size=9, y=1, pad=6, parse_math=False)
        _small_print(axes)
        return axes


def colour_bar(axes: Axes, scale: ScalarMappable, label: str) -> Axes:
    side = axes.inset_axes((1.04, 0, 0.05, 1))
    axes.figure.colorbar(scale, cax=side, label=label, format="{x:.3g}")
    _small_print(side)
    return side


def shortened(text: str, letters: int) -> str:
    """Cut in the middle, as names from a graph often differ only at their ends."""
    half = letters // 2
    return text if len(text) <= letters else f"{text[: half - 1]}…{text[-half:]}"


def picture_format(path: StrPath) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        choices = ", ".join(f".{each}" for each in FORMATS)
        raise InputError(f"cannot draw {path}: a picture's name must end in one of {choices}")
    return suffix


def save(figure: Figure, path: StrPath) -> None:
    chosen = picture_format(path)
    with atomic_write(path) as file:
        figure.savefig(file, format=chosen, dpi=130)


def _small_print(axes: Axes) -> None:
    axes.tick_params(labelsize=7, length=2, pad=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(8)
        axis.labelpad = 2
    axes.locator_params(nbins=5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:.6g}")
