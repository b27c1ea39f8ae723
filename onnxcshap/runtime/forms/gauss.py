"""A complex layer as three real products and not four, by Gauss's trick.

With weights A + iB, the products are a·A, b·B and (a + b)(A + B) for an input a + ib. Whitening,
once folded into the weights, also mixes the parts of each output; in the transpose, of each input.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.graph.index import Index
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import pack, take
from onnxcshap.plumbing.arrays import Array
from onnxcshap.runtime.forms.basic import at_each_position

_ROUNDINGS = 8  # that folding and the test itself leave in a weight
_UNEVEN = 16  # past this, the larger part's rounding errors would swamp the smaller part
_WEIGHTS_AT_A_TIME = 2**16


def _turns(weights: Array, dtype: np.dtype[Any]) -> Array | None:
    """For (taps, inputs, outputs) with the real parts first: the complex number for each pair of
    outputs that turns the first's weights into the second's, if there is one."""
    taps, inputs, outputs = weights.shape
    by_output = weights.transpose(2, 1, 0)
    first, second = (half.reshape(outputs // 2, 2, -1, taps) for half in np.split(by_output, 2))
    limit, turns = _ROUNDINGS * np.finfo(dtype).eps, []
    step = max(1, _WEIGHTS_AT_A_TIME // (taps * inputs))
    for start in range(0, len(first), step):
        (p, q), (r, s) = (
            half[start : start + step].reshape(-1, 2, taps * inputs // 2).swapaxes(0, 1)
            for half in (first, second)
        )
        sizes = np.stack([abs(p).max(1), abs(q).max(1)])
        if (sizes.max(0) > _UNEVEN * sizes.min(0)).any():
            return None
        power = p * p + q * q
        largest = np.arange(len(power)), power.argmax(1)
        pl, ql, rl, sl = (part[largest].astype(np.float64) for part in (p, q, r, s))
        norm = np.where(power[largest] > 0, pl * pl + ql * ql, 1)
        turn = np.stack([rl * pl + sl * ql, sl * pl - rl * ql]) / norm
        real, imaginary = turn.astype(dtype)[..., None]
        size = np.maximum(abs(r), abs(s))
        errors = real * p - imaginary * q - r, real * q + imaginary * p - s
        if not all((abs(error) <= limit * size).all() for error in errors):
            return None
        turns.append(turn)
    return np.concatenate(turns, 1)


def _parts(outputs: int, parts: int, channels: int) -> list[Index]:
    first = Index.strided((outputs, parts * channels), (channels, 1))
    return [first.shifted(part * channels) for part in range(parts)]


def three_groups(layer: Layer) -> Layer | None:
    """A layer of the shape that Gauss's form would have, with no weights, if it can have one."""
    groups, taps, fan_in, fan_out = layer.weights.shape
    if groups > 1 or fan_in % 2 or fan_out % 2:
        return None
    return Layer(layer.stencil, np.broadcast_to(0.0, (3, taps, fan_in // 2, fan_out // 2)))


@dataclass(frozen=True)
class Gauss:
    layer: Layer
    dtype: np.dtype[Any]
    turns: Array  # (2, channels)
    mixes_inputs: bool

    @classmethod
    def of(cls, layer: Layer, dtype: np.dtype[Any]) -> Gauss | None:
        """None unless the weights are those of a complex layer, to within rounding in `dtype`."""
        for mixes_inputs in (False, True):
            weights = layer.weights[0].swapaxes(1, 2) if mixes_inputs else layer.weights[0]
            with np.errstate(all="ignore"):
                if (turns := _turns(weights, dtype)) is not None:
                    return cls(layer, dtype, turns, mixes_inputs)
        return None

    def _products(self) -> Layer:
        (real, turned), (from_imaginary, _) = (
            np.split(half, 2, axis=2) for half in np.split(self.layer.weights[0], 2, axis=1)
        )
        three = np.empty_like(self.layer.weights, self.dtype, shape=(3, *real.shape))
        three[0], three[1] = real, turned if self.mixes_inputs else -from_imaginary
        np.add(three[0], three[1], three[2])
        return Layer(self.layer.stencil, three)

    def apply(self, x: Node, multiply: Callable[[Node, Layer], Node]) -> Node:
        _, _, fan_in, fan_out = self.layer.weights.shape
        inputs, outputs = self.layer.stencil.inputs, self.layer.stencil.outputs
        along, across = (
            at_each_position(part, inputs if self.mixes_inputs else outputs) for part in self.turns
        )
        a, b = (take(x, part) for part in _parts(inputs, 2, fan_in // 2))
        if self.mixes_inputs:
            a, b = a + along * b, across * b
        pieces = zip((a, b, a + b), _parts(inputs, 3, fan_in // 2), strict=True)
        products = multiply(pack(list(pieces), inputs * 3 * fan_in // 2), self._products())
        first, second, third = (take(products, part) for part in _parts(outputs, 3, fan_out // 2))
        real, imaginary = first - second, third - first - second
        if not self.mixes_inputs:
            imaginary = along * real + across * imaginary
        parts = [real, imaginary]
        if self.layer.bias is not None:
            halves = np.split(self.layer.bias.ravel(), 2)
            parts = [
                p + at_each_position(half, outputs) for p, half in zip(parts, halves, strict=True)
            ]
        return pack(
            list(zip(parts, _parts(outputs, 2, fan_out // 2), strict=True)), self.layer.size
        )
