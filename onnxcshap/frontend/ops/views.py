"""Operators that only move elements."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor, combine, concatenate, full
from onnxcshap.graph.index import Array


@op("Reshape")
def reshape(node: OnnxNode, x: Tensor, shape: Tensor | None = None) -> Tensor:
    dims = node.setting("shape", shape)
    if not node.get("allowzero", 0):
        dims = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
    return x.reshape(*dims)


@op("Flatten")
def flatten(node: OnnxNode, x: Tensor) -> Tensor:
    axis = node.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = node.setting("axes", axes)
    return x.view(lambda a: a.squeeze(None if chosen is None else tuple(np.ravel(chosen))))


@op("Unsqueeze")
def unsqueeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.view(lambda a: np.expand_dims(a, node.setting("axes", axes)))


@op("Transpose")
def transpose(node: OnnxNode, x: Tensor) -> Tensor:
    return x.view(lambda a: a.transpose(node.get("perm")))


@op("Expand")
def expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(np.broadcast_shapes(x.shape, check_size(shape.value)))


@op("Tile")
def tile(node: OnnxNode, x: Tensor, repeats: Tensor) -> Tensor:
    check_size([x.size, *repeats.value])
    return x.view(lambda a: np.tile(a, repeats.value))


@op("Concat")
def concat(node: OnnxNode, *tensors: Tensor) -> Tensor:
    return concatenate([t for t in tensors if t.size] or tensors, node.attrs["axis"])


@op("Split")
def split(node: OnnxNode, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis, count = node.get("axis", 0) % x.ndim, len(node.wanted)
    sizes = node.setting("split", lengths) or [-(-x.shape[axis] // count)] * count
    ends = np.cumsum(sizes)
    return [
        x[(*[slice(None)] * axis, slice(end - n, end))] for n, end in zip(sizes, ends, strict=True)
    ]


@op("Slice")
def slice_(
    node: OnnxNode,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = node.setting("starts", starts), node.setting("ends", ends)
    key = [slice(None)] * x.ndim
    for axis, first, last, step in zip(
        node.setting("axes", axes, range(len(firsts))),
        firsts,
        lasts,
        node.setting("steps", steps, [1] * len(firsts)),
        strict=True,
    ):
        key[axis] = slice(max(first, -x.shape[axis]), last, step)
    return x[tuple(key)]


@op("Pad")
def pad(
    node: OnnxNode,
    x: Tensor,
    pads: Tensor | None = None,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[node.setting("axes", axes, slice(None))] = np.reshape(
        node.setting("pads", pads), (2, -1)
    ).T
    x = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in widths)]
    widths = np.maximum(widths, 0)
    check_size(x.shape + widths.sum(1))
    mode = node.get("mode", "constant")
    if mode != "constant":
        return x.view(lambda a: np.pad(a, widths, mode))
    if filler is None or filler.size == 0:
        filler = full((), node.get("value", 0), x.dtype)

    def padded(array: Array, fill: Array) -> Array:
        return np.pad(array, widths, constant_values=fill.ravel()[0])

    return combine(padded, x, filler) if widths.any() else x
