"""The plans that take differences of worths: occlusion and Shapley values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from onnxcshap.engine.game import Plan
from onnxcshap.errors import InputError
from onnxcshap.inputs.features import Features, extents
from onnxcshap.legend import spatial_axes
from onnxcshap.plumbing.arrays import Array

EXACT_PLAYERS = 20
_PASSES = 2**16  # that a sampled plan spends on a sample by default
_PATCHES_ALONG_AN_AXIS = 8


def subsets(numbers: Array, players: int) -> Array:
    """Player i is in the coalitions whose bit i is set."""
    octets = numbers.astype("<u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(octets, axis=1, count=players, bitorder="little").view(bool)


def without_and_with(worths: Array, player: int) -> tuple[Array, Array]:
    """Views of the coalitions that lack a player, and of the same ones with it."""
    halves = worths.reshape(-1, 2, 2**player, *worths.shape[1:])
    return halves[:, 0], halves[:, 1]


class Occlusion(Plan):
    """f(x) less f with a window at the reference, averaged over the windows that hold a player."""

    def __init__(self, windows: Array, players: int, references: int) -> None:
        """Each row of `windows` lists its players, and may repeat some."""
        self.windows, self.players = windows, players
        self.count, self.turns = len(windows) + 1, references

    def members(self, coalitions: Array) -> Array:
        members = np.ones((len(coalitions), self.players), bool)
        members[np.arange(len(coalitions))[:, None], self.windows[coalitions - 1]] = False
        members[coalitions == 0] = True
        return members

    def solve(self, worths: Array) -> tuple[Array, None]:
        drops = worths[0] - worths[1:]
        if self.windows.shape[1] == 1:
            return drops, None
        values = np.zeros((self.players, worths.shape[1]), worths.dtype)
        counts = np.zeros((self.players, 1))
        for window, drop in zip(self.windows, drops, strict=True):
            values[window] += drop
            counts[window] += 1
        return values / counts, None


class PatchOcclusion(Occlusion):
    by_group = False

    def __init__(
        self,
        features: Features,
        patch: int | Sequence[int] | None,
        stride: int | Sequence[int] | None,
        references: int,
    ) -> None:
        windows = []
        for name, numbers in features.numbers.items():
            shape = features.shapes[name]
            usual = [max(2, -(-shape[a] // _PATCHES_ALONG_AN_AXIS)) for a in spatial_axes(shape)]
            sizes = extents(shape, patch or usual)
            steps = extents(shape, stride) if stride else sizes
            if any(step > size < dim for step, size, dim in zip(steps, sizes, shape, strict=True)):
                raise InputError(f"a stride of {steps} skips features between patches of {sizes}")
            spans = [
                [slice(first, first + size) for first in range(0, dim - size + step, step)]
                for dim, size, step in zip(shape, sizes, steps, strict=True)
            ]
            windows += [np.ravel(numbers[window]) for window in itertools.product(*spans)]
        largest = max(map(len, windows))
        table = np.stack([np.resize(window, largest) for window in windows])
        super().__init__(table, features.count, references)


class AllCoalitions(Plan):
    """Exact Shapley values."""

    def __init__(self, players: int, references: int) -> None:
        self.players, self.count, self.turns = players, 2**players, references

    def members(self, coalitions: Array) -> Array:
        return subsets(coalitions, self.players)

    def solve(self, worths: Array) -> tuple[Array, None]:
        n = self.players
        by_size = np.array([1 / (n * math.comb(n - 1, size)) for size in range(n)])
        weights = by_size[np.bitwise_count(np.arange(self.count // 2))]
        halves = (without_and_with(worths, player) for player in range(n))
        return np.stack([weights @ (b - a).reshape(len(weights), -1) for a, b in halves]), None


class Permutations(Plan):
    """Sampled Shapley values. Each reference has equally many orders, so the sum is exact."""

    def __init__(self, players: int, references: int, samples: int | None, seed: int) -> None:
        wanted = max(2, samples or min(1024, _PASSES // players))
        self.rounds, self.strata = -(-wanted // references), references
        self.players, self.seed = players, seed
        self.count = self.rounds * references * (players + 1)

    @cached_property
    def ranks(self) -> Array:
        """When each player joins, in each order."""
        in_order = np.tile(np.arange(self.players, dtype=np.int32), (self.rounds * self.strata, 1))
        return np.random.default_rng(self.seed).permuted(in_order, axis=1)

    def references(self, coalitions: Array, turns: Array) -> Array:
        return np.asarray(coalitions // (self.players + 1) % self.strata)

    def members(self, coalitions: Array) -> Array:
        orders, joined = np.divmod(coalitions, self.players + 1)
        return np.asarray(self.ranks[orders] < joined[:, None].astype(np.int32))

    def solve(self, worths: Array) -> tuple[Array, Array]:
        gains = np.diff(worths.reshape(len(self.ranks), self.players + 1, -1), axis=1)
        gains = np.take_along_axis(gains, self.ranks[..., None], 1)
        # What differs between references is no error, but one round cannot tell the two apart.
        draws = gains.reshape(self.rounds if self.rounds > 1 else self.strata, -1, *gains.shape[1:])
        return gains.mean(0), np.sqrt(draws.var(0, ddof=1).mean(0) / len(gains))
