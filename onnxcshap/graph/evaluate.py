"""What each primitive means, in plain NumPy: for constants, probes and diagnosis, not for speed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.graph.formula import MEANINGS
from onnxcshap.graph.gathering import gathered, write
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import Function, Scan, scan_of, step_of
from onnxcshap.graph.routines import routine_of
from onnxcshap.plumbing.arrays import Array


def _packed(node: Node, pieces: Sequence[Array], dtype: Any) -> Array:
    batch = max(len(piece) for piece in pieces)
    packed = np.zeros((batch, node.size), dtype)
    for piece, index in zip(pieces, node.places, strict=True):
        write(packed, index, piece)
    return packed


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
            return np.full((1, 1), node.number, dtype)
        case "constant":
            return node.stored.array.astype(dtype)[None]
        case "take":
            return gathered(args[0], node.index)
        case "pack":
            return _packed(node, args, dtype)
        case "reduce":
            adding = node.reduction.combine == "add"
            rows = gathered(args[0], node.reduction.index, 0 if adding else -np.inf)
            return (np.sum if adding else np.max)(rows.reshape(len(rows), -1, node.size), axis=1)
        case "linear":
            return node.layer(args[0])
        case "call":
            return routine_of(node).run(np, *args)
        case "step":
            return _call(step_of(node).body, args, dtype)
        case "scan":
            return _scan(scan_of(node), args, dtype)
        case "result":
            value = args[0][node.position]
            return np.broadcast_to(value, (len(value), node.size))
    raise KeyError(f"no value was given for {node}")


def _evaluated(
    outputs: Sequence[Node], inputs: Mapping[Node, Array], dtype: Any, keep_all: bool
) -> dict[Node, Any]:
    values: dict[Node, Any] = dict(inputs)
    nodes = [node for node in ancestors(outputs, inputs.__contains__) if node not in inputs]
    last_reader = {} if keep_all else {arg: node for node in nodes for arg in node.args}
    for output in outputs:
        last_reader.pop(output, None)
    with np.errstate(all="ignore"):
        for node in nodes:
            values[node] = evaluate_node(node, [values[arg] for arg in node.args], dtype)
            for arg in node.args:
                if last_reader.get(arg) is node:
                    values.pop(arg, None)
    return values


def evaluate_all(
    outputs: Sequence[Node], inputs: Mapping[Node, Array], dtype: Any = np.float64
) -> dict[Node, Any]:
    """The value of every node that the outputs need."""
    return _evaluated(outputs, inputs, dtype, keep_all=True)


def one_period(constant: Node, dtype: Any = np.float64) -> Array:
    """A constant as (1, length), up to where its index shows that it repeats."""
    if constant.op == "take" and (digits := constant.index.digits) and digits[0].repeats:
        return gathered(
            evaluate(constant.args, {}, dtype)[0], Index.of(constant.index.start, digits[1:])
        )
    return evaluate([constant], {}, dtype)[0]


def evaluate(
    outputs: Sequence[Node], inputs: Mapping[Node, Array], dtype: Any = np.float64
) -> list[Array]:
    """The outputs' values. Every other value goes after its last reader."""
    values = _evaluated(outputs, inputs, dtype, keep_all=False)
    return [values[output] for output in outputs]
