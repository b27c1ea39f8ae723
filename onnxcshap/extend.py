"""All that it takes to add an operator or a rule. See docs/extending.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.contraction import convolve, matmul
from onnxcshap.frontend.geometry import Geometry
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, flat_node, from_node, stack
from onnxcshap.frontend.windows import mean_over, sum_over
from onnxcshap.graph.formula import (
    exp,
    finite_or_zero,
    log,
    maximum,
    minimum,
    sigmoid,
    sign,
    sqrt,
    tanh,
    where,
)
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import Function, Step
from onnxcshap.multipliers.registry import Site, rule
from onnxcshap.plumbing.plugins import load_builtins

__all__ = [
    "Constant",
    "Geometry",
    "Node",
    "OnnxNode",
    "Site",
    "Tensor",
    "UnsupportedError",
    "concatenate",
    "convolve",
    "elementwise_step",
    "exp",
    "finite_or_zero",
    "log",
    "matmul",
    "maximum",
    "mean_over",
    "minimum",
    "op",
    "rule",
    "sigmoid",
    "sign",
    "sqrt",
    "stack",
    "sum_over",
    "tanh",
    "where",
]

load_builtins()  # now, so that they cannot later replace what the importer registers


def elementwise_step(
    name: str, formula: Callable[..., Node | Sequence[Node]], *operands: Tensor, detail: Any = None
) -> list[Tensor]:
    """The results of `formula(*operands)`, as one step whose multipliers `@rule(name)` gives.

    The operands broadcast. The formula must take every tensor that it uses as an argument; plain
    numbers may be written in it. The rule finds `detail` in `site.step.detail`.
    """

    def body(*params: Node) -> Sequence[Node]:
        values = formula(*params)
        return [values] if isinstance(values, Node) else values

    shape = np.broadcast_shapes(*[operand.shape for operand in operands])
    spread = [operand.broadcast_to(shape) for operand in operands]
    lead = next((tensor for tensor in spread if not isinstance(tensor, Constant)), spread[0])
    order = lead.addressed().memory_order()  # which spares the kernels a transposition
    function = Function.traced(body, [1] * len(operands))
    step = Step(name, function, (lead.size,) * len(function.outputs), detail)
    return [
        from_node(node, [shape[axis] for axis in order], lead.dtype).transpose(*np.argsort(order))
        for node in step(*[flat_node(tensor.transpose(*order)) for tensor in spread])
    ]
