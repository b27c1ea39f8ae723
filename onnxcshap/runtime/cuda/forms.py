"""Chooses the form in which a GPU computes a layer. Costs are in clock cycles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from onnxcshap.graph.index import Index
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import linear, reduce
from onnxcshap.runtime.cuda.tiles import DEPTH, Card, MatrixSizes
from onnxcshap.runtime.device import Workload
from onnxcshap.runtime.forms.basic import (
    as_elementwise,
    as_scatter,
    biased,
    is_depthwise,
)
from onnxcshap.runtime.forms.neighbours import in_rows
from onnxcshap.runtime.forms.winograd import Winograd, winograd_forms

_NARROW = 32  # fewer output channels leave a block more to load than to multiply
_SHORTEST_SLICE = 512  # terms; so that the partial sums cost little when there are many examples
_TRANSFORMS = 10_000  # the latency of Winograd's two, each a long chain of dependent loads
_CLEAR_GAIN = 0.8  # any other form needs more working memory

_Options = Iterator[tuple[float, Callable[[], Node]]]


def in_slices(x: Node, layer: Layer, count: int) -> Node:
    """Each slice of the input channels as a group, and then their sum.

    A layer of few rows and large weights then has blocks for the whole GPU.
    """
    groups, taps, _, fan_out = layer.weights.shape
    sliced = layer.weights.reshape(groups, taps, count, -1, fan_out).swapaxes(1, 2)
    partials = linear(x, Layer(layer.stencil, sliced.reshape(groups * count, taps, -1, fan_out)))
    terms = Index.transposing([layer.stencil.outputs * groups, count, fan_out], [1, 0, 2])
    return biased(reduce("add", partials, terms, count), layer)


@dataclass(frozen=True)
class _Forms:
    x: Node
    layer: Layer
    workload: Workload
    card: Card

    @property
    def direct(self) -> MatrixSizes:
        return MatrixSizes.of(self.layer.stencil, self.layer.weights.shape, self.workload.examples)

    def multiplying(self, product: MatrixSizes) -> float:
        groups, rows, depth, columns, _ = product
        results_and_weights = groups * columns * (rows + depth)
        card, dtype = self.card, self.workload.dtype
        return max(card.fastest(product, dtype)[0], card.moving(results_and_weights, dtype))

    def moving(self, numbers_of_an_example: float) -> float:
        return self.card.moving(numbers_of_an_example * self.workload.examples, self.workload.dtype)

    def sliced(self) -> _Options:
        _, taps, fan_in, _ = self.layer.weights.shape
        direct = self.direct
        for count in range(2, taps * fan_in // _SHORTEST_SLICE + 1):
            if fan_in % (count * math.gcd(fan_in, DEPTH)) == 0:
                product = direct._replace(groups=direct.groups * count, depth=direct.depth / count)
                cost = self.multiplying(product) + self.moving(count * self.layer.size)
                yield cost, partial(in_slices, self.x, self.layer, count)

    def scattered(self) -> _Options:
        (groups, taps, fan_in, fan_out), stencil = self.layer.weights.shape, self.layer.stencil
        if taps > 1 and fan_out < _NARROW:
            rows = self.workload.examples * stencil.inputs
            product = self.direct._replace(rows=rows, depth=fan_in, columns=taps * fan_out)
            cost = self.multiplying(product) + self.moving(2 * stencil.reads * groups * fan_out)
            yield cost, partial(as_scatter, self.x, self.layer)

    def widened(self) -> _Options:
        groups, _, _, fan_out = self.layer.weights.shape
        if groups == 1 and 2 * fan_out <= _NARROW:
            rows = in_rows(self.layer, _NARROW // fan_out)
            wider = rows.outline
            product = MatrixSizes.of(wider.stencil, wider.weights.shape, self.workload.examples)
            yield self.multiplying(product), lambda: rows.result(linear(self.x, rows.layer))

    def filtered(self) -> _Options:
        """Winograd's form, which would multiply TF32's rounding errors."""
        layer, workload = self.layer, self.workload
        _, _, fan_in, fan_out = layer.weights.shape
        for form in () if self.card.tf32 else winograd_forms(layer):
            stencil, extra_bytes = form.stencil, form.extra_weights * workload.dtype.itemsize
            if 4 * extra_bytes <= (workload.spare_bytes or 0):  # which leaves some for other layers
                product = MatrixSizes.of(stencil, (form.points, fan_in, fan_out), workload.examples)
                cost = self.multiplying(product) + _TRANSFORMS
                cost += self.moving((layer.stencil.inputs + form.points * stencil.inputs) * fan_in)
                cost += self.moving(form.points * stencil.outputs * fan_out + layer.size)
                yield cost, partial(self._convolve, form, extra_bytes)

    def _convolve(self, form: Winograd, extra_bytes: int) -> Node:
        self.workload.spare_bytes = (self.workload.spare_bytes or 0) - extra_bytes
        return form.convolve(self.x, self.workload.dtype)


def best_form(x: Node, layer: Layer, workload: Workload, card: Card) -> Node:
    if is_depthwise(layer):
        return as_elementwise(x, layer)
    forms = _Forms(x, layer, workload, card)
    options = [(_CLEAR_GAIN * forms.multiplying(forms.direct), lambda: linear(x, layer))]
    options += [*forms.sliced(), *forms.scattered()]
    if workload.spare_bytes is not None:
        options += [*forms.widened(), *forms.filtered()]
    return min(options, key=lambda option: option[0])[1]()
