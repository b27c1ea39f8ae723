"""3×3 convolutions of stride 1 with fewer products, by Winograd's minimal filtering.

A tile of m outputs along an axis is Aᵀ[(G w) · (Bᵀ x)]: filter and input are evaluated at m + 2
points as polynomials, and multiplied there. In two dimensions each pair of points is one
group of a pointwise layer, and the rest is elementwise work that fuses like any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from onnxcshap.graph.index import PAD, Array, positions
from onnxcshap.graph.layer import Layer, Stencil
from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import linear, pack, take
from onnxcshap.runtime.layer_forms import biased, spread

# And infinity. Opposite points share half their arithmetic, and these keep rounding errors least.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
TILE_SHAPES = ((2, 2), (2, 4), (4, 4))


class _Transforms(NamedTuple):
    """Aᵀ and Bᵀ are lists of sparse factors, in the order that they apply."""

    output: list[Array]
    filter: Array
    input: list[Array]


@cache
def _transforms(m: int) -> _Transforms:
    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[m], terms, increasing=True), np.eye(terms)[-1]])

    butterflies = np.eye(m + 2)  # the sum and the difference at each pair of opposite points
    for i in range(1, m, 2):
        butterflies[i : i + 2, i : i + 2] = [[1, 1], [1, -1]]
    halves, to_points = np.linalg.inv(butterflies), np.linalg.inv(evaluation(m + 2)).T
    # A factor of 1 at the end of each row saves a product.
    scale = np.array([[row[abs(row) > 1e-9][-1]] for row in to_points])
    return _Transforms(
        [butterflies, (evaluation(m).T @ halves).round(12)],
        evaluation(3) * scale,
        [(halves @ (to_points / scale)).round(12), butterflies],
    )


def _combination(factors: Array, nodes: Sequence[Node]) -> Node:
    terms = sorted(zip(factors.tolist(), nodes, strict=True), key=lambda term: term[0] != 1)
    result = ZERO
    for factor, node in terms:
        result = result - node if factor == -1 else result + node * factor
    return result


def _along(matrices: Sequence[Array], nodes: Sequence[Node]) -> Sequence[Node]:
    for matrix in matrices:
        nodes = [_combination(factors, nodes) for factors in matrix]
    return nodes


def _transformed(
    down: Sequence[Array], across: Sequence[Array], rows: Iterable[Sequence[Node]]
) -> list[Node]:
    """The transformed grid, row after row."""
    columns = [_along(down, c) for c in zip(*[_along(across, row) for row in rows], strict=True)]
    return [node for row in zip(*columns, strict=True) for node in row]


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
        down, across = map(_transforms, tile)
        height, width, tiles = tile[0] + 2, tile[1] + 2, math.prod(self.tiles(tile))
        points = height * width

        def patch(i: int, j: int) -> Node:
            return take(x, spread(self._at(self.inputs, tile, i, j), fan_in, positions(fan_in)))

        def at_point(point: int, channels: int) -> Array:
            return spread(positions(tiles) * points + point, channels, positions(channels))

        patches = ([patch(i, j) for j in range(width)] for i in range(height))
        values = _transformed(down.input, across.input, patches)
        packed = pack(
            [(value, at_point(point, fan_in)) for point, value in enumerate(values)],
            tiles * points * fan_in,
        )
        taps = np.ascontiguousarray(self.layer.weights[0, :: -1 if self.flipped else 1], dtype)
        weights = np.kron(down.filter, across.filter).astype(dtype) @ taps.reshape(9, -1)
        layer = Layer(Stencil.pointwise(tiles), weights.reshape(points, 1, fan_in, fan_out))
        products = linear(packed, layer)
        rows = (
            [take(products, at_point(i * width + j, fan_out)) for j in range(width)]
            for i in range(height)
        )
        results = _transformed(down.output, across.output, rows)
        grid = positions(*[size - 2 for size in self.inputs.shape])
        pieces = [
            (result, spread(places, fan_out, positions(fan_out)))
            for result, (i, j) in zip(results, np.ndindex(tile), strict=True)
            if (places := self._at(grid, tile, i, j)).max() >= 0
        ]
        return biased(pack(pieces, self.layer.size), self.layer)
