"""Exact Shapley values for selection by a key, as in max pooling by magnitude (Equation 23).

The players are a window's positions, each holding its x or its r. With position k holding v, the
pool's Shapley-weighted mean is V(v) = Σ W(c) · (v if v beats c, else c), over the candidates c of
the other players, where W(c) is the weight of the coalitions in which c is the best of the others.
Along a leg from u to v,

    V(v) − V(u) = P · (v − u) + Σ W(c) · ([v beats c] − [u beats c]) · (u − c),

with P = Σ W(c) · [v beats c]. The sum is exactly 0 unless a contest changes hands.

Each player holds at least its worse side, so the best of those is a floor. Only the floor and the
players' better sides can have any weight.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from onnxcshap.graph.formula import finite_or_zero, maximum, where
from onnxcshap.graph.node import ZERO, Node, literal
from onnxcshap.graph.primitives import take
from onnxcshap.methods.registry import Site, legs, rule
from onnxcshap.structure.selections import Selection

from .sorted_pooling import large_selection


@dataclass(frozen=True)
class _Candidate:
    player: int
    parts: Sequence[Node]
    key: Node

    def beats(self, other: _Candidate) -> Node:
        """Ties go to the earlier position, as in the model."""
        return other.key <= self.key if self.player < other.player else other.key < self.key

    def unless(self, condition: Node, other: _Candidate) -> _Candidate:
        parts = [where(condition, b, a) for a, b in zip(self.parts, other.parts, strict=True)]
        return _Candidate(self.player, parts, where(condition, other.key, self.key))

    def or_better(self, other: _Candidate) -> _Candidate:
        return self.unless(other.beats(self), other)


class _Path:
    """One player's points from r to x, and the sums over its rivals that give its slopes."""

    def __init__(self, points: Sequence[_Candidate]) -> None:
        self.points = points
        self.winning = ZERO  # P at r
        self.swings = [ZERO] * (len(points) - 1)
        self.moments = [[ZERO] * len(points[0].parts) for _ in self.swings]

    def add(self, rival: Sequence[Node], weight: Node, wins: Sequence[Node]) -> None:
        """Counts a rival candidate, and whether each point beats it."""
        won = [where(win, weight, 0) for win in wins]
        self.winning += won[0]
        for leg, (before, after) in enumerate(itertools.pairwise(won)):
            self.swings[leg] += (swing := after - before)
            self.moments[leg] = [
                m + swing * c for m, c in zip(self.moments[leg], rival, strict=True)
            ]

    def slopes(self, order: Sequence[int]) -> list[list[Node]]:
        """For each leg, the slope of each part of the result."""
        slopes, winning = [], self.winning
        for leg, (u, v) in enumerate(itertools.pairwise(self.points)):
            part, swing = order[leg], self.swings[leg]
            winning += swing
            per_run = finite_or_zero(1 / (v.parts[part] - u.parts[part]))
            slopes.append(
                [(swing * a - m) * per_run for a, m in zip(u.parts, self.moments[leg], strict=True)]
            )
            slopes[-1][part] += winning
        return slopes


def _weights(
    c: _Candidate, is_x: Node, xs: Sequence[_Candidate], rs: Sequence[_Candidate]
) -> dict[int, Node]:
    """W(c) for each other player k.

    If a players must hold their x for c to win, and b their r, the weight is a! b! / (a + b + 1)!.
    A player that c cannot beat either way makes it 0. Player k itself does not count.
    """
    a = where(is_x, 1, 0)
    b, count, blocked = 1 - a, literal(2), ZERO
    factorials, divisor = literal(1), literal(2)
    kinds = {}
    for x, r in zip(xs, rs, strict=True):
        if x.player != c.player:
            kinds[x.player] = under_x, under_r = x.beats(c), r.beats(c)
            needs_x, needs_r = under_r & ~under_x, under_x & ~under_r
            a, b = where(needs_x, a + 1, a), where(needs_r, b + 1, b)
            factorials = where(needs_x, factorials * a, factorials)
            factorials = where(needs_r, factorials * b, factorials)
            count = a + b + 1
            divisor = where(needs_x | needs_r, divisor * count, divisor)
            blocked = where(under_x & under_r, blocked + 1, blocked)
    beta = factorials / divisor
    free, sole_block = where(blocked < 1, beta, 0), where(blocked < 2, beta, 0)
    # A count is at least 1 wherever it is used. Finite everywhere, these export as arithmetic.
    without_x, without_r = free * count / maximum(a, 1), free * count / maximum(b, 1)
    return {
        k: where(under_x, where(under_r, sole_block, without_r), where(under_r, without_x, free))
        for k, (under_x, under_r) in kinds.items()
    }


@rule("selection")
def selection(site: Site) -> list[Node]:
    """Exact Shapley values, with a window's positions as the players (Equation 23)."""
    pool: Selection = site.step.detail
    if not pool.is_unrolled:
        return large_selection(site)

    def candidate(player: int, parts: Sequence[Node]) -> _Candidate:
        return _Candidate(player, parts, pool.key_of(parts, pool.table[player]))

    xs, rs = (
        [candidate(k, [take(part, row) for part in side]) for k, row in enumerate(pool.table)]
        for side in (site.x, site.r)
    )
    orders = site.orders()
    paths = [
        [
            _Path([r, *[candidate(r.player, end) for _, _, end in legs(x.parts, r.parts, order)]])
            for order in orders
        ]
        for x, r in zip(xs, rs, strict=True)
    ]
    remaining, worse = [literal(1)] * len(xs), []
    for x, r in zip(xs, rs, strict=True):
        x_is_better = x.beats(r)
        better = r.unless(x_is_better, x)
        worse.append(x.unless(x_is_better, r))
        for k, weight in _weights(better, x_is_better, xs, rs).items():
            remaining[k] -= weight
            for path in paths[k]:
                path.add(better.parts, weight, [point.beats(better) for point in path.points])

    before = list(itertools.accumulate(worse, _Candidate.or_better))
    after = list(itertools.accumulate(worse[::-1], _Candidate.or_better))[::-1]
    changes = [ZERO] * len(site.dx)
    for k, row in enumerate(pool.table):
        sides = before[max(k - 1, 0) : k] + after[k + 1 : k + 2]
        floor = sides[0].or_better(sides[-1]) if len(sides) > 1 else sides[0]
        for path, order in zip(paths[k], orders, strict=True):
            wins = [point.beats(sides[0]) & point.beats(sides[-1]) for point in path.points]
            path.add(floor.parts, remaining[k], wins)
            for part, slopes in zip(order, path.slopes(order), strict=True):
                for i, slope in enumerate(slopes):
                    changes[i] += slope / len(orders) * take(site.dx[part], row)
    return changes
