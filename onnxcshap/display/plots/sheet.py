"""Panels at fixed places, in nested rows and columns, and their colour scales.

Sizes are in inches: a layout engine would take longer than all the drawing. There is no pyplot, so
it needs no display and leaves no global state.
"""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from onnxcshap.display.labels import printable
from onnxcshap.display.plots.fonts import add_fallbacks
from onnxcshap.display.plots.grid import Span, largest, robust_limit
from onnxcshap.errors import InputError
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath, atomic_write

FORMATS = ("png", "jpg", "jpeg", "pdf", "svg")
COLOURS = "RdBu_r"  # ColorBrewer's red and blue, which colour-blind readers can tell apart
PANEL_INCHES = 2.9
DOTS_PER_INCH = 150
SMALL_PRINT, TITLE_PRINT = 7.5, 8.5  # points
_HEADING_PRINT, _CAPTION_PRINT = 12, 9.5
_BAR_ROOM, _LONG_TICKS_BELOW = 0.8, 0.03
_MARGIN = 0.12
_NARROWEST = 5.5


class Key(ScalarMappable):
    """A colour scale with its label. `beyond` tells that some values lie past its ends."""

    def __init__(
        self,
        limits: Span,
        colours: str | Colormap,
        label: str,
        ticks: dict[float, str] | None = None,
        beyond: bool = False,
    ) -> None:
        super().__init__(Normalize(*limits), colours)
        self.label, self.ticks, self.beyond = label, ticks, beyond

    @property
    def room(self) -> float:
        """The inches that its bar, ticks and label take."""
        has_long_ticks = max(map(abs, self.get_clim())) < _LONG_TICKS_BELOW
        return _BAR_ROOM + 0.13 * self.label.count("\n") + 0.15 * has_long_ticks


class Scale(Key):
    """A scale of contributions, centred on zero."""

    def __init__(
        self,
        maps: Sequence[Array],
        label: str = "contribution",
        robust: bool = False,
        colours: str | Colormap = COLOURS,
    ) -> None:
        # Without a range, zeros would take the colour of the scale's lower end.
        self.limit = (robust_limit if robust else largest)(maps) or 1.0
        beyond = largest(maps) > self.limit
        super().__init__((-self.limit, self.limit), colours, label, beyond=beyond)


@dataclass(frozen=True)
class Panel:
    """One pair of axes, and the room that its labels take."""

    title: str
    draw: Callable[[Axes], object]
    scale: Key | None = None  # drawn as a bar on its right
    width: float = 2.5
    height: float = 2.2
    left: float = 0.62
    right: float = 0.15
    below: float = 0.5
    overhang: float = 0.0  # how far its title may reach past the right edge

    @property
    def lines(self) -> list[str]:
        return wrapped(self.title, self.width + self.overhang + 0.3, TITLE_PRINT)


@dataclass(frozen=True)
class Stack:
    """Items side by side, with their axes' tops level, or else one above the other."""

    items: Sequence[Panel | Stack]
    across: bool = False
    caption: str = ""


Item = Panel | Stack


def row(items: Iterable[Item | None], caption: str = "") -> Stack:
    return Stack([item for item in items if item], True, caption)


def column(items: Iterable[Item | None], caption: str = "") -> Stack:
    return Stack([item for item in items if item], False, caption)


def flowed(groups: Sequence[Sequence[Item]], widest: float) -> list[Item]:
    """One row if all fit. Otherwise the first group has its own, and the rest fill further ones."""
    everything = row(item for group in groups for item in group)
    if size_of(everything)[0] <= widest:
        return [everything]
    rows: list[list[Item]] = [[]]
    for number, group in enumerate(groups):
        is_full = size_of(row([*rows[-1], *group]))[0] > widest
        if rows[-1] and (is_full or (number == 1 and len(rows[-1]) > 1)):
            rows.append([])
        for item in group:
            if rows[-1] and size_of(row([*rows[-1], item]))[0] > widest:
                rows.append([])
            rows[-1].append(item)
    return [row(each) for each in rows if each]


def size_of(item: Item) -> tuple[float, float, float]:
    """Its width, and its heights above and below the top of its first axes."""
    if isinstance(item, Panel):
        width = item.left + item.width + item.right + (item.scale.room if item.scale else 0)
        above = _line_height(TITLE_PRINT) * len(item.lines) + 0.1 * bool(item.lines)
        return width, above, item.height + item.below
    widths, aboves, belows = np.reshape([size_of(each) for each in item.items], (-1, 3)).T
    caption = (_line_height(_CAPTION_PRINT) + 0.08) * bool(item.caption)
    if item.across or not item.items:
        return widths.sum(), caption + aboves.max(initial=0), belows.max(initial=0)
    return widths.max(), caption + aboves[0], belows.sum() + aboves[1:].sum()


def sheet(title: str, notes: Sequence[str | None], body: Item) -> Figure:
    width, above, below = size_of(body)
    width = max(width, _NARROWEST) + 2 * _MARGIN
    heading = wrapped(printable(title), width - 3 * _MARGIN, _HEADING_PRINT)
    text = "\n".join(printable(note) for note in notes if note)
    lines = wrapped(text, width - 3 * _MARGIN, TITLE_PRINT)
    middle = _MARGIN + _line_height(_HEADING_PRINT) * len(heading)
    top = middle + _line_height(TITLE_PRINT) * len(lines) + _MARGIN
    figure = Figure(figsize=(width, top + above + below))
    _write(figure, 1.5 * _MARGIN, _MARGIN, "\n".join(heading), _HEADING_PRINT, figure.suptitle)
    _write(figure, 1.5 * _MARGIN, middle, "\n".join(lines), TITLE_PRINT, colour="0.3")
    _place(figure, body, _MARGIN, top + above)
    add_fallbacks(figure)
    return figure


def _write(
    figure: Figure,
    left: float,
    top: float,
    text: str,
    size: float,
    write: Callable[..., object] | None = None,
    colour: str = "black",
    weight: str = "normal",
) -> None:
    width, height = figure.get_size_inches()
    at = {"x": left / width, "y": 1 - top / height, "ha": "left", "va": "top"}
    style = {"size": size, "color": colour, "weight": weight, "parse_math": False}
    if write:
        write(text, **at, **style)
    else:
        figure.text(s=text, **at, **style)  # type: ignore[arg-type]


def _place(figure: Figure, item: Item, left: float, top: float) -> None:
    """`top` is that of its first axes."""
    if isinstance(item, Panel):
        _draw(figure, item, left + item.left, top)
        return
    if item.caption:
        width, above, _ = size_of(item)
        caption = shortened(item.caption, letters_in(max(width, _NARROWEST), _CAPTION_PRINT + 1))
        _write(figure, left + _MARGIN / 2, top - above, caption, _CAPTION_PRINT, weight="bold")
    for number, each in enumerate(item.items):
        width, above, below = size_of(each)
        top += above * (number > 0 and not item.across)
        _place(figure, each, left, top)
        left, top = (left + width, top) if item.across else (left, top + below)


def _draw(figure: Figure, panel: Panel, left: float, top: float) -> None:
    width, height = figure.get_size_inches()
    bottom = 1 - (top + panel.height) / height
    axes = figure.add_axes((left / width, bottom, panel.width / width, panel.height / height))
    title = "\n".join(panel.lines)
    axes.set_title(title, size=TITLE_PRINT, x=0, y=1, ha="left", pad=4, parse_math=False)
    _small_print(axes, panel.width, panel.height)
    panel.draw(axes)
    if key := panel.scale:
        side = axes.inset_axes((1 + 0.1 / panel.width, 0, 0.1 / panel.width, 1))
        figure.colorbar(key, cax=side, label=key.label, extend="both" if key.beyond else "neither")
        _small_print(side, 0.1, panel.height)
        side.set_xticks([])
        if key.ticks:
            side.set_yticks(list(key.ticks), list(key.ticks.values()))


def _small_print(axes: Axes, width: float, height: float) -> None:
    axes.tick_params(labelsize=SMALL_PRINT, length=2, pad=2, width=0.6)
    axes.spines[:].set(linewidth=0.6, color="0.25")
    for axis, ticks in (
        (axes.xaxis, min(width / 0.3, 4 + width / 1.2)),
        (axes.yaxis, height / 0.28),
    ):
        axis.label.set_fontsize(8)
        axis.labelpad = 2
        axis.set_major_locator(MaxNLocator(int(np.clip(ticks, 3, 10)), steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda value, _: f"{value:.6g}".replace("-", "−"))


def _line_height(points: float) -> float:
    return 1.25 * points / 72


def letters_in(inches: float, points: float) -> int:
    return max(1, int(inches * 72 / (0.56 * points)))


def inches_of(text: str, points: float) -> float:
    """Roughly. Capitals are wider than the rest, and CJK characters wider still."""
    is_wide = [unicodedata.east_asian_width(c) in "WF" for c in text]
    ems = 0.58 * len(text) + 0.16 * sum(map(str.isupper, text)) + 0.45 * sum(is_wide)
    return ems * points / 72


def wrapped(text: str, inches: float, points: float) -> list[str]:
    lines = []
    for line in filter(None, text.split("\n")):
        letters = letters_in(inches, points) * inches_of("x" * len(line), 1) / inches_of(line, 1)
        lines += textwrap.wrap(line, max(int(letters), 8), max_lines=4, placeholder="…")
    return lines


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
    add_fallbacks(figure)  # for figures that are no sheets
    with atomic_write(path) as file:
        figure.savefig(file, format=chosen, dpi=DOTS_PER_INCH)
