"""Chooses the form in which the CPU computes a layer. Costs are in vector multiply-adds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from onnxcshap.graph.index import positions
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import linear, take
from onnxcshap.runtime.cpu.layers import best_block
from onnxcshap.runtime.device import Workload
from onnxcshap.runtime.layer_forms import (
    as_elementwise,
    as_scatter,
    is_depthwise,
    side_by_side,
)
from onnxcshap.runtime.winograd import winograd_forms

_PASS = 20  # writing a vector in one kernel and reading it in the next
_GATHERED = 16  # reading a few elements from a scattered place
_ONE_VECTOR = 1.3  # a product, where each needs a load of its own
_FROM_MEMORY = 20  # a vector of weights that no cache holds
_CACHED = 2**18  # numbers that stay in a core's own cache
_IN_CACHE = 0.4  # of a pass, where the values stay in the cache
_SEVERAL = 4
_WORTH_A_CHANGE = 2**15  # a new form brings new kernels to compile


class _Option(NamedTuple):
    cost: float
    build: Callable[[], Node]
    extra_bytes: int = 0


def _options(
    x: Node, layer: Layer, workload: Workload, lanes: int, registers: int
) -> Iterator[_Option]:
    groups, taps, fan_in, fan_out = layer.weights.shape
    per_read = fan_in * -(-fan_out // lanes)
    uncached = layer.weights.size > _CACHED
    streaming = _FROM_MEMORY / workload.examples * per_read * uncached
    direct = best_block(layer, lanes, registers)[0] + taps * streaming
    yield _Option(direct - _WORTH_A_CHANGE, partial(linear, x, layer))
    if direct <= _WORTH_A_CHANGE:
        return
    if taps > 1 and fan_out < lanes:  # too few channels to fill a vector
        wide = layer.stencil.inputs * (fan_in + _PASS) * -(-taps * fan_out // lanes)
        far = layer.stencil.inputs * taps * fan_out > _CACHED
        gathering = layer.stencil.reads * _GATHERED * fan_out / 8 * (4 if far else 1)
        yield _Option(wide + gathering, partial(as_scatter, x, layer))
    if workload.spare_bytes is None:
        return
    narrow = groups == 1 and 2 * fan_out <= lanes
    if narrow and (wider := side_by_side(layer, lanes // fan_out)):
        cost = wider.stencil.reads * fan_in * _ONE_VECTOR
        yield _Option(cost, lambda: take(linear(x, wider), positions(layer.size)))
    small = layer.stencil.outputs * (fan_in + fan_out) <= _CACHED / 8
    # A small layer gains too little to pay for rounding errors that few references leave in.
    if fan_out < lanes or (small and workload.examples < _SEVERAL):
        return
    for form in winograd_forms(layer):
        stencil, extra = form.stencil, form.extra_weights * workload.dtype.itemsize
        moved = stencil.inputs * fan_in + stencil.outputs * fan_out
        passes = (_IN_CACHE if small else 1) * _PASS * moved / lanes
        cost = form.points * (stencil.reads * per_read + passes + stencil.taps * streaming)
        cost += _PASS * layer.size / lanes
        if extra <= workload.spare_bytes // 4:  # which leaves some for the other layers
            build = partial(form.convolve, x, workload.dtype)
            yield _Option(cost, build, extra)


def best_form(x: Node, layer: Layer, workload: Workload, lanes: int, registers: int) -> Node:
    if is_depthwise(layer):
        return as_elementwise(x, layer)
    best = min(_options(x, layer, workload, lanes, registers), key=lambda option: option.cost)
    if workload.spare_bytes:
        workload.spare_bytes -= best.extra_bytes
    return best.build()
