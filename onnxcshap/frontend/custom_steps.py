"""A formula of tensors, kept together as one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxcshap.frontend.tensor import Constant, Tensor, flat_node, from_node
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import Function, Step


def elementwise_step(
    name: str,
    formula: Callable[..., Node | Sequence[Node]],
    *operands: Tensor,
    detail: object = None,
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
