"""Elementwise formulas on some of their elements."""

from __future__ import annotations

import weakref

from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, ancestors, originating_in
from onnxcshap.graph.primitives import take

_restrictions: weakref.WeakKeyDictionary[Node, dict[Index, Node]] = weakref.WeakKeyDictionary()


def restricted(node: Node, index: Index) -> Node:
    """node[index], with the elementwise operations redone on those elements alone."""
    if index.is_identity(node.size):
        return node

    def settled(part: Node) -> bool:
        return not part.is_elementwise or index in _restrictions.get(part, ())

    new: dict[Node, Node] = {}
    for part in ancestors([node], settled):
        if not part.is_elementwise:
            new[part] = take(part, index)
        elif settled(part):
            new[part] = _restrictions[part][index]
        else:
            with originating_in(part.origin):
                new[part] = Node.elementwise(part.op, [new[arg] for arg in part.args])
            _restrictions.setdefault(part, {})[index] = new[part]
    return new[node]
