"""Splits each contribution between a change of magnitude and one of phase."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxcshap.engine.batch import Batch
from onnxcshap.inputs.features import Features
from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array
from onnxcshap.targets import Targets


def _corners(x: Array, r: Array, features: Features) -> tuple[Array, Array]:
    """r scaled to the magnitude of x, and r turned to its phase.

    Zero has no phase, so a change from or to it is all of magnitude. So is that of a real feature.
    """
    at_x, at_r = features.magnitudes(x), features.magnitudes(r)
    turns = (at_x > 0) & (at_r > 0) & (features.partner >= 0)
    return np.where(turns, r * (at_x / at_r), x), np.where(turns, x * (at_r / at_x), r)


def magnitude_share(
    batch: Batch,
    whole: Array,
    features: Features,
    along_legs: Callable[[Points, Points, Targets], Array],
) -> Array:
    """There are two ways from r to x: scale and then turn, or turn and then scale. The magnitude
    gets the mean of the scaling legs, and the phase that of the turning legs. What the two miss of
    the whole goes to each by its size, so a feature that never turns has no phase share.
    """

    def points(slots: Array) -> Points:
        return Points(features.network.by_input(slots), references.points.fixed)

    references, means = batch.references, []
    starts = references.points.slots.astype(np.float64).reshape(
        -1, references.count, whole.shape[-1]
    )
    for i, sample in enumerate(batch.samples.slots):
        r, target = starts[i % len(starts)], batch.targets.of_samples(slice(i, i + 1))
        x = np.broadcast_to(sample.astype(np.float64), r.shape)
        scaled, turned = _corners(x, r, features)
        legs = (scaled, r), (x, turned), (turned, r), (x, scaled)
        found = [along_legs(points(end), points(start), target) for end, start in legs]
        means.append([(found[0] + found[1]) / 2, (found[2] + found[3]) / 2])
    scaling, turning = np.stack(means, 1)
    sizes = [abs(features.sums(each))[..., features.of_slot] for each in (scaling, turning)]
    share = np.where(sizes[1] > 0, sizes[0] / (sizes[0] + sizes[1]), 1)
    return np.where(features.partner < 0, whole, scaling + share * (whole - scaling - turning))
