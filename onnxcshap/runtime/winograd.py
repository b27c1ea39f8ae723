"""3×3 convolutions of stride 1 with fewer products, by Winograd's minimal filtering.

A tile of m outputs along an axis is Aᵀ[(G w) · (Bᵀ x)]: filter and input are evaluated at m + 2
points as polynomials, and multiplied there. In two dimensions each pair of points is one
pointwise layer, and the rest is elementwise work that fuses like any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxcshap.graph.index import PAD, Array, positions
from onnxcshap.graph.layer import Layer, Stencil
from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import linear, pack, take
from onnxcshap.runtime.layer_forms import biased, spread

# And infinity. Points of mixed size keep the rounding error near that of a plain convolution.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
TILE_SHAPES = ((2, 2), (2, 4), (4, 4))


@cache
def _transforms(m: int) -> tuple[Array, Array, Array]:
    """Aᵀ, G and Bᵀ."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[m], terms, increasing=True), np.eye(terms)[-1]])

    to_points = np.linalg.inv(evaluation(m + 2)).T
    scale = np.where(abs(to_points) < 1e-9, np.inf, abs(to_points)).min(1, keepdims=True)
    return evaluation(m).T, evaluation(3) * scale, (to_points / scale).round(10)


def _combination(factors: Array, nodes: Sequence[Node]) -> Node:
    result = ZERO
    for factor, node in zip(factors.tolist(), nodes, strict=True):
        result = result - node * -factor if factor < 0 else result + node * factor
    return result


def _transformed(down: Array, across: Array, grid: Sequence[Sequence[Node]]) -> list[list[Node]]:
    rows = [[_combination(factors, row) for factors in across] for row in grid]
    return [
        [_combination(factors, column) for column in zip(*rows, strict=True)] for factors in down
    ]


@dataclass(frozen=True)
class Plane:
    """A layer seen as a 3×3 filter that slides over `inputs`, a grid of positions and padding."""

    layer: Layer
    inputs: Array
    flipped: bool

    @classmethod
    def of(cls, layer: Layer) -> Plane | None:
        if layer.weights.shape[:2] != (1, 9):
            return None
        for flipped in (False, True):
            table: Array = layer.stencil.table[:, :: -1 if flipped else 1].reshape(-1, 3, 3)
            slides = (table[1:, :, :2] == table[:-1, :, 1:]).all((1, 2))
            width = int(np.argmin(np.append(slides, False))) + 1
            if width == 1 or len(table) % width:
                continue
            table = table.reshape(-1, width, 3, 3)
            inputs = np.empty((len(table) + 2, width + 2), np.int32)
            for i, j in np.ndindex(3, 3):
                inputs[i:, j:][: len(table), :width] = table[..., i, j]
            if (np.lib.stride_tricks.sliding_window_view(inputs, (3, 3)) == table).all():
                return cls(layer, inputs, flipped)
        return None

    def tiles(self, tile: tuple[int, int]) -> tuple[int, int]:
        down, across = (
            -(-(size - 2) // m) for size, m in zip(self.inputs.shape, tile, strict=True)
        )
        return down, across

    def _at(self, grid: Array, tile: tuple[int, int], i: int, j: int) -> Array:
        """The entry (i, j) of each tile of a grid, and padding past its edge."""
        down, across = self.tiles(tile)
        beyond = np.pad(grid, (0, 2 * max(tile)), constant_values=PAD)
        return beyond[i :: tile[0], j :: tile[1]][:down, :across]

    def convolve(self, x: Node, tile: tuple[int, int], dtype: np.dtype[np.generic]) -> Node:
        _, _, fan_in, fan_out = self.layer.weights.shape
        outputs, filters, inputs = zip(*map(_transforms, tile), strict=True)
        patch = [
            [
                take(x, spread(self._at(self.inputs, tile, i, j), fan_in, positions(fan_in)))
                for j in range(tile[1] + 2)
            ]
            for i in range(tile[0] + 2)
        ]
        at_points = _transformed(inputs[0], inputs[1], patch)
        taps = np.ascontiguousarray(self.layer.weights[0, :: -1 if self.flipped else 1], dtype)
        weights = np.kron(*filters).astype(dtype) @ taps.reshape(9, -1)
        stencil, each = Stencil.pointwise(int(np.prod(self.tiles(tile)))), iter(weights)
        products = [
            [
                linear(value, Layer(stencil, next(each).reshape(1, 1, fan_in, fan_out)))
                for value in row
            ]
            for row in at_points
        ]
        results = _transformed(outputs[0], outputs[1], products)
        grid = positions(*[size - 2 for size in self.inputs.shape])
        pieces = [
            (results[i][j], spread(places, fan_out, positions(fan_out)))
            for i, j in itertools.product(*map(range, tile))
            if (places := self._at(grid, tile, i, j)).max() >= 0
        ]
        return biased(pack(pieces, self.layer.size), self.layer)
