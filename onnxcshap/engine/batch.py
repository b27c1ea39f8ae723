"""A block of samples on its way through a method, and what comes out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array
from onnxcshap.targets import Targets

Advance = Callable[[float], None]  # reports progress, by so many sample-reference pairs


def unreported(amount: float) -> None:
    """For work that the progress bar does not count."""


@dataclass(frozen=True)
class References:
    """`count` references that all samples share, or that many for each sample in turn."""

    points: Points
    count: int
    kept: Any  # the records of the first ones, as many as fit
    outputs: Array  # their mean: (1 or samples, outputs)
    magnitudes: Array  # and the mean of their magnitudes


@dataclass(frozen=True)
class Attribution:
    """A row for each sample. Complex where the output is."""

    contributions: Array  # (samples, targets, slots)
    targets: Array
    outputs: Array
    base_values: Array
    scale: Array  # how large the terms of each target are, at the sample and the references
    largest: Array  # (samples, 1): the greatest magnitude among all outputs
    predictions: Array
    errors: Array | None = None  # (samples, targets, groups), if the method samples
    magnitude: Array | None = None  # the share of the contributions that magnitudes make
    refined: Array | None = None  # (samples,): whether the guard redid it
    distance: Array | None = None  # (samples, targets): from the Shapley values, if checked
    data: Array | None = None  # (samples, slots), if they are not the model's own inputs

    def arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if array is not None}


@dataclass(frozen=True)
class Batch:
    """Samples whose forward pass has run, and whose fixed inputs are equal."""

    samples: Points
    records: Any
    outputs: Array
    predictions: Array
    references: References
    targets: Targets

    def of_sample(self, i: int) -> Batch:
        """One sample, on the host, with only its own references."""
        one, all_ = slice(i, i + 1), self.references
        if len(all_.points) > all_.count:
            own = slice(i * all_.count, (i + 1) * all_.count)
            means = all_.outputs[one], all_.magnitudes[one]
            all_ = References(all_.points[own], all_.count, all_.kept[own], *means)
        results = self.records[one], self.outputs[one], self.predictions[one]
        return Batch(self.samples[one].on_host(), *results, all_, self.targets.of_samples(one))

    def attribution(
        self, contributions: Array, errors: Array | None = None, magnitude: Array | None = None
    ) -> Attribution:
        targets, sizes = self.targets, np.maximum(abs(self.outputs), self.references.magnitudes)
        return Attribution(
            contributions,
            targets.indices,
            targets.pick(self.outputs),
            targets.pick(self.references.outputs),
            targets.bound(sizes),
            sizes.max(1, keepdims=True),
            self.predictions,
            errors,
            magnitude,
        )
