"""Gathers, and other operators that read by index."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.frontend.addressing import one_hot, read_elements, read_slices
from onnxcshap.frontend.choice import Choice
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.sampling import check_places
from onnxcshap.frontend.tensor import Constant, Tensor, flat_node, from_node
from onnxcshap.graph.formula import where
from onnxcshap.graph.routines import Embedding


def _embedded(table: Tensor, tokens: Tensor) -> Tensor:
    check_places(table.shape[0])
    lookup = Embedding(tokens.size, math.prod(table.shape[1:]))
    rows = lookup(flat_node(tokens), flat_node(table))
    return from_node(rows, [*tokens.shape, *table.shape[1:]], table.dtype)


@op("Gather")
def gather(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    """A constant table read by input tokens is an embedding, and each token gets a value."""
    axis = range(data.ndim)[node.get("axis", 0)]
    check_size([*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]])
    if isinstance(indices, Constant):
        return data.take(indices.value, axis)
    table = data.moveaxis(axis, 0)
    if isinstance(table, Constant) and not isinstance(indices, Choice):
        rows = _embedded(table, indices)
    else:
        rows = read_slices(table, indices[..., None])
    before = range(indices.ndim, indices.ndim + axis)
    return rows.view(lambda a: np.moveaxis(a, before, range(axis)))


@op("GatherElements")
def gather_elements(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    return read_elements(data, indices, node.get("axis", 0))


@op("GatherND")
def gather_nd(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    return read_slices(data, indices, node.get("batch_dims", 0))


@op("OneHot")
def one_hot_(node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count, indices = int(depth.value.item()), indices.astype(np.int64)
    hot = one_hot(where(indices < 0, indices + count, indices), count)
    return where(hot, values[1], values[0]).moveaxis(-1, node.get("axis", -1))


@op("ReverseSequence")
def reverse_sequence(node: OnnxNode, x: Tensor, lengths: Tensor) -> Tensor:
    axis = node.get("time_axis", 0)
    steps = Constant(np.arange(x.shape[axis])[:, None])
    sources = where(steps < lengths, lengths - 1 - steps, steps).moveaxis(0, axis)
    indices = sources.reshape(*x.shape[:2], *[1] * (x.ndim - 2)).broadcast_to(x.shape)
    return read_elements(x, indices, axis)
