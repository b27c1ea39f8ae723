"""What all methods do alike: the forward passes of samples and references, and the targets."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.graph.node import Node
from onnxcshap.methods.features import Features
from onnxcshap.methods.forward import Forward, as_complex
from onnxcshap.methods.machine import Machine
from onnxcshap.methods.polar import corners
from onnxcshap.methods.registry import Settings
from onnxcshap.network import Network
from onnxcshap.structure.merging import merge_layers
from onnxcshap.targets import Targets

Advance = Callable[[float], None]  # by so many sample-reference pairs


def unreported(amount: float) -> None:
    """For work that the progress bar does not count."""


@dataclass(frozen=True)
class Job:
    """All that a method is compiled for."""

    network: Network
    background: Sequence[Array]  # (references, size) for each explained input
    settings: Settings
    machine: Machine
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def output(self) -> Node:
        """With the real layers of each complex one merged. Not kept: the weights are large."""
        return merge_layers([self.network.output], self.machine.dtype)[0]

    @cached_property
    def features(self) -> Features:
        return Features(self.network, self.options.get("groups"))


@dataclass(frozen=True)
class Shares:
    """A method's result for some samples."""

    contributions: Array  # (samples, targets, slots)
    errors: Array | None = None  # (samples, targets, groups), if it samples
    magnitude: Array | None = None  # the share of the contributions that magnitudes make


@dataclass(frozen=True)
class Attribution:
    """A row for each sample. Complex where the output is."""

    contributions: Array  # (samples, targets, the explained inputs end to end)
    targets: Array
    outputs: Array
    base_values: Array
    scale: Array  # how large the terms of each target are, at the sample and the references
    largest: Array  # (samples, 1): the greatest magnitude among all outputs
    predictions: Array
    errors: Array | None = None
    magnitude: Array | None = None
    data: Array | None = None  # (samples, slots), if it is an inner layer that is explained

    def arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if array is not None}


@dataclass
class References:
    """The references' forward passes, for one setting of the fixed inputs."""

    fixed: Sequence[Array]
    kept: Any  # the records of the first ones, as many as fit
    sums: Array = field(default_factory=lambda: np.zeros(()))
    magnitudes: Array = field(default_factory=lambda: np.zeros(()))


def equal_runs(fixed: Sequence[Array], count: int) -> list[slice]:
    """The spans of samples over which the fixed inputs stay the same."""
    if count == 1 or not fixed:
        return [slice(0, count)]
    changes = np.zeros(count - 1, bool)
    for values in fixed:
        changes |= (values[1:] != values[:-1]).any(1)
    ends = [0, *map(int, np.flatnonzero(changes) + 1), count]
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


class Runner:
    """A method, compiled. A subclass gives `_shares` and `passes`."""

    def __init__(self, job: Job, saved: Mapping[Node, Node], spare: Sequence[Node] = ()) -> None:
        self.job, self.network, self.background = job, job.network, job.background
        self.device, self.dtype = job.machine.device, job.machine.dtype
        self.is_complex = self.network.output_layout is not None
        self.explained = list(self.network.explained.values())
        inputs = [*self.explained, *self.network.fixed.values()]
        self.forward = Forward(inputs, saved, job.machine, spare)
        self.forward.budget.held += sum(rows.nbytes for rows in self.background)
        self._references: References | None = None

    def passes(self, targets: int) -> float:
        """The work for one sample, in forward passes."""
        raise NotImplementedError

    def _shares(
        self, rows: Sequence[Array], x: Any, known: References, targets: Targets, advance: Advance
    ) -> Shares:
        """`x` has the records of the samples in `rows`."""
        raise NotImplementedError

    def _between(
        self, ends: Array, starts: Array, fixed: Sequence[Array], targets: Targets
    ) -> Array:
        """The mean contributions, (targets, slots), of going from each start to its own end."""
        raise NotImplementedError

    def with_background(self, background: Sequence[Array]) -> Self:
        """The same programs, for as many other references."""
        other = copy.copy(self)
        other.background, other._references = background, None
        return other

    def by_input(self, slots: Any) -> list[Any]:
        ends = itertools.accumulate(node.size for node in self.explained)
        return [slots[..., end - n.size : end] for n, end in zip(self.explained, ends, strict=True)]

    def typed(self, outputs: Array) -> Array:
        return as_complex(outputs) if self.is_complex else outputs

    def seeds(self, targets: Targets, columns: slice) -> Array:
        """(samples, targets, parts, output): a complex target is its real and imaginary part."""
        weights = targets.dense(columns, self.network.output.size // (1 + self.is_complex))
        if not self.is_complex:
            return weights[:, :, None]
        parts = [np.concatenate([w.real, -w.imag], -1) for w in (weights, -1j * weights)]
        return np.stack(parts, 2)

    def predictions(self, outputs: Array) -> Array:
        return np.asarray((abs(outputs) if self.is_complex else outputs).argmax(1))

    def _record_references(self, span: slice, fixed: Sequence[Array], records: Any) -> Array:
        rows = [*[rows[span] for rows in self.background], *fixed]
        return self.typed(self.forward.record(rows, records))

    def references(self, fixed: Sequence[Array]) -> References:
        """The references' forward passes, kept until the fixed inputs change."""
        known, forward = self._references, self.forward
        if known is not None and all(map(np.array_equal, known.fixed, fixed)):
            return known
        known = self._references = None
        count = len(self.background[0])
        keep = forward.budget.kept
        room = self.device.empty(keep * forward.record_size, self.dtype)
        found = References([row.copy() for row in fixed], room.reshape(keep, forward.record_size))
        for span, records in itertools.chain(
            [(slice(0, keep), found.kept)] * bool(keep), forward.blocks(count, keep)
        ):
            outputs = self._record_references(span, fixed, records)
            found.sums = found.sums + outputs.sum(0)
            found.magnitudes = found.magnitudes + abs(outputs).sum(0)
        self._references = found
        return found

    def _magnitude(
        self, rows: Sequence[Array], known: References, targets: Targets, whole: Array
    ) -> Array:
        """Half of each contribution, and half of what the magnitude's legs lead the phase's by."""
        features, r = self.job.features, np.concatenate(self.background, 1).astype(np.float64)
        leads = []
        for i, x in enumerate(np.concatenate(rows[: len(self.background)], 1)):
            x, own = (
                np.broadcast_to(x.astype(np.float64), r.shape),
                targets.of_samples(slice(i, i + 1)),
            )
            scaled, turned = corners(x, r, features)
            legs = [(scaled, r), (x, turned), (turned, r), (x, scaled)]
            found = [self._between(end, start, known.fixed, own) for end, start in legs]
            leads.append((found[0] + found[1] - found[2] - found[3]) / 2)
        return np.where(features.partner < 0, whole, (whole + np.stack(leads)) / 2)

    @np.errstate(all="ignore")  # what is not finite fails the caller's check
    def _explain_block(
        self, rows: Sequence[Array], x: Any, targets: Targets | None, advance: Advance
    ) -> Attribution:
        count = len(self.background[0])
        known = self.references([values[:1] for values in rows[len(self.background) :]])
        outputs = self.typed(self.forward.record(rows, x))
        predictions = self.predictions(outputs)
        targets = targets or Targets(predictions[:, None])
        shares = self._shares(rows, x, known, targets, advance)
        magnitude = shares.magnitude
        if magnitude is None and self.job.options.get("polar"):
            magnitude = self._magnitude(rows, known, targets, shares.contributions)
        magnitudes = np.maximum(abs(outputs), known.magnitudes / count)
        dtype = np.result_type(self.dtype, np.complex64) if self.is_complex else self.dtype
        return Attribution(
            shares.contributions.astype(dtype),
            targets.indices,
            targets.pick(outputs),
            targets.pick(known.sums / count),
            targets.bound(magnitudes),
            magnitudes.max(1, keepdims=True),
            predictions,
            None if shares.errors is None else shares.errors.astype(self.dtype),
            None if magnitude is None else magnitude.astype(dtype),
        )

    def explain(
        self, rows: Sequence[Array], targets: Targets | None, advance: Advance
    ) -> Iterator[tuple[slice, Attribution]]:
        """Explains samples block by block. `rows` has the explained inputs, then the fixed ones."""
        with self.device.active():
            for run in equal_runs(rows[len(self.background) :], len(rows[0])):
                done = run.start
                while done < run.stop:
                    try:
                        for span, x in self.forward.blocks(run.stop, done):
                            own = targets and targets.of_samples(span)
                            yield (
                                span,
                                self._explain_block([a[span] for a in rows], x, own, advance),
                            )
                            done = span.stop
                    except MemoryError:
                        self._references = x = None
                        if not self.forward.shrink():
                            raise

    def suspects(self, sample: Sequence[Array]) -> Iterator[Sequence[Array]]:
        """Points between this sample and the references at which the model may not be finite."""
        return iter(())
