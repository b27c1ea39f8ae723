"""Turns `where` into arithmetic, which ONNX Runtime runs ten times as fast.

c·a + (1 − c)·b is exact, but lets a NaN or an infinity out of the branch that is not taken. So it
is used only where both branches are finite whenever the explained inputs are, overflow apart.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import IntEnum

import numpy as np

from onnxcshap.exporting.tabulation import Table
from onnxcshap.graph.formula import TRUTH_VALUED
from onnxcshap.graph.index import Array
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import rebuild, rewrite

_HUGE = 1e15  # a larger constant is a mask's stand-in for infinity, and soon overflows
_KEEP_FINITE = {"sub", "neg", "sin", "cos", "tanh", "atan", "erf", "floor", "ceil", "rint"}


class _Known(IntEnum):
    """What is sure of a value. Each level implies those below it."""

    NOTHING = 0
    FINITE = 1
    NONNEGATIVE = 2
    POSITIVE = 3


def _of_numbers(values: Array) -> _Known:
    least = values.min()
    if not -_HUGE < least <= values.max() < _HUGE:
        return _Known.NOTHING
    return _Known.POSITIVE if least > 1 / _HUGE else _Known(_Known.FINITE + int(least >= 0))


def _known(node: Node, args: Sequence[_Known]) -> _Known:
    if node.op in TRUTH_VALUED:
        return _Known.NONNEGATIVE
    if node.op in ("literal", "constant"):
        return _of_numbers(np.asarray(getattr(node.attr, "array", node.attr)))
    if isinstance(node.attr, Table):
        return _of_numbers(node.attr.entries)
    least = min(args[node.op == "where" :], default=_Known.NOTHING)
    if least is _Known.NOTHING:
        return least
    match node.op:
        case "where" | "min":
            return least
        case "max":
            return max(args)
        case "add":
            return max(args) if least >= _Known.NONNEGATIVE else least
        case "abs":
            return max(least, _Known.NONNEGATIVE)
        case "mul" if node.args[0] is node.args[1]:
            return _Known.NONNEGATIVE
        case "sqrt" if least >= _Known.NONNEGATIVE:
            return least
        case "mul" | "take" | "pack":
            return min(least, _Known.NONNEGATIVE)
        case "div" if args[1] is _Known.POSITIVE:
            return min(least, _Known.NONNEGATIVE)
        case "reduce" if node.attr.combine == "add":
            return min(least, _Known.NONNEGATIVE)
        case "linear":
            return min(_of_numbers(node.attr.weights), _Known.FINITE)
        case "call" if node.attr.linear:
            return _Known.FINITE
    return _Known.FINITE if node.op in _KEEP_FINITE else _Known.NOTHING


def blend(outputs: Sequence[Node], finite: Collection[Node]) -> list[Node]:
    """`finite` holds the inputs that are. Layers must have no bias of their own."""
    known: dict[Node, _Known] = {}

    def change(node: Node, args: list[Node]) -> Node:
        facts = [known[arg] for arg in node.args]
        known[node] = _Known.FINITE if node in finite else _known(node, facts)
        if node.op != "where" or args[0].op not in TRUTH_VALUED or not facts[2]:
            return rebuild(node, args)
        condition, chosen, otherwise = args
        if facts[1]:
            return condition * chosen + (1 - condition) * otherwise
        quotient = node.args[1]
        if quotient.op == chosen.op == "div" and all(known[arg] for arg in quotient.args):
            # A guarded quotient. Where it is not taken, it becomes 0 over something positive.
            above, below = chosen.args
            below = below if known[quotient.args[1]] >= _Known.NONNEGATIVE else condition * below
            return condition * above / (below + (1 - condition)) + (1 - condition) * otherwise
        return rebuild(node, args)

    return rewrite(outputs, change)
