"""What the rules for one point share: a window's winner, and the share of a step along a line."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxcshap.graph.formula import finite_or_zero, maximum, where
from onnxcshap.graph.node import Node, literal, total
from onnxcshap.graph.primitives import take
from onnxcshap.structure.selections import UNROLLED_PLAYERS, Selection


class Winners:
    """The position in each window that has the greatest key at any of these points."""

    def __init__(self, pool: Selection, *points: Sequence[Node]) -> None:
        players = pool.players
        self.pool, self.unrolled = pool, players <= UNROLLED_PLAYERS
        self.tables = pool.rows if self.unrolled else [pool.members]
        keys = [
            functools.reduce(maximum, [pool.key_of([take(a, t) for a in p], t) for p in points])
            for t in self.tables
        ]
        ranks = [literal(-k) for k in range(players)] if self.unrolled else [pool.earliness]
        best = self._greatest(keys)
        tied = zip(keys, ranks, strict=True)
        first = self._greatest([where(key.equals(best), rank, -players) for key, rank in tied])
        self.wins = [rank.equals(first) for rank in ranks]

    def _greatest(self, values: Sequence[Node]) -> Node:
        return functools.reduce(maximum, values) if self.unrolled else self.pool.greatest(values[0])

    def pick(self, node: Node) -> Node:
        won = zip(self.wins, self.tables, strict=True)
        picked = total(where(win, take(node, table), 0) for win, table in won)
        return picked if self.unrolled else self.pool.across("add", picked)


def share_along(direction: Sequence[Node]) -> list[Node]:
    """d / |d|², whose inner product with d is 1. It is 0 where d is, and never underflows."""
    size = functools.reduce(maximum, map(abs, direction))
    unit = [part / size for part in direction]
    return [finite_or_zero(part / (size * total(u * u for u in unit))) for part in unit]
