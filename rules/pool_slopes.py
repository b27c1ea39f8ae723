"""A pool's slopes for one player, from its sums over the rival candidates."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxcshap.graph.formula import finite_or_zero
from onnxcshap.graph.node import Node


def slopes_along(
    points: Sequence[Sequence[Node]], sums: Sequence[Sequence[Node]], order: Sequence[int]
) -> Iterator[list[Node]]:
    """For each leg, the slope of each part of the result.

    A point's `sums` are P = Σ W(c) and then Σ W(c) · c, over the candidates that it beats. From u
    to v, the pool's mean rises by P(v) · (v − u) + Σ W(c) · ([v beats c] − [u beats c]) · (u − c).
    That sum is exactly 0 unless a contest changes hands.
    """
    legs = zip(order, itertools.pairwise(points), itertools.pairwise(sums), strict=True)
    for part, (u, v), (before, after) in legs:
        swing, *moments = (b - a for a, b in zip(before, after, strict=True))
        per_run = finite_or_zero(1 / (v[part] - u[part]))
        slopes = [(swing * a - moment) * per_run for a, moment in zip(u, moments, strict=True)]
        slopes[part] += after[0]
        yield slopes
