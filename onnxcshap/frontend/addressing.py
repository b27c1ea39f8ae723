"""Reading and writing by index, whether the indices are constant or depend on the data."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxcshap.frontend.choice import Choice
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.sampling import gathered
from onnxcshap.frontend.tensor import Constant, Tensor, flat_node, from_node
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.formula import where
from onnxcshap.graph.index import PAD, positions, strides_of
from onnxcshap.graph.node import variable
from onnxcshap.graph.primitives import take
from onnxcshap.graph.transpose import transpose
from onnxcshap.plumbing.arrays import Array

_MAX_OPTIONS = 2**25  # in the table of a one-hot mask that still knows its contest


def wrapped(indices: Tensor, length: int) -> Tensor:
    """Indices along an axis, the negative ones counted from its end; NaN for one outside it."""
    indices = indices.retyped(np.int64)
    if isinstance(indices, Choice) and indices.is_within(length):
        return indices
    outside = (indices < -length) | (indices >= length)
    if isinstance(outside, Constant) and outside.value.any():
        raise IndexError(f"an index is outside an axis of length {length}")
    counted = indices + where(indices < 0, Constant(np.int64(length)), 0)
    return counted if isinstance(indices, Constant | Choice) else where(outside, math.nan, counted)


def one_hot(indices: Tensor, depth: int) -> Tensor:
    """Whether each index equals each number below `depth`, on a new last axis."""
    check_size([*indices.shape, depth])
    too_many = isinstance(indices, Choice) and indices.options.size * depth > _MAX_OPTIONS
    numbers = indices.addressed() if too_many else indices
    return numbers[..., None].equals(Constant(np.arange(depth)))


@dataclass(frozen=True)
class Places:
    """The flat positions `base + index · stride` in a tensor, for indices below `count`."""

    base: Array
    index: Tensor
    stride: int
    count: int

    @classmethod
    def of_elements(cls, shape: tuple[int, ...], indices: Tensor, axis: int) -> Places:
        """Each index replaces its own coordinate on the axis."""
        axis = range(len(shape))[axis]
        corner = tuple(slice(1 if i == axis else dim) for i, dim in enumerate(indices.shape))
        axes = zip(shape, corner, strides_of(shape), strict=True)
        stride, count = math.prod(shape[axis + 1 :]), shape[axis]
        base = sum(np.ix_(*[np.arange(n)[s] * step for n, s, step in axes]), np.zeros((), np.int64))
        return cls(base, wrapped(indices, count), stride, count)

    @classmethod
    def of_slices(cls, shape: tuple[int, ...], indices: Tensor, batch_dims: int = 0) -> Places:
        """The last axis of the indices holds coordinates on the axes after the batch's."""
        depth = batch_dims + indices.shape[-1]
        check_size([*indices.shape[:-1], *shape[depth:]])
        index: Tensor = Constant(np.int64(0))
        for k, length in enumerate(shape[batch_dims:depth]):
            index = index * length + wrapped(indices[..., k], length)
        index = index.broadcast_to(indices.shape[:-1])
        within, count = positions(*shape[depth:]), math.prod(shape[batch_dims:depth])
        index = index.reshape(*index.shape, *[1] * within.ndim)
        batches = positions(*shape[:batch_dims], *[1] * (index.ndim - batch_dims))
        return cls(batches * count * within.size + within, index, within.size, count)

    @property
    def flat(self) -> Tensor:
        return self.index * self.stride + Constant(self.base.astype(np.int64))

    def candidates(self) -> tuple[Array, Tensor]:
        """The positions that each place may be, on a new last axis, and which of them it is."""
        if isinstance(self.index, Constant):
            return self.flat.value[..., None], Constant(True)
        if isinstance(self.index, Choice) and isinstance(flat := self.flat, Choice):
            return flat.options, flat.is_winner()
        shape = check_size([*np.broadcast_shapes(self.base.shape, self.index.shape), self.count])
        options = self.base[..., None] + np.arange(self.count) * self.stride
        return np.broadcast_to(options, shape), one_hot(self.index, self.count)

    def unless_stray(self, values: Tensor) -> Tensor:
        """The values, or NaN for them all if an index is outside its axis."""
        if isinstance(self.index, Constant | Choice):
            return values
        strays = sum_over(where(self.index.equals(self.index), 0, math.nan).reshape(-1), [0])
        return (values + strays[0]).retyped(values.dtype)

    def read(self, data: Tensor) -> Tensor:
        """For an index that is constant, or a contest's."""
        if isinstance(flat := self.flat, Choice):
            return flat.gather(data)
        return data.view(lambda a: a.ravel()[flat.value])


def read_slices(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The last axis of the indices holds coordinates on the axes after the batch's."""
    if isinstance(indices, Constant | Choice):
        return Places.of_slices(data.shape, indices, batch_dims).read(data)
    return gathered(data, indices, batch_dims)


def read_elements(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Each index replaces its own coordinate on the axis."""
    if isinstance(indices, Constant | Choice):
        return Places.of_elements(data.shape, indices, axis).read(data)
    places = indices.moveaxis(axis, -1)
    rows = data.moveaxis(axis, -1)[tuple(map(slice, places.shape[:-1]))]
    return gathered(rows, places[..., None], data.ndim - 1).moveaxis(-1, axis)


def scatter_sum(values: Tensor, targets: Array, size: int) -> Tensor:
    """A vector in which each value is added at its target, or dropped if that is PAD."""
    check_size([size])
    result = variable("result", size)
    (total,) = transpose([take(result, targets)], [flat_node(values)], [result])
    return from_node(total, [size], values.dtype)


def grouped(targets: Array) -> tuple[Array, Array]:
    """The distinct targets, and a table (members, targets) of where each occurs, in order."""
    order = np.argsort(targets, kind="stable")
    distinct, firsts, counts = np.unique(targets[order], return_index=True, return_counts=True)
    columns = np.repeat(np.arange(len(distinct)), counts)
    table = np.full(check_size([counts.max(), len(distinct)]), PAD, np.int32)
    table[np.arange(len(order)) - firsts[columns], columns] = order
    return distinct, table
