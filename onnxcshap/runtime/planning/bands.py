"""Cuts very long elementwise chains, since a compiler's time grows faster than its input."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import inside_scans, rebuild, rewrite

_DEPTH = 256  # of the operations in one band; far more than any activation or pool needs


def in_bands(outputs: Sequence[Node]) -> list[Node]:
    """Cuts the graph every `_DEPTH` operations, by storing each value that crosses a cut."""
    outputs, depths = inside_scans(outputs, in_bands), dict[Node, int]()
    for node in ancestors(outputs):
        if node.is_elementwise:
            depths[node] = 1 + max([depths.get(arg, 0) for arg in node.args])
    if max(depths.values(), default=0) < _DEPTH:
        return list(outputs)

    def change(node: Node, args: list[Node]) -> Node:
        if depth := depths.get(node):
            for i, old in enumerate(node.args):
                if depths.get(old, depth) // _DEPTH < depth // _DEPTH and old.axes:
                    args[i] = Node("pack", args[i : i + 1], old.size, (Index.counting(old.size),))
        return rebuild(node, args)

    return rewrite(outputs, change)
