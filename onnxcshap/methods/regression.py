"""The plans that fit a linear model to the worths: KernelSHAP and LIME."""

from __future__ import annotations

import itertools
import math
from functools import cached_property

import numpy as np

from onnxcshap.engine.game import Plan
from onnxcshap.errors import InputError
from onnxcshap.methods.coalitions import subsets
from onnxcshap.plumbing.arrays import Array

_PASSES = 2**15  # for a sample, beyond which a coalition meets only some of the references
_LARGEST_DESIGN = 2**28  # numbers
_RIDGE = 1e-11  # of the mean eigenvalue; it only keeps a singular fit solvable


def _check_size(rows: int, players: int) -> None:
    if rows * players > _LARGEST_DESIGN:
        raise InputError(
            f"a regression of {rows:,} coalitions on {players:,} players needs "
            f"{rows * players / 2**26:,.0f} GiB; give groups, or fewer samples"
        )


class _LeastSquares:
    """A weighted fit, solved once for all samples. Of several exact fits it takes the shortest."""

    def __init__(self, design: Array, weights: Array) -> None:
        self.roots = np.sqrt(weights)[:, None]
        self.design = design = design * self.roots
        self.is_tall = len(design) >= design.shape[1]
        gram = design.T @ design if self.is_tall else design @ design.T
        gram[np.diag_indices_from(gram)] += _RIDGE * gram.trace() / len(gram) or 1
        self.inverse = (
            np.linalg.solve(gram, design.T) if self.is_tall else np.linalg.solve(gram, design).T
        )

    def __call__(
        self, observed: Array, with_errors: bool, chance: Array | float = 1
    ) -> tuple[Array, Array | None]:
        """`chance` is the share of each row's misfit that is owed to the draws."""
        observed = observed * self.roots
        values = self.inverse @ observed
        if not with_errors:
            return values, None
        misfits = abs(observed - self.design @ values) ** 2
        return values, np.sqrt(self._influence @ (chance * misfits))

    @cached_property
    def _influence(self) -> Array:
        """The sandwich estimator's weights, which undo how leverage shrinks a row's misfit."""
        slack = np.maximum(1 - np.einsum("ij,ji->i", self.design, self.inverse), 1e-6)
        return np.asarray(self.inverse**2 / slack)


class _Regression(Plan):
    """If the samples are enough for every coalition, each is run once, on every reference."""

    def __init__(self, players: int, references: int, samples: int, seed: int) -> None:
        self.players, self.strata, self.seed = players, references, seed
        self.is_exact = players < 31 and 2**players <= samples
        self.draws = 2**players if self.is_exact else samples
        self.turns = references if self.is_exact else min(references, max(1, _PASSES // samples))

    @cached_property
    def _order(self) -> Array:
        return np.random.default_rng([self.seed, 1]).permutation(self.strata)

    def _in_turn(self, draws: Array, turns: Array) -> Array:
        return np.asarray(self._order[(draws * self.turns + turns) % self.strata])


class KernelShap(_Regression):
    """Lundberg and Lee (2017), with each coalition beside its complement, and the sum imposed.

    The coalitions are the pairs, and then the empty and the full one for each reference.
    """

    def __init__(self, players: int, references: int, samples: int | None, seed: int) -> None:
        super().__init__(players, references, samples or min(2 * players + 2048, 4096), seed)
        self.pairs = self.draws // 2 - 1 if self.is_exact else max(1, self.draws // 2)
        self.ends = references // math.gcd(references, self.turns)  # until the turns repeat
        self.count = 2 * (self.pairs + self.ends)
        _check_size(self.pairs, players)

    @cached_property
    def _halves(self) -> Array:
        n, rng = self.players, np.random.default_rng(self.seed)
        if self.is_exact or n == 1:
            return subsets(np.arange(1, self.pairs + 1), n)
        chances = 1 / (np.arange(1, n) * np.arange(n - 1, 0, -1))
        sizes = rng.choice(np.arange(1, n), self.pairs, p=chances / chances.sum())
        return rng.permuted(np.arange(n) < sizes[:, None], axis=1)

    def _weights(self, sizes: Array) -> Array:
        """Drawn coalitions need none: their sizes are drawn by the Shapley kernel."""
        n = self.players
        if not self.is_exact:
            return np.ones(self.pairs)
        return np.array([1 / (math.comb(n, k) * k * (n - k)) for k in map(int, sizes)])

    @property
    def _chance(self) -> Array | float:
        return 1

    @cached_property
    def _fit(self) -> _LeastSquares:
        n, sizes = self.players, self._halves.sum(1)
        weights = self._weights(sizes)
        # The last row asks that the departures from an even share sum to 0.
        design = np.vstack([self._halves - sizes[:, None] / n, np.full(n, n**-0.5)])
        return _LeastSquares(design, np.append(weights, weights.mean()))

    def references(self, coalitions: Array, turns: Array) -> Array:
        pairs = coalitions // 2
        return self._in_turn(np.where(pairs < self.pairs, pairs, pairs - self.pairs), turns)

    def members(self, coalitions: Array) -> Array:
        pairs, is_complement = np.divmod(coalitions, 2)
        members = np.ones((len(coalitions), self.players), bool)
        members[pairs < self.pairs] = self._halves[pairs[pairs < self.pairs]]
        return np.asarray(members ^ is_complement[:, None].astype(bool))

    def solve(self, worths: Array) -> tuple[Array, Array | None]:
        gaps, wholes = np.split(worths[::2] - worths[1::2], [self.pairs])
        even = wholes.mean(0, keepdims=True) / self.players
        if self.players == 1:
            return even, None
        lead = self._halves.mean(1, keepdims=True) - 0.5
        observed = gaps / 2 - lead * wholes[np.arange(self.pairs) % self.ends]
        has_errors = not self.is_exact and self.pairs > self.players
        departures, errors = self._fit(np.vstack([observed, 0 * even]), has_errors, self._chance)
        return even + departures - departures.mean(0), errors


class BalancedKernelShap(KernelShap):
    """For few players: each size gets its share of the pairs, the smallest sizes are complete, and
    within a size each player is present equally often. Every pair meets every reference."""

    def __init__(self, players: int, references: int, pairs: int, seed: int) -> None:
        super().__init__(players, 1, 2 * pairs, seed)
        self.turns = self.strata = references

    @cached_property
    def _halves(self) -> Array:
        n, rng, left, found = self.players, np.random.default_rng(self.seed), self.pairs, []
        sizes = np.arange(1, n // 2 + 1)
        for size, shares in ((int(k), (sizes * (n - sizes))[k - 1 :] ** -0.5) for k in sizes):
            count = left if len(shares) == 1 else round(left * shares[0] / shares.sum())
            if math.comb(n, size) <= count and len(shares) > 1:
                chosen = np.array(list(itertools.combinations(range(n), size)))
            else:
                orders = rng.permuted(np.tile(np.arange(n), (count, 1)), axis=1)
                chosen = orders[:, : n - n % size].reshape(-1, size)[:count]
            found.append((chosen[..., None] == np.arange(n)).any(1))
            left -= len(chosen)
        return np.concatenate(found)

    def _weights(self, sizes: Array) -> Array:
        n = self.players
        return np.asarray(
            1 / (sizes * (n - sizes) * np.bincount(sizes)[sizes] * (1 + (2 * sizes == n)))
        )

    @property
    def _chance(self) -> Array:
        """A size that is complete leaves nothing to chance."""
        sizes = self._halves.sum(1)
        counts = np.bincount(sizes)
        left = [float(count < math.comb(self.players, k)) for k, count in enumerate(counts)]
        return np.append(np.take(left, sizes), 0)[:, None]


class Lime(_Regression):
    """Ribeiro, Singh and Guestrin (2016). Each player is present at even odds, and a coalition
    weighs exp(−d² / 2·width²), where d is its cosine distance from the full one."""

    def __init__(
        self, players: int, references: int, samples: int | None, seed: int, width: float
    ) -> None:
        super().__init__(players, references, samples or 2048, seed)
        self.count, self.width = self.draws, width
        _check_size(self.count, players)

    @cached_property
    def _coalitions(self) -> Array:
        if self.is_exact:
            return subsets(np.arange(self.count), self.players)
        return np.random.default_rng(self.seed).integers(
            2, size=(self.count, self.players), dtype=bool
        )

    @cached_property
    def _weights(self) -> Array:
        squares = (1 - np.sqrt(self._coalitions.mean(1))) ** 2
        weights = np.exp((squares.min() - squares) / (2 * self.width**2))
        return np.asarray(weights / weights.sum())

    @cached_property
    def _fit(self) -> _LeastSquares:
        return _LeastSquares(self._coalitions - self._weights @ self._coalitions, self._weights)

    def references(self, coalitions: Array, turns: Array) -> Array:
        return self._in_turn(coalitions, turns)

    def members(self, coalitions: Array) -> Array:
        return np.asarray(self._coalitions[coalitions])

    def solve(self, worths: Array) -> tuple[Array, Array | None]:
        has_errors = not self.is_exact and self.count > self.players + 1
        return self._fit(worths - self._weights @ worths, has_errors)
