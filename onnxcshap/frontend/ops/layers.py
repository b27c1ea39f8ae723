"""Convolutions and matrix products."""

from __future__ import annotations

import math

from onnxcshap.frontend.contraction import convolve, matmul
from onnxcshap.frontend.geometry import Geometry
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Values for axis 1 of x, shaped to broadcast."""
    return values.reshape(-1, *[1] * (x.ndim - 2))


@op("Conv")
def conv(node: OnnxNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    kernel = weights.shape[2:]
    filters = weights.reshape(node.get("group", 1), -1, weights.shape[1], math.prod(kernel))
    y = convolve(x, Geometry.of(node, x.shape[2:], kernel).table(), filters.transpose(0, 3, 2, 1))
    return y if bias is None else y + per_channel(bias, y)


@op("ConvTranspose")
def conv_transpose(
    node: OnnxNode, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    kernel = weights.shape[2:]
    filters = weights.reshape(node.get("group", 1), -1, weights.shape[1], math.prod(kernel))
    stencil = Geometry.undone_by(node, x.shape[2:], kernel).table().transposed()
    y = convolve(x, stencil, filters.transpose(0, 3, 1, 2))
    return y if bias is None else y + per_channel(bias, y)


@op("MatMul")
def matmul_(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@op("Gemm")
def gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a = a.moveaxis(-1, -2) if node.get("transA", 0) and a.ndim > 1 else a
    b = b.transpose(1, 0) if node.get("transB", 0) else b
    y = matmul(a, b) * float(node.get("alpha", 1))
    beta = float(node.get("beta", 1))
    return y if c is None or beta == 0 else y + c * beta
