"""Operators whose results are known before the model runs."""

from __future__ import annotations

import math

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.folding import fold
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, full


@op("Constant")
def constant(node: OnnxNode) -> Tensor:
    ((kind, value),) = node.attrs.items()
    if isinstance(value, Constant):
        return value
    if "string" in kind:
        raise UnsupportedError("strings have no rule")
    return Constant(np.array(value, np.float32 if "float" in kind else np.int64))


@op("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Tensor) -> Tensor:
    number = node.get("value", Constant(np.float32(0)))
    return full(shape.value.tolist(), number.value.reshape(()), number.dtype)


@op("Shape")
def shape(node: OnnxNode, x: Tensor) -> Tensor:
    return Constant(np.array(x.shape[node.get("start") : node.get("end")], np.int64))


@op("Size")
def size(node: OnnxNode, x: Tensor) -> Tensor:
    return Constant(np.int64(x.size))


@op("Range")
def range_(node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (tensor.value.item() for tensor in (start, limit, delta))
    (count,) = check_size([max(math.ceil((last - first) / step), 0)])
    return Constant((first + step * np.arange(count)).astype(start.dtype))


@op("EyeLike")
def eye_like(node: OnnxNode, x: Tensor) -> Tensor:
    dtype = tensor_dtype_to_np_dtype(node.attrs["dtype"]) if node.get("dtype") else x.dtype
    rows, columns = check_size(x.shape)
    return Constant(np.eye(rows, columns, node.get("k", 0), dtype))


@op("HannWindow", "HammingWindow", "BlackmanWindow")
def window(node: OnnxNode, length: Tensor) -> Tensor:
    (count,) = check_size([length.value.item()])
    alpha, beta = (0.54, 0.46) if node.opset >= 29 else (25 / 46, 21 / 46)
    weights = {
        "HannWindow": (0.5, -0.5),
        "HammingWindow": (node.get("alpha", alpha), -node.get("beta", beta)),
        "BlackmanWindow": (0.42, -0.5, 0.08),
    }[node.op_type]
    angles = 2 * np.pi * np.arange(count) / max(count - 1 + node.get("periodic", 1), 1)
    values = sum(weight * np.cos(k * angles) for k, weight in enumerate(weights))
    return Constant(values).astype(tensor_dtype_to_np_dtype(node.get("output_datatype", 1)))


@op("MelWeightMatrix")
def mel_weights(node: OnnxNode, bands: Tensor, dft_length: Tensor, *edges: Tensor) -> list[Tensor]:
    check_size([max(dft_length.value.item(), 0) // 2 + 1, max(bands.value.item(), 1)])
    return fold(node, bands, dft_length, *edges)
