"""Pooling."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxcshap.frontend.choice import Contest
from onnxcshap.frontend.geometry import Geometry
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.frontend.windows import Windows, mean_over, sum_over
from onnxcshap.graph.index import positions


def _geometry(node: OnnxNode, x: Tensor) -> Geometry:
    return Geometry.of(node, x.shape[2:], node.attrs["kernel_shape"])


@op("MaxPool")
def max_pool(node: OnnxNode, x: Tensor) -> list[Tensor]:
    windows = Windows.sliding(x, _geometry(node, x).table())
    contest = Contest(windows)
    if not any(node.wanted[1:]):
        return [contest.maximum()]
    numbering = positions(*x.shape)
    if node.get("storage_order", 0):
        reverse = (0, 1, *range(x.ndim - 1, 1, -1))
        numbering = positions(*[x.shape[axis] for axis in reverse]).transpose(reverse)
    return [contest.maximum(), contest.indices(numbering.ravel()[windows.table])]


@op("AveragePool")
def average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    counted = geometry = _geometry(node, x)
    if node.get("count_include_pad", 0):
        padded = geometry.shape + geometry.before + geometry.after
        counted = dataclasses.replace(geometry, shape=padded, before=0 * geometry.before)
    counts = (counted.table() >= 0).sum(0).astype(np.float32)
    return Windows.sliding(x, geometry.table()).sum() / Constant(counts)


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
        total = Windows.sliding(powers, _geometry(node, x).table()).sum()
    else:
        total = sum_over(powers, range(2, x.ndim))
    return total.apply("pow", 1 / order)
