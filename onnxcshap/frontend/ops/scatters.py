"""Operators that write by index."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.accumulation import product_over, running_sum
from onnxcshap.frontend.addressing import Places, grouped, scatter_sum, wrapped
from onnxcshap.frontend.choice import Contest
from onnxcshap.frontend.geometry import Geometry
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, combine, concatenate, full, is_integer
from onnxcshap.frontend.windows import Windows, sum_over
from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.plumbing.arrays import Array


def _overwritten(data: Tensor, targets: Array, updates: Tensor) -> Tensor:
    def overwrite(old: Array, new: Array) -> Array:
        result = old.copy()
        result.reshape(-1)[targets.ravel()] = new.ravel()
        return result

    return combine(overwrite, data, updates)


def _members(values: Tensor, table: Array, absent: float) -> Tensor:
    return concatenate([values.reshape(-1), full([1], absent, values.dtype)], 0)[table]


def _last_written(data: Tensor, targets: Array, written: Tensor, updates: Tensor) -> Tensor:
    distinct, table = grouped(targets.ravel())
    latest_first = table[::-1].T
    hits, values = _members(written, latest_first, 0), _members(updates, latest_first, 0)
    counts = running_sum(hits.retyped(np.int64)) if len(table) > 1 else hits
    stays = hits & counts.equals(1) if len(table) > 1 else hits
    new = sum_over(where(stays, values, 0), [-1])[:, 0]
    return _overwritten(
        data, distinct, new + where(counts[:, -1] > 0, 0, data.reshape(-1)[distinct])
    )


def _reduced(reduction: str, data: Tensor, targets: Array, written: Tensor, new: Tensor) -> Tensor:
    if reduction == "add":
        return data + scatter_sum(where(written, new, 0), targets, data.size).reshape(*data.shape)
    if reduction == "mean":
        counts = scatter_sum(written.retyped(data.dtype), targets, data.size).reshape(*data.shape)
        mean = _reduced("add", data, targets, written, new).retyped(float) / (counts + 1)
        return (mean.apply("floor") if is_integer(data.dtype) else mean).retyped(data.dtype)
    if reduction not in ("mul", "max", "min"):
        raise UnsupportedError(f"no rule for the reduction {reduction!r}")
    old, touched = data.reshape(-1), np.flatnonzero(np.bincount(targets.ravel()))
    new = where(written, new, 1 if reduction == "mul" else old[targets])
    values = concatenate([old[touched], new.reshape(-1)], 0)
    _, table = grouped(np.concatenate([touched, targets.ravel()]))
    if reduction == "mul":
        return _overwritten(data, touched, product_over(_members(values, table, 1), [0]))
    keys = values if reduction == "max" else -values
    best = Contest(Windows(keys, touched.shape, [0], Index(table))).maximum()
    return _overwritten(data, touched, best if reduction == "max" else -best)


def _scatter(data: Tensor, places: Places, updates: Tensor, reduction: str = "none") -> Tensor:
    if updates.size == 0:
        return data
    targets, written = places.candidates()
    if reduction == "none" and isinstance(written, Constant):
        return _overwritten(data, targets, updates)
    targets = np.clip(targets, 0, data.size - 1)  # a pool's padding is never the winner
    written = written.broadcast_to(targets.shape)
    new = updates[..., None].broadcast_to(targets.shape)
    if reduction == "none":
        return places.unless_stray(_last_written(data, targets, written, new))
    return places.unless_stray(_reduced(reduction, data, targets, written, new))


@op("ScatterElements", "Scatter")
def scatter_elements(node: OnnxNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    places = Places.of_elements(data.shape, indices, node.get("axis", 0))
    return _scatter(data, places, updates, node.get("reduction", "none"))


@op("ScatterND")
def scatter_nd(node: OnnxNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    places = Places.of_slices(data.shape, indices)
    return _scatter(data, places, updates, node.get("reduction", "none"))


@op("TensorScatter")
def tensor_scatter(
    node: OnnxNode, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis = range(cache.ndim)[node.get("axis", -2)]
    steps = np.arange(update.shape[axis]).reshape(-1, *[1] * (cache.ndim - 1 - axis))
    indices: Tensor = Constant(steps)
    if starts is not None:
        indices = starts.reshape(-1, *[1] * (cache.ndim - 1)) + indices
    if node.get("mode") == "circular":
        indices = indices.apply("fmod", cache.shape[axis])
    places = Places.of_elements(cache.shape, indices.broadcast_to(update.shape), axis)
    return _scatter(cache, places, update)


@op("MaxUnpool")
def max_unpool(
    node: OnnxNode, x: Tensor, indices: Tensor, output_shape: Tensor | None = None
) -> Tensor:
    spatial = Geometry.undone_by(node, x.shape[2:], node.attrs["kernel_shape"]).shape
    shape = check_size(node.setting("output_shape", output_shape, [*x.shape[:2], *spatial]))
    size = math.prod(shape)
    places = Places(np.zeros((), np.int64), wrapped(indices, size), 1, size)
    return _scatter(full(shape, 0, x.dtype), places, x)


@op("Col2Im")
def columns_to_image(
    node: OnnxNode, columns: Tensor, image_shape: Tensor, block_shape: Tensor
) -> Tensor:
    spatial, block = image_shape.value.tolist(), block_shape.value.tolist()
    channels = columns.shape[1] // math.prod(block)
    image = full([columns.shape[0], channels, *spatial], 0, columns.dtype)
    windows = Windows.sliding(image, Geometry.of(node, spatial, block).table())
    targets = np.moveaxis(windows.table, 0, 2).reshape(columns.shape)
    return scatter_sum(columns, targets, image.size).reshape(*image.shape)
