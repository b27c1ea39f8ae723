"""Rough times of a forward pass. They come from the graph, so all machines choose alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import scan_of


class Rates(NamedTuple):
    """Seconds on one core, for each of our nodes, element that one makes, and multiply-add."""

    primitive: float
    element: float
    product: float


NUMPY = Rates(2e-5, 1e-8, 3e-10)
RUNTIME = Rates(1e-6, 5e-10, 4e-11)


def pass_seconds(outputs: Sequence[Node], rates: Rates) -> float:
    seconds = 0.0
    for node in ancestors(outputs):
        seconds += rates.primitive + node.size * rates.element
        if node.op == "linear":
            seconds += node.layer.products * rates.product
        elif node.op == "scan":
            seconds += scan_of(node).length * pass_seconds(scan_of(node).body.outputs, rates)
    return seconds
