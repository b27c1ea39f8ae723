"""Chooses the form in which the CPU computes a layer. Costs are in vector multiply-adds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.graph.index import positions
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import linear, take
from onnxcshap.runtime.layer_forms import (
    as_elementwise,
    as_scatter,
    is_depthwise,
    side_by_side,
)
from onnxcshap.runtime.winograd import TILE_SHAPES, Plane

_PASS = 20  # writing a vector in one kernel and reading it in the next
_GATHERED = 16  # reading a few elements from a scattered place
_ONE_VECTOR = 1.3  # a product, where each needs a load of its own
_FROM_MEMORY = 20  # a vector of weights that no cache holds
_CACHED_WEIGHTS = 2**18
_WORTH_A_CHANGE = 2**15  # a new form brings new kernels to compile


def _options(
    x: Node, layer: Layer, dtype: np.dtype[Any], lanes: int, examples: int
) -> Iterator[tuple[float, Callable[[], Node]]]:
    groups, taps, fan_in, fan_out = layer.weights.shape
    per_read = fan_in * -(-fan_out // lanes)
    streaming = _FROM_MEMORY / examples * per_read * (layer.weights.size > _CACHED_WEIGHTS)
    direct = layer.stencil.reads * per_read + taps * streaming
    yield direct - _WORTH_A_CHANGE, partial(linear, x, layer)
    if direct <= _WORTH_A_CHANGE:
        return
    if taps > 1 and fan_out < lanes:  # too few channels to fill a vector
        wide = layer.stencil.inputs * (fan_in + _PASS) * -(-taps * fan_out // lanes)
        yield wide + layer.stencil.reads * _GATHERED * fan_out / 8, partial(as_scatter, x, layer)
    narrow = groups == 1 and 2 * fan_out <= lanes
    if narrow and (wider := side_by_side(layer, lanes // fan_out)):
        cost = wider.stencil.reads * fan_in * _ONE_VECTOR
        yield cost, lambda: take(linear(x, wider), positions(layer.size))
    if plane := Plane.of(layer):
        passes = 2 * _PASS * (fan_in + fan_out) / lanes
        for tile in TILE_SHAPES:
            points, tiles = math.prod(m + 2 for m in tile), math.prod(plane.tiles(tile))
            cost = points * (tiles * (per_read + passes) + streaming) + _PASS * layer.size / lanes
            yield cost, partial(plane.convolve, x, tile, dtype)


def best_form(x: Node, layer: Layer, dtype: np.dtype[Any], lanes: int, examples: int) -> Node:
    """`examples` is how many will usually share one pass over the weights."""
    if is_depthwise(layer):
        return as_elementwise(x, layer)
    return min(_options(x, layer, dtype, lanes, examples), key=lambda option: option[0])[1]()
