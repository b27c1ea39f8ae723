"""What the ONNX nodes say and the flat graph has forgotten: operators and the shapes of windows."""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from onnxcshap.frontend.walker import label

_SEARCHED = 200  # nodes between a pool and the gather that reads its indices


def _nodes(graph: gs.Graph) -> Iterator[gs.Node]:
    for node in graph.nodes:
        yield node
        for value in node.attrs.values():
            if isinstance(value, gs.Graph):
                yield from _nodes(value)


def _kernel(node: gs.Node) -> list[int]:
    weights = node.inputs[1].shape if "Conv" in node.op and len(node.inputs) > 1 else None
    dims = node.attrs.get("kernel_shape") or (weights or ())[2:]
    return list(dims) if all(isinstance(dim, int) for dim in dims) else []


def _times(dims: list[int]) -> str:
    return "×".join(map(str, dims))


class Origins:
    """The model's nodes, by the `origin` of the graph's."""

    def __init__(self, graph: gs.Graph) -> None:
        self.nodes = {label(node): node for node in _nodes(graph)}

    def operator(self, origin: str) -> str:
        return str(self.nodes[origin].op) if origin in self.nodes else ""

    def is_inverse(self, origin: str) -> bool:
        return bool(self.nodes[origin].attrs.get("inverse"))

    def window(self, origin: str) -> str:
        """The node's kernel, as in "3×3", or "" if it has none."""
        kernel = _kernel(self.nodes[origin]) if origin in self.nodes else []
        while len(kernel) > 2 and kernel[-1] == 1:  # the pair axis, pooled as a further one
            kernel.pop()
        return _times(kernel)

    def stride(self, origin: str) -> str:
        """The node's strides, as in "2" or "1×2", or "" if they are all 1."""
        strides = list(self.nodes[origin].attrs.get("strides", ())) if origin in self.nodes else []
        if set(strides) <= {1}:
            return ""
        return _times(strides if len(set(strides)) > 1 else strides[:1])

    def pool_behind(self, origin: str, players: int) -> str:
        """The nearest pool with windows of this size, at or before a node; or else that node."""
        found = [self.nodes[origin]] if origin in self.nodes else []
        for node in found:
            if len(found) > _SEARCHED or node.op in ("ReduceMax", "ReduceMin", "GlobalMaxPool"):
                break
            if node.op == "MaxPool" and math.prod(_kernel(node)) == players:
                return label(node)
            # A gather's data could lead to an earlier pool than its indices do.
            read = node.inputs[1:] if "Gather" in node.op and node is found[0] else node.inputs
            seen = set(map(id, found))
            found += [maker for tensor in read for maker in tensor.inputs if id(maker) not in seen]
        return origin
