"""An explanation as planes of channels, with names. The pictures and the report both draw this."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.display.labels import PLOT_KINDS, counted, printable, target_label
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import (
    CHANNEL,
    SAMPLES,
    SECONDS,
    Axes,
    Axis,
    extent_text,
    is_bins,
    named,
    plain_axes,
)
from onnxcshap.plumbing.arrays import Array

MAX_BARS = 24
FEW_CHANNELS = 4
_LINEAR_RANGE = 30  # past this ratio of the peak to the median, magnitudes are shown in dB


@dataclass(frozen=True)
class Names:
    classes: Sequence[str] | None = None
    channels: Sequence[str] | None = None
    target: str | None = None  # replaces every target's name
    samples: Sequence[str] | None = None  # where the user's files have them

    def of_class(self, index: int) -> str:
        if self.classes is None:
            return str(index)
        if index >= len(self.classes):
            raise InputError(
                f"output {index} is past the {counted(len(self.classes), 'class name')}"
            )
        return printable(str(self.classes[index]))

    def of_target(self, e: Explanation, sample: int, column: int) -> str:
        index = e.targets[sample, column]
        if e.legend and e.legend.targets and not self.has_classes(e):
            own = [each[sample, column] for each in (e.classes, e.subtracted) if each is not None]
            axis = named(e.legend.output, CHANNEL)
            classes = " minus ".join(map(axis.text, own)) + ": " if own and axis else ""
            return printable(self.target or classes + e.legend.targets[column].label)
        if self.target or index < 0:
            return printable(target_label(index, self.target))
        indices = [index] if e.subtracted is None else [index, e.subtracted[sample, column]]
        if e.legend and not self.has_classes(e):
            return " minus ".join(e.legend.output_label(each) for each in indices)
        return f"target {' minus '.join(map(self.of_class, indices))}"

    def has_classes(self, e: Explanation) -> bool:
        """A result of an earlier release does not say."""
        return (
            not e.legend
            or e.legend.has_classes
            or (self.classes is not None and len(e.legend.output) < 2)
        )

    def of_sample(self, e: Explanation, sample: int) -> str:
        name = printable(self.samples[sample]) if self.samples else sample
        top = e.predictions[sample] if self.has_classes(e) else -1
        when = ""
        if e.legend and e.starts is not None:
            unit, step = (SECONDS, 1 / rate) if (rate := e.legend.sample_rate) else (SAMPLES, 1)
            when = f" at {Axis(1, step=step, unit=unit).text(e.starts[sample])}"
        return f"sample {name}{when}" + (f": prediction {self.of_class(top)}" if top >= 0 else "")


@dataclass(frozen=True)
class View:
    """One input, with its features as (channels, rows, columns)."""

    name: str
    kind: str
    shape: tuple[int, ...]  # of the features
    order: tuple[int, ...]  # their axes: those of the channels, then the rows', then the columns'
    planes_shape: tuple[int, int, int]
    labels: Sequence[str] | None  # of the channels, or of the bars
    in_decibels: bool  # whether the input's magnitude is shown so

    def planes(self, features: Array) -> Array:
        return np.transpose(features, self.order).reshape(self.planes_shape)

    def label(self, channel: int) -> str:
        return self.labels[channel] if self.labels else f"channel {channel}"

    def bar_labels(self) -> Sequence[str]:
        return self.labels or [index_label(index) for index in np.ndindex(self.shape)]


def index_label(index: Sequence[int]) -> str:
    return f"[{','.join(map(str, index))}]"


def views_of(e: Explanation, kind: str | None, channel_names: Sequence[str] | None) -> list[View]:
    """A view of each input. The kind and the names go to those that they suit."""
    if kind not in (None, *PLOT_KINDS):
        raise InputError(f"unknown kind of plot {kind!r}; the choices are {', '.join(PLOT_KINDS)}")
    if e.feature_names and kind in (None, "bars"):  # a table's columns are no series
        kind, channel_names = "bars", channel_names or e.feature_names
    labels = None if channel_names is None else [printable(str(n)) for n in channel_names]
    views = [_view(name, data, kind, labels) for name, data in by_input(e.data).items()]
    if kind in _LONG_AXES and all(view.kind != kind for view in views):
        shapes = " or ".join(str(view.shape) for view in views)
        raise InputError(f"features of shape {shapes} have too few axes to be drawn as {kind}")
    if labels and not any(view.labels for view in views) and len(labels) != group_count(e):
        counts = " or ".join(str(_named_count(view.kind, view.planes_shape)) for view in views)
        raise InputError(f"there are {counted(len(labels), 'channel name')} for {counts} channels")
    return views


def axes_of(e: Explanation, name: str) -> Axes:
    """Of one input's features."""
    return e.legend.features[name] if e.legend else plain_axes(by_input(e.data)[name].shape[1:])


def group_extent(e: Explanation, group: int) -> str:
    """The smallest box that holds a group's features, such as `[1,0:8]` or `[0–469 Hz]`."""
    boxes = []
    for name, mask in by_input(e.groups).items() if e.groups is not None else ():
        if (places := np.nonzero(mask == group))[0].size:
            axes, ends = axes_of(e, name), [(own.min(), own.max()) for own in places]
            text = ",".join(f"{low}:{high + 1}" if high > low else str(low) for low, high in ends)
            in_units = extent_text(axes, places) if any(axis.unit for axis in axes) else ""
            boxes.append(f"{name}[{in_units or text}]")
    return " and ".join(boxes)


def group_count(e: Explanation) -> int:
    return 0 if e.group_values is None else int(e.group_values.shape[1])


def group_labels(e: Explanation, names: Sequence[str] | None) -> list[str]:
    """Channel names serve as the groups' names where there are as many."""
    if names is not None and len(names) == group_count(e):
        return [printable(str(name)) for name in names]
    return [f"group {number}" for number in range(group_count(e))]


def real_parts(values: Array) -> dict[str, Array]:
    """Real arrays by what they add to a title: a complex output has two."""
    if np.iscomplexobj(values):
        return {", real part": values.real, ", imaginary part": values.imag}
    return {"": values}


def shares(e: Explanation, name: str) -> dict[str, Array]:
    """An input's contributions, and their split between magnitude and phase if there is one."""
    found = {"": e.values, ", by magnitude": e.magnitude, ", by phase": e.phase}
    return {title: by_input(each)[name] for title, each in found.items() if each is not None}


_LONG_AXES = {"image": 2, "spectrogram": 2, "iq": 1, "spectrum": 1, "series": 1, "bars": 0}


def _view(name: str, data: Array, kind: str | None, labels: Sequence[str] | None) -> View:
    shape = data.shape[1:]
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if kind not in _LONG_AXES or len(long) < _LONG_AXES[kind]:
        kind = _usual_kind([shape[axis] for axis in long], np.iscomplexobj(data))
    rows: list[int] = []
    if kind == "bars":
        columns = long
    elif _LONG_AXES[kind] == 1:
        columns = [max(reversed(long), key=shape.__getitem__)]
    else:
        first, second = _plane(long, shape)
        if kind == "spectrogram" and is_bins(shape[second]) and not is_bins(shape[first]):
            first, second = second, first
        rows, columns = [first], [second]
    channels = [axis for axis in range(len(shape)) if axis not in rows + columns]
    count, height, width = (math.prod(shape[a] for a in axes) for axes in (channels, rows, columns))
    if labels and len(labels) != _named_count(kind, (count, height, width)):
        labels = None
    order = (*channels, *rows, *columns)
    return View(
        name, kind, shape, order, (count, height, width), labels, _needs_decibels(kind, data[0])
    )


def _needs_decibels(kind: str, features: Array) -> bool:
    """Whether a linear scale would hide most of it, as it would a spectrum or k-space."""
    has_phase = np.iscomplexobj(features) and bool(features.imag.any())
    if kind in ("spectrum", "spectrogram"):
        return has_phase or bool(features.real.min() >= 0)
    levels = abs(features[features != 0]) if has_phase and kind == "image" else None
    return levels is not None and bool(levels.max() > _LINEAR_RANGE * np.median(levels))


def _named_count(kind: str, planes_shape: tuple[int, int, int]) -> int:
    return planes_shape[2 if kind == "bars" else 0]


def _usual_kind(lengths: Sequence[int], is_complex: bool) -> str:
    longest = max(lengths, default=1)
    if len(lengths) < 2 and longest <= MAX_BARS:
        return "bars"
    if math.prod(lengths) // longest <= FEW_CHANNELS and longest > MAX_BARS:
        return "series" if not is_complex else "spectrum" if is_bins(longest) else "iq"
    first, second = (lengths[axis] for axis in _plane(range(len(lengths)), lengths))
    is_spectral = is_complex and first != second and (is_bins(first) or is_bins(second))
    return "spectrogram" if is_spectral else "image"


def _plane(long: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """The two axes of a picture. Channels come first, unless the last axis looks like them."""
    if len(long) > 2:
        first, second, last = (shape[axis] for axis in long[-3:])
        if last <= FEW_CHANNELS < first or first == second != last:
            return long[-3], long[-2]
    return long[-2], long[-1]
