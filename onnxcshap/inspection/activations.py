"""Names an activation by what it computes, however the model spells it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import MEANINGS
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import step_of
from onnxcshap.plumbing.arrays import Array

_TOLERANCE = 2e-3  # models add small epsilons, and approximate GELU
_ELEMENTS = 32  # at which a threshold or a slope that differs by channel is tried
_POINTS = (np.geomspace(0.2, 8, 96) * np.exp(2.4j * np.arange(1, 97)))[:, None]

_Formulas = Mapping[str, Callable[[Array], Array]]

_OF_REAL: _Formulas = {
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "GELU": lambda x: x * (1 + MEANINGS["erf"](x / math.sqrt(2))),
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hard swish": lambda x: x * np.clip(x + 3, 0, 6),
    "softplus": lambda x: np.logaddexp(0, x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "abs": np.abs,
    "square": np.square,
    "square root": np.sqrt,
    "reciprocal": np.reciprocal,
    "reciprocal square root": lambda x: x**-0.5,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "rounding": np.rint,
}
_COMPLEX_TO_REAL: _Formulas = {
    "magnitude": np.abs,
    "squared magnitude": lambda z: abs(z) ** 2,
    "log magnitude": lambda z: np.log(abs(z)),
    "log1p magnitude": lambda z: np.log1p(abs(z)),
    "angle": np.angle,
    "product of the parts": lambda z: z.real * z.imag,
}
_COMPLEX_TO_COMPLEX: _Formulas = {
    "zReLU": lambda z: z * ((z.real > 0) & (z.imag > 0)),
    "cardioid": lambda z: z * (1 + np.cos(np.angle(z))) / 2,
    "phase": lambda z: z / abs(z),
    "tanh of the magnitude": lambda z: z * np.tanh(abs(z)) / abs(z),
    "complex square": np.square,
    "complex exp": np.exp,
    "complex log": np.log,
    "complex tanh": np.tanh,
}


def split_name(name: str) -> str:
    """The name of a real function that is applied to each part."""
    return "CReLU" if name == "ReLU" else f"split {name}"


def _close(values: Array, expected: Array) -> bool:
    return bool((abs(values - expected) <= _TOLERANCE * (1 + abs(expected))).all())


def _follows(values: Array, formula: Array) -> bool:
    """Whether the values are the formula's up to a scale and a shift, where that is defined."""
    defined = np.isfinite(formula[:, 0])
    values, basis = values[defined], np.hstack([formula, np.ones_like(formula)])[defined]
    if not np.isfinite(values).all():
        return False
    weights = np.linalg.lstsq(basis, values)[0]
    scales = np.where(abs(weights[0]) > 1e-9, weights[0], np.nan)
    return _close((values - weights[1]) / scales, basis[:, :1])


def _lookup(formulas: _Formulas, points: Array, values: Array) -> str | None:
    return next((name for name, f in formulas.items() if _follows(values, f(points))), None)


def _of_real(x: Array, values: Array) -> str | None:
    if _close(values, x):  # a cast to a narrower float
        return "rounding"
    lowest = x.argmin()
    leaks = _close(values, np.where(x > 0, x, x * values[lowest] / x[lowest]))
    return _lookup(_OF_REAL, x, values) or ("PReLU" if leaks else None)


def _of_complex(z: Array, values: Array) -> str | None:
    threshold = abs(z[-1]) - abs(values[-1])
    if values.any() and _close(values, np.maximum(abs(z) - threshold, 0) * z / abs(z)):
        return "modReLU"
    if (each := _of_real(z.real, values.real)) and each == _of_real(z.imag, values.imag):
        return split_name(each)
    return next((name for name, f in _COMPLEX_TO_COMPLEX.items() if _close(values, f(z))), None)


def _results(step: Node, parts: list[Array]) -> list[Array]:
    """The step's results at these points, as (points, elements)."""
    held = [
        np.ones((1, 1)) if arg.axes else evaluate([arg], {})[0]  # ones stand for a fixed input
        for arg in step.args[len(parts) :]
    ]
    held = [row[:, np.linspace(0, row.size - 1, _ELEMENTS).astype(int)] for row in held]
    body = step_of(step).body
    values = evaluate(body.outputs, dict(zip(body.params, [*parts, *held], strict=True)))
    return list(np.broadcast_arrays(*values, parts[0])[:-1])


def real_activation(step: Node) -> str:
    """The name of a step of one real value."""
    with np.errstate(all="ignore"):
        names = [_of_real(_POINTS.real, values) for values in _results(step, [_POINTS.real])]
    return " and ".join(dict.fromkeys(name or "activation" for name in names))


def complex_activation(step: Node) -> tuple[str, bool]:
    """The name of a step of one complex value, and whether its result is complex."""
    results = _results(step, [_POINTS.real, _POINTS.imag])
    with np.errstate(all="ignore"):
        names = [_lookup(_COMPLEX_TO_REAL, _POINTS, values) for values in results]
        others = [values for values, name in zip(results, names, strict=True) if not name]
        found = [name for name in names if name]
        if len(others) == 2:
            a, b = others
            name = _of_complex(_POINTS, a + 1j * b) or _of_complex(_POINTS, b + 1j * a)
            found.insert(0, name or "complex activation")
        elif others:
            found.insert(0, "complex activation")
    return " and ".join(dict.fromkeys(found)), len(others) > 1
