"""ONNX's quantised operators. Rounding and saturation are activations, as the model has them."""

from __future__ import annotations

from functools import partial

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.quantization import (
    as_float,
    centred,
    dequantized,
    quantized,
    quantized_by_range,
    scaled_product,
    to_levels,
)
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import MICROSOFT, standard
from onnxcshap.frontend.tensor import Tensor, is_integer


def along(values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or zero point, shaped to broadcast: one in all, for each slice or for each block."""
    if values.size == 1:
        return values.reshape()
    if block:
        return values.view(lambda a: a.take(np.arange(x.shape[axis]) // block, axis))
    if values.ndim > 1:
        return values
    return values.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim))


def _parameters(
    node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    spread = partial(along, x=x, axis=node.get("axis", 1), block=node.get("block_size", 0))
    return spread(scale), zero and spread(zero)


@op("QuantizeLinear")
@op("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """Rounding and saturation are an activation, so the sums are those of the quantised model."""
    declared = node.get("output_dtype")
    dtype = tensor_dtype_to_np_dtype(declared) if declared else zero.dtype if zero else np.uint8
    scale, zero = _parameters(node, x, scale, zero)
    steps = (as_float(x) if is_integer(x.dtype) else x) / scale
    return to_levels(steps, zero, dtype, node.get("saturate", 1))


@op("DequantizeLinear")
@op("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    declared = node.get("output_dtype")
    y = dequantized(x, *_parameters(node, x, scale, zero))
    return y.retyped(tensor_dtype_to_np_dtype(declared) if declared else scale.dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: OnnxNode, x: Tensor) -> list[Tensor]:
    """The scale is each example's own, and gets a share of the rounding error only."""
    return quantized_by_range(x)


def _sliced(levels: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    """Real values. Layers on these, not on levels, still show how they make a complex product."""
    return dequantized(levels, along(scale, levels, axis), along(zero, levels, axis))


def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return scaled_product(matmul, centred(a, a_zero and along(a_zero, a, -2)), centred(b, b_zero))


@op("MatMulInteger")
def matmul_integer(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_product(a, b, a_zero, b_zero).retyped(np.int32)


@op("QLinearMatMul")
def qlinear_matmul(
    node: OnnxNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = matmul(_sliced(a, a_scale, a_zero, -2), dequantized(b, b_scale, b_zero))
    return quantized(y, y_scale, y_zero, y_zero.dtype)


@op("ConvInteger")
def conv_integer(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
) -> Tensor:
    filters = centred(weights, w_zero and along(w_zero, weights, 0))
    conv = partial(standard, "Conv", **node.attrs)
    return scaled_product(conv, centred(x, x_zero), filters).retyped(np.int32)


@op("QLinearConv")
@op("QLinearConv", domain=MICROSOFT)
def qlinear_conv(
    node: OnnxNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    channel_axis = -1 if node.get("channels_last", 0) else 1
    real = dequantized(x, x_scale, x_zero).moveaxis(channel_axis, 1)
    shift = bias and dequantized(bias, x_scale * w_scale, None)
    y = standard("Conv", real, _sliced(weights, w_scale, w_zero, 0), shift, **node.attrs)
    return quantized(y, y_scale, y_zero, y_zero.dtype).moveaxis(1, channel_axis)
