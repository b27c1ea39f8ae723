"""The common transcendental functions in float32, as arithmetic that runs on whole vectors.

Each polynomial interpolates its function at Chebyshev points, to within float32 rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from onnxcshap.graph.formula import F, absolute, maximum, minimum, where


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> Any:
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _horner(x: F, coefficients: Sequence[float]) -> F:
    value = x.apply("fma", coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        value = x.apply("fma", value, coefficient)
    return value


def _signed_as(x: F, magnitude: F) -> F:
    return magnitude.apply("copysign", x)


def _less_multiples(x: F, count: F, unit: float, pieces: int) -> F:
    """x − count · unit, with the unit in pieces of so few bits that each product is exact."""
    for piece in range(pieces):
        mantissa, exponent = math.frexp(unit)
        part = unit if piece == pieces - 1 else math.ldexp(round(mantissa * 2**9), exponent - 9)
        x, unit = count.apply("fma", -part, x), unit - part
    return x


def _exp_remainder(t: float) -> float:
    return sum(t**k / math.factorial(k + 2) for k in range(12))


def _exp_parts(x: F) -> tuple[F, F]:
    """n and m, with exp x = 2ⁿ · (1 + m)."""
    n = (x * (1 / math.log(2))).apply("rint")
    t = _less_multiples(x, n, math.log(2), 2)
    return n, (t * t).apply("fma", _horner(t, _coefficients(_exp_remainder, -0.35, 0.35, 4)), t)


def _exp(x: F) -> F:
    n, m = _exp_parts(minimum(maximum(x, -104), 89))
    half = (n * 0.5).apply("floor")
    return (1 + m) * half.apply("power_of_two") * (n - half).apply("power_of_two")


def _expm1(x: F) -> F:
    n, m = _exp_parts(minimum(maximum(x, -20), 89))
    half_scale = (n - 1).apply("power_of_two")
    return where(n.equals(0), m, 2 * half_scale.apply("fma", m, half_scale - 0.5))


def _tanh(x: F) -> F:
    m = _expm1(-2 * absolute(x))
    return _signed_as(x, m / (m + 2))


def _log(x: F) -> F:
    shift = where(x < 2.0**-100, 32, where(x > 2.0**100, -32, 0))
    scaled = x * shift.apply("power_of_two")
    n = (scaled * math.sqrt(2)).apply("exponent")
    m = scaled * (-n).apply("power_of_two")
    s = (m - 1) / (m + 1)
    series = (s * s * s).apply("fma", _horner(s * s, [2 / 3, 2 / 5, 2 / 7, 2 / 9]), 2 * s)
    value = (n - shift).apply("fma", math.log(2), series)
    return where(x > 0, where(x < math.inf, value, x), where(x.equals(0), -math.inf, math.nan))


def _log1p(x: F) -> F:
    u = 1 + x
    return _log(u) - where((u > 0) & (u < math.inf), (u - 1 - x) / u, 0)


def _atan_ratio(square: float) -> float:
    return (math.atan(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _atan(x: F) -> F:
    steep = absolute(x) > 1
    t = where(steep, 1 / absolute(x), absolute(x))
    angle = (t * t * t).apply("fma", _horner(t * t, _coefficients(_atan_ratio, 0, 1, 8)), t)
    return _signed_as(x, where(steep, math.pi / 2 - angle, angle))


def _shifted_sine(x: F, quarter_turns: int) -> F:
    """Right to rounding up to |x| = 5e4, and beyond that to within the rounding of x itself."""
    n = (x * (2 / math.pi)).apply("rint")
    t = minimum(maximum(_less_multiples(x, n, math.pi / 2, 4), -1), 1)
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(11)]
    sine = (t * t * t).apply("fma", _horner(t * t, series[3::2]), t)
    quadrant = n + quarter_turns
    quadrant = quadrant - 4 * (quadrant * 0.25).apply("floor")
    value = where(quadrant.equals(1) | quadrant.equals(3), _horner(t * t, series[::2]), sine)
    return where(quadrant < 2, value, -value)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(offset: float) -> float:
    return math.log(math.erfc(offset + 1))


def _erf(x: F) -> F:
    near = x * _horner(x * x, _coefficients(_erf_ratio, 0, 1, 6))
    far = 1 - _exp(_horner(minimum(absolute(x), 4) - 1, _coefficients(_log_erfc, 0, 3, 8)))
    return where(absolute(x) < 1, near, _signed_as(x, far))


FLOAT32: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "atan": _atan,
    "sin": lambda x: _shifted_sine(x, 0),
    "cos": lambda x: _shifted_sine(x, 1),
    "erf": _erf,
}
