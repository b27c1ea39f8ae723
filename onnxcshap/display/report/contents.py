"""What the page's script draws: the inputs, the output and each target's contributions, as JSON."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import captions
from onnxcshap.display.plots.grid import Grid, Pooling, core, ends
from onnxcshap.display.plots.levels import Level, level_of, shows_phase, spectrogram
from onnxcshap.display.plots.outputs import Output, annotations_of
from onnxcshap.display.plots.subject import Quantity, Scene, Subject
from onnxcshap.display.plots.view import ALONG, Names, View, group_count, has_phase, signed_parts
from onnxcshap.display.report.packing import BYTES, EXACT, ROUGH, Json, described_axes, packed
from onnxcshap.display.trust import assessment
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import HERTZ, TIME
from onnxcshap.plumbing.arrays import Array

LISTED = 12  # of the groups, and of a list of outputs
_MOST_LINES = 12
_MOST_PHASES = 32  # with more channels, none is looked at for its phase
_MOST_ANNOTATIONS = 1000
_LONG = 2048  # samples. A longer signal gets its spectrogram too.
_SMALL = 128  # a side that is never worth zooming


@dataclass(frozen=True)
class Contents:
    """Where a page would be too large, it goes without `data`, and then with a shorter `side`."""

    e: Explanation
    names: Names
    views: list[View]
    with_data: bool  # each channel's own values, and not only one picture of them all
    side: int  # the most cells along an axis; more are summed

    def cells(self, grid: Grid, how: Pooling = "sum") -> Grid:
        return grid.at_most(self.side, self.side, how)

    def planes(self, view: View, planes: Array, kind: str, how: Pooling = "sum") -> Json:
        grid = self.cells(view.grid(np.moveaxis(planes, 0, -1)), how)
        return packed(np.moveaxis(grid.values, -1, 0), kind)

    def is_pooled(self, view: View) -> bool:
        return max(view.planes_shape[1:]) > self.side

    def owner(self, view: View, name: str) -> str:
        """Starts the keys of its axes. Those with the first input's places zoom with that."""
        first = self.views[0]
        is_alike = (view.columns, view.is_kspace) == (first.columns, first.is_kspace)
        is_alike &= view.rows == first.rows or (view.rows.length == 1 and first.is_signal)
        return "" if is_alike else f"{name} "

    def inputs(self) -> Iterator[Json]:
        """What all samples share."""
        masks = {} if self.e.groups is None else by_input(self.e.groups)
        for view in self.views:
            groups = None
            if view.name in masks and not self.is_pooled(view) and view.depth is None:
                own = view.planes(masks[view.name])
                groups = self.planes(view, own[:1] if (own == own[0]).all() else own, EXACT)
            yield {
                "name": printable(view.name),
                "kind": view.kind,
                "shape": view.shape,
                "order": view.order,
                "channels": view.channels,
                "labels": view.labels,
                "wraps": [view.rows.wraps, view.columns.wraps],
                "isPooled": self.is_pooled(view),
                "groups": groups,
            }


@dataclass(frozen=True)
class Sample:
    contents: Contents
    number: int

    def _scenes(self, targets: range, in_parts: bool = False) -> list[Scene]:
        own = self.contents
        subject = Subject([("", own.e)], own.names, targets, in_parts, zooms=True)
        return [Scene(subject, self.number, view, None, not n) for n, view in enumerate(own.views)]

    @cached_property
    def shared(self) -> Json:
        """By all its targets."""
        scenes = self._scenes(range(0))
        output = self._output(scenes[0], scenes[0].output) if scenes[0].output else None
        return {"inputs": [*map(self._input, scenes)], "output": output, "scores": self._scores()}

    def _level(self, level: Level, owner: str) -> Json:
        whole = level.grid
        grid = self.contents.cells(whole, "mean" if whole.rows.length > 1 else "first")
        is_grey = grid.values.ndim == 2
        colours = None if is_grey else np.moveaxis(np.nan_to_num(grid.values) * 255, -1, 0).round()
        return described_axes(grid, whole, owner) | {
            "planes": packed([grid.values], ROUGH) if colours is None else packed(colours, BYTES),
            "limits": [*map(float, level.limits)],
            "unit": level.unit,
            "about": level.about,
        }

    def _input(self, scene: Scene) -> Json:
        view, planes, legend = scene.view, scene.planes, self.contents.e.legend
        whole, with_data = view.grid(planes[0]), self.contents.with_data
        owner = self.contents.owner(scene.unplaced, f"input {view.name}")
        found = described_axes(self.contents.cells(whole), whole, owner)
        found |= {"annotations": self._annotations(scene), "slice": view.slice_text}
        if view.channels > 1 or not with_data:
            found["whole"] = self._level(level_of(view, planes), owner)
        if with_data:
            parts = [planes.real, planes.imag] if has_phase(planes) else [planes.real]
            level = level_of(view, planes.reshape(1, -1, planes.shape[-1]), 0)  # one scale for all
            found["data"] = [self.contents.planes(view, part, ROUGH) for part in parts]
            found["scale"] = {"limits": [*map(float, level.limits)], "unit": level.unit}
            few = planes if len(planes) <= _MOST_PHASES else ()
            found["phases"] = [shows_phase(view, plane) for plane in few]
        is_long = whole.columns.name == TIME and whole.columns.length >= _LONG
        if is_long and view.kind in ("iq", "series"):
            signals = Grid(planes[:, 0], replace(view.rows, length=len(planes)), view.columns)
            centre = legend.centre_frequency if legend else None
            found["spectrogram"] = self._level(spectrogram(signals, centre), owner)
        return found

    def _annotations(self, scene: Scene) -> list[Json]:
        axis, marks = scene.view.columns, []
        if axis.name == TIME and axis.unit:
            marks = annotations_of(self.contents.e, ends(axis))
        elif axis.unit == HERTZ:  # a spectrum lasts as long as its bins are narrow
            marks = annotations_of(self.contents.e, (scene.start, scene.start + 1 / axis.step))
        kept = marks[:_MOST_ANNOTATIONS]
        return [{"label": printable(mark.label), "spans": mark.spans} for mark in kept]

    def _output(self, scene: Scene, output: Output) -> Json:
        view, planes, names = output.view, output.planes, self.contents.names
        whole, owner = (
            view.grid(np.zeros(view.planes_shape[1:], np.int8)),
            self.contents.owner(view, "output"),
        )
        axes = described_axes(self.contents.cells(whole, "first"), whole, owner)
        found = axes | {"isUpright": view.is_signal, "about": "", "unit": "value"}
        found["slice"] = view.slice_text
        label = names.of_class if names.classes else view.label
        if planes is None:
            return found
        if classes := output.class_map(names, scene.planes):
            tops = self.contents.cells(classes, "first").values
            present, places, counts = np.unique(tops, return_inverse=True, return_counts=True)
            kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LINES])
            numbers = np.full(len(present), len(kept))
            numbers[kept] = range(len(kept))
            labels = [*map(label, present[kept].tolist()), *["others"] * (len(kept) < len(present))]
            found["about"] = "top " + ("class" if names.classes else "channel")
            return found | {"planes": packed([numbers[places]], BYTES), "classes": labels}
        if view.kind == "series" and 1 < view.channels <= _MOST_LINES and not has_phase(planes):
            lines = self.contents.planes(view, planes.real, ROUGH, "first")
            return found | {"planes": lines, "lines": [*map(label, range(view.channels))]}
        return found | self._level(level_of(view, planes), owner)

    def _scores(self) -> Json | None:
        """The highest of a list of classes."""
        e, names = self.contents.e, self.contents.names
        if e.model_outputs is None or not names.has_classes(e):
            return None
        scores = e.model_outputs[self.number].ravel()
        scores = abs(scores) if np.iscomplexobj(scores) else scores
        kept = np.argsort(-scores, kind="stable")[:LISTED].tolist()
        return {"names": [*map(names.of_class, kept)], "values": _row(scores[kept])}

    def target(self, column: int) -> Json:
        e, targets = self.contents.e, range(column, column + 1)
        at, scenes = (self.number, column), self._scenes(targets)
        quantities = [scene.quantities for scene in scenes]
        if np.iscomplexobj(e.outputs):
            more = self._scenes(targets, in_parts=True)
            quantities = [own + each.quantities for own, each in zip(quantities, more, strict=True)]
        trust = [f"{line[0].upper()}{line[1:]}." for line in assessment(e, *at)]
        return {
            "name": self.contents.names.of_target(e, *at),
            "unit": captions.target_unit(e, column),
            "trust": " ".join([f"Residual {abs(e.residual[at]):.1e}.", *trust]),
            "place": self._place(scenes[0].output) if scenes[0].output else None,
            "cores": [_core(own[0]) for own in quantities],
            "quantities": [self._quantity(scenes[0], own) for own in zip(*quantities, strict=True)],
        }

    def _place(self, output: Output) -> Json:
        (place,), view = output.places, output.view
        mask = place.mask and packed([self.contents.cells(place.mask, "max").values], BYTES)
        spans = [place.spans.get(axis.name) for axis in (view.rows, view.columns)]
        return {"spans": [span and [*map(float, span)] for span in spans], "mask": mask}

    def _quantity(self, scene: Scene, by_view: tuple[Quantity, ...]) -> Json:
        """One real part of one share, with that of each input."""
        first, own = by_view[0], self.contents
        sums = [float(each.planes.sum(dtype=float)) for each in by_view]
        at, in_parts = (self.number, first.column), first.part != ALONG
        output, base_value = (
            float(signed_parts(each[at], own.e.outputs[at], in_parts)[first.part])
            for each in (own.e.outputs, own.e.base_values)
        )
        found: Json = {
            "name": f"contribution{first.share}{first.part}",
            "totals": captions.totals(output, base_value, math.fsum(sums), first.unit),
            "sums": _row(sums),
            "values": [own.planes(each.view, each.planes, EXACT) for each in by_view],
        }
        if first.group_values is not None:
            kept = np.argsort(-abs(first.group_values), kind="stable")[:LISTED]
            found["groups"] = {
                "count": group_count(own.e),
                "listed": kept.tolist(),
                "names": scene.group_names(first, kept.tolist()),
                "values": _row(first.group_values),
                "errors": None if first.errors is None else _row(first.errors),
            }
        elif first.errors is not None and not any(map(own.is_pooled, own.views)):
            errors = [(each.view, each.errors) for each in by_view if each.errors is not None]
            found["errors"] = [own.planes(view, each, ROUGH) for view, each in errors]
        return found


def _row(values: Array | list[float]) -> Json:
    return packed(np.reshape(values, (1, 1, -1)), EXACT)


def _core(quantity: Quantity) -> list[list[float]] | None:
    """The box that holds nearly all of a large input's contributions."""
    if max(quantity.view.planes_shape[1:]) <= _SMALL:
        return None
    return [[*map(float, span)] for span in core(quantity.view.grid(abs(quantity.planes).sum(0)))]
