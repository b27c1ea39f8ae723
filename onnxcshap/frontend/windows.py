"""Sliding windows, and sums over windows and axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.rearranging import Reading
from onnxcshap.frontend.tensor import Constant, Tensor, from_node, located
from onnxcshap.graph.gathering import gathered
from onnxcshap.graph.index import Index, strides_of
from onnxcshap.graph.index_sets import joined
from onnxcshap.graph.primitives import reduce
from onnxcshap.graph.stencil import Stencil, Window
from onnxcshap.plumbing.arrays import Array

_FEW_TAPS = 16


@dataclass(frozen=True)
class Windows:
    """Groups of a tensor's elements, one group for each element of a result."""

    tensor: Tensor
    shape: tuple[int, ...]  # of the result
    order: Sequence[int]  # of its axes: a result lies in memory as its source does
    members: Index  # (members, results in that order): flat positions in the tensor, or PAD

    @classmethod
    def sliding(cls, tensor: Tensor, stencil: Stencil) -> Windows:
        """In each channel of an (N, C, ...) tensor."""
        shape, strides = (*tensor.shape[:2], *stencil.output_shape), strides_of(tensor.shape)
        check_size([stencil.taps, *shape])
        order, planes = tensor.addressed().memory_order(), [*map(Index.counting, shape[:2])]
        rows = [
            Index.grid(*[([*planes, *tap][axis], strides[axis]) for axis in order])
            for tap in stencil.each_tap()
        ]
        return cls(tensor, shape, order, joined(rows))

    @classmethod
    def along(cls, tensor: Tensor, axes: Sequence[int]) -> Windows:
        """One window over these axes, which stay in the result with size 1."""
        axes, order = [range(tensor.ndim)[axis] for axis in axes], tensor.addressed().memory_order()
        shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(tensor.shape))
        others = [axis for axis in order if axis not in axes]
        return cls(tensor, shape, order, Index.transposing(tensor.shape, [*axes, *others]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        """Of each window's members."""
        return self.members.size // self.size

    def unordered(self, flat: Tensor) -> Tensor:
        """Results in memory order, back in their ONNX shape."""
        return flat.view(Reading(self.numbers, self.shape))

    @cached_property
    def numbers(self) -> Index:
        """Where each element of the result lies in memory order."""
        return Index.transposing(self.shape, self.order).inverse(self.size)

    @property
    def table(self) -> Array:
        """The members written out, as (members, *shape)."""
        rows = self.members.dense().reshape(self.count, -1)
        return gathered(rows, self.numbers).reshape(self.count, *self.shape)

    def member(self, k: int) -> Tensor:
        places = self.numbers.shifted(k * self.size).through(self.members)
        return self.tensor.view(Reading(places, self.shape))

    def sum(self) -> Tensor:
        if self.count == 2 and not self.members.padded:  # may be a pair axis
            return self.member(0) + self.member(1)
        node, ids = located(self.tensor)
        total = reduce("add", node, self.members.through(ids), self.count)
        return self.unordered(from_node(total, [self.size], self.tensor.dtype))


def sum_over(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """The sum over these axes, which stay in the result with size 1."""
    if isinstance(tensor, Constant):
        return Constant(tensor.value.sum(tuple(axes), tensor.dtype, keepdims=True))
    if not axes:
        return tensor
    chosen = {axis % tensor.ndim for axis in axes}
    if (special := tensor.special_sum(sorted(chosen))) is not None:
        return special
    in_memory = [axis for axis in tensor.addressed().memory_order() if axis in chosen]
    return Windows.along(tensor, in_memory).sum()


def mean_over(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return sum_over(tensor, axes) / math.prod(tensor.shape[axis] for axis in axes)


def window_sums(tensor: Tensor, stencil: Stencil) -> Tensor:
    """In each channel of an (N, C, ...) tensor.

    Windows that overlap are summed axis by axis, since one index of them all is a table of the
    whole image for each tap. Two taps stay together, since they may be a complex value's parts.
    """
    if stencil.reads <= stencil.inputs or stencil.taps == 2:
        return Windows.sliding(tensor, stencil).sum()
    for axis, window in enumerate(stencil.windows):
        others = [Window(length, length) for length in tensor.shape[2:]]
        taps = [replace(window, offsets=(offset,)) for offset in window.offsets]
        first, *rest = (
            Windows.sliding(tensor, Stencil((*others[:axis], own, *others[axis + 1 :]))).sum()
            for own in (taps if len(taps) <= _FEW_TAPS else [window])
        )
        tensor = sum(rest, first)
    return tensor
