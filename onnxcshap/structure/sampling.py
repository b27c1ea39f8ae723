"""Evaluates probes at a bounded cost: on a large model, only around a few elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.graph.digits import divisors
from onnxcshap.graph.evaluate import evaluate, evaluate_node
from onnxcshap.graph.gathering import gathered
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.cropping import Crop, Part

SAMPLED = 2**12  # elements of a value
_CHEAP = 2**22  # numbers that are worked out sooner than a graph is cropped
_PRODUCTS_IN_A_NUMBER = 64
_REMEMBERED = 2**23  # numbers


def _channels(node: Node) -> int:
    """How many elements lie together at one position, as far as the nearest view or layer shows."""
    while node.is_elementwise or node.op in ("result", "step"):
        if not (same := [arg for arg in node.args if arg.axes and arg.size in (0, node.size)]):
            break
        node = same[0].args[0] if same[0].op == "step" else same[0]
    if node.op == "linear":
        return node.size // node.layer.stencil.outputs
    index = node.index if node.op == "take" else node.places[0] if node.op == "pack" else None
    return index.digits[-1].length if index and len(index.digits) > 1 else 1


def middle(size: int, width: int = 1, most: int = SAMPLED) -> Index:
    """About `most` consecutive elements, in whole rows. At an edge, there may be only padding."""
    if size <= 2 * most:
        return Index.counting(size)
    width = width if size % width == 0 and width <= most else 1
    count = width * max(n for n in divisors(size // width) if n * width <= most)
    count = count if 8 * count > most else most // width * width
    return Index.counting(count, size // count // 2 * count)


def samples_of(*nodes: Node) -> list[Part]:
    """The same elements of each, where they are of one size."""
    width = _channels(nodes[0])
    return [(node, middle(node.size, width)) for node in nodes]


def _cost(nodes: Sequence[Node]) -> float:
    """Of one probe, in numbers."""
    products = sum(node.layer.products for node in nodes if node.op == "linear")
    return sum(node.size for node in nodes) + products / _PRODUCTS_IN_A_NUMBER


class Sampler:
    """Values at the given inputs, each of shape (probes, elements)."""

    def __init__(self, given: Mapping[Node, Array], dtype: Any = np.float32) -> None:
        self.given, self.dtype = dict(given), dtype
        self.spent = 0.0  # the cost so far
        self._known: dict[Node, Any] = {}  # those values, and some that were worked out
        self._numbers = 0

    def __call__(self, parts: Sequence[Part], is_sketch: bool = False) -> list[Array]:
        if self._numbers > _REMEMBERED:
            self._known, self._numbers = {}, 0
        known, nodes = self._known, [node for node, _ in parts]
        known |= {node: values for node, values in self.given.items() if node not in known}
        behind = ancestors(nodes, known.__contains__)
        pending = [node for node in behind if node not in known]
        probes = max(map(len, self.given.values()), default=1)
        if probes * _cost(pending) > _CHEAP and not _are_whole(parts, is_sketch):
            crop = Crop(parts, {node for node in known if node.size}, is_sketch)
            self.spent += _cost(ancestors(crop.outputs))
            inputs = {
                new: gathered(known[old], at).astype(self.dtype)
                for old, (new, at) in crop.inputs.items()
            }
            return evaluate(crop.outputs, inputs, self.dtype)
        self.spent += _cost(pending)
        known |= {n: known[n].astype(self.dtype, copy=False) for n in behind if n in self.given}
        if (numbers := probes * sum(node.size for node in pending)) > _REMEMBERED:
            values = dict(zip(nodes, evaluate(nodes, known, self.dtype), strict=True))
        else:
            values, self._numbers = known, self._numbers + numbers
            with np.errstate(all="ignore"):
                for node in pending:
                    known[node] = evaluate_node(node, [known[a] for a in node.args], self.dtype)
        return [gathered(values[node], elements) for node, elements in parts]


def _are_whole(parts: Sequence[Part], is_sketch: bool) -> bool:
    return not is_sketch and all(elements.size == node.size for node, elements in parts)
