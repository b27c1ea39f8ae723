"""Finds a softmax whose mask depends on the input, and makes it one step that knows the mask.

The logit of a masked entry is −1e9 or −∞, and its difference says nothing of the softmax's.
So the step also gets a count of the masks that close each entry, which is small and finite.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.evaluate import evaluate, one_period
from onnxcshap.graph.formula import where
from onnxcshap.graph.node import ZERO, Node, ancestors, dependents, total, variable
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    is_step,
    rebuild,
    results,
    rewrite,
    step_of,
    substitute,
    with_body,
)
from onnxcshap.graph.softmax import across_rows
from onnxcshap.graph.transpose import VIEWS

_CLOSED = -1000  # a bias below this leaves an entry no weight; models fill with −1e4 or less
_LOGITS = np.array([[-3, -0.5, 0]])


def _lowest(node: Node) -> float:
    """Of a constant. 0 for anything else."""
    return 0 if node.axes else float(one_period(node).min())


def _threshold(bias: Callable[..., Node], args: Sequence[Node], size: int) -> Node:
    body = Function.traced(lambda *params: [bias(*params) < _CLOSED], [1] * len(args))
    return Step(StepKind.ACTIVATION, body, (size,), 1)(*args)[0]


class _Masks:
    def __init__(self, varying: Container[Node]) -> None:
        self.varying = varying

    def closing(self, node: Node, scale: float = 1) -> Node:
        """How many varying masks close each entry, where `scale · node` is a term of the logits."""
        moving = [arg for arg in node.args if arg in self.varying]
        if node not in self.varying:
            return ZERO
        if node.op in VIEWS:
            return rebuild(node, [self.closing(arg, scale) for arg in node.args])
        if node.op == "result" and node.args[0].op == "step":
            return self._of_step(node, scale)
        if node.op == "where":
            return where(node.args[0], *[self.closing(arg, scale) for arg in node.args[1:]])
        if node.op in ("add", "sub", "neg"):
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]
            return total(self._of_term(a, scale * s) for a, s in zip(node.args, signs, strict=True))
        if (
            node.op in ("mul", "div")
            and (factor := next(a for a in node.args if a is not moving[0])).op == "literal"
        ):
            scale = scale * factor.number if node.op == "mul" else scale / factor.number
            if abs(scale) > -_CLOSED:
                return _threshold(lambda mask: mask * scale, moving, node.size)
            return self.closing(moving[0], scale)
        return ZERO

    def _of_term(self, node: Node, scale: float) -> Node:
        """An input that is added to the scores may itself be the mask."""
        source = node.args[0] if node.op == "take" else node
        if source.op == "input" and source in self.varying:
            return _threshold(lambda bias: bias * scale, [node], node.size)
        return self.closing(node, scale)

    def _of_step(self, value: Node, scale: float) -> Node:
        args, step = value.args[0].args, step_of(value.args[0])
        formula = step.body.outputs[value.position]
        if step.rule == StepKind.TWO_PLAYER and formula.op == "where":
            given = dict(zip(step.body.params, args, strict=True))
            condition, *branches = (given.get(arg, arg) for arg in formula.args)
            counts = [
                self.closing(b, scale) + float(scale * _lowest(b) < _CLOSED) for b in branches
            ]
            if all(count is ZERO for count in counts):
                return ZERO
            body = Function.traced(lambda *params: [where(*params)], [1] * 3)
            return Step(step.rule, body, step.sizes)(condition, *counts)[0]
        if step.rule != StepKind.ACTIVATION or step.detail != 1:
            return ZERO
        parts = ancestors([formula])
        if formula.op == "max" and formula.args[0] is step.body.params[0]:  # a floor under the sum
            return self.closing(args[0], scale)
        held = [*[part for part in parts if part.op == "literal"], *args[1:]]
        if formula.op == "log" or any(abs(scale * _lowest(part)) > -_CLOSED for part in held):
            return _threshold(lambda *p: step.body(*p)[value.position] * scale, args, value.size)
        return ZERO


def _exponent(node: Node) -> Node | None:
    """u, if this step is exp(u). It may also turn NaN into 0, for a row that is all masked."""
    if not is_step(node, StepKind.ACTIVATION) or len(node.args) != 1 or len(results(node)) != 1:
        return None
    body = step_of(node).body
    (values,) = evaluate(body.outputs, {body.params[0]: _LOGITS})
    return node.args[0] if np.allclose(values, np.exp(_LOGITS), 1e-12, 0) else None


def _built_in(node: Node) -> tuple[Node, Node, Callable[[Node], Node]] | None:
    """The logits, their log-softmax and the sum along rows, if the step ends a Softmax."""
    logs = _exponent(node)
    if logs is None or logs.op != "result" or not is_step(logs.args[0], StepKind.LOG_SOFTMAX):
        return None
    length = step_of(logs.args[0]).detail_as(int)
    return logs.args[0].args[0], logs, lambda values: across_rows("add", values, length)


def _spelled_out(node: Node) -> tuple[Node, Node, Callable[[Node], Node]] | None:
    """The same for e / Σe, where e is exp(logits), perhaps less their maximum."""
    if not is_step(node, StepKind.TWO_PLAYER) or step_of(node).body.outputs[0].op != "div":
        return None
    weights, sums = node.args
    logs = _exponent(weights.args[0]) if weights.op == "result" else None
    between = ancestors([sums], lambda part: part.op not in ("take", "reduce"))
    if logs is None or sums.op != "take" or between[0] is not weights or len(between) < 3:
        return None
    peak = logs.args[1].args[0] if logs.op == "sub" and logs.args[1].op == "take" else ZERO
    is_shifted = peak.op == "result" and is_step(peak.args[0], StepKind.SELECTION)
    logits = logs.args[0] if is_shifted else logs
    return logits, logs, lambda values: substitute([sums], {weights: values})[0]


@dataclass(frozen=True)
class SoftmaxRows:
    """The detail of the step, whose arguments are the logits, the count of closing masks, the
    logits less any shift of each row, and the arguments of the step that it replaces."""

    sums: Callable[[Node], Node]  # gives each row's sum, repeated along the row


def without_counts(outputs: Sequence[Node]) -> list[Node]:
    """For showing: each masked softmax reads only what the model gives it."""

    def change(node: Node, args: list[Node]) -> Node:
        return rebuild(
            node, [*[ZERO] * 3, *args[3:]] if is_step(node, StepKind.MASKED_SOFTMAX) else args
        )

    return rewrite(outputs, change)


def find_masks(outputs: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """The same values, in a graph of steps."""
    varying = dependents(ancestors(outputs), inputs)

    def change(node: Node, args: list[Node]) -> Node:
        if node.op == "scan":
            new = with_body(node, args, varying.__contains__, find_masks)
        else:
            new = rebuild(node, args)
        if node not in varying:
            return new
        varying.add(new)
        if not (found := _built_in(new) or _spelled_out(new)):
            return new
        (logits, logs, sums), step = found, step_of(new)
        if (closed := _Masks(varying).closing(logits)) is ZERO:
            return new
        unread = tuple(variable("unread", 1) for _ in range(3))
        body = Function((*unread, *step.body.params), step.body.outputs)
        masked = Step(StepKind.MASKED_SOFTMAX, body, step.sizes, SoftmaxRows(sums))
        return Node("step", [logits, closed, logs, *args], 0, masked)

    return rewrite(outputs, change)
