"""Chooses the form in which the CPU computes a layer. Costs are in vector multiply-adds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import linear
from onnxcshap.runtime.cpu.layers import best_block
from onnxcshap.runtime.cpu.processor import Registers
from onnxcshap.runtime.device import Workload
from onnxcshap.runtime.forms.basic import (
    as_elementwise,
    as_scatter,
    is_depthwise,
)
from onnxcshap.runtime.forms.gauss import Gauss, three_groups
from onnxcshap.runtime.forms.neighbours import in_phases, in_rows
from onnxcshap.runtime.forms.winograd import winograd_forms

_PASS = 20  # writing a vector in one kernel and reading it in the next
_GATHERED = 16  # reading a few elements from a scattered place
_ONE_VECTOR = 1.3  # a product, where each needs a load of its own
_FROM_MEMORY = 20  # a vector of weights that no cache holds
_CACHED = 2**18  # numbers that stay in a core's own cache
_IN_CACHE = 0.4  # of a pass, where the values stay in the cache
_SEVERAL = 4
_MIX = 8  # the extra work of Gauss's form, for a vector of inputs or outputs
_FEWEST_VECTORS = 8  # of each of its groups; narrower ones are read too slowly
_WORTH_A_CHANGE = 2**15  # a new form brings new kernels to compile


class _Option(NamedTuple):
    cost: float  # for one group
    build: Callable[[Node], Node]
    extra_bytes: int = 0


@dataclass(frozen=True)
class _Chooser:
    workload: Workload
    registers: Registers

    @property
    def lanes(self) -> int:
        return self.registers.lanes

    def _options(self, layer: Layer) -> Iterator[_Option]:
        workload, lanes = self.workload, self.lanes
        groups, taps, fan_in, fan_out = layer.weights.shape
        per_read = fan_in * -(-fan_out // lanes)
        streaming = _FROM_MEMORY / workload.examples * per_read * (layer.weights.size > _CACHED)
        direct = best_block(layer, self.registers)[0] + taps * streaming
        yield _Option(direct, partial(linear, layer=layer))
        if direct * groups <= _WORTH_A_CHANGE:
            return
        if taps > 1 and fan_out < lanes:  # too few channels to fill a vector
            wide = layer.stencil.inputs * (fan_in + _PASS) * -(-taps * fan_out // lanes)
            far = layer.stencil.inputs * taps * fan_out > _CACHED
            gathering = layer.stencil.reads * _GATHERED * fan_out / 8 * (4 if far else 1)
            yield _Option(wide + gathering, partial(as_scatter, layer=layer))
        yield from self._widened(layer)
        if workload.spare_bytes is None:
            return
        # A small layer gains too little to pay for rounding errors that few references leave in.
        if fan_out < lanes or (_is_small(layer) and workload.examples < _SEVERAL):
            return
        for form in winograd_forms(layer):
            stencil, extra = form.stencil, form.extra_weights * workload.dtype.itemsize
            moved = stencil.inputs * fan_in + stencil.outputs * fan_out
            passes = (_IN_CACHE if _is_small(layer) else 1) * _PASS * moved / lanes
            cost = form.points * (stencil.reads * per_read + passes + stencil.taps * streaming)
            cost += _PASS * layer.size / groups / lanes
            if extra <= workload.spare_bytes // 4:  # which leaves some for the other layers
                yield _Option(cost, partial(form.convolve, dtype=workload.dtype), extra)

    def _widened(self, layer: Layer) -> Iterator[_Option]:
        groups, _, fan_in, fan_out = layer.weights.shape
        if groups == 1 and 2 * fan_out <= self.lanes and self.workload.spare_bytes is not None:
            rows = in_rows(layer, self.lanes // fan_out)
            cost = rows.outline.stencil.reads * fan_in * _ONE_VECTOR
            yield _Option(cost, lambda x: rows.result(linear(x, rows.layer)))
        if fan_out <= self.lanes and (phases := in_phases(layer)):
            inner = self._best(phases.outline)
            yield inner._replace(build=lambda x: phases.result(self._best(phases.layer).build(x)))

    def _best(self, layer: Layer) -> _Option:
        direct, *others = self._options(layer)
        best = min(others, key=lambda option: option.cost, default=direct)
        return best if (direct.cost - best.cost) * len(layer.weights) > _WORTH_A_CHANGE else direct

    def plainly(self, x: Node, layer: Layer) -> Node:
        best = self._best(layer)
        if self.workload.spare_bytes:
            self.workload.spare_bytes -= best.extra_bytes
        return best.build(x)

    def three_products_pay(self, layer: Layer) -> bool:
        """In the forward pass they are kept for weights that outgrow the cache."""
        three, forwards = three_groups(layer), self.workload.spare_bytes is None
        if not three or three.weights.shape[3] < _FEWEST_VECTORS * self.lanes:
            return False
        if forwards and layer.weights.size <= _CACHED:
            return False
        mixing = _MIX * (layer.stencil.inputs * layer.weights.shape[2] + layer.size) / self.lanes
        return bool(3 * self._best(three).cost + mixing < self._best(layer).cost)


def _is_small(layer: Layer) -> bool:
    groups, _, fan_in, fan_out = layer.weights.shape
    return bool(layer.stencil.outputs * groups * (fan_in + fan_out) <= _CACHED / 5)


def best_form(x: Node, layer: Layer, workload: Workload, registers: Registers) -> Node:
    if is_depthwise(layer):
        return as_elementwise(x, layer)
    chooser = _Chooser(workload, registers)
    if chooser.three_products_pay(layer) and (gauss := Gauss.of(layer, workload.dtype)):
        return gauss.apply(x, chooser.plainly)
    return chooser.plainly(x, layer)
