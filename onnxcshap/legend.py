"""What a result's axes and targets mean in the user's terms: seconds, hertz, rows and columns."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.plumbing.arrays import Array

TIME, FREQUENCY, CHANNEL, ROW, COLUMN = "time", "frequency", "channel", "row", "column"
SLICE = "slice"  # a volume's third axis
SPATIAL = ROW, COLUMN, SLICE
SECONDS, HERTZ = "s", "Hz"
SAMPLES, FRAMES, CYCLES = "samples", "frames", "cycles/sample"  # where no rate or hop is known

_FEW_CHANNELS = 4
_PREFIXES = (("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1.0), ("m", 1e-3), ("µ", 1e-6), ("n", 1e-9))


def prefixed(unit: str, size: float) -> tuple[str, float]:
    """The unit in which a number of this size reads best, and how many of `unit` that is."""
    usable = {SECONDS: _PREFIXES[3:], HERTZ: _PREFIXES[:4]}.get(unit)
    if not usable or not size:
        return unit, 1.0
    reach = abs(size) * (10 if unit == SECONDS else 1)  # 0.5 s, not 500 ms
    prefix, factor = next((each for each in usable if reach >= each[1]), usable[-1])
    return prefix + unit, factor


@dataclass(frozen=True)
class Axis:
    """Entry k is centred at `start + k * step`. With no unit, that is a plain index."""

    length: int
    name: str = ""
    start: float = 0.0
    step: float = 1.0
    unit: str = ""
    wraps: bool = False  # as an FFT's bins do: the upper half lies below `start`
    labels: tuple[str, ...] = ()  # of channels, if their file names them

    def coordinates(self) -> Array:
        places = np.arange(self.length)
        if self.wraps:
            places[(self.length + 1) // 2 :] -= self.length
        return np.asarray(self.start + self.step * places)

    def within(self, low: float, high: float) -> Array:
        """Whether each entry's centre lies between these, or on one but for rounding."""
        centres, slack = self.coordinates(), 1e-6 * self.step
        return np.asarray((centres >= low - slack) & (centres <= high + slack))

    def text(self, low: float, high: float | None = None) -> str:
        """Such as "2.4–2.6 s", "868.125 MHz" or "row 3–8", to the digits that a step shows."""
        if self.labels and high in (None, low):
            return self.labels[int(low)]
        ends = [low] if high in (None, low) else [low, high or 0]
        unit, factor = prefixed(self.unit, max(map(abs, ends)))
        digits = max(0, int(np.ceil(np.log10(factor / self.step) + 0.5)))
        numbers = [
            np.format_float_positional(round(n / factor, digits) + 0, trim="-") for n in ends
        ]
        span = (" to " if low < 0 else "–").join(numbers)
        if self.unit in ("", SAMPLES, FRAMES):
            return f"{self.unit[:-1] or self.name or 'index'} {span}"
        return f"{span} {unit}"


Axes = tuple[Axis, ...]


def channel_axis(shape: Sequence[int]) -> int | None:
    """A guess from the shape. A single plane or series has no such axis."""
    if len(shape) == 2:
        return int(np.argmin(shape)) if min(shape) <= _FEW_CHANNELS < max(shape) / 2 else None
    if len(shape) < 2:
        return None
    is_last = min(shape[:2]) > _FEW_CHANNELS and (
        shape[-1] <= max(_FEW_CHANNELS, min(shape[:2]) / 3) or shape[0] == shape[1] != shape[-1]
    )
    return len(shape) - 1 if is_last else 0


def spatial_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if dim > 1 and axis != channel_axis(shape)]


def is_bins(length: int) -> bool:
    """Whether it is the length of a one-sided FFT of a usual size, such as 257 or 161."""
    return length > 32 and ((length - 1) % 16 == 0 or (length - 1) % 20 == 0)


def has_words(axes: Axes) -> bool:
    """Whether a place along them says more than its indices do."""
    return any(axis.unit or axis.labels or axis.start for axis in axes)


def plain_axes(shape: Sequence[int]) -> Axes:
    return tuple(map(Axis, shape))


def shape_of(axes: Axes) -> tuple[int, ...]:
    return tuple(axis.length for axis in axes)


def place_of(axes: Axes, name: str) -> int | None:
    return next((place for place, axis in enumerate(axes) if axis.name == name), None)


def named(axes: Axes, name: str) -> Axis | None:
    return next((axis for axis in axes if axis.name == name), None)


def extent_text(axes: Axes, places: Sequence[Any]) -> str:
    """Where some entries lie, from their indices along each axis. Whole axes are left out."""
    words = []
    for axis, own in zip(axes, places, strict=True):
        found = axis.coordinates()[own]
        if len(np.unique(found)) < axis.length:
            is_named = axis.labels and found.min() == found.max()
            words.append(axis.labels[own[0]] if is_named else axis.text(found.min(), found.max()))
    return ", ".join(words)


def position_text(axes: Axes, index: Sequence[Any]) -> str:
    """Such as "2.4 s, 625 Hz", or "[3,20]" where the axes have no names."""
    if not any(axis.name for axis in axes):
        return f"[{','.join(map(str, index))}]"
    own = [(axis, i) for axis, i in zip(axes, index, strict=True) if axis.length > 1 or axis.unit]
    return ", ".join(axis.text(axis.coordinates()[i]) for axis, i in own)


def output_label(axes: Axes, index: Sequence[Any]) -> str:
    at = "at " * any(axis.name for axis in axes)
    return f"output {at}{position_text(axes, index)}" if axes else "output"


@dataclass(frozen=True)
class Mark:
    """A labelled box: an annotation of a recording, or the part of the output that a target reads.

    `spans` has its lowest and highest coordinate along those named axes that it does not fill.
    """

    label: str
    spans: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    unit: str = ""  # of a target's value


@dataclass(frozen=True)
class Legend:
    """
    Attributes:
        features: the axes of each input's features. A sole input has the name "".
        output: the output's axes, without those of length 1.
        has_classes: whether the output is one list of classes.
        skipped: how many outputs of a stream come before those in `output`, and were not computed.
        targets: one for each column, if the targets were given as regions.
        annotations: of the recording, in its own time.
        groups: their names, if they are the annotations.
        model, output_name, background: what was explained, and against what, in a few words.
    """

    features: Mapping[str, Axes]
    output: Axes
    has_classes: bool = False
    skipped: int = 0
    sample_rate: float | None = None
    centre_frequency: float | None = None
    targets: tuple[Mark, ...] = ()
    annotations: tuple[Mark, ...] = ()
    model: str = ""
    output_name: str = ""
    background: str = ""
    groups: tuple[str, ...] = ()

    @property
    def class_place(self) -> int | None:
        """The output's axis of classes, or of channels."""
        return 0 if self.has_classes else place_of(self.output, CHANNEL)

    def with_class_names(self, names: Sequence[str]) -> Legend:
        """They are for the channels of a map, or else for the one axis that has as many."""
        lengths, place = shape_of(self.output), self.class_place
        if (place is None or lengths[place] != len(names)) and lengths.count(len(names)) == 1:
            place = lengths.index(len(names))
        if place is None or lengths[place] != len(names):
            if len(names) == math.prod(lengths):  # a name for each output
                return self
            count = math.prod(lengths) if place is None else lengths[place]
            kind = "outputs" if len(lengths) < 2 or place is None else "channels in its output"
            raise InputError(
                f"--class-names gives {len(names):,} name{'s' * (len(names) != 1)}, starting with "
                f"{next(iter(names), '')!r}, and the model has {count:,} {kind}"
            )
        axes = [replace(axis, name=axis.name * (axis.name != CHANNEL)) for axis in self.output]
        axes[place] = Axis(len(names), CHANNEL * (len(axes) > 1), labels=tuple(names))
        return replace(self, output=tuple(axes), has_classes=len(axes) == 1)

    def output_label(self, index: int) -> str:
        """Of one output, by its flat index."""
        return output_label(
            self.output, np.unravel_index(index - self.skipped, shape_of(self.output))
        )

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Legend:
        def axes(stored: list[dict[str, Any]]) -> Axes:
            return tuple(replace(Axis(**each), labels=tuple(each["labels"])) for each in stored)

        def mark(stored: dict[str, Any]) -> Mark:
            spans = {name: tuple(ends) for name, ends in stored["spans"].items()}
            return replace(Mark(**stored), spans=spans)

        found = json.loads(text)
        found["features"] = {name: axes(each) for name, each in found["features"].items()}
        marks = {key: tuple(map(mark, found[key])) for key in ("targets", "annotations")}
        found["groups"] = tuple(found.get("groups", ()))
        return cls(**found | marks | {"output": axes(found["output"])})
