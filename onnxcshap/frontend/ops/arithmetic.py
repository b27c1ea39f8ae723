"""Elementwise arithmetic, comparisons and casts."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.choice import Choice, Contest
from onnxcshap.frontend.number_types import wrapped, wrapped_product
from onnxcshap.frontend.quantization import to_levels
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, is_integer, stack
from onnxcshap.frontend.windows import Windows
from onnxcshap.graph.formula import MEANINGS, Op, maximum, minimum, sign, where

_SAME_NAME = """Add Sub Mul Neg Abs Sqrt Erf Exp Log Floor Ceil And Or Not Sin Cos Tan Asin Acos
Atan Equal Sinh Cosh Tanh Asinh Acosh Atanh Expm1 Log1p"""
_PRIMITIVES: dict[str, Op] = {
    **{name: own for name in _SAME_NAME.split() for own in MEANINGS if own == name.lower()},
    "Round": "rint",
    "Less": "less",
    "LessOrEqual": "less_equal",
}


@op(*_PRIMITIVES)
def primitive(node: OnnxNode, first: Tensor, *others: Tensor) -> Tensor:
    if node.op_type == "Mul":
        return wrapped_product(first, *others)
    result = first.apply(_PRIMITIVES[node.op_type], *others)
    may_overflow = node.op_type in ("Add", "Sub", "Neg", "Abs")
    return wrapped(result) if may_overflow else result


def truncated(x: Tensor) -> Tensor:
    """A result that may have a fraction, as its type holds it."""
    return x.apply("trunc") if is_integer(x.dtype) and not isinstance(x, Constant) else x


@op("Pow")
def power(node: OnnxNode, base: Tensor, exponent: Tensor) -> Tensor:
    result = base.apply("pow", exponent)
    return result if is_integer(exponent.dtype) else truncated(result)


@op("Identity")
def identity(node: OnnxNode, x: Tensor) -> Tensor:
    return x


@op("Greater")
def greater(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return a > b


@op("GreaterOrEqual")
def greater_or_equal(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@op("Xor")
def xor(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return ~a.equals(b)


@op("Div")
def div(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    if not is_integer(a.dtype):
        return a / b
    if isinstance(a, Constant) and isinstance(b, Constant):  # exact beyond 2^53
        return Constant((a.value - np.fmod(a.value, b.value)) // b.value)
    return (a - a.apply("fmod", b)) / b


@op("Mod")
def mod(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    remainder = a.apply("fmod", b)
    if node.get("fmod", 0):
        return remainder
    signs_differ = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    return remainder + where(signs_differ, b, 0)


@op("Reciprocal")
def reciprocal(node: OnnxNode, x: Tensor) -> Tensor:
    return 1 / x


@op("Sign")
def sign_(node: OnnxNode, x: Tensor) -> Tensor:
    return sign(x)


@op("IsNaN")
def is_nan(node: OnnxNode, x: Tensor) -> Tensor:
    return ~x.equals(x)


@op("IsInf")
def is_inf(node: OnnxNode, x: Tensor) -> Tensor:
    positive = x.equals(np.inf if node.get("detect_positive", 1) else np.nan)
    return positive | x.equals(-np.inf if node.get("detect_negative", 1) else np.nan)


@op("Where")
def where_(node: OnnxNode, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if any(isinstance(t, Constant | Choice) for t in (condition, a, b)):
        return where(condition, a, b)
    if a.dtype == np.bool_:
        return (condition & a) | (~condition & b)
    # Each branch is masked on its own, so what it holds while masked (NaN, often) stays there.
    return where(condition, a, 0) + where(condition, 0, b)


@op("Sum", "Mean")
def sum_(node: OnnxNode, *terms: Tensor) -> Tensor:
    total: Tensor = functools.reduce(operator.add, terms)
    return total / len(terms) if node.op_type == "Mean" else total


@op("Max", "Min")
def extreme(node: OnnxNode, *operands: Tensor) -> Tensor:
    greatest = node.op_type == "Max"
    if sum(not isinstance(t, Constant) for t in operands) <= 2:
        return functools.reduce(maximum if greatest else minimum, operands)
    keys = stack([t if greatest else -t for t in operands], 0)
    best = Contest(Windows.along(keys, [0])).maximum()[0]
    return best if greatest else -best


@op("Clip")
def clip(
    node: OnnxNode, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    floor, ceiling = node.get("min", low), node.get("max", high)
    x = x if floor is None else maximum(x, floor)
    return x if ceiling is None else minimum(x, ceiling)


def _converted(node: OnnxNode, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if dtype.kind == "O" or dtype.name == "float8_e8m0fnu":
        raise UnsupportedError("no rule for a cast to strings or to bare exponents")
    if dtype.name.startswith("float8"):
        return to_levels(x, None, dtype, node.get("saturate", 1))
    return wrapped(x.astype(dtype), x.dtype)


@op("Cast")
def cast(node: OnnxNode, x: Tensor) -> Tensor:
    """A cast to integers or to a narrower float rounds, and is explained as an activation.
    Integers of up to 16 bits wrap, here and in arithmetic. A constant infinity becomes the nearest
    integer."""
    return _converted(node, x, tensor_dtype_to_np_dtype(node.attrs["to"]))


@op("CastLike")
def cast_like(node: OnnxNode, x: Tensor, like: Tensor) -> Tensor:
    return _converted(node, x, like.dtype)
