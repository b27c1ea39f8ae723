"""An explanation as planes of channels, with names. The pictures and the report both draw this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcshap.display.labels import PLOT_KINDS, counted, printable, target_label
from onnxcshap.display.plots.grid import Grid
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import (
    CHANNEL,
    COLUMN,
    FREQUENCY,
    ROW,
    SAMPLES,
    SECONDS,
    SLICE,
    TIME,
    Axes,
    Axis,
    Legend,
    extent_text,
    has_words,
    is_bins,
    named,
    plain_axes,
)
from onnxcshap.plumbing.arrays import Array

MAX_BARS = 24
FEW_CHANNELS = 4
_LINEAR_RANGE = 30  # past this ratio of the peak to the median, magnitudes are shown in dB
_MANY_SIGNALS = 8  # more channels than these are the rows of one picture
_FEWEST_REAL_BINS = 64
_SMALLEST_KSPACE = 16
_KSPACE_SHARE = 0.75
_THINNEST_MASK = 0.03  # the mean of a mask between 0 and 1; a spectrogram's is lower
ALONG = ", along its own direction"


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

    def completed(self, e: Explanation) -> Names:
        """With the class names that the result was saved with, unless others are given."""
        place = e.legend.class_place if e.legend else None
        if self.classes is not None or not e.legend or place is None:
            return self
        return replace(self, classes=e.legend.output[place].labels or None)

    def legend_of(self, e: Explanation) -> Legend | None:
        """Class names count along the channels of a map, or of a stream's output."""
        if e.legend and self.classes is not None and len(e.legend.output) > 1:
            return e.legend.with_class_names(self.classes)
        return e.legend

    def of_target(self, e: Explanation, sample: int, column: int, is_placed: bool = True) -> str:
        """If `is_placed`, an output's time is the recording's, and not the frame's own."""
        index, legend = e.targets[sample, column], self.legend_of(e)
        if legend and legend.targets and not self.has_classes(e):
            own = [each[sample, column] for each in (e.classes, e.subtracted) if each is not None]
            axis = named(legend.output, CHANNEL)
            classes = " minus ".join(map(axis.text, own)) + ": " if own and axis else ""
            return printable(self.target or classes + legend.targets[column].label)
        if self.target or index < 0:
            return printable(target_label(index, self.target))
        indices = [index] if e.subtracted is None else [index, e.subtracted[sample, column]]
        if legend and not self.has_classes(e):
            start = 0.0 if e.starts is None or not is_placed else float(e.starts[sample])
            legend = replace(legend, output=tuple(later(axis, start) for axis in legend.output))
            return printable(" minus ".join(legend.output_label(each) for each in indices))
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
    """One input, or the output, as (channels, rows, columns). A signal runs along the columns."""

    name: str
    kind: str
    shape: tuple[int, ...]  # of the features
    order: tuple[int, ...]  # their axes: those of the channels, then the rows', then the columns'
    planes_shape: tuple[int, int, int]
    labels: Sequence[str] | None  # of the channels, or of the bars
    in_decibels: bool  # whether the magnitude is shown so
    rows: Axis
    columns: Axis
    is_kspace: bool  # a guess: an image with its power in the middle, or at the corners
    depth: int | None = None  # a volume's axis of slices, which is not in `order`
    shown_slice: int = 0

    @property
    def is_signal(self) -> bool:
        return self.kind not in ("image", "bars")

    @property
    def channels(self) -> int:
        return self.planes_shape[0]

    def planes(self, features: Array) -> Array:
        """In the features' own order, and summed over any slices. Leading axes stay in front."""
        lead = features.ndim - len(self.shape)
        if self.depth is not None:
            features = features.sum(lead + self.depth, features.dtype, keepdims=True)
        rest = [axis for axis in range(len(self.shape)) if axis not in self.order]
        moved = np.transpose(
            features, [*range(lead), *np.add([*rest, *self.order], lead).astype(int)]
        )
        return moved.reshape(*features.shape[:lead], *self.planes_shape)

    def seen(self, features: Array) -> Array:
        """The planes of one sample's data: of a volume, only one slice."""
        is_flat = self.depth is None
        return self.planes(features if is_flat else features.take([self.shown_slice], self.depth))

    @property
    def slice_text(self) -> str:
        return "" if self.depth is None else f"slice {self.shown_slice}"

    def grid(self, plane: Array) -> Grid:
        return Grid.ascending(plane, self.rows, self.columns)

    def starting_at(self, start: float) -> View:
        """Of a frame that begins so far into its recording."""
        return replace(self, columns=later(self.columns, start))

    def label(self, channel: int) -> str:
        return self.labels[channel] if self.labels else f"channel {channel}"

    def bar_labels(self, bars: Sequence[int]) -> list[str]:
        if self.labels:
            return [self.labels[bar] for bar in bars]
        return [index_label(np.unravel_index(bar, self.shape)) for bar in bars]


def later(axis: Axis, delay: float) -> Axis:
    return replace(axis, start=axis.start + delay) if axis.name == TIME and axis.unit else axis


def index_label(index: Sequence[Any]) -> str:
    return f"[{','.join(map(str, index))}]"


def views_of(e: Explanation, kind: str | None, channel_names: Sequence[str] | None) -> list[View]:
    """A view of each input. The kind and the names go to those that they suit."""
    if kind not in (None, *PLOT_KINDS):
        raise InputError(f"unknown kind of plot {kind!r}; the choices are {', '.join(PLOT_KINDS)}")
    if e.feature_names and kind in (None, "bars"):  # a table's columns are no series
        kind, channel_names = "bars", channel_names or e.feature_names
    labels = None if channel_names is None else [printable(str(n)) for n in channel_names]
    views = [
        view_of(name, data[0], axes_of(e, name), kind, labels)
        for name, data in by_input(e.data).items()
    ]
    if kind in _LONG_AXES and all(view.kind != kind for view in views):
        shapes = " or ".join(str(view.shape) for view in views)
        raise InputError(f"features of shape {shapes} have too few axes to be drawn as {kind}")
    if (
        labels
        and not any(view.labels is labels for view in views)
        and len(labels) != group_count(e)
    ):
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
            in_units = extent_text(axes, places) if has_words(axes) else ""
            boxes.append(f"{name}[{in_units or text}]")
    return " and ".join(boxes)


def group_count(e: Explanation) -> int:
    return 0 if e.group_values is None else int(e.group_values.shape[1])


def signed_parts(values: Array, outputs: Array, in_parts: bool = False) -> dict[str, Array]:
    """Real arrays by what they add to a title. `outputs` match the leading axes of `values`.

    A complex target is taken along its own direction, so that a positive value makes it larger.
    """
    if in_parts or not np.iscomplexobj(values):
        return real_parts(values)
    turn = np.exp(-1j * np.angle(outputs)).astype(values.dtype)
    turn = np.reshape(turn, np.shape(turn) + (1,) * (np.ndim(values) - np.ndim(turn)))
    return {ALONG: (values * turn).real}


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
_GUESSES = {
    "image": (ROW, COLUMN),
    "spectrogram": (FREQUENCY, TIME),
    "iq": ("", TIME),
    "spectrum": ("", FREQUENCY),
    "series": ("", "position"),
    "bars": ("", ""),
}


def view_of(
    name: str,
    features: Array,
    axes: Axes,
    kind: str | None = None,
    labels: Sequence[str] | None = None,
) -> View:
    """From one sample. Shapes decide only what the axes' names leave open."""
    shape, is_complex = features.shape, np.iscomplexobj(features)
    long = [axis for axis, length in enumerate(shape) if length > 1]
    known = {axes[axis].name: axis for axis in long if axes[axis].name}
    if kind not in _LONG_AXES or len(long) < _LONG_AXES[kind]:
        lengths = [shape[axis] for axis in long]
        kind = _named_kind(known, shape, is_complex) or _usual_kind(lengths, is_complex)
    rows, columns = _places(kind, long, shape, known)
    depth = known.get(SLICE) if kind == "image" else None
    channels = [axis for axis in range(len(shape)) if axis not in (*rows, *columns, depth)]
    count, height, width = (math.prod(shape[a] for a in own) for own in (channels, rows, columns))
    wanted = _named_count(kind, (count, height, width))
    if not labels or len(labels) != wanted:
        stored = [axes[axis].labels for axis in (columns if kind == "bars" else channels)]
        labels = next(([*map(printable, own)] for own in stored if len(own) == wanted), None)
    down, across = (
        Axis(length) if len(own) != 1 else _with_name(axes[own[0]], guess, known)
        for own, length, guess in zip((rows, columns), (height, width), _GUESSES[kind], strict=True)
    )
    order, planes_shape = (*channels, *rows, *columns), (count, height, width)
    planes = np.transpose(features, order if depth is None else (depth, *order))
    planes = planes.reshape(-1, height, width)
    peak = _kspace_peak(planes) if kind == "image" else None
    if peak == "corners":
        down, across = replace(down, wraps=True), replace(across, wraps=True)
    in_decibels = bool(peak) or _needs_decibels(kind, planes, FREQUENCY in (down.name, across.name))
    return View(
        name, kind, shape, order, planes_shape, labels, in_decibels, down, across, bool(peak), depth
    )


def _with_name(axis: Axis, guess: str, known: Mapping[str, int]) -> Axis:
    """A guess gives way to what is known, unless that is itself a guess from the shape."""
    if axis.name in (TIME, FREQUENCY) or (known.keys() & {TIME, FREQUENCY}):
        return axis
    return replace(axis, name=guess)


def _named_kind(known: Mapping[str, int], shape: Sequence[int], is_complex: bool) -> str | None:
    if ROW in known and COLUMN in known:
        return "image"
    if (along := known.get(TIME, known.get(FREQUENCY))) is None:
        return None
    if known.keys() >= {TIME, FREQUENCY} or math.prod(shape) > _MANY_SIGNALS * shape[along]:
        return "spectrogram"
    return "spectrum" if TIME not in known else "iq" if is_complex else "series"


def _places(
    kind: str, long: list[int], shape: Sequence[int], known: Mapping[str, int]
) -> tuple[list[int], list[int]]:
    """The axes along a picture's rows, and along its columns."""
    if kind == "bars":
        return [], long

    def longest(but: int | None = None) -> int:
        return max((axis for axis in reversed(long) if axis != but), key=shape.__getitem__)

    time, frequency = known.get(TIME), known.get(FREQUENCY)
    if _LONG_AXES[kind] == 1:
        along = frequency if kind == "spectrum" else time
        return [], [longest() if along is None else along]
    if time is not None:
        return [longest(but=time) if frequency is None else frequency], [time]
    if frequency is not None:
        return [frequency], [longest(but=frequency)]
    first, second = _plane(long, shape)
    first, second = (
        (known[ROW], known[COLUMN]) if known.keys() >= {ROW, COLUMN} else (first, second)
    )
    is_lying = kind == "spectrogram" and is_bins(shape[second]) and not is_bins(shape[first])
    return ([second], [first]) if is_lying else ([first], [second])


def _kspace_peak(planes: Array) -> str | None:
    """Where the power lies, if most of it is in a sixteenth of a complex plane."""
    if not has_phase(planes) or min(planes.shape[1:]) < _SMALLEST_KSPACE:
        return None
    power = np.square(abs(planes), dtype=float).sum(0)
    middle = tuple(slice(n // 2 - n // 8, n // 2 + n // 8 + 1) for n in power.shape)
    for where, own in (("middle", power), ("corners", np.fft.fftshift(power))):
        if own[middle].sum() > _KSPACE_SHARE * power.sum() and _has_wide_range(planes):
            return where
    return None


def has_phase(values: Array) -> bool:
    return bool(np.iscomplexobj(values) and values.imag.any())


def _has_wide_range(values: Array) -> bool:
    levels = abs(values[values != 0])
    return bool(levels.size and levels.max() > _LINEAR_RANGE * np.median(levels))


def _needs_decibels(kind: str, planes: Array, is_spectral: bool) -> bool:
    """Whether a linear scale would hide most of it, as it would a spectrum or a radar image."""
    if not is_spectral:
        return kind == "image" and has_phase(planes) and _has_wide_range(planes)
    levels = planes.real
    is_mask = 0.5 < levels.max() <= 1 and levels.mean() > _THINNEST_MASK
    return has_phase(planes) or bool(levels.min() >= 0 and not is_mask)


def _named_count(kind: str, planes_shape: tuple[int, int, int]) -> int:
    return planes_shape[2 if kind == "bars" else 0]


def _usual_kind(lengths: Sequence[int], is_complex: bool) -> str:
    longest = max(lengths, default=1)
    if len(lengths) < 2 and longest <= MAX_BARS:
        return "bars"
    if math.prod(lengths) // longest <= FEW_CHANNELS and longest > MAX_BARS:
        return "series" if not is_complex else "spectrum" if is_bins(longest) else "iq"
    first, second = (lengths[axis] for axis in _plane(range(len(lengths)), lengths))
    is_spectral = first != second and (is_bins(first) or is_bins(second))
    if not is_complex:  # photographs and states have such sides too
        is_long = any(is_bins(side) and side > _FEWEST_REAL_BINS for side in (first, second))
        is_spectral &= is_long and math.prod(lengths) <= 2 * first * second
    return "spectrogram" if is_spectral else "image"


def _plane(long: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """The two axes of a picture. Channels come first, unless the last axis looks like them."""
    if len(long) > 2:
        first, second, last = (shape[axis] for axis in long[-3:])
        if last <= FEW_CHANNELS < first or first == second != last:
            return long[-3], long[-2]
    return long[-2], long[-1]
