"""Finds the steps that divide by something which may be faint, and gives them stable rules.

Norms, whitening, gain control and conjugate gradients all end in one of three steps:

quotient  a / b
gain      a · g, where g falls as some statistic grows: 1/σ, v^-½, an entry of a whitening matrix.
          Or g is a ratio of two statistics, and then its divisor is the step's third argument.
phasor    an activation such as z/|z|, whose slope grows without bound towards zero
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.node import Node, NotConstant, ancestors, dependents, variable
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    is_step,
    rebuild,
    rewrite,
    step_of,
    take,
    with_body,
)
from onnxcshap.structure.degrees import degrees_of
from onnxcshap.structure.forms import moving_args

_NOTHING = 1e-6  # of a degree
_POINTS = np.array([[0.8, 0.6], [-0.28, 0.96]])
_SCALES = np.array([1e-4, 1, 1e4, -1])[:, None]


@dataclass(frozen=True)
class Division:
    """The detail of a quotient or a gain."""

    is_alone: bool  # whether no path through the network has both it and another


def _is_phasor(step: Step) -> bool:
    """Whether some result is odd in z, and has a gain that is huge near 0 and falls for ever."""
    if step.detail != 2:
        return False
    parts = [(_SCALES * part).reshape(1, -1) for part in _POINTS.T]
    given = dict(
        zip(
            step.body.params,
            itertools.chain(parts, itertools.repeat(np.ones((1, 1)))),
            strict=False,
        )
    )
    for values in evaluate(step.body.outputs, given):
        faint, usual, strong, opposite = values.reshape(len(_SCALES), -1) / _SCALES
        with np.errstate(all="ignore"):
            falls = (faint / usual > 10) & (usual / strong > 3)
        if falls.all() and np.allclose(opposite, usual, 1e-3, 0):
            return True
    return False


def _is_quotient(node: Node) -> bool:
    return is_step(node, StepKind.TWO_PLAYER) and step_of(node).body.outputs[0].op == "div"


def _is_spread(node: Node) -> bool:
    return node.op == "take" and not node.index.injective


def _ratio_behind(factor: Node) -> Node | None:
    """The quotient, if the factor is a ratio of two statistics that is spread over a tensor."""
    if not _is_spread(factor):
        return None
    node = factor.args[0]
    while node.is_elementwise and len(moving := moving_args(node, NotConstant())) == 1:
        node = moving[0]
    is_ratio = node.op == "result" and _is_quotient(node.args[0])
    return node.args[0] if is_ratio and not _is_spread(node.args[0].args[1]) else None


def _divisions(nodes: Sequence[Node], degrees: Mapping[Node, float]) -> dict[Node, int]:
    """The quotients and gains, and which argument of each is the divisor or the gain."""
    found = {}
    for node in nodes:
        if _is_quotient(node):
            found[node] = 1
        elif is_step(node, StepKind.PRODUCT) and step_of(node).body.outputs[0].op == "mul":
            first, second = (degrees[arg] for arg in node.args)
            ratios = [_ratio_behind(arg) is not None for arg in node.args]
            if min(first, second) < -_NOTHING:
                found[node] = int(second <= first)
            elif sum(ratios) == 1:
                found[node] = ratios.index(True)
    return found


def find_quotients(outputs: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """The same values, in a graph of steps."""
    nodes, degrees = ancestors(outputs), degrees_of(outputs, dict.fromkeys(inputs, 1))
    divisions = _divisions(nodes, degrees)
    before = set(ancestors([arg for node in divisions for arg in node.args]))
    after = dependents(nodes, divisions)

    new: dict[Node, Node] = {}

    def changed(node: Node, args: list[Node]) -> Node:
        if node.op == "scan":
            return with_body(node, args, degrees.__contains__, find_quotients)
        if node in divisions:
            step, which = step_of(node), divisions[node]
            kind = StepKind.GAIN if step.rule == StepKind.PRODUCT else StepKind.QUOTIENT
            detail = Division(is_alone=node not in before and after.isdisjoint(node.args))
            step = replace(step, rule=kind, detail=detail)
            args = [args[1 - which], args[which]]
            if kind == StepKind.GAIN and (ratio := _ratio_behind(node.args[which])):
                args.append(take(new[ratio].args[1], node.args[which].index))
                body = Function((*step.body.params, variable("divisor", 1)), step.body.outputs)
                step = replace(step, body=body)
            return Node("step", args, 0, step)
        if is_step(node, StepKind.ACTIVATION) and _is_phasor(step_of(node)):
            return Node("step", args, 0, replace(step_of(node), rule=StepKind.PHASOR))
        return rebuild(node, args)

    return rewrite(outputs, lambda node, args: new.setdefault(node, changed(node, args)))
