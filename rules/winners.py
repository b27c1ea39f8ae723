"""What the rules for one point share: a window's winner, and the share of a step along a line."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxcshap.graph.formula import finite_or_zero, maximum, where
from onnxcshap.graph.index import positions
from onnxcshap.graph.node import Node, literal, total
from onnxcshap.graph.primitives import constant, reduce, take
from onnxcshap.structure.selections import UNROLLED_PLAYERS, Selection


class Winners:
    """The position in each window that has the greatest key at any of these points."""

    def __init__(self, pool: Selection, *points: Sequence[Node]) -> None:
        players, windows = pool.table.shape
        self.rows, self.unrolled = positions(players, windows), players <= UNROLLED_PLAYERS
        self.tables = list(pool.table) if self.unrolled else [pool.table]
        keys = [
            functools.reduce(maximum, [pool.key_of([take(a, t) for a in p], t) for p in points])
            for t in self.tables
        ]
        ranks = [literal(-k) for k in range(players)]
        ranks = ranks if self.unrolled else [constant(-(self.rows // windows))]
        best = self._greatest(keys)
        tied = zip(keys, ranks, strict=True)
        first = self._greatest([where(key.equals(best), rank, -players) for key, rank in tied])
        self.wins = [rank.equals(first) for rank in ranks]

    def _greatest(self, values: Sequence[Node]) -> Node:
        if self.unrolled:
            return functools.reduce(maximum, values)
        return take(reduce("max", values[0], self.rows), self.rows % self.rows.shape[1])

    def pick(self, node: Node) -> Node:
        won = zip(self.wins, self.tables, strict=True)
        picked = total(where(win, take(node, table), 0) for win, table in won)
        return picked if self.unrolled else reduce("add", picked, self.rows)


def share_along(direction: Sequence[Node]) -> list[Node]:
    """d / |d|², whose inner product with d is 1. It is 0 where d is, and never underflows."""
    size = functools.reduce(maximum, map(abs, direction))
    unit = [part / size for part in direction]
    return [finite_or_zero(part / (size * total(u * u for u in unit))) for part in unit]
