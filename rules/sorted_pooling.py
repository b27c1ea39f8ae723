"""The pool rule for large windows: the candidates are ranked, and the sums become running sums.

A player's sides are its x and its r; the high one has the greater key. What a candidate c weighs
for player k depends only on whether c ranks above, between or below k's sides, and on which of
them is high. So four series of running sums serve all players.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxcshap.errors import ModelError
from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, total
from onnxcshap.graph.primitives import pack, sized, take
from onnxcshap.graph.ranking import Ranked, Sweep
from onnxcshap.multipliers.registry import Site, legs
from onnxcshap.structure.selections import Selection

from .pool_slopes import slopes_along

# Where a point stands against its own player's sides. The label is negative if r is the high one.
_BELOW, _LOW, _BETWEEN, _HIGH, _ABOVE = 1, 2, 3, 4, 5


def _stands(label: Any, first: int, last: int) -> Any:
    return (label * label > first**2 - 0.5) & (label * label < last**2 + 0.5)


class _Sums(Ranked):
    """For each point, Σ W(c) and Σ W(c) · c over the candidates c that it beats.

    Each comes twice: in the series of the ranks just below the point, and, with the point itself,
    in the series of those just above.
    """

    def is_floor(self, label: Any) -> Any:
        return _stands(label, _LOW, _LOW)

    def downwards(self, sweep: Sweep, label: Any) -> Sequence[Any]:
        """W(c) for a player who is below it, who is around it with x high or with r high, and
        who has the best low side and is above it."""
        is_high, is_low, x_high = _stands(label, _HIGH, _HIGH), self.is_floor(label), label > 0
        choose, nothing = sweep.where, label * 0

        def count(condition: Any) -> Any:
            return sweep.sum_before(choose(condition, nothing + 1, 0))

        # For c to win, each player who is high above it must hold its other side.
        a, b, lows = count(is_high & ~x_high), count(is_high & x_high), count(is_low)
        passing = choose(x_high, b + 1, a + 1) / (a + b + 2)
        beta = sweep.product_before(choose(is_high, passing, 1))  # a! b! / (a + b + 1)!
        weight = choose(is_high, beta * choose(x_high, a + 1, b + 1) / (a + b + 2), 0)
        weight = choose(is_low, beta, weight)
        a, b = choose(is_high & x_high, a + 1, a), choose(is_high & ~x_high, b + 1, b)
        without = [weight * (a + b + 1) / choose(n > 0, n, 1) for n in (b, a)]
        best_low_has_x_high = count(is_low & x_high) > 0
        under_one = choose((lows > 0) & (lows < 2), choose(best_low_has_x_high, *without), 0)
        return [*[choose(lows < 1, each, 0) for each in (weight, *without)], under_one]

    def upwards(
        self, sweep: Sweep, label: Any, passed: Sequence[Any], columns: Sequence[Any]
    ) -> Sequence[Any]:
        choose, beneath, including = sweep.where, [], []
        for column in (None, *columns):
            terms = [weight if column is None else weight * column for weight in passed]
            above, x_high, r_high, below = map(sweep.sum_before, terms)
            between = choose(label > 0, x_high, r_high)
            upper = choose(_stands(label, _ABOVE, _ABOVE), above, between)
            beneath.append(choose(_stands(label, _BELOW, _LOW), below, upper))
            with_low = between + choose(label > 0, terms[1], terms[2])
            including.append(choose(self.is_floor(label), with_low, above + terms[0]))
        return [*beneath, *including]


def _sums(points: Sequence[Sequence[Node]], pool: Selection) -> list[list[Node]]:
    """For each point of each player, Σ W(c) and Σ W(c) · c over the candidates that it beats."""
    players, windows, count = pool.players, pool.windows, 1 + len(points[0])
    if 2 * count * len(points) * pool.members.size >= 2**31:  # positions have 32 bits
        raise ModelError(f"a pool of {windows:,} windows of {players:,} values is too large")
    r, *mixed, x = keys = [pool.key_of(point, pool.members) for point in points]
    x_high = x > r
    beaten = [where(key > r, 2, 0) + where(key >= x, 2, 0) for key in mixed]
    standings = [where(x_high, _LOW, _HIGH), *[_BELOW + n for n in beaten]]
    standings.append(where(x_high, _HIGH, _LOW))
    labels = [where(x_high, standing, -standing) for standing in standings]

    size, rows = len(points) * players * windows, (players, len(points) * windows)
    places = [Index.strided(rows, (windows, 1), start=i * windows) for i in range(len(points))]
    arguments = [
        sized(pack(list(zip(values, places, strict=True)), size), size)
        for values in (keys, labels, *zip(*points, strict=True))
    ]
    found = _Sums(windows, players * len(points), count - 1, 2 * count, 4)(*arguments)
    sums = []
    for i in range(count):
        beneath, including = (
            [take(found, place.shifted(result * size)) for place in places]
            for result in (i, count + i)
        )
        at_low, with_low = (where(x_high, v[0], v[-1]) for v in (beneath, including))
        under_high, with_high = (where(x_high, v[-1], v[0]) for v in (beneath, including))
        at_high = at_low + (under_high - with_low)
        of_mixed = [
            where(n > 2, at_high + (own - with_high), where(n > 0, at_low + (own - with_low), own))
            for n, own in zip(beaten, beneath[1:], strict=False)
        ]
        sums.append([where(x_high, at_low, at_high), *of_mixed, where(x_high, at_high, at_low)])
    return [list(of_point) for of_point in zip(*sums, strict=True)]


def large_selection(site: Site) -> list[Node]:
    pool = site.step.detail_as(Selection)
    x, r = ([take(part, pool.members) for part in side] for side in (site.x, site.r))
    terms, orders = [], site.orders()
    for order in orders:
        points = [r, *[end for _, _, end in legs(x, r, order)]]
        for part, slopes in zip(
            order, slopes_along(points, _sums(points, pool), order), strict=True
        ):
            terms.append([s / len(orders) * take(site.dx[part], pool.members) for s in slopes])
    return [pool.across("add", total(of_part)) for of_part in zip(*terms, strict=True)]
