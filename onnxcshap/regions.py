"""Targets in the user's terms: a position, or a span and a band, and what is measured there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxcshap.errors import InputError
from onnxcshap.legend import (
    CHANNEL,
    COLUMN,
    FREQUENCY,
    HERTZ,
    ROW,
    SECONDS,
    SLICE,
    TIME,
    Axes,
    Axis,
    Legend,
    Mark,
    named,
    output_label,
    shape_of,
)
from onnxcshap.plumbing.arrays import Array
from onnxcshap.quantities import read_span

MEASURES = ("mean", "energy", "gain")
FORMS = (
    "a position (at:3,20), or a region (1.3s, or 2.4-2.6s,0-4kHz, or "
    "class=2,row=10-20,column=30-40, or class=2,mask=predicted), with energy: or gain: before it "
    "unless its mean is meant"
)
PREDICTED = "predicted"
Term = (
    int | str | ArrayLike
)  # a class: its index, its name, "predicted", or an index for each sample
_WORDS = ("annotation", "class", "mask")
_BY_INDEX = {
    "frame": TIME,
    "bin": FREQUENCY,
    "channel": CHANNEL,
    "row": ROW,
    "column": COLUMN,
    "slice": SLICE,
}
_BY_UNIT = {SECONDS: TIME, HERTZ: FREQUENCY}
_NEEDS = {
    TIME: "a recording, or the sample rate (--sample-rate) and for frames their hop (--hop)",
    FREQUENCY: "a recording, or the sample rate (--sample-rate)",
}


@dataclass(frozen=True)
class Span:
    """Along one named axis, with both ends. With no unit they are indices, or a scene's pixels."""

    axis: str
    low: float
    high: float
    unit: str = ""

    def __str__(self) -> str:
        is_physical = self.unit in _BY_UNIT
        step = max(abs(self.low), abs(self.high), 1e-9) * 1e-6 if is_physical else 1
        word = next(word for word, axis in _BY_INDEX.items() if axis == self.axis)
        return Axis(1, word, step=step, unit=self.unit).text(self.low, self.high)

    def _counted(self, axis: Axis) -> Axis:
        return axis if self.unit or axis.name in (ROW, COLUMN) else Axis(axis.length)

    def places(self, axis: Axis) -> Array:
        """The entries whose centres it holds, or else the nearest."""
        axis = self._counted(axis)
        inside = axis.within(self.low, self.high)
        nearest = abs(axis.coordinates() - (self.low + self.high) / 2).argmin(0, keepdims=True)
        return np.flatnonzero(inside) if inside.any() else np.asarray(nearest)

    def pinned(self, axis: Axis | None) -> Span:
        """In coordinates, which hold in a part of a stream too."""
        if self.unit or not axis or axis.name != TIME:
            return self
        low, high = axis.coordinates()[[int(self.low), int(self.high)]].tolist()
        return Span(TIME, low, high, axis.unit)

    def fitted(self, axis: Axis | None, what: str) -> Span:
        """In the axis's own coordinates. A band may be given as an offset from the centre."""
        if axis is None:
            raise InputError(f"the target has {self}, but {what} has no known {self.axis} axis")
        if self.unit and axis.unit != self.unit:
            raise InputError(f"the target's {self} needs {_NEEDS[self.axis]}")
        centres = self._counted(axis).coordinates()
        first, last = float(centres.min()), float(centres.max())
        # A recording may end up to a frame after the last whole one, and begin before the first.
        slack = 2 * axis.step * bool(self.unit)
        for shift in (0, axis.start * (self.unit == HERTZ)):
            if first - slack <= self.low + shift and self.high + shift <= last + slack:
                return replace(self, low=self.low + shift, high=self.high + shift)
        whole = axis.text(first, last) if self.unit else replace(self, low=first, high=last)
        raise InputError(f"the target's {self} lies outside {what}, which covers {whole}")


def spectrum_axis(time: Axis, length: int, is_complex: bool, centre: float | None) -> Axis:
    """Of the FFT of so many entries. A real signal has no negative frequencies."""
    unit, start = (
        (HERTZ, centre or 0.0) if time.unit == SECONDS else (f"cycles/{time.unit[:-1]}", 0)
    )
    bins = length if is_complex else length // 2 + 1
    return Axis(bins, FREQUENCY, start, 1 / (length * time.step), unit, wraps=is_complex)


@dataclass(frozen=True)
class Region:
    measure: str = "mean"
    spans: tuple[Span, ...] = ()
    position: tuple[int, ...] = ()
    annotation: str | None = None
    # A mean's class, or the two of a difference; and what `Mask` takes. A text's are not read yet.
    classes: tuple[Term, ...] = field(default=(), compare=False)
    mask: Any = field(default=None, compare=False)

    @property
    def is_linear(self) -> bool:
        return self.measure == "mean"

    def span(self, axis: str) -> Span | None:
        return next((span for span in self.spans if span.axis == axis), None)

    def places(self, axes: Axes) -> list[Array]:
        """The indices that it holds along each axis."""
        if self.position:
            return [np.array([index]) for index in self.position]
        spans = [self.span(axis.name) for axis in axes]
        return [
            span.places(axis) if span else np.arange(axis.length)
            for span, axis in zip(spans, axes, strict=True)
        ]

    def mark(self, axes: Axes) -> Mark:
        places, spans = self.places(axes), {}
        for axis, own in zip(axes, places, strict=True):
            if axis.name and (self.position or self.span(axis.name)):
                centres = axis.coordinates()[own]
                spans[axis.name] = float(centres.min()), float(centres.max())
        if (band := self.span(FREQUENCY)) and FREQUENCY not in spans:
            spans[FREQUENCY] = band.low, band.high
        if self.is_linear and self.mask is None and math.prod(map(len, places)) == 1:
            return Mark(output_label(axes, [own[0] for own in places]), spans)
        words, parts = "mean output" if self.is_linear else self.measure, list(map(str, self.spans))
        if self.mask is not None:
            parts.append("its predicted mask" if isinstance(self.mask, str) else "the mask")
        where = f" in {', '.join(parts)}" if parts else ""
        return Mark(words + where, spans, "" if self.is_linear else "dB")

    def fitted(self, legend: Legend, shape: tuple[int, ...], is_complex: bool) -> Region:
        """Checked against an output, with an annotation's box written out."""
        if self.position:
            return replace(self, position=_position(self.position, legend.output, shape))
        axes, spans = legend.output, self.spans
        if (time := named(axes, TIME)) and not self.is_linear and is_waveform(time, legend):
            axes += (spectrum_axis(time, time.length, is_complex, legend.centre_frequency),)
        if self.annotation is not None:
            box = find_annotation(legend.annotations, self.annotation).spans
            own = [(axis, named(axes, axis)) for axis in box if not self.span(axis)]
            spans += tuple(Span(name, *box[name], axis.unit) for name, axis in own if axis)
        own_axes = [named(axes, span.axis) for span in spans]
        fitted = tuple(
            span.fitted(axis, "the output").pinned(axis)
            for span, axis in zip(spans, own_axes, strict=True)
        )
        return replace(self, spans=fitted, annotation=None)


def is_waveform(time: Axis, legend: Legend) -> bool:
    """Whether it has the recording's own samples."""
    return time.unit == SECONDS and math.isclose(time.step * (legend.sample_rate or 0), 1)


def find_annotation(annotations: Sequence[Mark], wanted: str) -> Mark:
    """By its label, or else by its number."""
    found = [number for number, each in enumerate(annotations) if each.label == wanted]
    if not found and wanted in map(str, range(len(annotations))):
        found = [int(wanted)]
    if len(found) == 1:
        return annotations[found[0]]
    listed = [f"{n} ({annotations[n].label!r})" for n in (found or range(len(annotations)))[:12]]
    problem = "several annotations" if found else "no annotation"
    raise InputError(
        f"the recording has {problem} {wanted!r}"
        + f"; give the number of one: {', '.join(listed)}" * bool(listed)
    )


def next_start(annotations: Sequence[Mark], time: float) -> float:
    """Where the stretch ends that a marker, which has no length, begins."""
    starts = (each.spans[TIME][0] for each in annotations)
    return min((start for start in starts if start > time), default=math.inf)


def _position(given: tuple[int, ...], axes: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The model's axes of length 1 may be given or left out."""
    lengths = shape_of(axes)
    for dims in (lengths, shape, shape[1:] if shape[:1] == (1,) else shape):
        if len(dims) == len(given) and all(map(int.__lt__, given, dims)):
            flat = np.ravel_multi_index(given, dims)
            return tuple(map(int, np.unravel_index(flat, lengths)))
    raise InputError(f"the position {given} does not fit the output, whose shape is {lengths}")


def _span(item: str) -> Span | None:
    word, equals, rest = item.rpartition("=")
    if not (found := read_span(rest)):
        return None
    low, high, unit = found
    if low > high:
        raise InputError(f"the target's {item!r} ends before it begins")
    if unit and not equals:
        return Span(_BY_UNIT[unit], low, high, unit)
    is_index = not unit and low.is_integer() and high.is_integer()
    return Span(_BY_INDEX[word], low, high) if is_index and word in _BY_INDEX else None


def read_region(text: str) -> Region | None:
    """None if the text is of no such form."""
    measure, _, rest = text.partition(":")
    if measure not in (*MEASURES, "at"):
        measure, rest = "mean", text
    items = [item.strip() for item in rest.split(",") if item.strip()]
    if measure == "at":
        is_position = items and all(item.isdecimal() and len(item) < 19 for item in items)
        return Region(position=tuple(map(int, items))) if is_position else None
    pairs = [item.partition("=") for item in items]
    words = {word: value for word, _, value in pairs if word in _WORDS and value}
    spans = [
        _span(item) for item, (word, *_) in zip(items, pairs, strict=True) if word not in words
    ]
    if len({span.axis for span in spans if span}) + len(words) < len(items):
        return None
    if not (items or text.rstrip(":") in MEASURES):
        return None
    classes = (words["class"],) if "class" in words else ()
    own = tuple(filter(None, spans))
    return Region(measure, own, (), words.get("annotation"), classes, words.get("mask"))
