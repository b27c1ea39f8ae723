"""Convolutions and dense layers, as one primitive."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxcshap.graph.stencil import Stencil
from onnxcshap.plumbing.arrays import Array

_DEPTH = 64  # taps are multiplied together until a product has about so many terms


@dataclass(frozen=True, eq=False)
class Layer:
    """y[p, g, n] = bias[g, n] + Σ x[stencil[p, t], g, k] · weights[g, t, k, n], channels last."""

    stencil: Stencil
    weights: Array
    bias: Array | None = None

    def __repr__(self) -> str:
        groups, taps, fan_in, fan_out = self.weights.shape
        return f"{groups} × {fan_in}→{fan_out} channels, {taps} taps"

    @property
    def size(self) -> int:
        return int(self.stencil.outputs * self.weights.shape[0] * self.weights.shape[3])

    @property
    def products(self) -> int:
        return self.stencil.outputs * self.weights.size

    @cached_property
    def unbiased(self) -> Layer:
        return Layer(self.stencil, self.weights)

    @cached_property
    def by_sign(self) -> tuple[Layer, Layer]:
        """The positive weights alone, and the negative ones."""
        up, down = (clip(self.weights, 0) for clip in (np.maximum, np.minimum))
        return Layer(self.stencil, up), Layer(self.stencil, down)

    @cached_property
    def transposed(self) -> Layer:
        return Layer(self.stencil.transposed(), self.weights.swapaxes(2, 3))

    def __call__(self, x: Array) -> Array:
        (groups, taps, fan_in, fan_out), stencil = self.weights.shape, self.stencil
        sources = np.moveaxis(x.reshape(-1, *stencil.input_shape, groups, fan_in), -2, 0)
        y = np.zeros((*sources.shape[:2], *stencil.output_shape, fan_out), x.dtype)
        slices = [[(slice(None),) * 2 + side for side in tap] for tap in stencil.slices()]
        is_spaced = any(window.spacing > 1 for window in stencil.windows)
        together = 1 if is_spaced else max(1, min(_DEPTH // fan_in, taps))
        for first in range(0, taps, together):
            some, region = slices[first : first + together], y
            if together == 1:
                region, patches = y[some[0][0]], sources[some[0][1]]
            else:
                patches = np.zeros((*y.shape[:-1], len(some), fan_in), x.dtype)
                for tap, (outputs, inputs) in enumerate(some):
                    patches[..., tap, :][outputs] = sources[inputs]
            weights = self.weights[:, first : first + together].reshape(groups, -1, fan_out)
            rows = patches.reshape(groups, -1, weights.shape[1])
            region += (rows @ weights.astype(x.dtype, copy=False)).reshape(region.shape)
        y = np.moveaxis(y, 0, -2)
        return (y if self.bias is None else y + self.bias).reshape(-1, self.size)
