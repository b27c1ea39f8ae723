"""Other ways to compute a layer, for shapes or devices that suit them better."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.layer import Layer, Stencil
from onnxcshap.graph.node import Node, total
from onnxcshap.graph.primitives import (
    constant,
    inside_scans,
    linear,
    rebuild,
    reduce,
    repeating,
    rewrite,
    take,
)
from onnxcshap.plumbing.arrays import Array

_MAX_TERMS = 64  # of a layer that is written out as elementwise work


def spread(table: Array, stride: int, within: Array) -> Array:
    """For each entry of the table, the elements `within` that row; padding stays padding."""
    rows = table[..., None]
    return np.where(rows < 0, PAD, rows * np.int32(stride) + within.ravel())


def at_each_position(values: Array, count: int) -> Node:
    return take(constant(values), repeating(values.size, count * values.size))


def biased(node: Node, layer: Layer) -> Node:
    if layer.bias is None:
        return node
    return node + at_each_position(layer.bias, layer.stencil.outputs)


def is_depthwise(layer: Layer) -> bool:
    groups, taps, fan_in, fan_out = layer.weights.shape
    return bool(groups > 1 and fan_out <= 2 and taps * fan_in <= _MAX_TERMS)


def as_elementwise(x: Node, layer: Layer) -> Node:
    groups, _, fan_in, fan_out = layer.weights.shape
    channel = np.repeat(positions(groups) * fan_in, fan_out)
    terms = [
        take(x, spread(reads, groups * fan_in, channel + k))
        * at_each_position(layer.weights[:, tap, k], layer.stencil.outputs)
        for tap, reads in enumerate(layer.stencil.table.T)
        for k in range(fan_in)
    ]
    return biased(total(terms), layer)


def as_scatter(x: Node, layer: Layer) -> Node:
    """Every tap's product at every input position, as one wide product; then sums of those."""
    groups, taps, fan_in, fan_out = layer.weights.shape
    wide = layer.weights.swapaxes(1, 2).reshape(groups, 1, fan_in, taps * fan_out)
    products = linear(x, Layer(Stencil.pointwise(layer.stencil.inputs), wide))
    table = layer.stencil.table
    rows = np.where(table < 0, PAD, table * np.int32(groups * taps) + positions(taps))
    rows = -np.sort(-rows, axis=1)[:, : max(1, (table >= 0).sum(1).max())]
    within = positions(groups, 1) * (taps * fan_out) + positions(fan_out)
    return biased(
        reduce("add", products, spread(rows.T, fan_out, within).reshape(rows.shape[1], -1)), layer
    )


def as_patches(x: Node, layer: Layer) -> Node:
    """Each output position's patch, gathered; then one product."""
    groups, taps, fan_in, fan_out = layer.weights.shape
    starts = spread(layer.stencil.table, groups * fan_in, positions(groups) * fan_in)
    patches = take(x, Index.of_runs(starts.swapaxes(1, 2), fan_in))
    tall = layer.weights.reshape(groups, 1, taps * fan_in, fan_out)
    return biased(linear(patches, Layer(Stencil.pointwise(layer.stencil.outputs), tall)), layer)


def reform_layers(outputs: Sequence[Node], form: Callable[[Node, Layer], Node]) -> list[Node]:
    """Rewrites each layer with `form(its input, layer)`."""

    def change(node: Node, args: list[Node]) -> Node:
        node = rebuild(node, args)
        return form(node.args[0], node.layer) if node.op == "linear" else node

    return rewrite(inside_scans(outputs, partial(reform_layers, form=form)), change)
