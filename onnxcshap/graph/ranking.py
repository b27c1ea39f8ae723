"""Routines that rank the entries of many lists, and then pass down each list and back up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from onnxcshap.graph.routines import Routine, flatten, unflatten


class Sweep(Protocol):
    """One pass along the ranked entries. Values are arrays or vector registers."""

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any: ...

    def sum_before(self, value: Any) -> Any:
        """Over the entries that the pass has left behind."""

    def product_before(self, value: Any) -> Any:
        """Likewise, of positive values."""


@dataclass(frozen=True)
class _OnArrays:
    xp: Any

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return self.xp.where(condition, chosen, otherwise)

    def sum_before(self, value: Any) -> Any:
        xp = self.xp
        return xp.concatenate([xp.zeros_like(value[..., :1]), xp.cumsum(value[..., :-1], -1)], -1)

    def product_before(self, value: Any) -> Any:
        return self.xp.exp(self.sum_before(self.xp.log(value)))


@dataclass(frozen=True)
class Ranked(Routine):
    """The arguments are keys, labels and `columns` others. They, and each of the `results`, have
    the shape (length, lists). The greatest key ranks first, and of equal keys the earliest."""

    lists: int
    length: int
    columns: int
    results: int
    passed: int  # values, from the pass down to the pass up

    def downwards(self, sweep: Sweep, label: Any) -> Sequence[Any]:
        raise NotImplementedError

    def upwards(
        self, sweep: Sweep, label: Any, passed: Sequence[Any], columns: Sequence[Any]
    ) -> Sequence[Any]:
        raise NotImplementedError

    def is_floor(self, label: Any) -> Any:
        """What ranks below two floors must add nothing and have results of 0: it may be skipped."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.results * self.length * self.lists

    @property
    def workspace(self) -> int:
        """Each entry's key, place and passed values, for whole vectors of lists."""
        return -(-self.lists // 16) * 16 * (self.length + 1) * (2 + self.passed)

    def run(self, xp: Any, *arrays: Any) -> Any:
        """In float64, since a library may add up a long list in any order."""
        keys, labels, *columns = (
            unflatten(array, self.length, self.lists).swapaxes(-1, -2).astype(np.float64)
            for array in xp.broadcast_arrays(*arrays)
        )
        sweep, order = _OnArrays(xp), xp.argsort(-keys, axis=-1, kind="stable")
        passed = self.downwards(sweep, xp.take_along_axis(labels, order, -1))
        order = order[..., ::-1]
        label, *columns = (xp.take_along_axis(array, order, -1) for array in (labels, *columns))
        results = self.upwards(sweep, label, [value[..., ::-1] for value in passed], columns)
        places = xp.argsort(order, axis=-1)
        unsorted = [xp.take_along_axis(result, places, -1).swapaxes(-1, -2) for result in results]
        return flatten(xp.stack(unsorted, -3), 3).astype(arrays[0].dtype)
