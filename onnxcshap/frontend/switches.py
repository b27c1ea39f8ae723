"""Inputs that choose a model's branch, as a sample rate may. Each value compiles its own graph."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import onnx_graphsurgeon as gs

_CONDITIONS = {"If": 1, "Loop": 2}  # how many of the node's inputs decide its course
_RATE = re.compile(r"sr|fs|sampl(e|ing)_?rate", re.IGNORECASE)
_USUAL_RATE = 16_000


def _conditions(graph: gs.Graph) -> Iterator[gs.Tensor]:
    for node in graph.nodes:
        yield from node.inputs[: _CONDITIONS.get(node.op, 0)]
        for inner in node.attrs.values():
            if isinstance(inner, gs.Graph):
                yield from _conditions(inner)


def deciding_names(graph: gs.Graph) -> set[str]:
    """Of the tensors whose values, and not just shapes, lie behind a branch or a loop's length."""
    found, pending = set(), list(_conditions(graph))
    while pending:
        if (tensor := pending.pop()).name not in found:
            found.add(tensor.name)
            makers = [node for node in tensor.inputs if node.op not in ("Shape", "Size")]
            pending += [each for node in makers for each in node.inputs]
    return found


def is_scalar(dims: tuple[int | str, ...] | None) -> bool:
    return dims is not None and math.prod(dim if isinstance(dim, int) else 1 for dim in dims) == 1


def is_rate(name: str) -> bool:
    return bool(_RATE.fullmatch(name))


def guessed_value(name: str) -> int:
    """Where there is no data to tell."""
    return _USUAL_RATE if is_rate(name) else 1
