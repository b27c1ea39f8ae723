"""Sliding windows, and sums over windows and axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.tensor import Constant, Tensor, from_node, located
from onnxcshap.graph.index import PAD
from onnxcshap.graph.primitives import reduce
from onnxcshap.plumbing.arrays import Array


def window_table(
    shape: Sequence[int],
    outputs: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[int],
) -> Array:
    """The flat position in `shape`, or PAD, that each tap reads: an array (taps, *outputs)."""
    rank = len(shape)
    check_size([*kernel, *outputs])
    table = np.zeros((), np.int32)
    for axis, size in enumerate(shape):
        taps = np.arange(kernel[axis]).reshape(-1, *[1] * (2 * rank - axis - 1))
        starts = np.arange(outputs[axis]).reshape(-1, *[1] * (rank - axis - 1))
        coordinate = starts * strides[axis] + taps * dilations[axis] - before[axis]
        outside = (table < 0) | ((coordinate < 0) | (coordinate >= size))
        table = table * size + coordinate.astype(np.int32)
        table[outside] = PAD
    return table.reshape(math.prod(kernel), *outputs)


@dataclass(frozen=True)
class Windows:
    """Groups of a tensor's elements, one group for each element of a result."""

    tensor: Tensor
    table: Array  # (members, *result shape): flat positions in the tensor, or PAD

    @classmethod
    def sliding(cls, tensor: Tensor, spatial: Array) -> Windows:
        """The windows of a `window_table` in each channel of an (N, C, ...) tensor."""
        planes = np.arange(math.prod(tensor.shape[:2]), dtype=np.int32)
        check_size([planes.size, spatial.size])
        planes = planes.reshape(*tensor.shape[:2], *[1] * (tensor.ndim - 2))
        spatial = spatial[:, None, None]
        table = planes * np.int32(math.prod(tensor.shape[2:])) + spatial
        return cls(tensor, np.where(spatial < 0, PAD, table))

    @classmethod
    def along(cls, tensor: Tensor, axes: Sequence[int]) -> Windows:
        """One window over these axes, which stay in the result with size 1."""
        axes = [axis % tensor.ndim for axis in axes]
        table = np.arange(tensor.size, dtype=np.int32).reshape(tensor.shape)
        kept = [1 if axis in axes else dim for axis, dim in enumerate(tensor.shape)]
        return cls(tensor, np.moveaxis(table, axes, range(len(axes))).reshape(-1, *kept))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[1:]

    @property
    def order(self) -> list[int]:
        """A result lies in memory as its source does."""
        return self.tensor.addressed().memory_order()

    def ordered(self) -> Array:
        """The table as (members, results), with the results in memory order."""
        return self.table.transpose(0, *[1 + axis for axis in self.order]).reshape(
            len(self.table), -1
        )

    def unordered(self, flat: Tensor) -> Tensor:
        """Results in memory order, back in their ONNX shape."""
        order = self.order
        return flat.reshape(*[self.shape[axis] for axis in order]).transpose(*np.argsort(order))

    def member(self, k: int) -> Tensor:
        return self.tensor.view(lambda a: a.ravel()[self.table[k]])

    def sum(self) -> Tensor:
        if len(self.table) == 2 and self.table.min() >= 0:  # may be a pair axis
            return self.member(0) + self.member(1)
        node, ids = located(self.tensor)
        table = self.ordered()
        total = reduce("add", node, np.where(table < 0, PAD, ids.ravel()[table]))
        return self.unordered(from_node(total, [table.shape[1]], self.tensor.dtype))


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
