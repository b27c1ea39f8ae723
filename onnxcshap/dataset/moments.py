"""The mean and the spread of each class's explanations, and how far one lies from the others."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxcshap.plumbing.arrays import Array

_ROUNDING = 1e-6  # of a class's size. A distance below this is none.
_BORROWED = 2  # the spread that is usual among classes counts as so many more samples of each


def _squares(rows: Array) -> Array:
    return np.asarray(np.square(rows).sum(-1))


class Moments:
    """Squared distances grow by Chan's update, which does not cancel."""

    def __init__(self, classes: int, features: int) -> None:
        self.counts, self.squares = np.zeros(classes, int), np.zeros(classes)
        self.mean = np.zeros((classes, features))

    def add(self, place: int, rows: Array) -> None:
        before = self.counts[place]
        self.counts[place] += len(rows)
        mean, weight = rows.mean(0), len(rows) / self.counts[place]
        shift = mean - self.mean[place]
        self.squares[place] += _squares(rows - mean).sum() + _squares(shift) * before * weight
        self.mean[place] += shift * weight


@dataclass(frozen=True)
class Oddness:
    """An explanation's distance from the mean of the others in its class, over the usual one.

    It is left out of both, or else no score in a class of n could pass √(n − 1).
    """

    moments: Moments

    @cached_property
    def _sizes(self) -> Array:
        """Each class's mean square."""
        found = self.moments
        return np.asarray(found.squares / found.counts + _squares(found.mean))

    @cached_property
    def _usual_share(self) -> float:
        """Of a class's mean square that is spread. As a ratio, no loud class can set it."""
        counts, squares = self.moments.counts, self.moments.squares
        known = (counts > 1) & (self._sizes > 0)
        shares = squares[known] / (counts[known] - 1) / self._sizes[known]
        return float(shares.mean()) if known.any() else 0.0

    @cached_property
    def _usual_size(self) -> float:
        return float(np.quantile(self._sizes[self._sizes > 0], 0.5, method="lower"))

    def scores(self, place: int, rows: Array) -> Array:
        count, size = self.moments.counts[place], self._sizes[place]
        others, own = count - 1, _squares(rows)
        if not size or self.moments.counts.sum() == 1:
            return np.zeros(len(rows))
        if not others:  # with no mean to compare with, its distance is from zero
            return np.asarray(np.sqrt(own / self._usual_size))
        apart = _squares(rows - self.moments.mean[place]) * count / others
        spread = np.maximum(self.moments.squares[place] - apart, 0)
        borrowed = self._usual_share * np.maximum(count * size - own, 0) / others
        usual = (spread + _BORROWED * borrowed) / (others - 1 + _BORROWED)
        least = _ROUNDING**2 * size
        return np.where(apart > least, np.sqrt(apart / np.maximum(usual, least)), 0)
