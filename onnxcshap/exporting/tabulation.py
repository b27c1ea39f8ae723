"""Replaces a long formula of a few comparisons, such as a pool's Shapley weight, by a table.

ONNX Runtime makes a pass over memory for each operator, so a lookup beats a dozen of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import TRUTH_VALUED
from onnxcshap.graph.node import ZERO, Node, ancestors, consumers
from onnxcshap.graph.primitives import rebuild, rewrite
from onnxcshap.graph.routines import Routine
from onnxcshap.plumbing.arrays import Array

_MAX_BITS = 8
_LONG_FORMULA = 24  # nodes
_SHORT_FORMULA = 4

# For each formula of comparisons and literals alone, those comparisons.
_Bits = Mapping[Node, frozenset[Node]]


@dataclass(frozen=True, eq=False)
class Tabulated(Routine):
    """The entry that each element names."""

    entries: Array
    count: int

    @property
    def size(self) -> int:
        return self.count

    def run(self, xp: Any, *arrays: Any) -> Any:
        codes = arrays[0].astype(np.int32)
        entries = xp.asarray(self.entries, arrays[0].dtype)
        return xp.take_along_axis(
            xp.broadcast_to(entries, (*codes.shape[:-1], len(entries))), codes, -1
        )


def _bits(nodes: Sequence[Node]) -> _Bits:
    bits: dict[Node, frozenset[Node]] = {}
    for node in nodes:
        if node.op == "literal":
            bits[node] = frozenset()
        elif node.is_elementwise and all(arg in bits for arg in node.args):
            if len(joint := frozenset().union(*[bits[arg] for arg in node.args])) <= _MAX_BITS:
                bits[node] = joint
        elif node.op in TRUTH_VALUED:
            bits[node] = frozenset([node])
    return bits


def _stem(node: Node, bits: _Bits) -> Node:
    """The earliest formula from which the node is a few steps: its siblings share that table."""
    stem, pending = node, {node}
    for _ in range(_SHORT_FORMULA):
        latest = max(pending, key=lambda part: part.serial)
        pending = (pending - {latest}) | {arg for arg in latest.args if len(bits[arg]) > 1}
        if not pending:
            break
        if len(pending) == 1:
            (stem,) = pending
    return stem


def tabulate(outputs: Sequence[Node]) -> list[Node]:
    nodes = ancestors(outputs)
    bits, users = _bits(nodes), consumers(nodes)
    stems = {
        _stem(node, bits)
        for node in bits
        if len(bits[node]) > 1 and (node in outputs or any(u not in bits for u in users[node]))
    }
    new: dict[Node, Node] = {}

    def change(node: Node, args: list[Node]) -> Node:
        new[node] = rebuild(node, args)
        if node in stems and len(ancestors([node], bits[node].__contains__)) >= _LONG_FORMULA:
            digits = sorted(bits[node], key=lambda bit: bit.serial)
            cases = np.indices((2,) * len(digits), np.float64).reshape(len(digits), 1, -1)
            (entries,) = evaluate([node], dict(zip(digits, cases, strict=True)))
            code = ZERO
            for digit in digits:
                code = code * 2 + new[digit]
            new[node] = Tabulated(entries[0], node.size)(code)
        return new[node]

    return rewrite(outputs, change)
