"""Softmax, as one step that stays stable at saturation."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor, flat_node, from_node
from onnxcshap.graph.formula import exp
from onnxcshap.graph.softmax import log_softmax_step


def log_softmax(x: Tensor, axis: int) -> Tensor:
    if x.size == 0:
        return x
    rows = x.moveaxis(axis, -1)
    node = log_softmax_step(flat_node(rows), rows.shape[-1])
    return from_node(node, rows.shape, x.dtype).moveaxis(-1, axis)


def softmax(x: Tensor, axis: int) -> Tensor:
    return exp(log_softmax(x, axis))


def along_legacy_axis(
    node: OnnxNode, function: Callable[[Tensor, int], Tensor], x: Tensor
) -> Tensor:
    """Before opset 13, the axis and all after it count as one."""
    if node.opset >= 13:
        return function(x, node.get("axis", -1))
    return function(x.reshape(math.prod(x.shape[: node.get("axis", 1)]), -1), 1).reshape(*x.shape)


@op("Softmax", "LogSoftmax")
def softmax_(node: OnnxNode, x: Tensor) -> Tensor:
    return along_legacy_axis(node, softmax if node.op_type == "Softmax" else log_softmax, x)
