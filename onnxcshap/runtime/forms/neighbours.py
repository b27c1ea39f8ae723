"""A layer of few channels, with neighbouring outputs side by side as one position of more."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxcshap.graph.digits import Digit
from onnxcshap.graph.index import Index, strides_of
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import take
from onnxcshap.graph.stencil import Stencil, Window
from onnxcshap.plumbing.arrays import Array


def _joined(window: Window, count: int) -> tuple[Window, Array]:
    """The window of `count` outputs at a time, and (its taps, count): each one's old tap, or −1."""
    common = math.gcd(window.stride * count, window.spacing)
    offsets = np.add.outer(window.offsets, np.arange(count) * window.stride)
    taps, neighbours = np.nonzero(offsets % common == 0)
    new, new_tap = np.unique(offsets[taps, neighbours] // common, return_inverse=True)
    ways = np.full((max(len(new), 1), count), -1)
    ways[new_tap, neighbours] = taps
    steps = window.stride * count // common, window.spacing // common
    outputs = -(-window.outputs // count)
    return Window(window.inputs, outputs, tuple(new.tolist()) or (0,), *steps), ways


@dataclass(frozen=True)
class SideBySide:
    original: Layer
    counts: Sequence[int]  # of the neighbours along each axis

    @cached_property
    def _windows(self) -> list[tuple[Window, Array]]:
        return list(map(_joined, self.original.stencil.windows, self.counts))

    @cached_property
    def outline(self) -> Layer:
        """The joined layer without its weights. Its last positions may have unused channels."""
        groups, _, fan_in, fan_out = self.original.weights.shape
        stencil = Stencil(tuple(window for window, _ in self._windows))
        shape = groups, stencil.taps, fan_in, math.prod(self.counts) * fan_out
        return Layer(stencil, np.broadcast_to(np.float32(0), shape))

    @cached_property
    def layer(self) -> Layer:
        taps, old = np.zeros((1, 1), np.int64), self.original
        for window, (_, ways) in zip(old.stencil.windows, self._windows, strict=True):
            outer, inner = taps[:, None, :, None], ways[None, :, None, :]
            taps = np.where((outer < 0) | (inner < 0), -1, outer * window.taps + inner)
            taps = taps.reshape(len(taps) * len(ways), -1)
        weights = np.where(taps[..., None, None] < 0, 0, old.weights[:, taps]).swapaxes(2, 3)
        bias = None if old.bias is None else np.tile(old.bias, taps.shape[1])
        return Layer(self.outline.stencil, weights.reshape(self.outline.weights.shape), bias)

    def result(self, wider: Node) -> Node:
        groups, _, _, fan_out = self.original.weights.shape
        width, axes = math.prod(self.counts) * fan_out, list[Digit | Array]()
        strides = strides_of(self.outline.stencil.output_shape), strides_of(self.counts)
        for size, count, far, near in zip(
            self.original.stencil.output_shape, self.counts, *strides, strict=True
        ):
            whole = Index.strided(
                (-(-size // count), far * groups * width), (count, near * fan_out)
            )
            axes += Index.counting(size).through(whole).digits
        return take(wider, Index.of(0, [*axes, Digit(groups, width), Digit(fan_out, 1)]))


def in_rows(layer: Layer, count: int) -> SideBySide:
    """Along the last axis that has that many outputs, or else the longest."""
    shape = layer.stencil.output_shape
    axis = max(range(len(shape)), key=lambda i: (min(shape[i], count), i))
    return SideBySide(layer, [count if i == axis else 1 for i in range(len(shape))])


def in_phases(layer: Layer) -> SideBySide | None:
    """A stride's worth of outputs at a time, which makes a transposed convolution a plain one."""
    counts = [window.spacing for window in layer.stencil.windows]
    return SideBySide(layer, counts) if max(counts) > 1 else None
