"""The terms of the Taylor framework for some samples."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.explanation import save_fields
from onnxcshap.methods.coalitions import without_and_with
from onnxcshap.plumbing.arrays import Array, Arrays
from onnxcshap.plumbing.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Coalition = tuple[int, ...]


@dataclass(kw_only=True, repr=False, eq=False)
class Interactions:
    """f(x) − f(r) = Σ first_order + Σ independent + Σ I(S) + remainder.

    Attributes:
        first_order: (samples, players, targets), the gradient at r times the player's change.
        independent: likewise, the higher-order terms in that player alone.
        pairwise: (samples, players, players, targets), I({i, j}); symmetric, with a zero diagonal.
        dividends: (samples, 2^players, targets), I(S) at the index whose bit i is set for each
            player i in S. None for the second-order expansion.
        groups: the number of each feature's player, in the features' shape.
        outputs, base_values, targets, device: as in `Explanation`.
    """

    first_order: Array
    independent: Array
    pairwise: Array
    outputs: Array
    base_values: Array
    targets: Array
    groups: Arrays
    device: str
    dividends: Array | None = None

    def __repr__(self) -> str:
        return (
            f"Interactions(players={self.players}, exact={self.is_exact}, device={self.device!r})"
        )

    @property
    def players(self) -> int:
        return int(self.first_order.shape[1])

    @property
    def is_exact(self) -> bool:
        return self.dividends is not None

    @property
    def interaction_total(self) -> Array:
        """(samples, targets), Σ I(S) over all coalitions of two players or more."""
        if self.dividends is None:
            return np.asarray(self.pairwise.sum((1, 2)) / 2)
        several = np.bitwise_count(np.arange(2**self.players)) > 1
        return np.asarray(self.dividends[:, several].sum(1))

    @property
    def remainder(self) -> Array:
        """(samples, targets), what the terms leave of f(x) − f(r): rounding, if they are exact."""
        terms = (self.first_order + self.independent).sum(1) + self.interaction_total
        return np.asarray(self.outputs - self.base_values - terms)

    def terms(
        self, sample: int = 0, column: int = 0, most: int | None = None
    ) -> dict[Coalition, complex]:
        """The interactions I(S) of one sample and target, largest first, less those that are 0."""
        if self.dividends is None:
            values = np.triu(self.pairwise[sample, ..., column]).ravel()
        else:
            several = np.bitwise_count(np.arange(2**self.players)) > 1
            values = self.dividends[sample, :, column] * several
        sizes = abs(values)
        scale = max(abs(self.outputs[sample, column]), abs(self.base_values[sample, column]))
        kept = np.flatnonzero(sizes > 1e-12 * max(scale, sizes.max()))
        kept = kept[np.argsort(-sizes[kept], kind="stable")[:most]]
        return {self._coalition(int(index)): values[index].item() for index in kept}

    def _coalition(self, index: int) -> Coalition:
        if self.dividends is None:
            return divmod(index, self.players)
        return tuple(player for player in range(self.players) if index >> player & 1)

    def shapley_taylor(self, order: int) -> dict[Coalition, Array]:
        """The index of Sundararajan, Dhamdhere and Agarwal (2020), each as (samples, targets).

        Smaller coalitions keep their I(S). Each larger I(S) goes in equal shares to its subsets
        of `order` players. Order 1 gives Shapley values.
        """
        if self.dividends is None:
            raise InputError("the Shapley-Taylor index needs exact terms: give up to 20 groups")
        if not isinstance(order, int | np.integer) or not 1 <= order <= self.players:
            raise InputError(f"the order must be from 1 to {self.players}, not {order!r}")
        dividends = np.moveaxis(self.dividends, 1, 0)
        subsets = np.array([max(1, math.comb(size, order)) for size in range(self.players + 1)])
        shared = dividends / subsets[np.bitwise_count(np.arange(len(dividends))), None, None]
        shared = np.ascontiguousarray(shared)
        for player in range(self.players):
            without, with_it = without_and_with(shared, player)
            without += with_it
        return {
            members: (shared if size == order else dividends)[sum(1 << i for i in members)]
            for size in range(1, order + 1)
            for members in itertools.combinations(range(self.players), size)
        }

    def save(self, path: StrPath) -> None:
        """Write the attributes to a .npz file at exactly `path`, atomically."""
        save_fields(self, path)

    def plot(self, path: StrPath | None = None, *, target_name: str | None = None) -> Figure:
        """Draw the pairwise matrices, and save that if `path` is given."""
        from onnxcshap.display.plots.sheet import save  # matplotlib is slow to import
        from onnxcshap.taylor.picture import draw

        figure = draw(self, target_name)
        if path is not None:
            save(figure, path)
        return figure
