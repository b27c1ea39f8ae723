"""Sampling an image on a grid or in boxes, which may be constant or depend on the input."""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np

from onnxcshap.frontend.accumulation import max_over
from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.ops.resampling import named
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.sampling import by_index, sampled
from onnxcshap.frontend.standard import MICROSOFT
from onnxcshap.frontend.tensor import Constant, Tensor, stack
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.formula import maximum, minimum, where
from onnxcshap.graph.node import Node, literal
from onnxcshap.graph.sampling import Kernel

_Taps = list[tuple[Node, Node]]
_KEYS = -0.75  # the parameter of the cubic kernel


def _nearest(at: Node) -> _Taps:
    return [(at.apply("rint"), literal(1))]


def _linear(at: Node) -> _Taps:
    below = at.apply("floor")
    return [(below, 1 - (at - below)), (below + 1, at - below)]


def _cubic(at: Node) -> _Taps:
    (below, u), (_, t) = _linear(at)
    near_t, near_u = (1 + d * d * ((_KEYS + 2) * d - (_KEYS + 3)) for d in (t, u))
    weights = _KEYS * t * u * u, near_t, near_u, _KEYS * u * t * t
    return [(below + step, weight) for step, weight in enumerate(weights, -1)]


def _clamped(at: Node, length: int) -> Node:
    return minimum(maximum(at, 0), length - 1)


def _on_grid(node: OnnxNode, grid: Node, length: int) -> _Taps:
    """From a coordinate between −1 and 1."""
    mode, padding = node.get("mode", "linear"), node.get("padding_mode", "zeros")
    kernel = named(
        {"nearest": _nearest, "linear": _linear, "cubic": _cubic}, mode.removeprefix("bi")
    )
    reflects = named({"zeros": False, "border": False, "reflection": True}, padding)
    low = 0 if node.get("align_corners", 0) else -0.5
    span = length - 1 - 2 * low

    def reflected(at: Node) -> Node:
        if not reflects or not span:
            return at
        return low + span - abs(abs(at - low).apply("fmod", 2 * span) - span)

    at = (grid + 1) * 0.5 * span + low
    taps = kernel(reflected(at) if mode == "nearest" else at)
    return [
        (
            inside := _clamped(reflected(entry), length),
            where(inside.equals(entry), weight, 0) if padding == "zeros" else weight,
        )
        for entry, weight in taps
    ]


@op("GridSample")
@op("GridSample", domain=MICROSOFT)
def grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    """Linear for a constant grid, and otherwise a `sampling` step."""
    batch, channels, *spatial = x.shape
    if (grid.shape[0], grid.shape[-1]) != (batch, len(spatial)):
        raise ValueError(f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")
    at = [grid[..., -1 - axis].reshape(batch, -1) for axis in range(len(spatial))]
    y = sampled(x.moveaxis(1, -1), at, [partial(_on_grid, node)] * len(spatial))
    return y.reshape(*grid.shape[:-1], channels).moveaxis(-1, 1)


@op("AffineGrid")
def affine_grid(node: OnnxNode, theta: Tensor, size: Tensor) -> Tensor:
    batch, _, *spatial = size.value.tolist()
    check_size([batch, *spatial, len(spatial) + 1])
    edges = [1 if node.get("align_corners", 0) else 1 - 1 / length for length in spatial]
    lines = [np.linspace(-edge, edge, length) for edge, length in zip(edges, spatial, strict=True)]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(spatial)])
    moved = matmul(theta, Constant(points.reshape(len(points), -1).astype(theta.dtype)))
    return moved.moveaxis(1, -1).reshape(batch, *spatial, -1)


def _in_box(kept: slice, at: Node, length: int) -> _Taps:
    """A point within one pixel of the image takes the value at its edge, and others 0."""
    is_near = (at >= -1) & (at <= length)
    taps = _linear(_clamped(at, length))[kept]
    return [(_clamped(entry, length), where(is_near, weight, 0)) for entry, weight in taps]


def _bin_points(node: OnnxNode, ends: Tensor, bins: int, length: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the points (boxes, bins, points), and their shares (boxes, 1, points)."""
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    mode = node.get("coordinate_transformation_mode", default)
    shift = named({"half_pixel": 0.5, "output_half_pixel": 0}, mode)
    ends = ends[..., None, None] * Constant(np.float32(node.get("spatial_scale", 1))) - shift
    size = ends[:, 1] - ends[:, 0]
    step = (size if shift else maximum(size, 1)) / bins
    most = node.get("sampling_ratio", 0)
    count: Tensor = Constant(np.float32(most))
    if not most:  # a point for each pixel, so boxes that vary get room for the whole image
        count = step.apply("ceil")
        is_known = isinstance(count, Constant)
        most = int(count.value.max(initial=1)) if is_known else length // bins + 2
        count = where(count > most, math.nan, count)
    check_size([ends.shape[0], bins, most])
    turns, some = Constant(np.arange(most, dtype=np.float32)), maximum(count, 1)
    starts = ends[:, 0] + step * Constant(np.arange(bins, dtype=np.float32)[:, None])
    points = starts + (minimum(turns, some - 1) + 0.5) * step / some  # spare ones repeat the last
    shares = (turns < count).retyped(np.float32) / some
    return points, shares.broadcast_to([ends.shape[0], 1, most])


@op("RoiAlign")
def roi_align(node: OnnxNode, x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    """As `GridSample`. With `sampling_ratio` 0, a box that varies must be no larger than the
    image. The mode `max` takes the greatest weighted neighbour, as ONNX Runtime does."""
    batch, channels, height, width = x.shape
    bins = node.get("output_height", 1), node.get("output_width", 1)
    shape = check_size([boxes.shape[0], channels, *bins])
    if not boxes.size:
        return Constant(np.zeros(shape, x.dtype))
    down, rows = _bin_points(node, boxes[:, 1::2], bins[0], height)
    across, columns = _bin_points(node, boxes[:, ::2], bins[1], width)
    grid = check_size([shape[0], *bins, down.shape[-1], across.shape[-1]])
    at = [images.reshape(-1, 1, 1, 1, 1), down[:, :, None, :, None], across[:, None, :, None]]
    first = int(batch == 1)  # one image needs no index
    at = [each.broadcast_to(grid).reshape(1, -1) for each in at[first:]]
    table = x.moveaxis(1, -1) if first else x.moveaxis(1, -1)[None]
    shares = (rows[:, :, None, :, None] * columns[:, None, :, None])[..., None]

    def read(*taps: slice) -> Tensor:
        kernels: list[Kernel] = [by_index, *[partial(_in_box, kept) for kept in taps]]
        return sampled(table, at, kernels[first:]).reshape(*grid, channels)

    if named({"avg": True, "max": False}, node.get("mode", "avg")):
        y = sum_over(read(slice(2), slice(2)) * shares, [3, 4])
    else:
        corners = [read(*taps) for taps in itertools.product([slice(1), slice(1, 2)], repeat=2)]
        y = max_over(stack(corners, 0), [0, 4, 5])[0]
        y = y * (shares[:, :, :, :1, :1] > 0).retyped(x.dtype)  # an empty box gives 0
    return y[:, :, :, 0, 0].moveaxis(-1, 1)
