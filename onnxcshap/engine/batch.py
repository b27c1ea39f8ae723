"""A block of samples on its way through a method, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array
from onnxcshap.targets import Targets

Advance = Callable[[float], None]  # reports progress, by so many sample-reference pairs


def unreported(amount: float) -> None:
    """For work that the progress bar does not count."""


@dataclass(eq=False)
class References:
    """`count` references that all samples share, or that many for each sample in turn."""

    points: Points
    count: int
    kept: Any  # the records of the first ones, as many as fit
    # Runs those from this number on forwards, and gives their outputs block by block.
    run_from: Callable[[int], Iterable[Array]]
    _sums: tuple[int, Any, Any] = (0, 0, 0)  # of so many outputs, and of their magnitudes

    def note(self, first: int, outputs: Array) -> None:
        """Takes the outputs of a block, unless it has them."""
        known, sums, magnitudes = self._sums
        if first == known:
            each = outputs.reshape(len(self.points) // self.count, -1, outputs.shape[1])
            self._sums = known + len(outputs), sums + each.sum(1), magnitudes + abs(each).sum(1)

    def means(self) -> tuple[Array, Array]:
        """Of the outputs and of their magnitudes, as (1 or samples, outputs).

        Those that are not kept run for the backward pass anyway, so this is best asked after it.
        """
        while (sums := self._sums)[0] < len(self.points):  # another thread may be noting too
            for outputs in self.run_from(first := sums[0]):
                self.note(first, outputs)
                first += len(outputs)
        return sums[1] / self.count, sums[2] / self.count

    def of_sample(self, i: int) -> References:
        if len(self.points) == self.count:
            return self
        own, (_, sums, magnitudes) = slice(i * self.count, (i + 1) * self.count), self._sums
        known = self.count, sums[i : i + 1], magnitudes[i : i + 1]
        return References(self.points[own], self.count, self.kept[own], self.run_from, known)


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
    all_outputs: Array | None = None  # (samples, outputs), unless they are too many to keep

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
        """One sample, with only its own references."""
        one, own = slice(i, i + 1), self.references.of_sample(i)
        results = self.records[one], self.outputs[one], self.predictions[one]
        return Batch(self.samples[one], *results, own, self.targets.of_samples(one))

    def attribution(
        self, contributions: Array, errors: Array | None = None, magnitude: Array | None = None
    ) -> Attribution:
        targets, (base, magnitudes) = self.targets, self.references.means()
        sizes = np.maximum(abs(self.outputs), magnitudes)
        return Attribution(
            contributions,
            targets.indices,
            targets.pick(self.outputs),
            targets.pick(base),
            targets.bound(sizes),
            sizes.max(1, keepdims=True),
            self.predictions,
            errors,
            magnitude,
        )
