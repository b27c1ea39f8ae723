"""Bitwise operators. Integers that depend on the input are floats, so these are arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.graph.formula import minimum, where

_ON_BITS: dict[str, tuple[np.ufunc, Callable[[Tensor, Tensor], Tensor]]] = {
    "BitwiseAnd": (np.bitwise_and, operator.and_),
    "BitwiseOr": (np.bitwise_or, operator.or_),
    "BitwiseXor": (np.bitwise_xor, lambda a, b: ~a.equals(b)),
}


def _width(x: Tensor) -> int:
    return 1 if x.dtype == np.bool_ else 8 * x.dtype.itemsize


def _bit(x: Tensor, place: int) -> Tensor:
    shifted = (x.retyped(np.float64) * 0.5**place).apply("floor")
    return ~shifted.apply("fmod", 2).equals(0)


@op(*_ON_BITS)
def bitwise(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    on_numbers, on_bits = _ON_BITS[node.op_type]
    check_size(np.broadcast_shapes(a.shape, b.shape))
    if isinstance(a, Constant) and isinstance(b, Constant):
        return Constant(on_numbers(a.value, b.value))
    top, *others = (
        on_bits(_bit(a, place), _bit(b, place)).retyped(a.dtype)
        for place in reversed(range(_width(a)))
    )
    result = -top if a.dtype.kind == "i" else top
    for bit in others:
        result = result * 2 + bit
    return result


@op("BitwiseNot")
def bitwise_not(node: OnnxNode, x: Tensor) -> Tensor:
    if isinstance(x, Constant):
        return Constant(~x.value)
    return (-1 if x.dtype.kind == "i" else 2 ** _width(x) - 1) - x


@op("BitShift")
def bit_shift(node: OnnxNode, x: Tensor, places: Tensor) -> Tensor:
    is_left, width = node.attrs["direction"] == "LEFT", _width(x)
    check_size(np.broadcast_shapes(x.shape, places.shape))
    if isinstance(x, Constant) and isinstance(places, Constant):
        return Constant(x.value << places.value if is_left else x.value >> places.value)
    numbers, places = x.retyped(np.float64), places.retyped(np.float64)
    factor: Tensor = Tensor.elementwise(
        "pow", (2, where(places < 0, width, minimum(places, width)))
    )
    if not is_left:
        return (numbers / factor).apply("floor").retyped(x.dtype)
    low, modulus = (numbers * factor).apply("fmod", 2.0**width), 2.0**width
    if x.dtype.kind == "i":
        low = where(
            low >= modulus / 2, low - modulus, where(low < -modulus / 2, low + modulus, low)
        )
    return low.retyped(x.dtype)
