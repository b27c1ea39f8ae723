"""Gathers, and other operators that read by index."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.errors import ModelError
from onnxcshap.frontend.addressing import Places, one_hot
from onnxcshap.frontend.choice import Choice
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, flat_node, from_node
from onnxcshap.graph.formula import where
from onnxcshap.graph.routines import Embedding

_MAX_ROWS = 2**24  # float32 holds no later token exactly


def _embedded(table: Tensor, tokens: Tensor) -> Tensor:
    if table.shape[0] > _MAX_ROWS:
        raise ModelError(f"a table of {table.shape[0]:,} rows is past the limit of {_MAX_ROWS:,}")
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
        rows = Places.of_slices(table.shape, indices[..., None]).read(table)
    before = range(indices.ndim, indices.ndim + axis)
    return rows.view(lambda a: np.moveaxis(a, before, range(axis)))


@op("GatherElements")
def gather_elements(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    return Places.of_elements(data.shape, indices, node.get("axis", 0)).read(data)


@op("GatherND")
def gather_nd(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    return Places.of_slices(data.shape, indices, node.get("batch_dims", 0)).read(data)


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
    return Places.of_elements(x.shape, indices, axis).read(x)
