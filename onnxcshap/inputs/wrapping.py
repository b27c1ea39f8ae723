"""Builds the network that answers a call: the model's own, in a stream, a measure and a domain."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxcshap.inputs import labelling
from onnxcshap.inputs.domain import Domain
from onnxcshap.inputs.formats.timing import Timing
from onnxcshap.inputs.maps_over import laid_over, with_volume
from onnxcshap.legend import TIME, Axes, Axis, Legend, named, place_of
from onnxcshap.regions import Region
from onnxcshap.structure.domains import Overlap
from onnxcshap.structure.ending import Ending, ending_of
from onnxcshap.structure.example import Example
from onnxcshap.structure.measures import measured
from onnxcshap.structure.network import Network, Wrapping
from onnxcshap.structure.signals import Signal, in_domain, signals_of
from onnxcshap.structure.stream import streamed, with_axis_first


@dataclass(frozen=True)
class Scope:
    """All that decides the wrapping, but for the inputs' shapes."""

    timing: Timing | None = None
    joins_frames: bool = False  # of a stream, into the recording that they were cut from
    frames: range | None = None  # of a stream: those that are explained
    measures: tuple[Region, ...] = ()
    domain: Domain | None = None
    rasters: tuple[tuple[str, Axes], ...] = ()  # as `Samples.axes`
    output_name: str = ""
    # Whether a frame's output gets its time in front, so that frames join. That renumbers it.
    reorders_output: bool = False


def _frame_axes(signal: Signal, timing: Timing | None, start: float) -> Axes:
    if timing is None:
        return labelling.image_axes(signal.shape)
    known = tuple(replace(a, start=a.start + start * (a.name == TIME)) for a in timing.axes)
    return labelling.matched(signal.shape, known)


def _with_legend(
    network: Network, features: Mapping[str, Axes], output: Axes, timing: Timing | None
) -> Network:
    if timing is None:
        return replace(network, legend=Legend(features, output))
    clock = timing.clock

    def converted(axes: Axes) -> Axes:
        return tuple(labelling.in_units(axis, clock) for axis in axes)

    legend = Legend(
        {name: converted(axes) for name, axes in features.items()},
        converted(output),
        sample_rate=clock.rate,
        centre_frequency=clock.centre,
        annotations=labelling.annotations_in_units(clock),
    )
    return replace(network, legend=legend)


def _labelled(base: Network, scope: Scope, ending: Ending) -> Network:
    timing, rasters = scope.timing, dict(scope.rasters)
    start = timing.first if timing else 0
    features = {
        signal.key: labelling.raster_axes(signal.shape, rasters.get(signal.name) or rasters.get(""))
        or _frame_axes(signal, timing, start)
        for signal in signals_of(base)
    }
    first = next(iter(features.values()))
    output = labelling.output_axes(base.output_shape, first, ending, is_frame=False)
    if timing is None:
        features = {key: with_volume(axes, output) for key, axes in features.items()}
        output = laid_over(next(iter(features.values())), output)
    network = _with_legend(base, features, output, timing)
    assert network.legend
    classes = labelling.has_classes(base.output_shape, first, ending)
    return replace(network, legend=replace(network.legend, has_classes=classes))


def _untimed(axes: Axes) -> Axes:
    """A frame's own time is no longer the time, once frames are stacked."""
    return tuple(Axis(axis.length) if axis.name == TIME else axis for axis in axes)


def _stream_output(frame: Axes, time: Axis, own: Axis | None, timing: Timing) -> Axes:
    """A frame of samples answers for its newest hop. If it is as long as that, it is a waveform."""
    if own is None or not timing.step:
        return (time, *_untimed(frame))
    hop = round(timing.step / own.step)
    newest = own.start + (own.length - hop) * own.step
    if frame and frame[0].length == hop and (len(frame) == 1 or frame[0].name == TIME):
        return (replace(own, length=time.length * hop, start=newest), *frame[1:])
    if frame and frame[0].name == TIME and frame[0].step != own.step:  # it has a pace of its own
        step = timing.step / frame[0].length
        length, start = (
            time.length * frame[0].length,
            newest + (step - own.step * (own.step > 1)) / 2,
        )
        return (replace(time, length=length, start=start, step=step), *frame[1:])
    return (replace(time, start=newest + timing.step / 2), *_untimed(frame))


def _in_stream(
    base: Network, examples: Mapping[str, Example], scope: Scope, ending: Ending
) -> Network:
    frames, timing = scope.frames, scope.timing
    assert frames and timing
    start = timing.first + frames.start * (timing.step or 0)
    time = labelling.frame_axis(len(frames), start, timing.step)
    time = time if timing.step else replace(time, start=frames.start)
    own = {signal.key: _frame_axes(signal, timing, start) for signal in signals_of(base)}
    first = next(iter(own.values()))
    within, frame = (
        named(first, TIME),
        labelling.output_axes(base.output_shape, first, ending, True),
    )
    moved = (scope.reorders_output and place_of(frame, TIME)) or 0
    network = streamed(with_axis_first(base, moved), examples, len(frames))
    frame = (*frame[moved : moved + 1], *frame[:moved], *frame[moved + 1 :])
    network = replace(
        network, wrapping=Wrapping(base, examples, network.inputs, frames, first_axis=moved)
    )
    stacked = {key: (time, *_untimed(axes)) for key, axes in own.items()}
    network = _with_legend(network, stacked, _stream_output(frame, time, within, timing), timing)
    assert network.legend
    skipped = frames.start * math.prod(base.output_shape)
    network = replace(network, legend=replace(network.legend, skipped=skipped))
    if not (scope.joins_frames and within and timing.step):
        return network
    hop, place = round(timing.step / within.step), 1 + (place_of(first, TIME) or 0)
    overlap = Overlap(place, within.length, hop, labelling.in_units(within, timing.clock))
    return in_domain(network, overlap, [s for s in signals_of(network) if own[s.key] == first])


def wrapped(base: Network, examples: Mapping[str, Example], scope: Scope) -> Network:
    ending = ending_of(base, scope.output_name)
    network = (
        _in_stream(base, examples, scope, ending)
        if scope.frames
        else _labelled(base, scope, ending)
    )
    if not network.wrapping and (scope.measures or scope.domain):
        network = replace(network, wrapping=Wrapping(base, examples, base.inputs))
    if scope.measures:
        network = measured(network, scope.measures, ending.is_mask)
    if not scope.domain:
        return network
    assert network.legend
    main, features = main_signal(network), network.legend.features
    transform = scope.domain.transform(features[main.key], network.legend.centre_frequency)
    return in_domain(network, transform, [s for s in signals_of(network) if s.shape == main.shape])


def main_signal(network: Network) -> Signal:
    """The largest. A domain is for it, and for others of its shape."""
    return max(signals_of(network), key=lambda signal: math.prod(signal.shape))
