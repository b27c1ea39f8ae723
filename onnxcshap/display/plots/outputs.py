"""The model's own output, and the part of it that each target reads."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.display.plots.grid import Box, Grid, Span, ends
from onnxcshap.display.plots.view import Names, View, view_of
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import CHANNEL, SLICE, TIME, Axis, Mark, place_of, shape_of
from onnxcshap.plumbing.arrays import Array

_ALIKE = 0.5  # the correlation of an input with its restored or recoloured copy


@dataclass(frozen=True)
class Place:
    """What a target reads: spans along the axes that it does not fill, and a mask if no box."""

    spans: dict[str, Span]
    mask: Grid | None = None
    channel: int | None = None  # if it reads only one

    def box(self, rows: Axis, columns: Axis) -> Box:
        return self.spans.get(rows.name, ends(rows)), self.spans.get(columns.name, ends(columns))


@dataclass(frozen=True)
class Output:
    """Of one sample. `planes` is None where only a receptive field was computed."""

    view: View
    planes: Array | None
    places: list[Place]  # for each target

    def lies_over(self, other: View) -> bool:
        """Whether its pixels are those of this input."""
        own = self.view
        return own.kind == other.kind == "image" and (
            (own.rows, own.columns, own.is_kspace) == (other.rows, other.columns, other.is_kspace)
        )

    def class_map(self, names: Names, inputs: Array) -> Grid | None:
        """Each pixel's top channel, unless the channels are colours, coils or the like."""
        if self.planes is None or self.view.kind != "image" or len(self.planes) == 1:
            return None
        is_complex = np.iscomplexobj(self.planes)
        if names.classes is None and (is_complex or _is_copy(self.planes, inputs)):
            return None
        return self.view.grid((abs(self.planes) if is_complex else self.planes).argmax(0))


def _is_copy(planes: Array, inputs: Array) -> bool:
    if len(planes) != len(inputs) or np.iscomplexobj(inputs):
        return False

    def thinned(each: Array) -> Array:
        """To one size, as a model may enlarge its picture."""
        rows, columns = (np.linspace(0, n - 1, 64).astype(int) for n in each.shape[1:])
        return each[:, rows[:, None], columns].ravel()

    first, second = thinned(planes), thinned(inputs)
    return bool(first.std() and second.std() and np.corrcoef(first, second)[0, 1] > _ALIKE)


def at_slice(view: View, e: Explanation, sample: int) -> View:
    """A volume is shown where its first target reads most, or else where most comes from."""
    if view.depth is None or not e.legend:
        return view
    axes, index = e.legend.output, e.targets[sample, 0]
    place = place_of(axes, SLICE)
    if place is not None and index >= 0:
        return replace(view, shown_slice=int(np.unravel_index(index, shape_of(axes))[place]))
    if place is not None and e.regions is not None:
        sizes = e.regions[sample, ..., 0]
        place -= sum(axis.name == CHANNEL for axis in axes[:place])
    else:
        places = {name: place_of(own, SLICE) for name, own in e.legend.features.items()}
        name, place = next(((n, p) for n, p in places.items() if p is not None), ("", None))
        if place is None:
            return view
        sizes = abs(by_input(e.values)[name][sample, ..., 0])
    sums = np.moveaxis(sizes, place, 0).reshape(sizes.shape[place], -1).sum(1)
    tied = np.flatnonzero(sums == sums.max())
    return replace(view, shown_slice=min(int(tied[len(tied) // 2]), view.shape[view.depth] - 1))


def output_of(
    e: Explanation, names: Names, sample: int, columns: range, start: float = 0.0
) -> Output | None:
    """None for a list of classes or of a few numbers, and for a result of an earlier release."""
    if not (legend := names.legend_of(e)) or names.has_classes(e) or not (axes := legend.output):
        return None
    values = None if e.model_outputs is None else e.model_outputs[sample]
    view = view_of("", np.zeros(shape_of(axes), np.int8) if values is None else values, axes)
    if view.kind == "bars":
        return None
    view = at_slice(view.starting_at(start), e, sample)
    places = [_place(e, view, sample, column, start) for column in columns]
    return Output(view, None if values is None else view.seen(values), places)


def _place(e: Explanation, view: View, sample: int, column: int, start: float) -> Place:
    assert e.legend
    axes, index = e.legend.output, e.targets[sample, column]
    mark = e.legend.targets[column] if e.legend.targets else Mark("")
    spans = dict(mark.spans)
    if TIME in spans:
        spans[TIME] = spans[TIME][0] + start, spans[TIME][1] + start
    low, high = spans.pop(CHANNEL, (0, view.channels - 1))
    channel, mask = int(low) if low == high else None, None
    if e.classes is not None:
        channel = int(e.classes[sample, column])
    if index >= 0:
        chosen = np.zeros(view.shape, bool)
        chosen.flat[index - e.legend.skipped] = True
        channel = int(view.planes(chosen).any((1, 2)).argmax())
        mask = view.grid(view.planes(chosen)[channel])
    elif e.regions is not None:
        read, place = e.regions[sample, ..., column], place_of(axes, CHANNEL)
        read = read if place is None else np.expand_dims(read, place)
        mask = view.grid(view.planes(np.broadcast_to(read, view.shape)).max(0))
    if mask is None or not mask.values.any():
        steps = {axis.name: axis.step for axis in (view.rows, view.columns)}
        margins = {name: steps.get(name, 0) / 2 for name in spans}
        return Place(
            {n: (a - margins[n], b + margins[n]) for n, (a, b) in spans.items()}, None, channel
        )
    spans = {}
    for axis, along in zip(mask.axes, (1, 0), strict=True):
        centres = axis.coordinates()[mask.values.any(along)]
        if len(centres) < axis.length:
            spans[axis.name] = centres[0] - axis.step / 2, centres[-1] + axis.step / 2
    is_box = mask.within(Place(spans).box(*mask.axes)).values.all()
    return Place(spans, None if is_box else mask, channel)


def annotations_of(e: Explanation, span: Span) -> list[Mark]:
    """Those that reach into this span of a recording's time, and do more than touch it."""
    slack = 1 / ((e.legend and e.legend.sample_rate) or 1)
    return [
        mark
        for mark in (e.legend.annotations if e.legend else ())
        if mark.spans[TIME][1] > span[0] + slack and mark.spans[TIME][0] < span[1] - slack
    ]
