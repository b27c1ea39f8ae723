"""Operators that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.ops.refusals import SHAPED_BY_DATA
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, combine, concatenate, full
from onnxcshap.plumbing.arrays import Array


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
    pairs = list(zip(repeats.value.tolist(), x.shape, strict=True))
    copies = x.reshape(*[n for _, dim in pairs for n in (1, dim)]).broadcast_to(
        np.ravel(pairs).tolist()
    )
    return copies.reshape(*[count * dim for count, dim in pairs])


@op("Concat")
def concat(node: OnnxNode, *tensors: Tensor) -> Tensor:
    return concatenate([t for t in tensors if t.size] or tensors, node.attrs["axis"])


def cut(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    """Consecutive pieces along an axis. The last ones are shorter if it runs out."""
    before = [slice(None)] * range(x.ndim)[axis]
    return [x[(*before, slice(*ends))] for ends in pairwise(accumulate(sizes, initial=0))]


@op("Split")
def split(node: OnnxNode, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis, count = node.get("axis", 0), len(node.wanted)
    return cut(x, axis, node.setting("split", lengths) or [-(-x.shape[axis] // count)] * count)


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


def _padded(x: Tensor, widths: Array, filler: Tensor, mode: Any = "constant") -> Tensor:
    """`widths` has a row for each axis: before and after. A negative width crops."""
    added = np.maximum(widths, 0)
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)
    if not added.any():
        return x[kept]
    check_size(x.shape + added.sum(1))
    y = x if mode == "constant" else x[kept]
    for axis in np.flatnonzero(added.any(1)).tolist():
        if mode == "constant":
            fill = filler.reshape()
            before, after = (
                fill.broadcast_to([*y.shape[:axis], n, *y.shape[axis + 1 :]]) for n in added[axis]
            )
            y = concatenate([before, y, after], axis).retyped(x.dtype)
        else:
            y = y.take(np.pad(np.arange(y.shape[axis]), added[axis], mode), axis)
    return y[kept] if mode == "constant" else y


@op("Pad")
def pad(
    node: OnnxNode,
    x: Tensor,
    pads: Tensor | None = None,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    widths = np.zeros((x.ndim, 2), np.int64)
    listed = np.reshape(node.setting("pads", pads), (2, -1)).T
    widths[node.setting("axes", axes, slice(None))] = listed
    if filler is None or filler.size == 0:
        filler = full((), node.get("value", 0), x.dtype)
    return _padded(x, widths, filler, node.get("mode", "constant"))


@op("CenterCropPad")
def center_crop_pad(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    target = np.array(x.shape)
    target[node.get("axes", slice(None))] = shape.value
    growth = target - x.shape
    before = np.sign(growth) * (abs(growth) // 2)
    return _padded(x, np.stack([before, growth - before], 1), full((), 0, x.dtype))


@op("DepthToSpace")
def depth_to_space(node: OnnxNode, x: Tensor) -> Tensor:
    (batch, _, height, width), block = x.shape, node.attrs["blocksize"]
    if node.get("mode") == "CRD":
        blocks = x.reshape(batch, -1, block, block, height, width)
    else:
        blocks = x.reshape(batch, block, block, -1, height, width).moveaxis(3, 1)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(batch, -1, height * block, width * block)


@op("SpaceToDepth")
def space_to_depth(node: OnnxNode, x: Tensor) -> Tensor:
    (batch, channels, height, width), block = x.shape, node.attrs["blocksize"]
    rows, columns = height // block, width // block
    blocks = x.reshape(batch, channels, rows, block, columns, block).transpose(0, 1, 3, 5, 2, 4)
    ordered = blocks if node.get("mode") == "CRD" else blocks.moveaxis(1, 3)
    return ordered.reshape(batch, -1, rows, columns)


@op("Trilu")
def triangle(node: OnnxNode, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    edge = node.setting("k", diagonal, 0)
    kept = offsets >= edge if node.get("upper", 1) else offsets <= edge

    def masked(array: Array, zero: Array) -> Array:
        return np.where(kept, array, zero)

    return combine(masked, x, full((), 0, x.dtype))


@op("Compress")
def compress(node: OnnxNode, x: Tensor, condition: Tensor) -> Tensor:
    """The condition must be constant."""
    if not isinstance(condition, Constant):
        raise UnsupportedError(SHAPED_BY_DATA)
    return x.view(lambda a: np.compress(condition.value, a, node.get("axis")))
