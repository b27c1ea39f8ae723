"""Log-softmax as a step."""

from __future__ import annotations

from onnxcshap.graph.formula import exp, where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Combine, Node
from onnxcshap.graph.primitives import Function, Step, StepKind, reduce, take


def across_rows(combine: Combine, node: Node, length: int) -> Node:
    """Each row's sum or maximum, repeated along the row."""
    shape = node.size // length, length
    combined = reduce(combine, node, Index.transposing(shape, [1, 0]), length)
    return take(combined, Index.spreading([shape[0], 1], shape))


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
