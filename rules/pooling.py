"""Exact Shapley values for selection by a key, as in max pooling by magnitude (Equation 23).

The players are a window's positions, each holding its x or its r. With position k holding v, the
pool's Shapley-weighted mean is V(v) = Σ W(c) · (v if v beats c, else c), over the candidates c of
the other players, where W(c) is the weight of the coalitions in which c is the best of the others.

Each player holds at least its worse side, so the best of those is a floor. Only the floor and the
players' better sides can have any weight.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.formula import maximum, where
from onnxcshap.graph.node import ZERO, Node, literal
from onnxcshap.graph.primitives import StepKind, take
from onnxcshap.multipliers.registry import Site, legs, rule
from onnxcshap.structure.selections import Selection

from .pool_slopes import slopes_along
from .sorted_pooling import large_selection

_FEW_PLAYERS = 4
_Contests = dict[int, tuple[Node, Node]]  # whether each other player's x, and its r, beats c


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
    """One player's points from r to x, and each point's sums over the rivals that it beats."""

    def __init__(self, points: Sequence[_Candidate]) -> None:
        self.points = points
        self.sums = [[ZERO] * (1 + len(point.parts)) for point in points]  # of W(c), then W(c) · c

    def add(self, rival: Sequence[Node], weight: Node, wins: Sequence[Node]) -> None:
        """Counts a rival candidate, and whether each point beats it."""
        for sums, win in zip(self.sums, wins, strict=True):
            won = where(win, weight, 0)
            terms = [won, *[won * part for part in rival]]
            sums[:] = [so_far + term for so_far, term in zip(sums, terms, strict=True)]


def _weights_by_quadrature(is_x: Node, contests: _Contests) -> dict[int, Node]:
    """W(c) for each other player k, as an integral over the chance t that a player holds its x."""
    weights = dict.fromkeys(contests, ZERO)
    roots, shares = np.polynomial.legendre.leggauss(len(contests) // 2 + 1)
    for t, share in zip(((1 + roots) / 2).tolist(), (shares / 2).tolist(), strict=True):
        chances = {}  # that each player holds a side which c beats
        for player, (under_x, under_r) in contests.items():
            with_x = where(under_x, 0, t)
            chances[player] = where(under_r, with_x, with_x + (1 - t))
        present = where(is_x, share * t, share * (1 - t))
        for k in contests:
            weights[k] += math.prod((f for j, f in chances.items() if j != k), start=present)
    return weights


def _weights_by_counting(is_x: Node, contests: _Contests) -> dict[int, Node]:
    """The same integral in closed form, which is shorter where there are many players.

    If a players must hold their x for c to win, and b their r, the weight is a! b! / (a + b + 1)!.
    A player that c cannot beat either way makes it 0. Player k itself does not count.
    """
    a = where(is_x, 1, 0)
    b, count, blocked = 1 - a, literal(2), ZERO
    factorials, divisor = literal(1), literal(2)
    for under_x, under_r in contests.values():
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
        for k, (under_x, under_r) in contests.items()
    }


@rule(StepKind.SELECTION)
def selection(site: Site) -> list[Node]:
    """Exact Shapley values, with a window's positions as the players (Equation 23)."""
    pool = site.step.detail_as(Selection)
    if not pool.is_unrolled:
        return large_selection(site)

    def candidate(player: int, parts: Sequence[Node]) -> _Candidate:
        return _Candidate(player, parts, pool.key_of(parts, pool.rows[player]))

    xs, rs = (
        [candidate(k, [take(part, row) for part in side]) for k, row in enumerate(pool.rows)]
        for side in (site.x, site.r)
    )
    better, worse, weights = [], [], []
    weights_of = _weights_by_quadrature if len(xs) <= _FEW_PLAYERS else _weights_by_counting
    for x, r in zip(xs, rs, strict=True):
        x_is_better = x.beats(r)
        better.append(c := r.unless(x_is_better, x))
        worse.append(x.unless(x_is_better, r))
        others = [k for k in range(len(xs)) if k != c.player]
        weights.append(
            weights_of(x_is_better, {k: (xs[k].beats(c), rs[k].beats(c)) for k in others})
        )

    before = list(itertools.accumulate(worse, _Candidate.or_better))
    after = list(itertools.accumulate(worse[::-1], _Candidate.or_better))[::-1]
    changes, orders = [ZERO] * len(site.dx), site.orders()
    for k, row in enumerate(pool.rows):
        sides = before[max(k - 1, 0) : k] + after[k + 1 : k + 2]
        floor = sides[0].or_better(sides[-1]) if len(sides) > 1 else sides[0]
        for order in orders:
            ends = [candidate(k, end) for _, _, end in legs(xs[k].parts, rs[k].parts, order)]
            path, remaining = _Path([rs[k], *ends]), literal(1)
            for c, weight in zip(better, weights, strict=True):
                if c.player != k:
                    path.add(c.parts, weight[k], [point.beats(c) for point in path.points])
                    remaining -= weight[k]
            wins = [point.beats(sides[0]) & point.beats(sides[-1]) for point in path.points]
            path.add(floor.parts, remaining, wins)
            along = slopes_along([point.parts for point in path.points], path.sums, order)
            for part, slopes in zip(order, along, strict=True):
                for i, slope in enumerate(slopes):
                    changes[i] += slope / len(orders) * take(site.dx[part], row)
    return changes
