"""Derivatives of elementwise formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxcshap.graph.formula import exp, log, sign, sqrt, where
from onnxcshap.graph.node import ZERO, Node, ancestors, literal

# Each takes the result y and the argument a. Operations not listed are flat almost everywhere.
_SLOPES: dict[str, Callable[[Node, Node], Node]] = {
    "neg": lambda y, a: literal(-1),
    "abs": lambda y, a: sign(a),
    "sqrt": lambda y, a: 0.5 / y,
    "exp": lambda y, a: y,
    "expm1": lambda y, a: exp(a),
    "log": lambda y, a: 1 / a,
    "log1p": lambda y, a: 1 / (1 + a),
    "sin": lambda y, a: a.apply("cos"),
    "cos": lambda y, a: -a.apply("sin"),
    "tan": lambda y, a: 1 + y * y,
    "asin": lambda y, a: 1 / sqrt(1 - a * a),
    "acos": lambda y, a: -1 / sqrt(1 - a * a),
    "atan": lambda y, a: 1 / (1 + a * a),
    "sinh": lambda y, a: a.apply("cosh"),
    "cosh": lambda y, a: a.apply("sinh"),
    "tanh": lambda y, a: 1 - y * y,
    "asinh": lambda y, a: 1 / sqrt(a * a + 1),
    "acosh": lambda y, a: 1 / sqrt(a * a - 1),
    "atanh": lambda y, a: 1 / (1 - a * a),
    "erf": lambda y, a: 2 / math.sqrt(math.pi) * exp(-a * a),
}


def _tangent(y: Node, d: Sequence[Node]) -> Node:
    a, b = y.args[0], y.args[-1]
    match y.op:
        case "add" | "sub":
            return d[0].apply(y.op, d[1])
        case "mul":
            return d[0] * b + a * d[1]
        case "div":
            return (d[0] - y * d[1]) / b
        case "max":
            return where(a > b, d[0], d[1])
        case "min":
            return where(a < b, d[0], d[1])
        case "pow":
            return d[0] * (b * a.apply("pow", b - 1)) + d[1] * (y * log(a))
        case "fmod":
            return d[0] - (a / b).apply("trunc") * d[1]
        case "where":
            return where(a, d[1], d[2])
    return _SLOPES[y.op](y, a) * d[0] if y.op in _SLOPES else ZERO


def derivatives(outputs: Sequence[Node], by: Node) -> list[Node]:
    """The derivative of each elementwise output with respect to one of its inputs."""
    tangents = {by: literal(1)}
    for node in ancestors(outputs):
        if any(arg in tangents for arg in node.args):
            tangents[node] = _tangent(node, [tangents.get(arg, ZERO) for arg in node.args])
    return [tangents.get(output, ZERO) for output in outputs]
