"""Contributions over two axes, with their sums along each: what images and spectrograms share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes

from onnxcshap.display.plots import captions, charts, panels
from onnxcshap.display.plots.grid import Box, Grid
from onnxcshap.display.plots.sheet import Item, Panel, Scale, column, row
from onnxcshap.display.plots.subject import Quantity
from onnxcshap.plumbing.arrays import Array

PROFILE_INCHES = 0.55
_GAP = 0.07
_NUMBERED_GROUPS = 6
_NUMBER_INCHES = 0.09, 0.16  # the room that one needs
_FINE, _FINEST_PROFILE = 1024, 400  # cells


@dataclass(frozen=True)
class Cells:
    """What is painted of one quantity: sums over patches, or each group's sum all over it."""

    quantity: Quantity
    channel: int | None
    whole: Grid
    grid: Grid
    groups: Grid | None

    @classmethod
    def of(cls, each: Quantity, channel: int | None, box: Box, sizes: tuple[int, int]) -> Cells:
        whole, groups = each.grid(channel).within(box), each.group_grid(channel)
        is_projected = channel is not None and each.view.depth is not None
        if groups is None or each.group_values is None or is_projected:
            return cls(each, channel, whole, whole.pooled(sizes), None)
        values = each.group_values
        if channel is not None:  # a group may span the channels
            own = each.grid(channel).values.ravel()
            values = np.bincount(groups.values.ravel(), own, len(values))
        groups = groups.within(box).at_most(_FINE, _FINE, "first")
        return cls(each, channel, whole, groups.with_values(values[groups.values]), groups)

    @property
    def label(self) -> str:
        cell = "group" if self.groups else captions.cell_text(self.grid, self.whole)
        return charts.contribution(self.quantity.unit) + f"\nper {cell}" * bool(cell)

    def number_groups(self, axes: Axes) -> None:
        """The largest get the numbers that their bars have."""
        if not self.groups or (values := self.quantity.group_values) is None:
            return
        if len(np.unique(self.groups.values)) <= 400:
            x, y = panels.outline(self.groups.with_values(self.groups.values + 1))
            axes.plot(x, y, color="0.35", linewidth=0.25, scalex=False, scaley=False)
        cell, taken = np.divide(panels.inches(axes), self.groups.values.shape), list[Array]()
        for group in charts.strongest(values, _NUMBERED_GROUPS):
            if values[group] and (places := np.argwhere(self.groups.values == group)).size:
                middle = places[np.linalg.norm(places - places.mean(0), axis=1).argmin()]
                if any((abs(middle - other) * cell < _NUMBER_INCHES).all() for other in taken):
                    continue
                taken.append(middle)
                y, x = (a.coordinates()[i] for a, i in zip(self.groups.axes, middle, strict=True))
                text = axes.text(x, y, str(group), size=6.5, ha="center", va="center", zorder=6)
                text.set_path_effects(panels.HALO)


def scale_of(cells: Cells, others: Sequence[Cells]) -> Scale:
    """One method's targets and channels share a scale, so that they compare."""
    own = [each.grid.values for each in others if each.quantity.method == cells.quantity.method]
    return Scale(own, cells.label, robust=not cells.groups, colours=panels.OVERLAY)


def amended(panel: Panel, more: Callable[[Axes], object], **changes: float) -> Panel:
    def draw(axes: Axes) -> None:
        panel.draw(axes)
        more(axes)

    return replace(panel, draw=draw, **changes)  # type: ignore[arg-type]


def without_ticks(panel: Panel, below: float = _GAP) -> Panel:
    """For one that shares its horizontal axis with the panel beneath."""
    return amended(panel, lambda axes: panels.unlabelled(axes.xaxis), below=below)


def with_row_sums(panel: Panel, whole: Grid, box: Box, is_upright: bool) -> Item:
    def draw(axes: Axes) -> None:
        signal = whole.profile("rows").at_most(1, _FINEST_PROFILE)
        panels.sums(axes, signal, is_lying=True)
        panels.rule(axes.yaxis, whole.rows, box[0], is_falling=not is_upright)
        panels.unlabelled(axes.yaxis)
        _label_peak(axes, signal, is_lying=True)

    side = replace(panel, title="", draw=draw, width=PROFILE_INCHES, left=0, below=_GAP)
    return row([replace(panel, scale=None, right=_GAP, overhang=PROFILE_INCHES + 0.5), side])


def column_sums(panel: Panel, whole: Grid, box: Box) -> Panel:
    """To go beneath this panel."""

    def draw(axes: Axes) -> None:
        signal = whole.profile("columns").at_most(1, _FINEST_PROFILE)
        panels.sums(axes, signal)
        panels.rule(axes.xaxis, whole.columns, box[1])
        _label_peak(axes, signal, is_lying=False)

    return replace(panel, title="", draw=draw, scale=None, height=PROFILE_INCHES)


def with_profiles(panel: Panel, whole: Grid, box: Box, is_upright: bool) -> Item:
    above = with_row_sums(without_ticks(panel), whole, box, is_upright)
    return column([above, column_sums(panel, whole, box)])


def _label_peak(axes: Axes, signal: Grid, is_lying: bool) -> None:
    """A profile has room for one tick."""
    values = np.nan_to_num(signal.values[0], posinf=0, neginf=0)
    peak = float(values[abs(values).argmax()])
    drawn, text = axes.xaxis if is_lying else axes.yaxis, captions.number(float(f"{peak:.2g}"), "+")
    drawn.set_ticks([peak], [text], size=6.5)
    if is_lying:
        drawn.get_ticklabels()[0].set_horizontalalignment("right" if peak > 0 else "left")
        axes.set_xlabel("sum")
    else:
        axes.set_ylabel("sum")
    axes.spines[["top", "right"]].set_visible(False)
