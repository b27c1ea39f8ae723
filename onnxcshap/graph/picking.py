"""Reading each row of a table at places that are only known when the model runs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, total
from onnxcshap.graph.primitives import sized, take
from onnxcshap.graph.routines import Routine, flatten, unflatten

_SHORT_ROW = 9  # up to this length, a kernel that tries each place is quicker than a library call


@dataclass(frozen=True)
class Pick(Routine):
    """From a table (rows, length, width) and places (rows, picks), to (rows, picks, width).

    Backwards, it adds such values up at their places. A place must lie in its row.
    """

    rows: int
    length: int
    picks: int
    width: int = 1
    backwards: bool = False
    linear = True
    indices = (1,)

    @property
    def size(self) -> int:
        return self.rows * (self.length if self.backwards else self.picks) * self.width

    @property
    def workspace(self) -> int:
        """So that the memory limit counts the 64-bit places, terms and sums."""
        return (4 * self.rows * self.picks * self.width + 2 * self.size) * self.backwards

    def run(self, xp: Any, *arrays: Any) -> Any:
        values, places = arrays
        batch = values.shape[:-1]
        if self.backwards:
            batch = np.broadcast_shapes(batch, places.shape[:-1])
        rows = math.prod(batch) * self.rows
        places = xp.where((places >= 0) & (places < self.length), places, 0).astype(np.int64)
        starts = xp.arange(rows).reshape(*batch, self.rows, 1) * self.length
        places = unflatten(places, self.rows, self.picks) + starts
        if not self.backwards:
            return flatten(values.reshape(-1, self.width).take(places, 0), 3)
        targets = places[..., None] * self.width + xp.arange(self.width)
        terms = xp.broadcast_to(values, (*batch, values.shape[-1]))
        sums = xp.bincount(targets.reshape(-1), terms.reshape(-1), math.prod(batch) * self.size)
        return sums.astype(values.dtype).reshape(*batch, self.size)

    def transpose(self, cotangent: Node, args: Any, which: int) -> Node:
        return replace(self, backwards=not self.backwards)(cotangent, args[1])

    def spread(self, by_pick: Node) -> Node:
        """A value for each pick, repeated over its width."""
        return take(by_pick, Index.strided((self.rows * self.picks, 1), (self.width, 0)))

    def read(self, table: Node, places: Node) -> Node:
        if not table.size:
            return table
        if self.length > _SHORT_ROW:
            return self(table, sized(places, self.rows * self.picks))
        row = (self.rows, self.length * self.width), (self.picks, 0), (self.width, 1)
        return total(
            where(
                self.spread(places).equals(place),
                take(table, Index.strided(*row, start=place * self.width)),
                0,
            )
            for place in range(self.length)
        )
