"""The greatest keys of each row and their places, as a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node
from onnxcshap.graph.picking import Pick
from onnxcshap.graph.primitives import Function, Step, StepKind, constant, reduce, take
from onnxcshap.graph.routines import Routine, flatten, unflatten
from onnxcshap.graph.softmax import across_rows


@dataclass(frozen=True)
class Top(Routine):
    """From keys (rows, length), the places of the `count` greatest; of equal keys, the first."""

    rows: int
    length: int
    count: int

    @property
    def size(self) -> int:
        return self.rows * self.count

    @property
    def pick(self) -> Pick:
        return Pick(self.rows, self.length, self.count)

    def run(self, xp: Any, *arrays: Any) -> Any:
        order = xp.argsort(-unflatten(arrays[0], self.rows, self.length), axis=-1, kind="stable")
        return flatten(order[..., : self.count], 2).astype(arrays[0].dtype)

    def _winner(self, keys: Node) -> Node:
        """The one greatest needs no sorting."""
        earliness = take(constant(-np.arange(self.length)), Index.repeating(self.length, keys.size))
        ranks = where(keys < across_rows("max", keys, self.length), -self.length, earliness)
        return -reduce(
            "max", ranks, Index.transposing((self.rows, self.length), [1, 0]), self.length
        )

    def step(self, keys: Node) -> list[Node]:
        """The keys, from the greatest down, and their places."""

        def body(x: Node) -> list[Node]:
            places = self(x) if self.count > 1 else self._winner(x)
            return [self.pick.read(x, places), places]

        function = Function.traced(body, [self.rows * self.length])
        return Step(StepKind.TOP, function, (self.size,) * 2, self)(keys)
