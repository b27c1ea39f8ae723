"""Resizing: each output is a weighted sum of a few neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, is_integer
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.formula import where
from onnxcshap.plumbing.arrays import Array

T = TypeVar("T")

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def named(choices: dict[str, T], name: str) -> T:
    if name not in choices:
        raise UnsupportedError(f"no rule for the mode {name!r}")
    return choices[name]


def _triangle(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(a: float, distance: Array) -> Array:
    """Keys' kernel, in factors, so that it is exactly 0 at the other samples."""
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    far = a * (distance - 1) * np.minimum(distance - 2, 0) ** 2
    return np.asarray(np.where(distance < 1, near, far))


def _neighbours(node: OnnxNode, at: Array, stretch: float = 1) -> tuple[Array, Array]:
    """The samples around each coordinate, on a new first axis, and their weights."""
    cubic = partial(_cubic, node.get("cubic_coeff_a", -0.75))
    kernels: dict[str, tuple[int, Callable[[Array], Array]]]
    kernels = {"linear": (1, _triangle), "cubic": (2, cubic)}
    radius, kernel = named(kernels, node.get("mode", "linear").removeprefix("bi"))
    reach = math.ceil(radius * stretch)
    check_size([2 * reach, at.size])
    samples = np.add.outer(np.arange(1 - reach, reach + 1), np.floor(at).astype(np.int64))
    return samples, kernel(abs(samples - at) / stretch)


def _weighted_sum(neighbours: Tensor, weights: Array) -> Tensor:
    return sum_over(neighbours * Constant(weights), [0])[0]


@dataclass(frozen=True)
class _Axis:
    """One resized axis. Its coordinates are float32, so that ties fall as runtimes let them."""

    length: int
    resized: int
    scale: np.float32
    region: Array  # its start and end, as fractions

    def coordinates(self, mode: str) -> Array:
        """Where in the input each output lies."""
        steps, last = np.arange(self.resized, dtype=np.float32), self.length - 1
        centres, gaps = (steps + 0.5) / self.scale - 0.5, max(self.resized - 1, 1)
        start, end = self.region if self.resized > 1 else [self.region.mean()] * 2
        offset = self.length / 2 * (1 - self.resized / (self.scale * self.length))
        modes: dict[str, Array] = {
            "half_pixel": centres,
            "half_pixel_symmetric": offset + (steps + 0.5) / self.scale - 0.5,
            "pytorch_half_pixel": centres * (self.resized > 1),
            "align_corners": steps * last / gaps,
            "asymmetric": steps / self.scale,
            "tf_half_pixel_for_nn": (steps + 0.5) / self.scale,
            "tf_crop_and_resize": start * last + steps * (end - start) * last / gaps,
        }
        return named(modes, mode)


def _resized_along(node: OnnxNode, x: Tensor, axis: int, change: _Axis) -> Tensor:
    check_size([x.size // change.length, change.resized])
    mode = node.get("coordinate_transformation_mode", "half_pixel")
    at, last = change.coordinates(mode), change.length - 1
    trailing = [1] * (x.ndim - 1 - axis)
    if node.get("mode", "nearest") == "nearest":
        default = "ceil" if change.scale < 1 else "floor"
        rounding = node.get("nearest_mode", "round_prefer_floor" if node.opset > 10 else default)
        nearest = np.clip(named(_ROUNDINGS, rounding)(at), 0, last).astype(np.int64)
        y = x.take(nearest, axis)
    else:
        stretch = max(1 / float(change.scale), 1) if node.get("antialias", 0) else 1
        samples, weights = _neighbours(node, at, stretch)
        inside = np.clip(samples, 0, last)
        if node.get("exclude_outside", 0):
            weights = weights * (samples == inside)
        totals, used = weights.sum(0), weights.any(1)
        weights = (weights / np.where(totals, totals, 1))[used]
        check_size([len(weights), x.size // change.length, change.resized])
        neighbours = x.take(inside[used], axis).moveaxis(axis, 0)
        y = _weighted_sum(neighbours, weights.reshape(len(weights), *[1] * axis, -1, *trailing))
    if mode != "tf_crop_and_resize":
        return y
    outside = Constant(((at < 0) | (at > last)).reshape(-1, *trailing))
    return where(outside, float(node.get("extrapolation_value", 0)), y)


def _scales_and_sizes(
    node: OnnxNode, lengths: Array, scales: Tensor | None, sizes: Tensor | None
) -> tuple[Array, Array]:
    if sizes is None or sizes.size == 0:
        factors: Array = np.array(node.setting("scales", scales), np.float32)
        if not (factors > 0).all():
            raise ValueError("it needs sizes, or positive scales")
        return factors, np.floor(factors * lengths)
    factors = sizes.value.astype(np.float32) / lengths
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return factors, sizes.value
    factors[:] = named({"not_larger": factors.min(), "not_smaller": factors.max()}, policy)
    return factors, np.floor(factors * lengths + 0.5)


@op("Resize", "Upsample")
def resize(node: OnnxNode, x: Tensor, *settings: Tensor | None) -> Tensor:
    """One axis at a time. The scales, sizes and region must be constant."""
    if node.opset < 11:
        node = replace(node, attrs={**node.attrs, "coordinate_transformation_mode": "asymmetric"})
        settings = (None, *settings)
    region, scales, sizes = (*settings, None, None, None)[:3]
    axes = [range(x.ndim)[axis] for axis in node.get("axes", range(x.ndim))]
    lengths = np.array([x.shape[axis] for axis in axes], np.float32)
    factors, resized = _scales_and_sizes(node, lengths, scales, sizes)
    regions = np.array([[0, 1]] * len(axes), np.float32)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" and region is not None:
        regions = region.value.astype(np.float32).reshape(2, -1).T
    elif (resized == lengths).all():  # whatever the scales, as in ONNX Runtime
        return x
    if (resized < 1).any():
        raise ValueError(f"an input of shape {x.shape} is resized to nothing")
    check_size([x.size // math.prod(x.shape[axis] for axis in axes), *resized])
    changes = {
        axis: _Axis(x.shape[axis], int(size), factor, bounds)
        for axis, size, factor, bounds in zip(axes, resized, factors, regions, strict=True)
        if factor != 1 or bounds.tolist() != [0, 1]
    }
    # The result keeps the input's order in memory, so that kernels read whole vectors.
    order = x.addressed().memory_order()
    y = x.transpose(*order)
    interpolates_integers = is_integer(x.dtype) and node.get("mode", "nearest") != "nearest"
    y = y.retyped(np.float32) if interpolates_integers else y
    for axis in sorted(changes, key=lambda axis: changes[axis].scale):
        y = _resized_along(node, y, order.index(axis), changes[axis])
    y = y.transpose(*np.argsort(order))
    return y.astype(x.dtype) if interpolates_integers else y
