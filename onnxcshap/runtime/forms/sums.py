"""Long reductions in rounds, which read whole vectors, stay in cache and lose fewer digits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.node import Combine, Node, Reduction
from onnxcshap.graph.primitives import inside_scans, rebuild, rewrite

_VECTOR = 16
_MOST_TERMS = 64  # of one round, where there are several
_LONG = 256  # rows


def _reduced(combine: Combine, source: Node, index: Index, rows: int) -> Node:
    size = index.size // rows
    first, second = index.at(positions(2) * size * (rows > 1))
    along_memory = rows >= 2 * _VECTOR and second - first == 1
    if not along_memory and rows <= (_LONG if size >= _VECTOR else _LONG // 2):
        return Node("reduce", (source,), size, Reduction(combine, index, rows))
    # So many rows lie side by side, and each block has `terms` of those.
    side = _VECTOR if along_memory else _VECTOR // math.gcd(size, _VECTOR)
    terms = min(_MOST_TERMS, rows // side)
    blocks, rest = divmod(rows, terms * side)
    within = [(size, 1), (side, size)] if along_memory else [(side * size, 1)]
    rounds = Index.strided((terms, side * size), (blocks, terms * side * size), *within)
    partial = Node(
        "reduce", (source,), rounds.size // terms, Reduction(combine, rounds.through(index), terms)
    )
    order = [0, 2, 1] if along_memory else [0, 1, 2]
    again = Index.transposing([blocks, size, side], order)
    left = Index.counting(rest * size, (rows - rest) * size)
    if (
        0 < rest < side and blocks == 1 and along_memory
    ):  # the last rows fill part of one more vector
        last = Index.grid(
            (Index.counting(size), 1),
            (Index(np.where(positions(side) < rest, positions(side), PAD)), size),
        )
        tail = Reduction(combine, last.through(left).through(index), 1)
        partial, rest = partial.apply(combine, Node("reduce", (source,), partial.size, tail)), 0
    whole = _reduced(combine, partial, again, blocks * side)
    return (
        whole.apply(combine, _reduced(combine, source, left.through(index), rest))
        if rest
        else whole
    )


def in_rounds(outputs: Sequence[Node]) -> list[Node]:
    def change(node: Node, args: list[Node]) -> Node:
        node = rebuild(node, args)
        if node.op != "reduce":
            return node
        return _reduced(
            node.reduction.combine, node.args[0], node.reduction.index, node.reduction.rows
        )

    return rewrite(inside_scans(outputs, in_rounds), change, only="reduce")
