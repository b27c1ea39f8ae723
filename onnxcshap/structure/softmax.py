"""Log-softmax as a step."""

from __future__ import annotations

import numpy as np

from onnxcshap.graph.formula import exp, log
from onnxcshap.graph.index import positions
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import Function, Step, reduce, take


def across_rows(combine: str, node: Node, length: int) -> Node:
    """Each row's sum or maximum, repeated along the row."""
    table = positions(node.size).reshape(-1, length)
    return take(reduce(combine, node, table.T), np.repeat(positions(len(table)), length))


def log_softmax_step(logits: Node, length: int) -> Node:
    """The log-softmax of each row of this length."""

    def body(x: Node) -> list[Node]:
        shifted = x - across_rows("max", x, length)
        return [shifted - log(across_rows("add", exp(shifted), length))]

    function = Function.traced(body, [logits.size])
    return Step("log-softmax", function, (logits.size,), length)(logits)[0]
