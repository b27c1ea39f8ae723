"""Convolutions and dense layers, as one primitive."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from onnxcshap.graph.index import PAD, Array, Index, positions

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
        known = _stencils.setdefault(hash(new), new)
        return known if known == new else new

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
        groups, _, fan_in, fan_out = self.weights.shape
        x = x.reshape(-1, self.stencil.inputs, groups, fan_in).transpose(2, 0, 1, 3)
        x = np.concatenate([x, np.zeros_like(x[:, :, :1])], axis=2)
        y = np.zeros((groups, x.shape[1] * self.stencil.outputs, fan_out), x.dtype)
        for tap, reads in enumerate(self.stencil.table.T):
            rows = x.take(reads, axis=2, mode="wrap").reshape(groups, -1, fan_in)
            y += rows @ np.array(self.weights[:, tap], x.dtype)
        y = np.moveaxis(y, 0, 1)
        return np.asarray(y if self.bias is None else y + self.bias).reshape(-1, self.size)
