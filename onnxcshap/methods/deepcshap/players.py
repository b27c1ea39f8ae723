"""One sample's game: the players that differ from its references, and their estimated values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from onnxcshap.inputs.features import Features
from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array, on_host


class Estimate(NamedTuple):
    contributions: Array  # (targets, slots)
    errors: Array  # (targets, groups): their standard errors


class Players:
    """The groups, or features, in which the sample differs from some reference."""

    def __init__(self, features: Features, sample: Points, references: Points, dtype: Any) -> None:
        self.features, self.sample, self.references = features, sample, references
        self.x, self.r = sample.slots.astype(dtype), references.slots.astype(dtype)
        self.differs = on_host((self.x != np.asarray(self.r, like=self.x)).any(0))
        slots = np.bincount(features.group_of_slot, self.differs, features.groups)
        self.groups = np.flatnonzero(slots)
        self.count, self._slots = len(self.groups), slots[self.groups]
        # A slot of any other group may go with any player, since it never changes.
        self.of_slot = np.maximum(np.cumsum(slots > 0) - 1, 0)[features.group_of_slot]

    def sums(self, by_slot: Array) -> Array:
        return self.features.sums(by_slot, of_groups=True)[..., self.groups]

    def estimate(self, values: Array, errors: Array, by_slot: Array | None = None) -> Estimate:
        """From (targets, players). What `by_slot` lacks of a player's value is shared equally
        among its slots that differ."""
        lacking = values if by_slot is None else values - self.sums(by_slot)
        shares = np.where(self.differs, (lacking / self._slots)[..., self.of_slot], 0)
        all_errors = np.zeros((len(values), self.features.groups))
        all_errors[:, self.groups] = errors
        return Estimate(shares if by_slot is None else by_slot + shares, all_errors)
