"""The pool rule for large windows: the candidates are sorted, and the sums become prefix sums."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcshap.graph.index import positions
from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import reduce, sized, split, take
from onnxcshap.graph.routines import Routine, flatten, unflatten
from onnxcshap.methods.registry import Site, legs
from onnxcshap.structure.selections import Selection


@dataclass(frozen=True)
class _SortedSlopes(Routine):
    """Takes the keys of each point on the path from r to x, then the parts of r, then those of x,
    each as (windows, players). Gives the slope of each part along each leg, in float64 inside."""

    windows: int
    players: int
    order: tuple[int, ...]
    parts: int

    @property
    def size(self) -> int:
        return len(self.order) * self.parts * self.windows * self.players

    def run(self, xp: Any, *arrays: Any) -> Any:
        n, points = self.players, len(self.order) + 1
        given = [unflatten(a.astype(np.float64), -1, n) for a in xp.broadcast_arrays(*arrays)]
        r, x = given[points : points + self.parts], given[points + self.parts :]
        sums = _PrefixSums(xp, xp.stack(given[:points], -1))
        chances = sums.above(1)
        moments = [sums.above(sums.spread(a, b)) for a, b in zip(r, x, strict=True)]
        slopes, start = [], list(r)
        for leg, part in enumerate(self.order):
            run = x[part] - r[part]
            swing = chances[..., leg] - chances[..., leg + 1]
            for i, moment in enumerate(moments):
                jump = swing * start[i] - (moment[..., leg] - moment[..., leg + 1])
                slope = xp.where(run == 0, 0, jump / xp.where(run == 0, 1, run))
                slopes.append(slope + (i == part) * (1 - chances[..., leg + 1]))
            start[part] = x[part]
        return flatten(xp.stack(slopes, -3), 3).astype(arrays[0].dtype)

    def run_quickly(self, xp: Any, *arrays: Any) -> Any:
        """Leaves out the players that two others beat in every coalition: most, in a large pool."""
        given = [array.reshape(-1, self.players) for array in xp.broadcast_arrays(*arrays)]
        keys = given[: len(self.order) + 1]
        best, worst = functools.reduce(xp.maximum, keys), xp.minimum(keys[0], keys[-1])
        bar = xp.partition(worst, self.players - 2, axis=1)[:, -2:-1]
        ahead = xp.cumsum(worst >= bar, axis=1) - (worst >= bar)
        beaten = (best < bar) | ((best == bar) & (ahead >= 2))
        counts, fewest = self.players - beaten.sum(1), 0
        slopes = xp.zeros((len(best), len(self.order) * self.parts, self.players), best.dtype)
        while fewest < self.players:  # windows with about as many players left go together
            most = min(max(2 * fewest, 4), self.players)
            if (rows := xp.flatnonzero((counts > fewest) & (counts <= most))[:, None]).size:
                left = xp.sort(xp.argsort(beaten[rows[:, 0]], axis=1, kind="stable")[:, :most])
                found = replace(self, windows=1, players=most).run(
                    xp, *[a[rows, left] for a in given]
                )
                slopes[rows, :, left] = found.reshape(len(rows), -1, most).swapaxes(1, 2)
            fewest = most
        batch = np.broadcast_shapes(*[array.shape[:-1] for array in arrays])
        return flatten(slopes.reshape(*batch, self.windows, -1, self.players).swapaxes(-3, -2), 3)


class _PrefixSums:
    """Ranks the points of all players, (..., players, points) with r first and x last."""

    def __init__(self, xp: Any, keys: Any) -> None:
        self.xp, self.shape = xp, keys.shape
        self.order = xp.argsort(-flatten(keys, 2), axis=-1, kind="stable")
        self.ranks = xp.argsort(self.order, axis=-1).reshape(keys.shape)
        r, x = self.ranks[..., 0], self.ranks[..., -1]
        self.high, self.low, self.x_high = xp.minimum(r, x), xp.maximum(r, x), x < r
        # A candidate wins if each player whose better side ranks above it holds its other side.
        high_r, high_x = self.spread(~self.x_high, 0), self.spread(0, self.x_high)
        a = xp.cumsum(high_r, -1) - high_r + high_x
        b = xp.cumsum(high_x, -1) - high_x + high_r
        low = self.spread(self.x_high, ~self.x_high)
        blocked, real = xp.cumsum(low, -1) - low, self.spread(1, 1)
        log_factorial = xp.cumsum(xp.log(xp.maximum(xp.arange(keys.shape[-2] + 3), 1)))

        def beta(a: Any, b: Any, blocks: int) -> Any:
            a, b = (xp.maximum(count, 0).astype(np.int64) for count in (a, b))
            weight = xp.exp(log_factorial[a] + log_factorial[b] - log_factorial[a + b + 1])
            return weight * real * (blocked == blocks)

        # By where the candidate ranks against player k: above, between or below its two sides.
        self.weights = [beta(a, b, 0)] + [
            beta(a - holds_x, b - (1 - holds_x), blocks) for blocks in (0, 1) for holds_x in (0, 1)
        ]

    def spread(self, at_r: Any, at_x: Any) -> Any:
        """Numbers for each player's r and x, and 0 for its mixed points, in order of rank."""
        values = self.xp.zeros(self.shape)
        values[..., 0], values[..., -1] = at_r, at_x
        return self.xp.take_along_axis(flatten(values, 2), self.order, -1)

    def above(self, values: Any) -> Any:
        """Σ W(c) · values(c) over the other players' candidates c that beat each point."""
        xp, high, low = self.xp, self.high[..., None], self.low[..., None]

        def between(kind: int, first: Any, end: Any) -> Any:
            terms = self.weights[kind] * values
            prefix = xp.concatenate([xp.zeros_like(terms[..., :1]), xp.cumsum(terms, -1)], -1)
            first, end = xp.broadcast_arrays(xp.minimum(first, end), end)
            before, through = (xp.take_along_axis(prefix, flatten(i, 2), -1) for i in (first, end))
            return (through - before).reshape(self.shape)

        def below_high(kind: int) -> Any:
            middle = between(kind, high + 1, xp.minimum(self.ranks, low))
            return middle + between(kind + 2, low + 1, self.ranks)

        above_high = between(0, 0 * high, xp.minimum(self.ranks, high))
        return above_high + xp.where(self.x_high[..., None], below_high(1), below_high(2))


def large_selection(site: Site) -> list[Node]:
    pool: Selection = site.step.detail
    table = pool.table.T
    windows, players = table.shape
    x, r = ([take(part, table) for part in side] for side in (site.x, site.r))
    terms = [ZERO] * len(x)
    for order in site.orders():
        points: list[Sequence[Node]] = [r, *[end for _, _, end in legs(x, r, order)]]
        arrays = [*[pool.key_of(point, table) for point in points], *r, *x]
        routine = _SortedSlopes(windows, players, tuple(order), len(x))
        slopes = split(routine(*[sized(a, table.size) for a in arrays]), len(order) * len(x))
        for k, slope in enumerate(slopes):
            terms[k % len(x)] += (
                slope / len(site.orders()) * take(site.dx[order[k // len(x)]], table)
            )
    return [reduce("add", term, positions(windows, players).T) for term in terms]
