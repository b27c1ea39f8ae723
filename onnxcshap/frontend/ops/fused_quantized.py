"""ONNX Runtime's own quantised operators: dequantise, compute, and quantise again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.ops.attention import self_attention
from onnxcshap.frontend.ops.quantized import integer_product
from onnxcshap.frontend.ops.recurrent import recurrent
from onnxcshap.frontend.ops.softmax import softmax_
from onnxcshap.frontend.quantization import (
    dequantized,
    quantized,
    quantized_by_range,
    to_levels,
)
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import MICROSOFT, plus, standard
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.plumbing.arrays import Array

_UNARY = ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "ReduceMean")


def _plain_type(node: OnnxNode) -> str:
    return node.op_type.removeprefix("QLinear")


@op(*[f"QLinear{name}" for name in _UNARY], domain=MICROSOFT)
def qlinear_unary(
    node: OnnxNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    real, channels_last = dequantized(x, x_scale, x_zero), node.get("channels_last", 0)
    y = standard(_plain_type(node), real.moveaxis(-1, 1) if channels_last else real, **node.attrs)
    return quantized(y.moveaxis(1, -1) if channels_last else y, y_scale, y_zero, x.dtype)


@op("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    node: OnnxNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    plain = replace(node, op_type="Softmax", opset=node.attrs["opset"])
    y = softmax_(plain, dequantized(x, x_scale, x_zero))
    return to_levels(y * (1 / y_scale).apply("floor"), y_zero, x.dtype)


@op("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(
    node: OnnxNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    operands = dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero)
    return quantized(standard(_plain_type(node), *operands), y_scale, y_zero, a.dtype)


def _each_dequantized(triples: Sequence[Tensor]) -> list[Tensor]:
    return [dequantized(*triples[i : i + 3]) for i in range(0, len(triples), 3)]


@op("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(node: OnnxNode, y_scale: Tensor, y_zero: Tensor, *triples: Tensor) -> Tensor:
    pieces = [quantized(x, y_scale, y_zero, y_zero.dtype) for x in _each_dequantized(triples)]
    return standard("Concat", *pieces, **node.attrs)


@op("QLinearWhere", domain=MICROSOFT)
def qlinear_where(node: OnnxNode, condition: Tensor, *operands: Tensor) -> Tensor:
    *triples, y_scale, y_zero = operands
    chosen = standard("Where", condition, *_each_dequantized(triples))
    return quantized(chosen, y_scale, y_zero, y_zero.dtype)


@op("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return standard("MaxPool", x.moveaxis(-1, 1), **node.attrs).moveaxis(1, -1)


@op("QGemm", domain=MICROSOFT)
def quantized_gemm(
    node: OnnxNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    a = a.transpose(1, 0) if node.get("transA", 0) else a
    b = b.transpose(1, 0) if node.get("transB", 0) else b
    product = matmul(dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero))
    y = plus(product, bias and dequantized(bias, a_scale * b_scale, None))
    y = y * float(node.get("alpha", 1))
    return y if y_scale is None else quantized(y, y_scale, y_zero, (y_zero or a).dtype)


@op("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return plus(integer_product(a, b, a_zero, b_zero) * (a_scale * b_scale), bias)


@op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    node: OnnxNode,
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = quantized_by_range(x)
    return matmul_integer_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@op("QAttention", domain=MICROSOFT)
def quantized_attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> list[Tensor]:
    projected = matmul_integer_to_float(node, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return self_attention(node, projected, mask, past)


@op("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(node: OnnxNode, x: Tensor, *operands: Any) -> list[Tensor]:
    """The whole input is quantised at once, and the state at each step."""

    def real_weights(levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        by_direction = (t.reshape(levels.shape[0], 1, -1) for t in (scale, zero))
        return dequantized(levels, *by_direction).moveaxis(1, 2)

    def product(values: Tensor, weights: Tensor) -> Tensor:
        return matmul(dequantized(*quantized_by_range(values)), weights)

    w, r, *optional, w_scale, w_zero, r_scale, r_zero = operands
    matrices = real_weights(w, w_scale, w_zero), real_weights(r, r_scale, r_zero)
    return recurrent(replace(node, op_type="LSTM"), x, *matrices, *optional, product=product)


def _unpacked(packed: Tensor, rows: int, bits: int) -> Array:
    """The fields of each byte, lowest first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(packed.value.reshape(rows, -1, 1) >> shifts & 2**bits - 1).reshape(rows, -1)


@op("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    node: OnnxNode,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A layer with the dequantised weights, whatever `accuracy_level` allows a kernel to round."""
    if node.get("weight_prepacked", 0):
        raise UnsupportedError("its weights are packed for one kind of device")
    columns, bits = node.attrs["N"], node.get("bits", 4)
    levels = Constant(_unpacked(packed, columns, bits))[:, : node.attrs["K"]]
    group = groups.value if groups else np.arange(levels.shape[1]) // node.attrs["block_size"]
    zero: Tensor = Constant(np.float32(2 ** (bits - 1)))
    if zeros is not None:
        table = Constant(_unpacked(zeros, columns, bits)) if zeros.dtype == np.uint8 else zeros
        zero = table.reshape(columns, -1)[:, group]
    weights = dequantized(levels, scales.reshape(columns, -1)[:, group], zero)
    return plus(matmul(x, weights.transpose(1, 0)), bias)
