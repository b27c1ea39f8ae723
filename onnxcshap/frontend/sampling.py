"""Tensors that are read at coordinates which depend on the data, and the greatest of each row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxcshap.errors import ModelError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.tensor import Constant, Tensor, flat_node, from_node, is_integer
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import where
from onnxcshap.graph.node import Node, ancestors, literal
from onnxcshap.graph.primitives import Function, substitute
from onnxcshap.graph.sampling import Kernel, Sampling, traced_kernel
from onnxcshap.graph.top import Top
from onnxcshap.graph.transpose import VIEWS

MAX_PLACES = 2**24  # float32 holds no later index exactly
_FAR = 1e20  # stands for the infinity of a mask


def check_places(count: int) -> None:
    if count > MAX_PLACES:
        raise ModelError(f"a table of {count:,} rows is past the limit of {MAX_PLACES:,}")


def by_index(index: Node, length: int) -> list[tuple[Node, Node]]:
    """The kernel of a gather. A negative index counts from the end; one outside gives NaN."""
    is_inside = (index >= -length) & (index < length)
    return [(where(index < 0, index + length, index), where(is_inside, 1, math.nan))]


def _at_constants(table: Tensor, at: Sequence[Tensor], kernels: Sequence[Function]) -> Tensor:
    """A linear map, which needs no step."""
    rows, *lengths, width = table.shape
    places, weights = np.arange(rows).reshape(1, -1, 1), np.ones((1, 1, 1))
    for along, kernel, length in zip(at, kernels, lengths, strict=True):
        dtype = np.promote_types(along.dtype, np.float32)  # so that ties fall as in the model
        given = {kernel.params[0]: along.value.astype(dtype).reshape(1, -1)}
        taps = [
            np.broadcast_to(tap, (1, along.size)) for tap in evaluate(kernel.outputs, given, dtype)
        ]
        entries, shares = (np.reshape(taps[i::2], (-1, *along.shape)) for i in (0, 1))
        check_size([len(places), entries.size, width])
        places = (places[:, None] * length + entries.astype(np.int64)).reshape(-1, *along.shape)
        weights = (weights[:, None] * shares).reshape(places.shape)
    neighbours = table.reshape(-1, width).take(places, 0)
    return sum_over(neighbours * Constant(weights[..., None]), [0])[0]


def sampled(table: Tensor, at: Sequence[Tensor], kernels: Sequence[Kernel]) -> Tensor:
    """From a table (rows, *lengths, width) and, along each of those axes, coordinates (rows,
    points), to (rows, points, width)."""
    rows, *lengths, width = table.shape
    shape = check_size([*at[0].shape, width])
    if not math.prod(shape):
        return Constant(np.zeros(shape, table.dtype))
    functions = tuple(map(traced_kernel, kernels, lengths))
    if all(isinstance(along, Constant) for along in at):
        return _at_constants(table, at, functions)
    check_places(math.prod(lengths))
    check_size([*shape, *[len(function.outputs) // 2 for function in functions]])
    sampling = Sampling(rows, tuple(lengths), shape[1], width, functions, is_integer(table.dtype))
    return from_node(sampling(*map(flat_node, [table, *at])), shape, table.dtype)


def gathered(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The last axis of the indices holds coordinates on the axes after the batch's."""
    rows, count = math.prod(data.shape[:batch_dims]), indices.shape[-1]
    lengths, within = data.shape[batch_dims:][:count], data.shape[batch_dims + count :]
    table = data.reshape(rows, *lengths, math.prod(within))
    at = [indices[..., axis].reshape(rows, indices.size // count // rows) for axis in range(count)]
    return sampled(table, at, [by_index] * count).reshape(*indices.shape[:-1], *within)


def _with_finite_masks(keys: Node) -> Node:
    """A key that a mask sets to −∞ at one end has no difference, which its rule would need."""
    formula = ancestors([keys], lambda node: not (node.is_elementwise or node.op in VIEWS))
    leaves = [node for node in formula if not (node.is_elementwise or node.op in VIEWS)]
    far = {literal(side * math.inf): literal(side * _FAR) for side in (1, -1)}
    return substitute([keys], {leaf: far.get(leaf, leaf) for leaf in leaves})[0]


def greatest(keys: Tensor, count: int) -> list[Tensor]:
    """So many keys along the last axis, from the greatest down, and their places."""
    *outer, length = keys.shape
    check_places(length)
    values, places = Top(math.prod(outer), length, count).step(_with_finite_masks(flat_node(keys)))
    shape = (*outer, count)
    return [from_node(values, shape, keys.dtype), from_node(places, shape, np.int64)]
