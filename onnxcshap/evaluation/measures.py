"""The measures. Each gives a number for every sample, from one method's flat values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.evaluation.trial import Trial
from onnxcshap.inputs.features import Features
from onnxcshap.methods.coalitions import EXACT_PLAYERS
from onnxcshap.plumbing.arrays import Array

_CURVE_STEPS = 20
_SHAPLEY_PASSES = 2**12  # for each sample, where the groups are left to us
_FEWEST_GROUPS, _MOST_GROUPS = 4, 8


@dataclass(frozen=True)
class Measure:
    title: str
    higher_is_better: bool


MEASURES = {
    "log-odds": Measure("change in log-odds", True),
    "channels": Measure("share in the correct channels", True),
    "deletion": Measure("area under deletion", False),
    "insertion": Measure("area under insertion", True),
    "shapley": Measure("distance from Shapley values", False),
}


def most_in_favour(trial: Trial, leads: Array, fraction: float) -> Array:
    """Up to this fraction of the features: those with the greatest lead, if it is positive."""
    most = max(1, math.floor(fraction * trial.features.count + 1e-9))
    return np.asarray((trial.places(leads) < most) & (leads > 0))


def log_odds_change(trial: Trial, leads: Array, fraction: float) -> Array:
    """Section 6.1 of the paper. `leads` is the values for the target less those for the rival."""
    assert trial.rivals is not None
    before, after = trial.outputs, trial.outputs_without(most_in_favour(trial, leads, fraction))
    if all((y >= 0).all() and np.allclose(y.sum(1), 1, atol=1e-3) for y in (before, after)):
        before, after = (np.log(np.maximum(p, np.finfo(np.float32).tiny)) for p in (before, after))
    fall = before - after
    return np.asarray(trial.target.pick(fall) - np.take_along_axis(fall, trial.rivals, 1))[:, 0]


def correct_features(trial: Trial, channels: Any) -> Array:
    """Truth values by feature, from the channels of all samples or a row of them for each."""
    channel = Features(trial.network, "channel").group
    given, count = np.atleast_1d(channels), int(channel.max()) + 1
    if (
        given.dtype.kind not in "iu"
        or not given.size
        or given.shape[:-1] not in ((), (trial.count,))
    ):
        raise InputError(
            "the correct channels must be a list of whole numbers, or a row of them for each of "
            f"the {trial.count} samples, not {given.dtype} of shape {given.shape}"
        )
    for outside in given[(given < 0) | (given >= count)]:
        raise InputError(f"there is no channel {outside}: the channels are 0 to {count - 1}")
    is_correct = (given[..., None] == np.arange(count)).any(-2)
    if is_correct.all(-1).any():
        raise InputError("every channel is given as correct, which leaves nothing to measure")
    return np.asarray(is_correct[..., channel])


def _ratio(above: Array, below: Array) -> Array:
    return np.asarray(above / np.where(below == 0, np.nan, below))


def correct_share(values: Array, is_correct: Array) -> Array:
    """Equation 26 of the paper. NaN where the values sum to 0."""
    return _ratio((values * is_correct).sum(1), values.sum(1))


def curve_fractions(trial: Trial) -> Array:
    """The shares of the features at which a curve has points."""
    count = trial.features.count
    return np.unique(np.linspace(0, count, _CURVE_STEPS + 1).round()) / count


def curve(trial: Trial, values: Array, inserting: bool) -> Array:
    """The target, (samples, points), as features are masked or restored from the highest down."""
    places = trial.places(values)
    counts = (curve_fractions(trial) * trial.features.count).round()
    points = [trial.score(trial.outputs_without((places < n) != inserting)) for n in counts]
    return np.stack(points, 1)


def _even_blocks(trial: Trial) -> Array:
    """Equal runs of features along the longest axes, as many as exact values can afford."""
    affordable = int(math.log2(max(1, _SHAPLEY_PASSES // trial.references)))
    most = min(max(affordable, _FEWEST_GROUPS), _MOST_GROUPS)
    each = max(1, most // len(trial.features.shapes))
    labels = []
    for number, shape in enumerate(trial.features.shapes.values()):
        dims = np.array(shape or (1,))
        cuts = np.ones_like(dims)
        for _ in range(each):
            more = [cuts + step for step in np.eye(len(dims), dtype=int)[np.argsort(cuts / dims)]]
            cuts = next((c for c in more if c.prod() <= each and (c <= dims).all()), cuts)
        cells = np.ix_(*(np.arange(dim) * cut // dim for dim, cut in zip(dims, cuts, strict=True)))
        labels.append(number * each + np.ravel_multi_index(cells, tuple(cuts)).reshape(shape))
    return np.concatenate(labels, axis=None)


class ExactShapley:
    """The Shapley values of groups of features, from every coalition and every reference."""

    def __init__(self, trial: Trial, groups: Any) -> None:
        self._trial = trial
        groups = trial.features.shaped(_even_blocks(trial)) if groups is None else groups
        features = Features(trial.network, groups)
        if features.groups > EXACT_PLAYERS:
            raise InputError(
                f"exact Shapley values take up to {EXACT_PLAYERS} groups, and these are "
                f"{features.groups:,}; give larger groups"
            )
        self._groups, self._group, self.players = groups, features.group, features.groups

    def _sums(self, values: Array) -> Array:
        return np.stack([np.bincount(self._group, row) for row in values])

    @cached_property
    def values(self) -> Array:
        explainer = self._trial.explainer(method="shapley", groups=self._groups)
        return self._sums(self._trial.attributions(explainer)[0])

    def distance(self, values: Array) -> Array:
        """The Euclidean distance over the groups, relative to the exact values' length."""
        gap = np.linalg.norm(self._sums(values) - self.values, axis=1)
        return _ratio(gap, np.linalg.norm(self.values, axis=1))
