"""Convolutions and dense layers, as one primitive."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.plumbing.arrays import Array

_PATCH_NUMBERS = 2**17  # gathered at a time, so that they stay in cache
_FEWEST_PATCHES = 256  # that share one pass over the weights

# Many layers have the same stencil, and on large images it outweighs their weights.
_stencils: WeakValueDictionary[int, Stencil] = WeakValueDictionary()


@dataclass(frozen=True)
class Stencil:
    """Which input position each tap of each output position reads."""

    index: Index
    taps: int
    inputs: int

    @classmethod
    def of(cls, table: Array, inputs: int) -> Stencil:
        """From a table of shape (outputs, taps). No tap may read one position twice."""
        new = cls(Index(table.T), table.shape[1], inputs)
        shared = _stencils.setdefault(hash(new), new)
        return shared if shared == new else new

    @classmethod
    def pointwise(cls, count: int) -> Stencil:
        return cls.of(positions(count, 1), count)

    @property
    def outputs(self) -> int:
        return self.index.size // self.taps

    @property
    def table(self) -> Array:
        return self.index.dense().reshape(self.taps, -1).T

    @property
    def reads(self) -> int:
        """The taps of all positions that do not fall on padding."""
        return int(np.count_nonzero(self.index.starts >= 0)) * self.index.run

    def transposed(self) -> Stencil:
        # The extra row takes the padding's writes.
        table = np.full((self.inputs + 1, self.taps), PAD, np.int32)
        table[self.table, positions(self.taps)] = positions(self.outputs, 1)
        return Stencil.of(table[:-1], self.outputs)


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
        groups, taps, fan_in, fan_out = self.weights.shape
        sources = np.ascontiguousarray(x.reshape(-1, groups, fan_in).swapaxes(0, 1))
        weights = np.ascontiguousarray(self.weights, x.dtype).reshape(groups, -1, fan_out)
        table, outputs = self.stencil.table, self.stencil.outputs
        count = sources.shape[1] // self.stencil.inputs * outputs
        y = np.empty((count, groups, fan_out), x.dtype)
        block = max(_PATCH_NUMBERS // (groups * taps * fan_in), _FEWEST_PATCHES)
        for start in range(0, count, block):
            examples, places = np.divmod(np.arange(start, min(start + block, count)), outputs)
            reads = table[places]
            patches = sources.take(reads + self.stencil.inputs * examples[:, None], 1, mode="wrap")
            patches[:, reads < 0] = 0
            products = patches.reshape(groups, len(reads), -1) @ weights
            y[start : start + block] = products.swapaxes(0, 1)
        return (y if self.bias is None else y + self.bias).reshape(-1, self.size)
