"""From a NumPy function that only moves elements to the index that it amounts to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.gathering import gathered
from onnxcshap.graph.index import Index, positions
from onnxcshap.plumbing.arrays import Array


@dataclass(frozen=True)
class Reading:
    """Such a function, given as its index and the shape of its result."""

    index: Index
    shape: Sequence[int]

    def __call__(self, array: Array) -> Array:
        return gathered(array.reshape(1, -1), self.index).reshape(self.shape)

    @classmethod
    def of(cls, rearrange: Callable[[Array], Array], shape: Sequence[int]) -> Reading:
        """A view shows its strides on memory that is never touched. Only a copy needs numbers."""
        if isinstance(rearrange, Reading):
            return rearrange
        blank = np.empty(shape, np.uint8)
        view = rearrange(blank)
        if view is blank or getattr(view, "base", None) is blank or not view.size:
            start = view.__array_interface__["data"][0] - blank.__array_interface__["data"][0]
            axes = zip(view.shape, view.strides, strict=True)
            return cls(Index.strided(*axes, start=start), view.shape)
        table = np.asarray(rearrange(positions(*shape)))
        return cls(Index(table), table.shape)
