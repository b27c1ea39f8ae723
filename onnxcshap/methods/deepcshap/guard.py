"""Catches values that sum but are absurd: far larger than anything the model's output does."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcshap.engine.batch import Attribution, unreported
from onnxcshap.engine.game import Coalitions, Plan
from onnxcshap.engine.runner import Runner
from onnxcshap.methods.deepcshap.players import Players
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.targets import Targets

_SUSPECT = 3  # times the output's scale
_OVERSTATED = 4  # times the model's response
_PAIRS = 8


def limits(found: Attribution) -> Array:
    """(samples, targets): the L2 norm of values past which they are suspect."""
    # One small output among large ones is small by cancellation, and so may its values be large.
    scale = np.where(found.targets < 0, found.scale, np.maximum(found.scale, found.largest))
    return np.asarray(_SUSPECT * scale)


def exceeds(by_player: Any, limit: Array) -> Array:
    return np.asarray(np.sqrt(on_host((abs(by_player) ** 2).sum(-1))) > limit)


class _Halves(Plan):
    """A few random coalitions, from small to half of the players, each beside its complement."""

    def __init__(self, players: int, references: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 2])
        sizes = np.ceil(np.arange(1, _PAIRS + 1) / _PAIRS * (players // 2))
        self.present = rng.permuted(np.arange(players) < sizes[:, None], axis=1)
        self.count, self._order = 2 * _PAIRS, np.resize(rng.permutation(references), _PAIRS)

    def references(self, coalitions: Array, turns: Array) -> Array:
        return np.asarray(self._order[coalitions // 2])

    def members(self, coalitions: Array) -> Array:
        return np.asarray(self.present[coalitions // 2] ^ (coalitions[:, None] % 2 == 1))


class Responses:
    """What the model really does between a coalition and its complement."""

    def __init__(self, engine: Runner, players: Players, targets: Targets, seed: int) -> None:
        plan = _Halves(players.count, len(players.r), seed)
        worths = Coalitions(engine, plan, players.of_slot).worths(
            players.x[None], players.references, targets, unreported
        )
        gaps = abs(worths[::2, 0] - worths[1::2, 0])
        usable = np.isfinite(gaps).all(1)
        self.players, self._signs, self._gaps = players, 2 * plan.present[usable] - 1, gaps[usable]

    def are_overstated_by(self, contributions: Array, change: Array, limit: Array) -> bool:
        """Only a suspect can be: a few coalitions may all miss a jump that is really there.
        Where no coalition is finite, nothing can be said against the values."""
        values = self.players.sums(contributions)
        claimed = np.linalg.norm(self._signs @ values.T, axis=0)
        real = np.linalg.norm(np.maximum(self._gaps, abs(change)), axis=0)
        return bool((exceeds(values, limit) & (claimed > _OVERSTATED * real)).any())
