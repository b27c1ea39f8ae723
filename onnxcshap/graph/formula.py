"""The elementwise operations, and the NumPy-like notation that formulas are written in.

Truth values are the numbers 0 and 1, so one number type serves a whole graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np

from onnxcshap.plumbing.arrays import Array


def _erf(a: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[np.asarray(a).dtype])(a))


Elementwise = Literal[
    "add", "sub", "mul", "div", "neg", "abs", "max", "min", "pow", "fmod", "sqrt", "exp", "expm1",
    "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh",
    "acosh", "atanh", "erf", "floor", "ceil", "trunc", "rint", "less", "less_equal", "equal",
    "and", "or", "not", "where",
]  # fmt: skip
# graph/primitives.py says what the others mean.
Op = Elementwise | Literal[
    "input", "literal", "constant", "take", "pack", "reduce", "linear", "guide", "call", "select",
    "step", "scan", "result",
    "fma", "copysign", "power_of_two", "exponent",  # only inside the CPU's kernels
]  # fmt: skip

MEANINGS: dict[Op, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
    "fmod": np.fmod,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": _erf,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
}

TRUTH_VALUED = frozenset({"less", "less_equal", "equal", "and", "or", "not"})


F = TypeVar("F", bound="Formula")


class Formula:
    """Operators for anything that can apply an elementwise operation."""

    __slots__ = ()
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    @classmethod
    def elementwise(cls, op: Op, operands: Sequence[Any]) -> Self:
        raise NotImplementedError

    def apply(self, op: Op, *others: Self | float) -> Self:
        return self.elementwise(op, (self, *others))

    def __add__(self, other: Self | float) -> Self:
        return self.apply("add", other)

    def __radd__(self, other: float) -> Self:
        return self.apply("add", other)

    def __sub__(self, other: Self | float) -> Self:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Self:
        return self.elementwise("sub", (other, self))

    def __mul__(self, other: Self | float) -> Self:
        return self.apply("mul", other)

    def __rmul__(self, other: float) -> Self:
        return self.apply("mul", other)

    def __truediv__(self, other: Self | float) -> Self:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Self:
        return self.elementwise("div", (other, self))

    def __neg__(self) -> Self:
        return self.apply("neg")

    def __abs__(self) -> Self:
        return self.apply("abs")

    def __lt__(self, other: Self | float) -> Self:
        return self.apply("less", other)

    def __le__(self, other: Self | float) -> Self:
        return self.apply("less_equal", other)

    def __gt__(self, other: Self | float) -> Self:
        return self.elementwise("less", (other, self))

    def __ge__(self, other: Self | float) -> Self:
        return self.elementwise("less_equal", (other, self))

    def __and__(self, other: Self) -> Self:
        return self.apply("and", other)

    def __or__(self, other: Self) -> Self:
        return self.apply("or", other)

    def __invert__(self) -> Self:
        return self.apply("not")

    def equals(self, other: Self | float) -> Self:
        return self.apply("equal", other)

    def is_finite(self) -> Self:
        return self.apply("abs") < math.inf


def where(condition: F, chosen: F | float, otherwise: F | float) -> F:
    return condition.apply("where", chosen, otherwise)


def maximum(a: F, b: F | float) -> F:
    return a.apply("max", b)


def minimum(a: F, b: F | float) -> F:
    return a.apply("min", b)


def absolute(a: F) -> F:
    return a.apply("abs")


def sqrt(a: F) -> F:
    return a.apply("sqrt")


def exp(a: F) -> F:
    return a.apply("exp")


def log(a: F) -> F:
    return a.apply("log")


def tanh(a: F) -> F:
    return a.apply("tanh")


def sign(a: F) -> F:
    return where(a > 0, 1, where(a < 0, -1, a * 0))


def sigmoid(a: F) -> F:
    """The logistic function, in a form whose value and derivative never overflow."""
    negative = a < 0
    decay = exp(where(negative, a, -a))
    return where(negative, decay, 1) / (1 + decay)


def finite_or_zero(a: F) -> F:
    return where(a.is_finite(), a, 0)


def rounded(a: F, digits: int, lowest_exponent: int, highest_exponent: int) -> F:
    """The nearest number of a narrower floating-point type, which has so many binary digits."""
    size, steps = absolute(a), 2.0 ** (digits - 1)
    power: Any = 2.0**lowest_exponent  # bisects for the power of two below the number
    for bit in reversed(range((highest_exponent - lowest_exponent).bit_length())):
        higher = power * 2.0 ** (2**bit)
        power = where(size >= higher, higher, power)
    nearest = (a / power * steps).apply("rint") * (1 / steps) * power
    overflows = size >= 2.0**highest_exponent * (2 - 0.5 / steps)
    return where(overflows, a * math.inf, nearest)
