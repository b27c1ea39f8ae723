"""Turns `where` into arithmetic, which ONNX Runtime runs ten times as fast.

c·a + (1 − c)·b is exact, but lets a NaN or an infinity out of the branch that is not taken. So it
is used only where both branches are finite whenever the explained inputs are, overflow apart.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.exporting.tabulation import Tabulated
from onnxcshap.graph.formula import MEANINGS, TRUTH_VALUED, Op
from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import rebuild, rewrite
from onnxcshap.graph.routines import Routine, routine_of
from onnxcshap.plumbing.arrays import Array

_HUGE = 1e15  # a larger constant is a mask's stand-in for infinity, and soon overflows
_MONOTONE = {"add", "sub", "mul", "neg", "min", "max", "tanh", "atan", "floor", "ceil", "rint"}


@dataclass(frozen=True)
class PositivePart(Routine):
    """Each element that is above 0, and 0 for the rest, NaN included. It only runs traced."""

    count: int

    @property
    def size(self) -> int:
        return self.count

    def run(self, xp: Any, *arrays: Any) -> Any:
        return arrays[0].then("ThresholdedRelu", alpha=0.0)


class _Range(NamedTuple):
    """The bounds of a value that is finite. An infinite bound is only an unknown one."""

    low: float = -math.inf
    high: float = math.inf


def _of_numbers(values: Array) -> _Range | None:
    low, high = float(values.min()), float(values.max())
    return _Range(low, high) if -_HUGE < low <= high < _HUGE else None


def _at_corners(op: Op, args: Sequence[_Range]) -> _Range:
    """For an operation that is monotone in each argument. NaN is 0·∞, ∞/∞ or ∞ − ∞ of bounds."""
    with np.errstate(all="ignore"):
        corners = [float(MEANINGS[op](*corner)) for corner in itertools.product(*args)]
    corners = [0 if math.isnan(corner) else corner for corner in corners]
    return _Range(min(corners), max(corners))


def _hull(args: Sequence[_Range]) -> _Range:
    return _Range(min(arg.low for arg in args), max(arg.high for arg in args))


def _of_finite(node: Node, args: Sequence[_Range]) -> _Range | None:
    """The range of a node whose arguments are finite, or None if it need not be finite."""
    match node.op:
        case "where":
            return _hull(args)
        case "take" | "pack":
            return _hull([*args, _Range(0, 0)])
        case "abs":
            return _Range(0)
        case "mul" if node.args[0] is node.args[1]:
            return _Range(0)
        case "sqrt" if args[0].low >= 0:
            return _at_corners("sqrt", args)
        case "div" if args[1].low > 1 / _HUGE:
            return _at_corners("div", args)
        case "sin" | "cos" | "erf":
            return _Range(-1, 1)
        case "reduce" if node.reduction.combine == "add":
            return _Range(0) if args[0].low >= 0 else _Range()
        case "linear" if _of_numbers(node.layer.weights):
            return _Range()
        case "call" if routine_of(node).linear:
            return _Range()
    return _at_corners(node.op, args) if node.op in _MONOTONE else None


def _range(node: Node, args: Sequence[_Range | None]) -> _Range | None:
    if node.op in TRUTH_VALUED:
        return _Range(0, 1)
    if node.op in ("literal", "constant"):
        return _of_numbers(np.asarray(getattr(node.attr, "array", node.attr)))
    if isinstance(node.attr, Tabulated):
        return _of_numbers(node.attr.entries)
    values = args[1:] if node.op == "where" else args
    return None if None in values else _of_finite(node, [arg for arg in values if arg])


def _in_one_step(condition: Node, chosen: Node, otherwise: Node) -> Node | None:
    """A choice of the greater or the lesser of two finite values, or whether to add to one."""
    if chosen.op == "add" and chosen.args[0] is otherwise:
        return otherwise + condition * chosen.args[1]
    if condition.op in ("less", "less_equal") and set(condition.args) == {chosen, otherwise}:
        return chosen.apply("min" if chosen is condition.args[0] else "max", otherwise)
    return None


def _guarded_quotient(condition: Node, quotient: Node, otherwise: Node, divisor: _Range) -> Node:
    """Where it is not taken, a quotient of finite values becomes 0 over something positive."""
    above, below = quotient.args
    if divisor.low >= 0 and condition is (above > 0) and otherwise is ZERO:
        return PositivePart(quotient.size)(quotient)
    below = below if divisor.low >= 0 else condition * below
    return condition * above / (below + (1 - condition)) + (1 - condition) * otherwise


def blend(outputs: Sequence[Node], finite: Collection[Node]) -> list[Node]:
    """`finite` holds the inputs that are. Layers must have no bias of their own."""
    ranges: dict[Node, _Range | None] = {}

    def change(node: Node, args: list[Node]) -> Node:
        arg_ranges = [ranges[arg] for arg in node.args]
        ranges[node] = _Range() if node in finite else _range(node, arg_ranges)
        if node.op != "where" or args[0].op not in TRUTH_VALUED or not arg_ranges[2]:
            return rebuild(node, args)
        condition, chosen, otherwise = args
        if arg_ranges[1]:
            return _in_one_step(*args) or condition * chosen + (1 - condition) * otherwise
        terms = [ranges[arg] for arg in node.args[1].args]
        if node.args[1].op == chosen.op == "div" and terms[0] and terms[1]:
            return _guarded_quotient(condition, chosen, otherwise, terms[1])
        return rebuild(node, args)

    return rewrite(outputs, change)
