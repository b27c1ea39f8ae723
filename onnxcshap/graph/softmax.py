"""Log-softmax as a step."""

from __future__ import annotations

import numpy as np

from onnxcshap.graph.formula import exp, where
from onnxcshap.graph.index import positions
from onnxcshap.graph.node import Combine, Node
from onnxcshap.graph.primitives import Function, Step, StepKind, reduce, take


def across_rows(combine: Combine, node: Node, length: int) -> Node:
    """Each row's sum or maximum, repeated along the row."""
    table = positions(node.size).reshape(-1, length)
    return take(reduce(combine, node, table.T), np.repeat(positions(len(table)), length))


def log_softmax_step(logits: Node, length: int) -> Node:
    """The log-softmax of each row of this length."""

    def body(x: Node) -> list[Node]:
        shifted = x - across_rows("max", x, length)
        # The sum less 1, so that a probability next to 1 keeps the digits of its logarithm.
        is_top = shifted.equals(0)
        others = across_rows("add", where(is_top, shifted, exp(shifted)), length)
        return [shifted - (others + (across_rows("add", is_top, length) - 1)).apply("log1p")]

    function = Function.traced(body, [logits.size])
    return Step(StepKind.LOG_SOFTMAX, function, (logits.size,), length)(logits)[0]
