"""The transform to a measure: the output's energy in a region, or its gain over the input.

The measure becomes part of the network, so its squares and its logarithm get their own rules.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.ops.fourier import unnormalised_fft
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, flat_node
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, originating_in, variable
from onnxcshap.graph.primitives import concatenate, reduce, substitute
from onnxcshap.legend import FREQUENCY, TIME, Axes, Legend, named, place_of, shape_of
from onnxcshap.regions import Region, spectrum_axis
from onnxcshap.structure.network import Network
from onnxcshap.structure.regions import Regions
from onnxcshap.structure.signals import signals_of
from onnxcshap.structure.steps import find_steps

_FLOOR = 1e-10  # added to an energy, so that silence is −100 dB


def _energy(parts: Tensor, axes: Axes, region: Region, legend: Legend) -> Node:
    """Σ|y|². A waveform's band is taken from the FFT of the span, by Parseval's theorem."""
    for place, own in enumerate(region.places(axes)):
        parts = parts.take(own, place)
    band, time = region.span(FREQUENCY), place_of(axes, TIME)
    if band and time is not None and not named(axes, FREQUENCY):
        length, is_complex = parts.shape[time], parts.shape[-1] == 2
        bins = band.places(spectrum_axis(axes[time], length, is_complex, legend.centre_frequency))
        copies = np.where(is_complex | (2 * bins % length == 0), 1, 2)  # with the mirror image
        spectra = unnormalised_fft(parts.moveaxis(time, -2), length).take(bins, -2)
        parts = spectra * Constant(np.sqrt(copies / length)[:, None])
    first, *others = (flat_node(parts[..., i]) for i in range(parts.shape[-1]))
    squares = sum((part * part for part in others), first * first)
    return reduce("add", squares, Index.counting(squares.size), squares.size) + _FLOOR


def _kind(axes: Axes) -> tuple[float | None, ...]:
    found = (named(axes, name) for name in (TIME, FREQUENCY))
    return tuple(float(f"{axis.step:.9g}") if axis else None for axis in found)


def _masked(mask: Tensor, own: Axes, signal: Tensor, axes: Axes) -> Tensor:
    """Each part of the one times each of the other, which have the energy of their product."""
    if [axis.length for axis in axes if axis.length > 1] != [a.length for a in own if a.length > 1]:
        raise InputError(
            f"a gain needs a mask of the input's shape {shape_of(axes)}, and the output has "
            f"{shape_of(own)}; explain its mean instead"
        )
    pairs = itertools.product(range(mask.shape[-1]), range(signal.shape[-1]))
    products = [flat_node(mask[..., i]) * flat_node(signal[..., j]) for i, j in pairs]
    shape = (len(products), *shape_of(own))
    return Addressed.of(concatenate(products), shape, np.float32).moveaxis(0, -1)


def measured(network: Network, regions: Sequence[Region], is_mask: bool = False) -> Network:
    """The network whose outputs are these measures, in decibels.

    If the output is a mask for a spectrum, a gain is that of the masked input.
    """
    assert network.legend and network.wrapping
    legend, signal = network.legend, signals_of(network)[0]
    stand_ins = {variable("output", network.output.size): network.output}
    shape = (1 + network.is_complex, *shape_of(legend.output))
    output = Addressed.of(next(iter(stand_ins)), shape, np.float32).moveaxis(0, -1)
    given, axes, levels = signal.parts(network.explained), legend.features[signal.key], []
    lengths = [axis.length for axis in axes if axis.length > 1]
    is_stacked = network.wrapping.frames and len(lengths) == 2 and not named(axes, FREQUENCY)
    if is_stacked and shape[1:] == (math.prod(lengths),):  # frames that make up a waveform
        given, axes = given.reshape(*shape[1:], given.shape[-1]), legend.output
    with originating_in("the target"):
        for region in regions:
            parts = output
            if region.measure == "gain":
                if _kind(axes) != _kind(legend.output):
                    raise InputError(
                        "a gain needs an output of the input's own kind, such as a spectrogram "
                        "for a spectrogram; explain its energy instead"
                    )
                if is_mask and named(axes, FREQUENCY):
                    parts = _masked(output, legend.output, given, axes)
            energy = _energy(parts, legend.output, region, legend)
            if region.measure == "gain":
                energy /= _energy(given, axes, region, legend)
            levels.append(energy.apply("log") * (10 / math.log(10)))
    varying = [*stand_ins, *network.explained.values()]
    stepped = find_steps(Regions(levels, varying, {}), levels)
    return replace(
        network,
        output=concatenate(substitute(stepped, stand_ins)),
        output_shape=(len(regions),),
        output_layout=None,
        wrapping=replace(network.wrapping, measures=tuple(regions)),
    )
