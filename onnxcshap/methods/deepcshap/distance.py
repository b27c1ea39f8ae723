"""Measures values against the model: their distance from the Shapley values, and their noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import Batch
from onnxcshap.engine.job import Job
from onnxcshap.inputs.features import Features
from onnxcshap.inputs.points import Points
from onnxcshap.methods.deepcshap.players import Estimate, Players
from onnxcshap.methods.deepcshap.refining import Refining
from onnxcshap.plumbing.arrays import Array

_MOST_REFERENCES = 32
_LEGS = 128
_LEGS_OF_A_REFERENCE = 16  # at the least


def full_budget(job: Job) -> int:
    """The legs that the check of one sample takes, where time is no object."""
    return max(
        _LEGS, job.options.refine, _LEGS_OF_A_REFERENCE * min(job.references, _MOST_REFERENCES)
    )


def _squared_norm(draws: Array, variances: Array, references: int) -> Array:
    """Of the mean over all references, for each target, from noisy draws of a few of them.

    The arrays are (draws, targets, players). What the draws have in common stays in the mean of
    all; the rest falls as 1 / references.
    """
    count = len(draws)
    each = (abs(draws) ** 2 - variances).sum(-1).mean(0)
    together = (abs(draws.mean(0)) ** 2 - variances.mean(0) / count).sum(-1)
    common = (count * together - each) / (count - 1) if count > 1 else each
    return np.asarray(np.maximum(common + (each - common) / references, 0))


def _distance(
    values: Array, estimates: Sequence[Estimate], features: Features, references: int
) -> Array:
    truth = np.stack([features.sums(each.contributions, of_groups=True) for each in estimates])
    variances = np.stack([each.errors for each in estimates]) ** 2
    error, size = (_squared_norm(a, variances, references) for a in (values - truth, truth))
    # Shapley values cannot be smaller than equal shares of their sum.
    size = np.maximum(size, abs(truth.mean(0).sum(-1)) ** 2 / features.groups)
    size = np.maximum(size, 0.1 * (abs(truth.mean(0)) ** 2).sum(-1))
    return np.asarray(np.sqrt(np.where(error > 0, error / size, 0)))


def measured(engine: Engine, one: Batch, refined: Array | None, budget: int) -> tuple[Array, Array]:
    """For one sample: each target's distance, and the players' standard errors.

    `refined` are its contributions, if they are not DeepCSHAP's own. The yardstick is refining
    with other draws, whose own noise is taken out.
    """
    features, points, count = engine.job.features, one.references.points, one.references.count
    seed = engine.job.options.seed + 1
    chosen = np.random.default_rng(seed).permutation(count)[
        : min(_MOST_REFERENCES, budget // _LEGS_OF_A_REFERENCE)
    ]

    def estimate(references: Points, budget: int, seed: int) -> Estimate:
        players = Players(features, one.samples, references, engine.dtype)
        return Refining(engine, players, budget, seed).estimate(one.targets)

    if refined is not None:
        values, other = features.sums(refined, of_groups=True)[None], estimate(points, budget, seed)
        return _distance(values, [other], features, 1), other.errors
    kept, mean, squares = {}, np.zeros(()), np.zeros(())
    for i, contributions in enumerate(engine.by_reference(one)):
        values = features.sums(contributions, of_groups=True)
        step = values - mean
        mean, squares = mean + step / (i + 1), squares + abs(step) ** 2 * i / (i + 1)
        if i in chosen:
            kept[i] = values
    estimates = [estimate(points[i : i + 1], budget // len(kept), seed + i) for i in kept]
    distance = _distance(np.stack(list(kept.values())), estimates, features, count)
    return distance, np.sqrt(squares / (count * max(count - 1, 1)))
