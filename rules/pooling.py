"""Exact Shapley values for selection by a key, as in max pooling by magnitude (Equation 23).

The players are a window's positions, each holding its x or its r. With position k holding v, the
pool's Shapley-weighted mean is V(v) = Σ W(c) · (v if v beats c, else c), over the candidates c of
the other players, where W(c) is the weight of the coalitions in which c is the best of the others.
Along a leg from u to v,

    V(v) − V(u) = P · (v − u) + Σ W(c) · ([v beats c] − [u beats c]) · (u − c),

with P = Σ W(c) · [v beats c]. The sum is exactly 0 unless a contest changes hands, so nothing
cancels when the leg is short.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcshap.graph.formula import finite_or_zero, where
from onnxcshap.graph.node import ZERO, Node, literal
from onnxcshap.graph.primitives import take
from onnxcshap.methods.registry import Site, legs, rule
from onnxcshap.structure.selections import UNROLLED_PLAYERS, Selection

from .sorted_pooling import large_selection


@dataclass(frozen=True)
class _Candidate:
    player: int
    parts: Sequence[Node]
    key: Node

    def beats(self, other: _Candidate) -> Node:
        """Ties go to the earlier position, as in the model."""
        return ~(self.key < other.key) if self.player < other.player else other.key < self.key


def _weights(
    c: _Candidate, is_x: bool, xs: Sequence[_Candidate], rs: Sequence[_Candidate]
) -> dict[int, Node]:
    """W(c) for each other player k.

    If a players must hold their x for c to win, and b their r, the weight is a! b! / (a + b + 1)!.
    A player that c cannot beat either way makes it 0. Player k itself does not count.
    """
    a, b, blocked = literal(is_x), literal(not is_x), ZERO
    factorials, divisor = literal(1), literal(2)
    kinds = {}
    for x, r in zip(xs, rs, strict=True):
        if x.player != c.player:
            over_x, over_r = c.beats(x), c.beats(r)
            kinds[x.player] = over_x, over_r
            needs_x, needs_r = over_x & ~over_r, over_r & ~over_x
            a, b = where(needs_x, a + 1, a), where(needs_r, b + 1, b)
            blocked = where(over_x | over_r, blocked, blocked + 1)
            factorials = where(needs_x, factorials * a, where(needs_r, factorials * b, factorials))
            divisor = where(needs_x | needs_r, divisor * (a + b + 1), divisor)
    beta = factorials / divisor
    free, sole_block = where(blocked < 1, beta, 0), where(blocked < 2, beta, 0)
    without_x, without_r = free * (a + b + 1) / a, free * (a + b + 1) / b
    return {
        k: where(over_x, where(over_r, free, without_x), where(over_r, without_r, sole_block))
        for k, (over_x, over_r) in kinds.items()
    }


@rule("selection")
def selection(site: Site) -> list[Node]:
    pool: Selection = site.step.detail
    if len(pool.table) > UNROLLED_PLAYERS:
        return large_selection(site)

    def candidate(player: int, parts: Sequence[Node]) -> _Candidate:
        return _Candidate(player, parts, pool.key_of(parts, pool.table[player]))

    xs, rs = (
        [candidate(k, [take(part, row) for part in side]) for k, row in enumerate(pool.table)]
        for side in (site.x, site.r)
    )
    rivals = [(c, _weights(c, side is xs, xs, rs)) for side in (xs, rs) for c in side]
    orders, changes = site.orders(), [ZERO] * len(site.dx)
    for k, row in enumerate(pool.table):
        for order in orders:
            for part, start, end in legs(xs[k].parts, rs[k].parts, order):
                u, v = candidate(k, start), candidate(k, end)
                winning, jumps = ZERO, [ZERO] * len(start)
                for c, weights in rivals:
                    if c.player != k:
                        after = where(v.beats(c), weights[k], 0)
                        swing = after - where(u.beats(c), weights[k], 0)
                        winning += after
                        jumps = [
                            j + swing * (a - b)
                            for j, a, b in zip(jumps, start, c.parts, strict=True)
                        ]
                inverse_run = finite_or_zero(1 / (end[part] - start[part]))
                for i, jump in enumerate(jumps):
                    slope = jump * inverse_run + (winning if i == part else 0)
                    changes[i] += slope / len(orders) * take(site.dx[part], row)
    return changes
