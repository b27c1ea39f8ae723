"""Picks the way to the Shapley values that a budget allows: enumeration, regression or chains."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import Advance, unreported
from onnxcshap.engine.game import Coalitions
from onnxcshap.inputs.points import Points
from onnxcshap.methods.coalitions import EXACT_PLAYERS, AllCoalitions
from onnxcshap.methods.deepcshap.chains import Chains
from onnxcshap.methods.deepcshap.players import Estimate, Players
from onnxcshap.methods.regression import BalancedKernelShap
from onnxcshap.targets import Targets

_FORWARD_PASSES = 2  # that cost as much as a leg
_MOST_TO_FIT = 24  # players. With more, chains came closer at every budget that was tried.
_PAIRS_TO_FIT = 6  # for each player


class Refining:
    """Of one sample. `budget` counts legs, over all references."""

    def __init__(self, engine: Engine, players: Players, budget: int, seed: int) -> None:
        self.players, n, references = players, players.count, len(players.r)
        each = -(-budget // references)
        self.is_exact = n <= EXACT_PLAYERS and 2**n <= max(4, _FORWARD_PASSES * each)
        self._way: Coalitions | Chains
        if self.is_exact:
            self._way = Coalitions(engine, AllCoalitions(n, references), players.of_slot)
        elif n <= _MOST_TO_FIT and each >= _PAIRS_TO_FIT * n:
            plan = BalancedKernelShap(n, references, each, seed)
            self._way = Coalitions(engine, plan, players.of_slot)
        else:
            self._way = Chains(engine, players, budget, seed)

    def estimate(self, targets: Targets, advance: Advance = unreported) -> Estimate:
        players, columns = self.players, targets.indices.shape[1]
        if not players.count:
            shapes = (columns, len(players.of_slot)), (columns, players.features.groups)
            return Estimate(*map(np.zeros, shapes))
        if isinstance(self._way, Chains):
            return self._way.estimate(targets, advance)
        (values,), *errors = self._way.play(players.x[None], players.references, targets, advance)
        return players.estimate(values, errors[0][0] if errors else np.zeros(values.shape))

    def suspects(self) -> Iterator[Points]:
        """The coalitions at which the model is not finite."""
        if isinstance(self._way, Chains):
            return self._way.suspects()
        return self._way.suspects(self.players.sample, self.players.references)
