"""What each primitive means, in plain NumPy: for constants, probes and diagnosis, not for speed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.graph.formula import MEANINGS
from onnxcshap.graph.index import Array, Index
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import Function, Scan


def _gather(source: Array, index: Index, fill: float = 0) -> Array:
    table = index.dense()
    taken = source.take(table, axis=1, mode="wrap")
    return np.where(table < 0, fill, taken) if index.padded else taken


def _call(function: Function, args: Sequence[Array], dtype: Any) -> list[Array]:
    return evaluate(function.outputs, dict(zip(function.params, args, strict=True)), dtype)


def _scan(scan: Scan, args: Sequence[Array], dtype: Any) -> list[Array]:
    batch = max(len(arg) for arg in args)
    carries = list(args[: scan.carries])
    sequences = [arg.reshape(len(arg), scan.length, -1) for arg in args[scan.carries :]]
    stacks = [np.empty((batch, scan.length, size), dtype) for size in scan.row_sizes]
    for t in scan.order:
        values = _call(scan.body, carries + [sequence[:, t] for sequence in sequences], dtype)
        carries = [
            np.broadcast_to(value, (batch, size))
            for value, size in zip(values[: scan.carries], scan.sizes, strict=False)
        ]
        for stack, row in zip(stacks, values[scan.carries :], strict=True):
            stack[:, t] = row
    return carries + [stack.reshape(batch, -1) for stack in stacks]


def evaluate_node(node: Node, args: Sequence[Any], dtype: Any = np.float64) -> Any:
    """One node's value, of shape (batch, size); for a step or a scan, a list of them."""
    if node.is_elementwise:
        return np.asarray(MEANINGS[node.op](*args), dtype)
    match node.op:
        case "literal":
            return np.full((1, 1), node.attr, dtype)
        case "constant":
            return node.attr.array.astype(dtype)[None]
        case "take":
            return _gather(args[0], node.attr)
        case "pack":
            packed = np.zeros((max(len(arg) for arg in args), node.size + 1), dtype)
            for piece, index in zip(args, node.attr, strict=True):
                packed[:, index.dense()] = piece
            return packed[:, :-1]
        case "reduce":
            adding = node.attr.combine == "add"
            rows = _gather(args[0], node.attr.index, 0 if adding else -np.inf)
            return (np.sum if adding else np.max)(rows.reshape(len(rows), -1, node.size), axis=1)
        case "linear":
            return node.attr(args[0])
        case "call":
            return node.attr.run(np, *args)
        case "step":
            return _call(node.attr.body, args, dtype)
        case "scan":
            return _scan(node.attr, args, dtype)
        case "result":
            value = args[0][node.attr]
            return np.broadcast_to(value, (len(value), node.size))
    raise KeyError(f"no value was given for {node}")


def evaluate_all(
    outputs: Sequence[Node], inputs: Mapping[Node, Array], dtype: Any = np.float64
) -> dict[Node, Any]:
    """The value of every node that the outputs need."""
    values: dict[Node, Any] = dict(inputs)
    with np.errstate(all="ignore"):
        for node in ancestors(outputs, inputs.__contains__):
            if node not in values:
                values[node] = evaluate_node(node, [values[arg] for arg in node.args], dtype)
    return values


def evaluate(
    outputs: Sequence[Node], inputs: Mapping[Node, Array], dtype: Any = np.float64
) -> list[Array]:
    values = evaluate_all(outputs, inputs, dtype)
    return [values[output] for output in outputs]
