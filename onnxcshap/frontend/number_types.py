"""What a model's number types mean for computing it in floats."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnxcshap.frontend.model import Model
from onnxcshap.frontend.tensor import Constant, Tensor, is_integer
from onnxcshap.frontend.walker import nodes_on_data

_BYTE = 256


def computes_in_float64(model: Model) -> bool:
    """Whether an input is float64 or complex128, or the data is cast to one of them."""
    wide = (TensorProto.DOUBLE, TensorProto.COMPLEX128)
    return any(port.dtype == np.float64 for port in model.inputs) or any(
        node.op == "Cast" and node.attrs.get("to") in wide for node in nodes_on_data(model)
    )


def _bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    bounds = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(bounds.min), int(bounds.max)


def wraps(x: Tensor) -> bool:
    """Constants wrap by themselves. Wider integers overflow only where floats are not exact."""
    return is_integer(x.dtype) and x.dtype.itemsize <= 2 and not isinstance(x, Constant)


def wrapped(x: Tensor, source: np.dtype[Any] | None = None) -> Tensor:
    """Whole numbers, brought into the range of their type. They may come from a `source` type."""
    if not wraps(x) or source == np.bool_:
        return x
    low, high = _bounds(x.dtype)
    if source and is_integer(source) and low <= _bounds(source)[0] <= _bounds(source)[1] <= high:
        return x
    numbers, count = x.retyped(np.float32), high - low + 1
    return (numbers - ((numbers - low) / count).apply("floor") * count).retyped(x.dtype)


def wrapped_product(a: Tensor, b: Tensor) -> Tensor:
    """Of 16 bits, it is taken a byte of `b` at a time, since float32 is exact only to 24 bits."""
    if not wraps(product := a * b) or product.dtype.itemsize == 1:
        return wrapped(product)
    a, b = a.retyped(np.float32), b.retyped(np.float32)
    high = (b / _BYTE).apply("floor")
    parts = [wrapped((a * byte).retyped(product.dtype)) for byte in (high, b - high * _BYTE)]
    return wrapped(wrapped(parts[0] * _BYTE) + parts[1])


def usual_dtype(model: Model) -> str:
    return "float64" if computes_in_float64(model) else "float32"
