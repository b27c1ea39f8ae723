"""How a value scales: if what it is made of doubles, one of degree d grows by 2^d."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import StepKind, is_step, results, step_of
from onnxcshap.graph.transpose import VIEWS

_STEPS_WITH_FORMULAS = (StepKind.RELU, StepKind.ACTIVATION, StepKind.TWO_PLAYER, StepKind.PRODUCT)


def _is_one_plus_exp(node: Node) -> bool:
    """A sigmoid's divisor, which never gets small."""
    return node.op == "add" and {arg.op for arg in node.args} == {"literal", "exp"}


def _of_exponential(power: Node, degrees: Mapping[Node, float]) -> float:
    """exp(c·log v + d) grows as v^c, as a gain that is worked out in decibels does.

    Returns c times the degree of v, or NaN if the power has another form.
    """
    if power.op == "log":
        return degrees.get(power.args[0], 0)
    varying = [arg for arg in power.args if arg in degrees]
    if len(varying) != 1:
        return math.nan
    inner = varying[0]
    other = power.args[-1] if power.args[0] is inner else power.args[0]
    if power.op == "neg" or (power.op == "sub" and inner is power.args[1]):
        return -_of_exponential(inner, degrees)
    if power.op in ("add", "sub", "max", "min"):
        return _of_exponential(inner, degrees)
    if other.op == "literal" and power.op == "mul":
        return _of_exponential(inner, degrees) * other.number
    if other.op == "literal" and power.op == "div" and other is power.args[1] and other.number:
        return _of_exponential(inner, degrees) / other.number
    return math.nan


def _of_operation(node: Node, degrees: Mapping[Node, float]) -> float:
    """Constant terms, such as a norm's ε, do not count. Of several terms the lowest does, since
    that is the one which is largest where the input is faint."""
    first, last = (degrees.get(arg, 0) for arg in (node.args[0], node.args[-1]))
    terms = node.args[node.op == "where" :]
    lowest = min((degrees[arg] for arg in terms if arg in degrees), default=0)
    if node.op == "mul":
        return first + last
    if node.op == "div":
        return first - last
    if node.op == "sqrt":
        return first / 2
    if node.op == "pow" and node.args[1].op == "literal":
        return first * node.args[1].number
    base = node.args[0]
    if node.op == "exp" or (node.op == "pow" and base.op == "literal" and base.number > 0):
        rate = 1 if node.op == "exp" else math.log(base.number)
        degree = rate * _of_exponential(node.args[-1], degrees)
        return 1 if math.isnan(degree) else degree
    if _is_one_plus_exp(node):
        return 0
    keeps_scale = node.op in (*VIEWS, "add", "sub", "neg", "abs", "max", "min", "where")
    return lowest if keeps_scale else 1


def degrees_of(outputs: Sequence[Node], inputs: Mapping[Node, float]) -> dict[Node, float]:
    """Of each node that depends on the inputs, in a graph of steps.

    A degree counts from the last sum, layer or other function before the node. So it is
    negative for a gain such as 1/σ, wherever in the network that stands.
    """
    degrees = dict(inputs)
    for node in ancestors(outputs):
        if node in degrees or not any(arg in degrees for arg in node.args):
            continue
        if is_step(node, *_STEPS_WITH_FORMULAS):
            body = step_of(node).body
            pairs = zip(body.params, node.args, strict=True)
            given = {param: degrees[arg] for param, arg in pairs if arg in degrees}
            inner = degrees_of(body.outputs, given)
            degrees[node] = 0
            degrees |= {
                v: inner.get(o, 0) for v, o in zip(results(node), body.outputs, strict=True)
            }
        elif is_step(node, StepKind.INVERSE):
            degrees |= {node: 0, results(node)[0]: -1}
        else:
            degrees[node] = _of_operation(node, degrees)
    return degrees
