"""Sequences of tensors, whose lengths and positions are known before the model runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from onnxcshap.errors import ModelError
from onnxcshap.frontend.limits import MAX_NODES
from onnxcshap.frontend.loops import NeedsUnrolling
from onnxcshap.frontend.ops.views import cut
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, concatenate, stack
from onnxcshap.plumbing.arrays import Array


class TensorSequence(Tensor):
    """A list that passes for a tensor between nodes. A loop that carries one is unrolled."""

    def __init__(self, items: Iterable[Tensor]) -> None:
        self.items = tuple(items)
        self.shape, self.dtype = (1,), np.dtype(object)

    def addressed(self) -> Addressed:
        raise NeedsUnrolling("a sequence stands where a tensor is needed")

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        return self.addressed()


def _items(sequence: Tensor) -> list[Tensor]:
    if not isinstance(sequence, TensorSequence):
        raise NeedsUnrolling("a tensor stands where a sequence is needed")
    return list(sequence.items)


def _position(position: Tensor | None, default: int) -> int:
    return default if position is None else int(position.value.item())


@op("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode, *items: Tensor) -> Tensor:
    return TensorSequence(items)


@op("SequenceLength")
def length(node: OnnxNode, sequence: Tensor) -> Tensor:
    return Constant(np.int64(len(_items(sequence))))


@op("SequenceAt")
def at(node: OnnxNode, sequence: Tensor, position: Tensor) -> Tensor:
    return _items(sequence)[_position(position, -1)]


@op("SequenceInsert")
def insert(
    node: OnnxNode, sequence: Tensor, item: Tensor, position: Tensor | None = None
) -> Tensor:
    items = _items(sequence)
    items.insert(_position(position, len(items)), item)
    return TensorSequence(items)


@op("SequenceErase")
def erase(node: OnnxNode, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    items = _items(sequence)
    del items[_position(position, -1)]
    return TensorSequence(items)


@op("SequenceMap")
def map_(node: OnnxNode, *operands: Tensor) -> list[Tensor]:
    count = len(_items(operands[0]))
    columns = [t.items if isinstance(t, TensorSequence) else [t] * count for t in operands]
    rows = [node.attrs["body"](*row) for row in zip(*columns, strict=True)]
    return [TensorSequence(row[i] for row in rows) for i in range(len(node.wanted))]


@op("SplitToSequence")
def split_to_sequence(node: OnnxNode, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    axis, sizes = node.get("axis", 0), node.setting("split", lengths, 1)
    count = len(sizes) if isinstance(sizes, list) else -(-x.shape[axis] // sizes)
    if count > MAX_NODES:
        raise ModelError(f"a sequence of {count:,} tensors is past the limit of {MAX_NODES:,}")
    pieces = cut(x, axis, sizes if isinstance(sizes, list) else [sizes] * count)
    if lengths is None and not node.get("keepdims", 1):
        pieces = [piece.moveaxis(axis, 0)[0] for piece in pieces]
    return TensorSequence(pieces)


@op("ConcatFromSequence")
def concat_from_sequence(node: OnnxNode, sequence: Tensor) -> Tensor:
    join = stack if node.get("new_axis", 0) else concatenate
    return join(_items(sequence), node.attrs["axis"])
