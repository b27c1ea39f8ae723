"""Finds the products with an inverse, which divide by a matrix that may be faint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxcshap.graph.inversion import Inverse
from onnxcshap.graph.node import Node, ancestors, variable
from onnxcshap.graph.primitives import (
    Function,
    StepKind,
    inside_scans,
    is_step,
    rebuild,
    rewrite,
    step_of,
    substitute,
)
from onnxcshap.graph.transpose import VIEWS


@dataclass(frozen=True)
class Solve:
    """The detail of such a product. Its third argument is the whole inverse, since the factor may
    be one part of it, such as the imaginary one, whose size says nothing."""

    factor: int  # which argument it is
    inverse: Inverse
    view: Function  # from the inverse to the factor


def _inverse_behind(factor: Node) -> Node | None:
    """If the factor only rearranges one."""

    def is_source(node: Node) -> bool:
        return node.op not in (*VIEWS, "neg")

    sources = [n for n in ancestors([factor], is_source) if is_source(n) and n.axes]
    is_result = len(sources) == 1 and sources[0].op == "result"
    return sources[0] if is_result and is_step(sources[0].args[0], StepKind.INVERSE) else None


def _as_solve(node: Node, args: list[Node]) -> Node:
    found = list(map(_inverse_behind, args)) if is_step(node, StepKind.PRODUCT) else []
    if len(inverses := [each for each in found if each is not None]) != 1:
        return rebuild(node, args)
    (whole,), step = inverses, step_of(node)
    factor, stand_in = found.index(whole), variable("inverse", whole.size)
    view = Function((stand_in,), tuple(substitute([args[factor]], {whole: stand_in})))
    detail = Solve(factor, step_of(whole.args[0]).detail_as(Inverse), view)
    body = Function((*step.body.params, stand_in), step.body.outputs)
    step = replace(step, rule=StepKind.SOLVE, body=body, detail=detail)
    return Node("step", [*args, whole], 0, step)


def find_solves(outputs: Sequence[Node]) -> list[Node]:
    """The same values, in a graph of steps."""
    return rewrite(inside_scans(outputs, find_solves), _as_solve, only="step")
