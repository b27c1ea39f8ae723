"""Pooling."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from onnxcshap.frontend.choice import Contest
from onnxcshap.frontend.geometry import Geometry
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.frontend.windows import Windows, mean_over, sum_over, window_sums
from onnxcshap.graph.index import Index, positions, strides_of


def _geometry(node: OnnxNode, x: Tensor) -> Geometry:
    return Geometry.of(node, x.shape[2:], node.attrs["kernel_shape"])


@op("MaxPool")
def max_pool(node: OnnxNode, x: Tensor) -> list[Tensor]:
    stencil = _geometry(node, x).table()
    contest = Contest(Windows.sliding(x, stencil))
    if not any(node.wanted[1:]):
        return [contest.maximum()]
    spatial = x.shape[2:]
    strides = (
        strides_of(spatial[::-1])[::-1] if node.get("storage_order", 0) else strides_of(spatial)
    )
    axes = list(zip(stencil.windows, strides, strict=True))
    by_tap = sum(np.ix_(*[np.array(window.offsets) * stride for window, stride in axes]))
    planes = math.prod(x.shape[:2]), math.prod(spatial)
    corners = Index.strided(planes, *[(w.outputs, w.stride * stride) for w, stride in axes])
    return [contest.maximum(), contest.indices(np.ravel(by_tap), corners)]


@op("AveragePool")
def average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    counted = geometry = _geometry(node, x)
    if node.get("count_include_pad", 0):
        padded = geometry.shape + geometry.before + geometry.after
        counted = dataclasses.replace(geometry, shape=padded, before=0 * geometry.before)
    sums, counts = window_sums(x, geometry.table()), np.ones((), np.float32)
    for window in counted.table().windows:
        along = (window.reads(positions(window.outputs)) >= 0).sum(1, np.float32)
        counts = counts[..., None] * (along if np.ptp(along) else along[:1])
    return sums / Constant(counts)


@op("GlobalAveragePool")
def global_average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return mean_over(x, range(2, x.ndim))


@op("GlobalMaxPool")
def global_max_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return Contest(Windows.along(x, range(2, x.ndim))).maximum()


@op("LpPool", "GlobalLpPool")
def lp_pool(node: OnnxNode, x: Tensor) -> Tensor:
    order = node.get("p", 2)
    powers = x * x if order == 2 else abs(x).apply("pow", order)
    if node.op_type == "LpPool":
        total = window_sums(powers, _geometry(node, x).table())
    else:
        total = sum_over(powers, range(2, x.ndim))
    return total.apply("pow", 1 / order)
