"""Exact Shapley values of the j-th greatest key, with the positions as players.

That key is the integral over levels of [at least j keys are above the level]. At one level, u keys
rise through it on the way from r to x, and d fall. In a random order of the players, the count
above the level is a walk of those u + d steps, and the rising keys share the expected number of
its steps from j − 1 to j. By the reflection principle, that is the tail of a binomial.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from onnxcshap.graph.routines import Routine, flatten, unflatten
from onnxcshap.plumbing.arrays import Array

MOST_PLAYERS = 1000  # 2⁻¹⁰⁰⁰ is still a float64
_FAR = 1e300  # stands for an infinite key
_TINY = 1e-9  # of a running sum, for a difference of two


@lru_cache(4)
def _tails(players: int) -> Array:
    """[n, i]: the chance of at least i heads in n tosses."""
    tails = np.zeros((players + 1, players + 2))
    tails[:, 0] = 1
    for n in range(players):
        tails[n + 1, 1:] = (tails[n, 1:] + tails[n, :-1]) / 2
    return tails.ravel()


@dataclass(frozen=True)
class RankSlopes(Routine):
    """From the keys (rows, players) at x and at r, to the slopes (rows, ranks, players)."""

    rows: int
    players: int
    ranks: int

    @property
    def size(self) -> int:
        return self.rows * self.ranks * self.players

    @property
    def workspace(self) -> int:
        """So that the memory limit counts some six float64 arrays, of two levels a player."""
        return 24 * self.size

    def _shares(self, xp: Any, up: Any, down: Any, start: Any) -> list[Any]:
        """For each rank and level, the Shapley value of one rising key and of one falling key."""
        tails, j = xp.asarray(_tails(self.players)), xp.arange(self.ranks)[:, None] + 1
        end, steps = start + up - down, up + down
        row = steps * (self.players + 2)
        own = row + xp.maximum(up, down)
        orders = tails[own] - tails[own + 1]
        # The shortest way from the start through that step to the end fixes where the tail begins.
        first = up + xp.maximum(start + 1 - j, 0) + xp.maximum(j - end, 0)
        rises = tails[row + xp.minimum(first, steps + 1)] / orders
        falls = rises - (end >= j).astype(np.float64) + (start >= j).astype(np.float64)
        return [rises / xp.maximum(up, 1), falls / xp.maximum(down, 1)]

    def run(self, xp: Any, *arrays: Any) -> Any:
        x, r = (
            xp.minimum(xp.maximum(unflatten(a, self.rows, 1, -1).astype(np.float64), -_FAR), _FAR)
            for a in xp.broadcast_arrays(*arrays)
        )
        rises, run = x >= r, xp.maximum(x - r, r - x)
        # Going down, each key starts to cross levels at its high end, and stops at its low one.
        ends = xp.concatenate([xp.maximum(x, r), xp.minimum(x, r)], -1)
        order = xp.argsort(-ends, axis=-1, kind="stable")
        places, levels = xp.argsort(order, axis=-1), xp.take_along_axis(ends, order, -1)
        gaps = levels - xp.concatenate([levels[..., 1:], levels[..., -1:]], -1)

        def count(at_high: Any, at_low: Any) -> Any:
            return xp.cumsum(
                xp.take_along_axis(xp.concatenate([at_high, at_low], -1), order, -1), -1
            )

        def at(values: Any, level: Any) -> Any:
            level = xp.broadcast_to(level, (*values.shape[:-1], self.players))
            return xp.take_along_axis(values, level, -1)

        up, down = rises.astype(np.int64), (~rises).astype(np.int64)
        high, low = places[..., : self.players], places[..., self.players :]
        slopes = []
        for share in self._shares(xp, count(up, -up), count(down, -down), count(down, up)):
            sums, first = xp.cumsum(share * gaps, -1), at(share, high)
            last = at(sums, low - 1)
            mean = (last - at(sums, high) + first * at(gaps, high)) / run
            slopes.append(xp.where(run > _TINY * last, mean, first))
        return flatten(xp.where(rises, *slopes), 3).astype(arrays[0].dtype)
