"""Convolutions of stride 1 with fewer products, by Winograd's minimal filtering.

A tile of m outputs along an axis is Aᵀ[(G w) · (Bᵀ x)]: a filter of k taps and its input are
evaluated at m + k − 1 points as polynomials, and multiplied there. That is done along one axis or
two. Each point is one group of a layer, and the rest is elementwise work that fuses like any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.layer import Layer, Stencil
from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import linear, pack, take
from onnxcshap.plumbing.arrays import Array
from onnxcshap.runtime.forms.basic import biased, spread
from onnxcshap.runtime.forms.sliding import Sliding, slidings

# Interpolation points, besides infinity. Opposite ones share arithmetic, and these round least.
_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 0.5, -0.5, 1, -1, 2, -2)}
# Points down and across. More along both axes would round several times as badly.
_POINT_GRIDS = ((1, 4), (1, 6), (1, 8), (4, 4), (4, 6), (6, 6))


class _Transforms(NamedTuple):
    """Aᵀ and Bᵀ are lists of sparse factors, in the order that they apply."""

    output: list[Array]
    filter: Array
    input: list[Array]


@cache
def _transforms(points: int, taps: int) -> _Transforms:
    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[points], terms, increasing=True), np.eye(terms)[-1]])

    butterflies = np.eye(points)  # the sum and the difference at each pair of opposite points
    for i in range(1, points - 2, 2):
        butterflies[i : i + 2, i : i + 2] = [[1, 1], [1, -1]]
    halves, to_points = np.linalg.inv(butterflies), np.linalg.inv(evaluation(points)).T
    # A factor of 1 at the end of each row saves a product.
    scale = np.array([[row[abs(row) > 1e-9][-1]] for row in to_points])
    return _Transforms(
        [butterflies, (evaluation(points + 1 - taps).T @ halves).round(12)],
        evaluation(taps) * scale,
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
class Winograd:
    layer: Layer
    sliding: Sliding
    grid: tuple[int, int]  # of points

    @property
    def points(self) -> int:
        return math.prod(self.grid)

    @property
    def tile(self) -> tuple[int, int]:
        return self.grid[0] + 1 - self.sliding.window[0], self.grid[1] + 1 - self.sliding.window[1]

    @property
    def _tiles(self) -> tuple[int, int]:
        """In a plane, down and across."""
        (height, width), (down, across) = self.sliding.shape, self.tile
        return -(-height // down), -(-width // across)

    @cached_property
    def stencil(self) -> Stencil:
        """Of the layer at the points, whose positions are tiles."""
        tiles, sliding = math.prod(self._tiles), self.sliding
        table = spread(sliding.sources, tiles, positions(tiles)).swapaxes(1, 2)
        return Stencil.of(table.reshape(-1, table.shape[-1]), len(sliding.planes) * tiles)

    @property
    def extra_weights(self) -> int:
        weights, taps = self.layer.weights.size, self.layer.stencil.taps
        return weights // taps * self.points * self.stencil.taps - weights

    def _at(self, planes: Array, i: int, j: int, channels: int) -> Index:
        """The channels at entry (i, j) of each tile of these planes, and padding past the edge."""
        (down, across), room = self._tiles, [(0, 0), *[(0, m) for m in self.tile]]
        beyond = np.pad(planes, room, constant_values=PAD)
        entries = beyond[:, i :: self.tile[0], j :: self.tile[1]][:, :down, :across]
        return Index.of_runs(entries * channels, channels)

    def _at_point(self, point: int, tiles: int, channels: int) -> Index:
        return Index.of_runs((positions(tiles) * self.points + point) * channels, channels)

    def _weights(self, filters: Array) -> Array:
        groups, _, fan_in, fan_out = self.layer.weights.shape
        taps = self.layer.weights[:, :: -1 if self.sliding.flipped else 1]
        taps = np.moveaxis(taps.reshape(groups, self.stencil.taps, -1, fan_in, fan_out), 2, 0)
        weights = filters @ np.ascontiguousarray(taps, filters.dtype).reshape(len(taps), -1)
        return np.reshape(weights, (self.points * groups, -1, fan_in, fan_out))

    def convolve(self, x: Node, dtype: np.dtype[np.generic]) -> Node:
        fan_in, fan_out = (len(self.layer.weights) * n for n in self.layer.weights.shape[2:])
        sliding, stencil, (height, width) = self.sliding, self.stencil, self.grid
        down, across = map(_transforms, self.grid, sliding.window)
        patches = (
            [take(x, self._at(sliding.planes, i, j, fan_in)) for j in range(width)]
            for i in range(height)
        )
        values = enumerate(_transformed(down.input, across.input, patches))
        packed = pack(
            [(value, self._at_point(n, stencil.inputs, fan_in)) for n, value in values],
            stencil.inputs * self.points * fan_in,
        )
        filters = np.kron(down.filter, across.filter).astype(dtype)
        products = linear(packed, Layer(stencil, self._weights(filters)))
        rows = (
            [take(products, self._at_point(n, stencil.outputs, fan_out)) for n in row]
            for row in positions(height, width).tolist()
        )
        results = _transformed(down.output, across.output, rows)
        outputs = positions(len(sliding.sources), *sliding.shape)
        pieces = [
            (result, self._at(outputs, i, j, fan_out))
            for result, (i, j) in zip(results, np.ndindex(self.tile), strict=True)
            if i < sliding.shape[0] and j < sliding.shape[1]
        ]
        return biased(pack(pieces, self.layer.size), self.layer)


def winograd_forms(layer: Layer) -> Iterator[Winograd]:
    for sliding in slidings(layer.stencil):
        for grid in _POINT_GRIDS:
            if all(n > k > 1 or n == k == 1 for n, k in zip(grid, sliding.window, strict=True)):
                yield Winograd(layer, sliding, grid)
