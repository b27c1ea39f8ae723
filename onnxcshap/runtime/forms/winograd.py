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

from onnxcshap.graph.index import Index, positions, strides_of
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import linear, pack, take
from onnxcshap.graph.stencil import Stencil, Window, tap_index
from onnxcshap.plumbing.arrays import Array
from onnxcshap.runtime.forms.basic import biased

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
    """Along the layer's last two axes. One with a single point keeps its own window."""

    layer: Layer
    grid: tuple[int, int]  # of points

    @property
    def points(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def _axes(self) -> list[tuple[Window, int, int]]:
        """For each axis: its window, its points, and the outputs of a tile."""
        windows = self.layer.stencil.windows
        grid = [*[1] * len(windows), *self.grid][-len(windows) :]
        return [(w, n, n + 1 - w.taps if n > 1 else 1) for w, n in zip(windows, grid, strict=True)]

    @cached_property
    def stencil(self) -> Stencil:
        """Of the layer at the points, whose positions are tiles."""
        tiles = [(w, n, -(-w.outputs // tile)) for w, n, tile in self._axes]
        return Stencil(tuple(Window(count, count) if n > 1 else w for w, n, count in tiles))

    @property
    def extra_weights(self) -> int:
        weights, taps = self.layer.weights.size, self.layer.stencil.taps
        return weights // taps * self.points * self.stencil.taps - weights

    def _at(self, entry: tuple[int, int], channels: int, is_input: bool) -> Index:
        """The channels at this entry of each tile, and padding past the edge."""
        axes, stencil = [], self.layer.stencil
        entries = [*[0] * len(self._axes), *entry][-len(self._axes) :]
        for (window, points, tile), at in zip(self._axes, entries, strict=True):
            size, first = (window.inputs, min(window.offsets)) if is_input else (window.outputs, 0)
            tiled = Window(size, -(-window.outputs // tile), (first + at,), tile)
            axes.append(tap_index(tiled, 0) if points > 1 else Index.counting(size))
        strides = strides_of(stencil.input_shape if is_input else stencil.output_shape)
        return Index.grid(*zip(axes, strides, strict=True)).widened(channels)

    def _at_point(self, point: int, tiles: int, channels: int) -> Index:
        return Index.strided((tiles, self.points * channels), (channels, 1), start=point * channels)

    def _weights(self, filters: Array) -> Array:
        groups, _, fan_in, fan_out = self.layer.weights.shape
        taps = self.layer.weights.reshape(groups, self.stencil.taps, -1, fan_in, fan_out)
        taps = np.ascontiguousarray(np.moveaxis(taps, 2, 0), filters.dtype)
        weights = filters @ taps.reshape(len(taps), -1)
        return np.reshape(weights, (self.points * groups, -1, fan_in, fan_out))

    def convolve(self, x: Node, dtype: np.dtype[np.generic]) -> Node:
        fan_in, fan_out = (len(self.layer.weights) * n for n in self.layer.weights.shape[2:])
        stencil, (height, width) = self.stencil, self.grid
        last = [(Window(1, 1), 1, 1), *self._axes][-2:]
        down, across = (_transforms(n, window.taps if n > 1 else 1) for window, n, _ in last)
        patches = (
            [take(x, self._at((i, j), fan_in, is_input=True)) for j in range(width)]
            for i in range(height)
        )
        values = enumerate(_transformed(down.input, across.input, patches))
        packed = pack(
            [(value, self._at_point(n, stencil.inputs, fan_in)) for n, value in values],
            stencil.inputs * self.points * fan_in,
        )
        filters = [
            transforms.filter[:, np.subtract(window.offsets, min(window.offsets)) if n > 1 else [0]]
            for transforms, (window, n, _) in zip((down, across), last, strict=True)
        ]
        products = linear(packed, Layer(stencil, self._weights(np.kron(*filters).astype(dtype))))
        rows = (
            [take(products, self._at_point(n, stencil.outputs, fan_out)) for n in row]
            for row in positions(height, width).tolist()
        )
        results = _transformed(down.output, across.output, rows)
        pieces = [
            (result, self._at((i, j), fan_out, is_input=False))
            for result, (i, j) in zip(results, np.ndindex(last[0][2], last[1][2]), strict=True)
        ]
        return biased(pack(pieces, self.layer.size), self.layer)


def _slides(window: Window, points: int) -> bool:
    """Whether it moves one position at a time, over adjacent taps that so many points can hold."""
    is_dense = max(window.offsets) - min(window.offsets) + 1 == window.taps
    return is_dense and window.stride == window.spacing == 1 and points > window.taps > 1


def winograd_forms(layer: Layer) -> Iterator[Winograd]:
    last = [Window(1, 1), *layer.stencil.windows][-2:]
    for grid in _POINT_GRIDS:
        if all(n == 1 or _slides(window, n) for window, n in zip(last, grid, strict=True)):
            yield Winograd(layer, grid)
