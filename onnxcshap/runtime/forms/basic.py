"""Other ways to compute a layer, for shapes or devices that suit them better."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnxcshap.graph.digits import GAP
from onnxcshap.graph.index import Index, strides_of
from onnxcshap.graph.index_sets import joined
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node, total
from onnxcshap.graph.primitives import (
    constant,
    inside_scans,
    linear,
    rebuild,
    reduce,
    rewrite,
    take,
)
from onnxcshap.graph.stencil import Stencil, Window
from onnxcshap.plumbing.arrays import Array

_MAX_TERMS = 64  # of a layer that is written out as elementwise work
_SMALL_TABLE = 2**15  # entries


def at_each_position(values: Array, count: int) -> Node:
    return take(constant(values), Index.repeating(values.size, count * values.size))


def biased(node: Node, layer: Layer) -> Node:
    if layer.bias is None:
        return node
    return node + at_each_position(layer.bias, layer.stencil.outputs)


def is_depthwise(layer: Layer) -> bool:
    groups, taps, fan_in, fan_out = layer.weights.shape
    return bool(groups > 1 and fan_out <= 2 and taps * fan_in <= _MAX_TERMS)


def as_elementwise(x: Node, layer: Layer) -> Node:
    groups, _, fan_in, fan_out = layer.weights.shape
    channels = Index.strided((groups, fan_in), (fan_out, 0))
    terms = [
        take(x, Index.grid((reads, groups * fan_in), (channels.shifted(k), 1)))
        * at_each_position(layer.weights[:, tap, k], layer.stencil.outputs)
        for tap, reads in enumerate(layer.stencil.indexes())
        for k in range(fan_in)
    ]
    return biased(total(terms), layer)


def _slots(window: Window, by_input: int, by_tap: int) -> list[Array]:
    """The offsets of each output's first tap that meets an input, of its second, and so on."""
    by_phase: list[list[int]] = [[] for _ in range(window.spacing)]
    for tap, offset in enumerate(window.offsets):
        by_phase[-offset % window.spacing].append(tap)
    along, slots = np.arange(window.outputs) * window.stride, []
    for slot in itertools.zip_longest(*by_phase, fillvalue=-1):
        taps = np.array(slot)[along % window.spacing]
        inputs = (along + np.array(window.offsets)[taps]) // window.spacing
        is_read = (taps >= 0) & (inputs >= 0) & (inputs < window.inputs)
        slots.append(np.where(is_read, inputs * by_input + taps * by_tap, GAP))
    return slots


def as_scatter(x: Node, layer: Layer) -> Node:
    """Every tap's product at every input position, as one wide product; then sums of those."""
    (groups, taps, fan_in, fan_out), stencil = layer.weights.shape, layer.stencil
    wide = layer.weights.swapaxes(1, 2).reshape(groups, 1, fan_in, taps * fan_out)
    products = linear(x, Layer(Stencil.pointwise(stencil.inputs), wide))
    by_input = [stride * groups * taps * fan_out for stride in strides_of(stencil.input_shape)]
    by_tap = [stride * fan_out for stride in strides_of([w.taps for w in stencil.windows])]
    channels = Index.strided((groups, taps * fan_out), (fan_out, 1)).digits
    slots = itertools.product(*map(_slots, stencil.windows, by_input, by_tap))
    terms = [Index.of(0, [*axes, *channels]) for axes in slots]
    # A loop over one table compiles faster, but padding makes that table as large as the output.
    if len(terms) > _MAX_TERMS or len(terms) * stencil.outputs <= _SMALL_TABLE:
        return biased(reduce("add", products, joined(terms), len(terms)), layer)
    return biased(total(take(products, index) for index in terms), layer)


def as_patches(x: Node, layer: Layer) -> Node:
    """Each output position's patch, gathered; then one product."""
    groups, taps, fan_in, fan_out = layer.weights.shape
    reads = Index(layer.stencil.table()).widened(groups * fan_in)
    order = Index.transposing([layer.stencil.outputs, taps, groups, fan_in], [0, 2, 1, 3])
    patches = take(x, order.through(reads))
    tall = layer.weights.reshape(groups, 1, taps * fan_in, fan_out)
    return biased(linear(patches, Layer(Stencil.pointwise(layer.stencil.outputs), tall)), layer)


def reform_layers(outputs: Sequence[Node], form: Callable[[Node, Layer], Node]) -> list[Node]:
    """Rewrites each layer with `form(its input, layer)`."""

    def change(node: Node, args: list[Node]) -> Node:
        return form(rebuild(node, args).args[0], node.layer)

    return rewrite(inside_scans(outputs, partial(reform_layers, form=form)), change, only="linear")
