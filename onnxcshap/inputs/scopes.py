"""Settles a call's timing and domain, from the options, the model and the recordings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model
from onnxcshap.inputs.domain import Domain, is_centred, plane_of
from onnxcshap.inputs.formats.channel_names import check_same_channels
from onnxcshap.inputs.formats.timing import Clock, Timing
from onnxcshap.inputs.labelling import assumed_timing, raster_axes
from onnxcshap.inputs.samples import Samples
from onnxcshap.inputs.shapes import takes_rate
from onnxcshap.inputs.wrapping import Scope, main_signal
from onnxcshap.legend import TIME, Axes, named, plain_axes
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.example import Example
from onnxcshap.structure.network import Network


def _agreed_rate(stated: Mapping[str, float | None]) -> float | None:
    known = [(who, rate) for who, rate in stated.items() if rate]
    for who, rate in known[1:]:
        if not math.isclose(rate, known[0][1], rel_tol=1e-9):
            raise InputError(
                f"{known[0][0]} has a sample rate of {known[0][1]:,.12g} Hz, and {who} "
                f"{rate:,.12g} Hz; nothing is resampled, so they must agree"
            )
    return known[0][1] if known else None


def frame_count(examples: Mapping[str, Example]) -> int:
    """Of a stream; else 0."""
    counts = {name: each.frames for name, each in examples.items() if each.frames}
    if len(set(counts.values())) > 1:
        once = next((name for name, count in counts.items() if count == 1), None)
        held = f"; to hold one for the whole stream, give --fixed {once}" * bool(once)
        raise InputError(f"the inputs have different numbers of frames: {counts}{held}")
    return max(counts.values(), default=0)


class Scopes:
    """The arguments are those of `Explainer`."""

    def __init__(
        self, model: Model, domain: str | None, sample_rate: float | None, hop: int | None
    ) -> None:
        if sample_rate is not None and not (
            isinstance(sample_rate, Real) and 0 < float(sample_rate) < math.inf
        ):
            raise InputError(f"the sample rate must be a number of hertz, not {sample_rate!r}")
        if hop is not None and not (isinstance(hop, Integral) and int(hop) > 0):
            raise InputError(f"the hop must be a whole number of samples, not {hop!r}")
        self.model, self.hop = model, hop and int(hop)
        self.domain = None if domain is None else Domain.read(domain)
        self._rates = {"the model": model.sample_rate, "the option": sample_rate}
        self._rate = _agreed_rate(self._rates)
        self._background: Timing | None = None
        self._background_axes: Mapping[str, Axes] = {}

    def agreed_timing(self, timings: Sequence[Timing], role: str) -> Timing | None:
        """Of some recordings that go together, if they agree with all that is known."""
        if not timings:
            return None
        timing, background = timings[0], self._background if role == "input" else None
        rates = {
            f"{'another file of ' * bool(i)}the {role}": t.clock.rate for i, t in enumerate(timings)
        }
        rates |= {"the background": background.clock.rate} if background else {}
        rate = _agreed_rate(rates | self._rates)
        if self.model.state is not None:
            hops = {"the background": background and background.step, "the option": self.hop}
            for who, hop in hops.items():
                if hop not in (None, timing.step):
                    raise InputError(f"the {role} has a hop of {timing.step:g}, and {who} {hop:g}")
        if role == "background":
            self._background = timing
        return replace(timing, clock=replace(timing.clock, rate=rate))

    def agreed_axes(self, axes: Mapping[str, Axes], role: str) -> Mapping[str, Axes]:
        """Of rasters by input name, if their channels are the background's."""
        if role == "background":
            self._background_axes = axes
        for name in axes.keys() & self._background_axes.keys() if role == "input" else ():
            known = self._background_axes[name]
            check_same_channels({"the background": known, "the input": axes[name]})
        return axes

    def rate_inputs(
        self, given: Mapping[str | None, Array], timing: Timing | None
    ) -> dict[str | None, Array]:
        """The sample rate, for a model that takes it as an input and was not given it."""
        rate = timing.clock.rate if timing else self._rate
        found: dict[str | None, Array] = {}
        for port in filter(takes_rate, self.model.inputs if rate else ()):
            if port.name in given:
                _agreed_rate({"the input": rate, repr(port.name): float(given[port.name].max())})
            else:
                found[port.name] = np.full((1,) * len(port.dims or ()), rate)
        return found

    def _settled_domain(self, base: Network, samples: Samples | None) -> Domain | None:
        """The first k-space shows where its origin is, for all later samples too."""
        domain = self.domain
        if domain and domain.kind == "image" and domain.is_centred is None and samples:
            signal = main_signal(base)
            arrays = {name: samples.arrays[name] for name in signal.names}
            parts = signal.layout.parts(arrays) if signal.layout else [arrays[signal.name]]
            magnitudes = np.linalg.norm(np.stack(parts).astype(float), axis=0).reshape(
                -1, *signal.shape
            )
            known = samples.axes.get(signal.name) or samples.axes.get("")
            axes = raster_axes(signal.shape, known) or plain_axes(signal.shape)
            found = is_centred(magnitudes, plane_of(axes))
            domain = self.domain = replace(domain, is_centred=found)
        return domain

    def of(self, base: Network, examples: Mapping[str, Example], samples: Samples | None) -> Scope:
        """With all of a stream's frames."""
        domain, timing = self._settled_domain(base, samples), samples and samples.timing
        count = frame_count(examples)
        is_series = bool(domain and domain.is_spectral)
        joins = bool(timing or self.hop or is_series)
        if timing and samples and samples.starts is not None:
            timing = replace(timing, first=0)  # each sample has its own time
        elif not timing and (count or self._rate or is_series):
            timing = assumed_timing(
                main_signal(base).shape, self.hop, bool(count), is_series, self._rate
            )
            timing = replace(timing, clock=Clock(self._rate and float(self._rate)))
            if count and (own := named(timing.axes, TIME)) and (self.hop or 0) > own.length:
                raise InputError(
                    f"a hop of {self.hop} skips samples between frames of {own.length}"
                )
        frames = range(count) if count else None
        rasters = tuple(samples.axes.items()) if samples else ()
        name = self.model.outputs[0].name
        return Scope(
            timing or None, joins, frames, domain=domain, rasters=rasters, output_name=name
        )
