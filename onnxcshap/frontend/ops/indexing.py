"""Gathers and scatters."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.choice import Choice
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, combine
from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Array, positions


def _wrapped(indices: Tensor, length: int) -> Tensor:
    """Indices along an axis, with the negative ones counted from its end."""
    if (
        isinstance(indices, Constant)
        and ((indices.value < -length) | (indices.value >= length)).any()
    ):
        raise IndexError(f"an index is outside an axis of length {length}")
    indices = indices.retyped(np.int64)
    return indices + where(indices < 0, Constant(np.int64(length)), 0)


def _pick(data: Tensor, flat: Tensor) -> Tensor:
    """The elements of the data at these flat positions."""
    if isinstance(flat, Choice):
        return flat.gather(data)
    return data.view(lambda a: a.ravel()[flat.value])


def _element_positions(shape: tuple[int, ...], indices: Tensor, axis: int) -> Tensor:
    axis %= len(shape)
    corner = tuple(slice(1 if i == axis else dim) for i, dim in enumerate(indices.shape))
    stride = math.prod(shape[axis + 1 :])
    return _wrapped(indices, shape[axis]) * stride + Constant(positions(*shape)[corner])


def _slice_positions(shape: tuple[int, ...], indices: Tensor, batch_dims: int) -> Tensor:
    depth = batch_dims + indices.shape[-1]
    check_size([*indices.shape[:-1], *shape[depth:]])
    batches = positions(*shape[:batch_dims]).astype(np.int64)
    flat: Tensor = Constant(batches.reshape(batches.shape + (1,) * (indices.ndim - 1 - batch_dims)))
    for k, length in enumerate(shape[batch_dims:depth]):
        flat = flat * length + _wrapped(indices[..., k], length)
    within = positions(*shape[depth:])
    return flat.reshape(*flat.shape, *[1] * within.ndim) * within.size + Constant(within)


@op("Gather")
def gather(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    axis = node.get("axis", 0) % data.ndim
    check_size([*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]])
    if isinstance(indices, Constant):
        return data.view(lambda a: np.take(a, indices.value, axis))
    rows = _pick(
        data.moveaxis(axis, 0),
        _slice_positions(data.moveaxis(axis, 0).shape, indices[..., None], 0),
    )
    before = range(indices.ndim, indices.ndim + axis)
    return rows.view(lambda a: np.moveaxis(a, before, range(axis)))


@op("GatherElements")
def gather_elements(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    return _pick(data, _element_positions(data.shape, indices, node.get("axis", 0)))


@op("GatherND")
def gather_nd(node: OnnxNode, data: Tensor, indices: Tensor) -> Tensor:
    return _pick(data, _slice_positions(data.shape, indices, node.get("batch_dims", 0)))


def _scatter(node: OnnxNode, data: Tensor, flat: Tensor, updates: Tensor) -> Tensor:
    def overwrite(old: Array, new: Array) -> Array:
        result = old.copy()
        result.reshape(-1)[flat.value.ravel()] = new.ravel()
        return result

    if node.get("reduction", "none") != "none":
        raise UnsupportedError("no rule for a scatter with a reduction")
    return combine(overwrite, data, updates)


@op("ScatterElements", "Scatter")
def scatter_elements(node: OnnxNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    flat = _element_positions(data.shape, indices, node.get("axis", 0))
    return _scatter(node, data, flat, updates)


@op("ScatterND")
def scatter_nd(node: OnnxNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _scatter(node, data, _slice_positions(data.shape, indices, 0), updates)
