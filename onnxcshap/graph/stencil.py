"""Sliding windows, as they are declared: which input position each tap of each output reads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from onnxcshap.graph.index import PAD, Index, positions, strides_of
from onnxcshap.plumbing.arrays import Array


@dataclass(frozen=True)
class Window:
    """Along one axis, tap t of output o reads input (o · stride + offsets[t]) / spacing.

    That is padding unless it is a whole number inside the input. A transposed window has a spacing.
    """

    inputs: int
    outputs: int
    offsets: tuple[int, ...] = (0,)
    stride: int = 1
    spacing: int = 1

    @property
    def taps(self) -> int:
        return len(self.offsets)

    @property
    def is_pointwise(self) -> bool:
        return self == Window(self.outputs, self.outputs)

    def transposed(self) -> Window:
        offsets = tuple(-offset for offset in self.offsets)
        return Window(self.outputs, self.inputs, offsets, self.spacing, self.stride)

    def reads(self, outputs: Array) -> Array:
        """The positions or padding, with the taps on a new last axis."""
        along = outputs[..., None] * np.int64(self.stride) + np.array(self.offsets)
        inputs = along // self.spacing
        is_read = (inputs * self.spacing == along) & (inputs >= 0) & (inputs < self.inputs)
        return np.where(is_read, inputs, PAD)

    @cached_property
    def spans(self) -> list[tuple[range, range]]:
        """For each tap, the outputs at which it is no padding, and the inputs that they read."""
        common = math.gcd(self.stride, self.spacing)
        stride, spacing, found = self.stride // common, self.spacing // common, []
        for offset, uneven in (divmod(offset, common) for offset in self.offsets):
            first = max(0, -(offset // stride))
            first += (-offset * pow(stride, -1, spacing) - first) % spacing
            end = min(self.outputs, ((self.inputs - 1) * spacing - offset) // stride + 1)
            outputs = range(first, first if uneven else max(first, end), spacing)
            start = (first * stride + offset) // spacing
            found.append((outputs, range(start, start + len(outputs) * stride, stride)))
        return found

    def part(self, outputs: range, inputs: range | None = None) -> Window:
        """For these outputs alone, from these consecutive inputs alone."""
        inputs = range(self.inputs) if inputs is None else inputs
        shift = outputs.start * self.stride - inputs.start * self.spacing
        offsets = tuple(offset + shift for offset in self.offsets)
        return Window(len(inputs), len(outputs), offsets, self.stride * outputs.step, self.spacing)

    def needed(self) -> range:
        """From the first input that is read to the last."""
        read = [inputs for _, inputs in self.spans if inputs] or [range(1)]
        return range(min(each[0] for each in read), max(each[-1] for each in read) + 1)


@lru_cache(256)
def tap_index(window: Window, tap: int) -> Index:
    """What one tap reads, for each output."""
    outputs, inputs = window.spans[tap]
    if len(outputs) == window.outputs:
        return Index.strided((len(inputs), inputs.step), start=inputs.start)
    return Index(replace(window, offsets=window.offsets[tap:][:1]).reads(positions(window.outputs)))


@dataclass(frozen=True)
class Stencil:
    """A window for each axis. Inputs, outputs and taps each count in row-major order."""

    windows: tuple[Window, ...]

    @classmethod
    def pointwise(cls, count: int) -> Stencil:
        return cls((Window(count, count),))

    @property
    def input_shape(self) -> list[int]:
        return [window.inputs for window in self.windows]

    @property
    def output_shape(self) -> list[int]:
        return [window.outputs for window in self.windows]

    @cached_property
    def inputs(self) -> int:
        return math.prod(self.input_shape)

    @cached_property
    def outputs(self) -> int:
        return math.prod(self.output_shape)

    @cached_property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @cached_property
    def reads(self) -> int:
        """The taps of all positions that do not fall on padding."""
        return math.prod(sum(len(span[0]) for span in window.spans) for window in self.windows)

    @property
    def is_pointwise(self) -> bool:
        return all(window.is_pointwise for window in self.windows)

    def transposed(self) -> Stencil:
        return Stencil(tuple(window.transposed() for window in self.windows))

    def each_tap(self) -> Iterator[list[Index]]:
        """Tap by tap, the coordinates that are read along each axis."""
        for taps in itertools.product(*[range(window.taps) for window in self.windows]):
            yield list(map(tap_index, self.windows, taps))

    def indexes(self) -> Iterator[Index]:
        """Tap by tap, the position that each output reads."""
        strides = strides_of(self.input_shape)
        return (Index.grid(*zip(axes, strides, strict=True)) for axes in self.each_tap())

    def slices(self) -> Iterator[list[tuple[slice, ...]]]:
        """Tap by tap, the outputs at which it is no padding, and the inputs that they read."""
        for spans in itertools.product(*[window.spans for window in self.windows]):
            sides = zip(*spans, strict=True)
            yield [tuple(slice(r.start, r.stop, r.step) for r in side) for side in sides]

    def table(self, outputs: Array | None = None) -> Array:
        """(outputs, taps): positions or padding, written out for these outputs, or for all."""
        outputs = positions(self.outputs) if outputs is None else outputs
        table = np.zeros((len(outputs), 1), np.int64)
        for window, along in zip(
            self.windows, np.unravel_index(outputs, self.output_shape), strict=True
        ):
            before, reads = table[:, :, None], window.reads(along)[:, None]
            table = np.where((before < 0) | (reads < 0), PAD, before * window.inputs + reads)
            table = table.reshape(len(outputs), table.shape[1] * window.taps)
        return table


def box(spans: Sequence[range], shape: Sequence[int]) -> Index:
    """The flat positions of these ranges, in an array of this shape."""
    pairs = list(zip(spans, strides_of(shape), strict=True))
    axes = [(len(span), span.step * stride) for span, stride in pairs]
    return Index.strided(*axes, start=sum(span.start * stride for span, stride in pairs))


def hull(places: Sequence[Index], shape: Sequence[int]) -> list[range]:
    """Along each axis, evenly spaced coordinates that include those of these flat positions."""
    if any(each.is_identity(math.prod(shape)) for each in places):
        return list(map(range, shape))
    found = []
    for axis in range(len(shape)):
        along = Index.spreading([n if i == axis else 1 for i, n in enumerate(shape)], shape)
        used = [each.through(along).without_repeats()[0].dense() for each in places]
        distinct = np.unique(np.concatenate(used))
        step = int(np.gcd.reduce(np.diff(distinct), initial=0)) or 1
        found.append(range(int(distinct[0]), int(distinct[-1]) + 1, step))
    return found
