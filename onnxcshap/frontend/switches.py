"""Inputs that choose a model's branch or sizes, as a sample rate or a length may.

Each value compiles its own graph.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import onnx_graphsurgeon as gs

_CONDITIONS = {"If": 1, "Loop": 2}  # how many of the node's inputs decide its course
_SIZED_BY_ALL = ("Range", "ConstantOfShape")
_SIZED_BY_LATER_INPUTS = ("Slice", "Reshape", "Expand", "Tile", "Split", "TopK", "Resize")
_LENGTH = re.compile(r"len(s|gths?)?(?![a-z])|n(um)?_?(frames|samples)", re.IGNORECASE)
_SO_FAR = re.compile(r"state|cache|past|prev|processed", re.IGNORECASE)
_RATE = re.compile(r"sr|fs|sampl(e|ing)_?rate", re.IGNORECASE)
_USUAL_RATE = 16_000


def _conditions(graph: gs.Graph) -> Iterator[gs.Tensor]:
    for node in graph.nodes:
        yield from node.inputs[: _CONDITIONS.get(node.op, 0)]
        for inner in node.attrs.values():
            if isinstance(inner, gs.Graph):
                yield from _conditions(inner)


def _behind(tensors: Iterable[gs.Tensor]) -> dict[str, gs.Tensor]:
    """These tensors, and those whose values, and not just shapes, they are made from."""
    found, pending = {}, list(tensors)
    while pending:
        if (tensor := pending.pop()).name not in found:
            found[tensor.name] = tensor
            makers = [node for node in tensor.inputs if node.op not in ("Shape", "Size")]
            pending += [each for node in makers for each in node.inputs]
    return found


def _sizes(graph: gs.Graph) -> Iterator[gs.Tensor]:
    """The first output's sizes and bounds that read no input but single whole numbers."""

    def is_number(tensor: gs.Tensor) -> bool:
        is_single = tensor.shape is not None and all(dim == 1 for dim in tensor.shape[1:])
        return is_single and tensor.dtype in ("int32", "int64")

    data = {tensor.name for tensor in graph.inputs if not is_number(tensor)}
    needed = _behind(graph.outputs[:1]) if len(data) < len(graph.inputs) else {}
    for node in graph.nodes:
        if not any(tensor.name in needed for tensor in node.outputs):
            continue
        if node.op in (*_SIZED_BY_ALL, *_SIZED_BY_LATER_INPUTS):
            sizes = node.inputs[node.op in _SIZED_BY_LATER_INPUTS :]
            yield from (tensor for tensor in sizes if tensor.name not in data)
        if node.op not in ("Shape", "Size") and any(t.name in data for t in node.inputs):
            data.update(tensor.name for tensor in node.outputs if tensor.name)


def deciding_names(graph: gs.Graph) -> set[str]:
    """Of the tensors that lie behind a branch, a loop's length or a size."""
    return set(_behind([*_conditions(graph), *_sizes(graph)]))


def is_scalar(dims: tuple[int | str, ...] | None) -> bool:
    return dims is not None and math.prod(dim if isinstance(dim, int) else 1 for dim in dims) == 1


def is_rate(name: str) -> bool:
    return bool(_RATE.fullmatch(name))


def is_length(name: str) -> bool:
    """Of the data itself, and not of what a stream has seen so far."""
    return bool(_LENGTH.search(name)) and not _SO_FAR.search(name)


def guessed_value(name: str, dims: Sequence[int | str] | None, shape: Sequence[int]) -> int:
    """Where there is no data to tell. A length is that of the first input, which is declared with
    `dims` and has this shape: of its dynamic axis, or else of its longest."""
    if is_length(name):
        sizes = list(zip(dims or (), shape, strict=False))[len(shape) > 1 :]
        return max([n for dim, n in sizes if isinstance(dim, str)] or shape, default=1)
    return _USUAL_RATE if is_rate(name) else 1
