"""Names the axes of a network's features and output, from a recording or from their shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxcshap.inputs.formats.timing import Clock, Timing
from onnxcshap.legend import (
    CHANNEL,
    COLUMN,
    CYCLES,
    FRAMES,
    FREQUENCY,
    HERTZ,
    ROW,
    SAMPLES,
    SECONDS,
    TIME,
    Axes,
    Axis,
    Mark,
    channel_axis,
    is_bins,
    named,
    plain_axes,
    shape_of,
    spatial_axes,
)
from onnxcshap.structure.ending import Ending

_FEW = 16  # A shorter output is taken for classes, whatever the input's length.
_WIDTH = 32  # Networks' widths are multiples of it, and numbers of classes seldom are.
_MANY_CLASSES = 1024
_LOWEST_SOUND = 8000  # samples a second
_SERIES = 8  # times as long as there are channels
_ARRAY_FRAME = 32  # likewise, in a stream of many channels. A wider frame holds rows of features.


def in_units(axis: Axis, clock: Clock) -> Axis:
    """In seconds and hertz, if the sample rate is known."""
    if clock.rate and axis.unit == SAMPLES:
        return replace(
            axis, start=axis.start / clock.rate, step=axis.step / clock.rate, unit=SECONDS
        )
    if clock.rate and axis.unit == CYCLES:
        return replace(axis, start=clock.centre or 0.0, step=axis.step * clock.rate, unit=HERTZ)
    return axis


def annotations_in_units(clock: Clock) -> tuple[Mark, ...]:
    rate = clock.rate or 1
    return tuple(
        replace(mark, spans={**mark.spans, TIME: (first / rate, last / rate)})
        for mark in clock.annotations
        for first, last in [mark.spans[TIME]]
    )


def frame_axis(length: int, start: float, step: float | None) -> Axis:
    return Axis(length, TIME, start, step, SAMPLES) if step else Axis(length, TIME, unit=FRAMES)


def assumed_timing(
    shape: Sequence[int],
    hop: int | None,
    is_stream: bool,
    is_series: bool,
    rate: float | None = None,
) -> Timing:
    """For arrays that are known to be signals. With `is_series`, the longest axis is time."""
    long = [length for length in shape if length > 1]
    longest, bins = max(long, default=1), [length for length in long if is_bins(length)]
    # Whether it lasts a multiple of 10 ms, as 441 samples may.
    is_tens = rate and rate >= _LOWEST_SOUND and longest * 100 % rate == 0
    if len(bins) == 1 and not (is_series or (is_tens and longest in bins)):
        spectrum = Axis(bins[0], FREQUENCY, 0, 1 / (2 * bins[0] - 2), CYCLES)
        axes = [spectrum if n in bins else Axis(n, CHANNEL) for n in long]
        if not is_stream and len(long) > 1:
            others = [place for place, length in enumerate(long) if length not in bins]
            time = max(reversed(others), key=long.__getitem__)
            is_time = time != channel_axis(long)
            axes[time] = frame_axis(long[time], 0, hop) if is_time else axes[time]
        return Timing(Clock(), tuple(axes), 0, hop)
    channels = math.prod(long) // longest
    ratio = _ARRAY_FRAME if is_stream and channels > 2 else _SERIES
    if not long or not (is_series or longest >= ratio * channels):
        return Timing(Clock(), (), 0, hop)
    axes = [Axis(length, CHANNEL * (len(long) == 2)) for length in long]
    axes[len(long) - 1 - long[::-1].index(longest)] = Axis(longest, TIME, 0, 1, SAMPLES)
    # A frame of another length is likely to repeat some samples of the one before.
    is_whole = is_series or not longest & (longest - 1) or is_tens
    return Timing(Clock(), tuple(axes), 0, hop or (longest if is_whole else None))


def matched(shape: Sequence[int], known: Axes) -> Axes:
    """Each known axis goes to the first one of its length that is left."""
    axes = list(plain_axes(shape))
    for axis in known:
        places = (i for i, own in enumerate(axes) if own.length == axis.length and not own.name)
        if (place := next(places, None)) is not None:
            axes[place] = axis
    return tuple(axes)


def image_axes(shape: Sequence[int]) -> Axes:
    """Plain axes, unless the shape is that of an image."""
    axes, plane = list(plain_axes(shape)), spatial_axes(shape)
    sides = [shape[place] for place in plane]
    is_spectral = (
        any(map(is_bins, sides)) and len(set(sides)) > 1 and math.prod(shape) < 3 * math.prod(sides)
    )
    if len(plane) == 2 and not is_spectral:
        for place, name in zip([*plane, channel_axis(shape)], (ROW, COLUMN, CHANNEL), strict=True):
            if place is not None:
                axes[place] = Axis(shape[place], name)
    return tuple(axes)


def raster_axes(shape: Sequence[int], known: Axes | None) -> Axes:
    """Empty if the features are not the raster's, as where pairs of its bands are complex parts."""
    long, axes = (
        [place for place, length in enumerate(shape) if length > 1],
        list(plain_axes(shape)),
    )
    if not known or len(known) != len(long):
        return ()
    for place, axis in zip(long, known, strict=True):
        if axis.name == CHANNEL and axis.length != shape[place]:
            return ()
        axes[place] = replace(axis, length=shape[place])  # a folder's rasters may differ in size
    return tuple(axes)


def _is_near(length: int, other: int) -> bool:
    return 0.8 < length / other < 1.25


def _follows(length: int, inputs: Axes) -> bool:
    """Whether an output of one axis is as long as the input, or as its spectrum or the reverse."""
    lengths = [axis.length for axis in inputs if axis.length > 1]
    longest = max(lengths, default=1)
    is_near = len(lengths) == 1 and length > _MANY_CLASSES and _is_near(length, longest)
    is_like = length in (longest, longest // 2, longest // 2 + 1, 2 * longest, 2 * longest - 2)
    return is_near or (len(lengths) <= 2 and is_like)


def has_classes(shape: Sequence[int], inputs: Axes, ending: Ending) -> bool:
    """As the graph or the output's name shows, or else as its length suggests."""
    long = [length for length in shape if length > 1]
    is_image = named(inputs, ROW) is not None
    pixels = math.prod(axis.length for axis in inputs if axis.name in (ROW, COLUMN))
    if len(long) != 1 or (is_image and pixels > _MANY_CLASSES and long[0] % pixels == 0):
        return False  # the second is a map, flattened
    if ending.has_classes is not None or (length := long[0]) < _FEW:
        return ending.has_classes is not False
    is_spectrum = length > _WIDTH and not (length - 1) & (length - 2)
    is_signal = is_spectrum or ending.is_squashed or _follows(length, inputs)
    is_width = length > _WIDTH and not length % _WIDTH
    return not is_width and (is_image or not is_signal)


def _own_time(time: Axis, length: int) -> Axis:
    """An output keeps the input's pace if it is about as long. Else it is spread over the input."""
    if _is_near(length, time.length):
        return replace(time, length=length)
    step = time.step * time.length / length
    return replace(time, length=length, start=time.start + (step - time.step) / 2, step=step)


def _series_axis(length: int, known: Axis, ending: Ending) -> Axis | None:
    """For an output of one axis, from an input that has only time or only frequency."""
    if length == known.length or (length > _MANY_CLASSES and _is_near(length, known.length)):
        return replace(known, length=length)
    if known.unit == SAMPLES and known.step == ending.rows == 1 and length == known.length // 2 + 1:
        return Axis(length, FREQUENCY, 0, 1 / known.length, CYCLES) if length > _WIDTH else None
    return None


def output_axes(shape: Sequence[int], inputs: Axes, ending: Ending, is_frame: bool) -> Axes:
    """Without those of length 1. `inputs` are the first input's, of one frame if `is_frame`."""
    long = [length for length in shape if length > 1]
    if has_classes(long, inputs, ending):
        return (Axis(long[0], CHANNEL * is_frame),)
    known = tuple(axis for axis in inputs if axis.name in (TIME, FREQUENCY))
    if len(long) == len(known) == 1 and (axis := _series_axis(long[0], known[0], ending)):
        return (axis,)
    if not known and named(inputs, ROW):
        return image_axes(long)
    is_sequence = len(long) <= 2 and ending.rows not in shape_of(inputs)
    if is_sequence and (time := named(known, TIME)) and time.length not in long:
        known += (_own_time(time, ending.rows),)
    axes = matched(long, known)
    if len(long) == 1:
        return (replace(axes[0], name=axes[0].name or CHANNEL * is_frame),)
    if not known:
        place = channel_axis(long) if len(long) > 2 else None
        return tuple(Axis(n, CHANNEL * (i == place)) for i, n in enumerate(long))
    is_one_left = sum(not axis.name for axis in axes) == 1
    return tuple(replace(axis, name=axis.name or CHANNEL * is_one_left) for axis in axes)
