"""What all methods do alike: the forward passes of samples and references, and the targets."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.engine.batch import Advance, Attribution, Batch, References, unreported
from onnxcshap.engine.entry import Entrance
from onnxcshap.engine.forward import Forward, as_complex
from onnxcshap.engine.job import Job
from onnxcshap.engine.polar import magnitude_share
from onnxcshap.graph.node import Node
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.spans import even_slices, length
from onnxcshap.structure.network import Network
from onnxcshap.targets import Targets

_CALLS_THAT_SHOW_REUSE = 3
_RESULTS = 24  # copies of one sample's contributions and outputs, some of them in float64


def held_numbers(job: Job) -> int:
    """What the background and one sample's results take of the memory limit."""
    return (job.references + _RESULTS) * sum(node.size for node in job.network.explained.values())


def is_shown(network: Network) -> bool:
    """Whether a result keeps the whole output: so long as that is not far larger than itself."""
    slots = sum(node.size for node in network.explained.values())
    return network.output.size <= _RESULTS * slots


def equal_runs(fixed: Sequence[Array], count: int) -> list[slice]:
    """The spans of samples over which the fixed inputs stay the same."""
    if count == 1 or not fixed:
        return [slice(0, count)]
    changes = np.zeros(count - 1, bool)
    for values in (rows for rows in fixed if len(rows) > 1):
        changes |= (values[1:] != values[:-1]).any(1)
    ends = [0, *map(int, np.flatnonzero(changes) + 1), count]
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


class _Remembered(NamedTuple):
    """A shared background's forward passes, and all that they depend on."""

    background: Background
    given: Sequence[Array]  # the fixed inputs of the model
    references: References  # with those of the network


def _equal(a: Sequence[Array], b: Sequence[Array]) -> bool:
    return all(map(np.array_equal, a, b))


def _outputs(forward: Forward, points: Points, is_complex: bool, first: int) -> Iterator[Array]:
    for span, records in forward.blocks(len(points), first):
        with np.errstate(all="ignore"):
            outputs = forward.record(points[span].rows, records)
        yield as_complex(outputs) if is_complex else outputs


class Runner:
    """A method, compiled. A subclass gives `passes` and `attribute`."""

    takes_own_references = False  # of several samples in one batch

    def __init__(self, job: Job, saved: Mapping[Node, Node], spare: Sequence[Node] = ()) -> None:
        network = job.network
        self.job, self.network, self.is_complex = job, network, network.is_complex
        self.device, self.dtype = job.machine.device, job.machine.dtype
        self.explained = list(network.explained.values())
        self.forward = Forward(list(network.inputs.values()), saved, job.machine, spare)
        self.forward.budget.held += held_numbers(job) * self.dtype.itemsize
        self.entrance = network.entry and Entrance(network, network.entry, job.machine)
        self.valued = job  # whose network's inputs and features get the values
        self._remembered: _Remembered | None = None
        self._calls = 0

    @property
    def stays_on_device(self) -> bool:
        """Whether samples may be given on the device, and their contributions then stay there."""
        return False

    @property
    def held_bytes(self) -> int:
        """Of the records and the working memory that it keeps for the next call."""
        remembered = self._remembered
        kept: int = remembered.references.kept.nbytes if remembered else 0
        return kept + sum(scratch.held_bytes for scratch in self.forward.scratches)

    def release(self) -> None:
        self._remembered = None
        for scratch in self.forward.scratches:
            scratch.release()

    def passes(self, targets: int) -> float:
        """The work for one sample, in forward passes."""
        raise NotImplementedError

    def attribute(self, batch: Batch, advance: Advance) -> Attribution:
        """The contributions, averaged over each sample's references."""
        raise NotImplementedError

    def final(self, batch: Batch, advance: Advance) -> Attribution:
        """`attribute`, for the user's own samples and not for a leg on the way."""
        return self.attribute(batch, advance)

    def suspects(self, sample: Points, references: Points) -> Iterator[Points]:
        """Points between the sample and its references at which the model may not be finite."""
        return iter(())

    def typed(self, outputs: Array) -> Array:
        return as_complex(outputs) if self.is_complex else outputs

    def predictions(self, outputs: Array) -> Array:
        return np.asarray((abs(outputs) if self.is_complex else outputs).argmax(1))

    def seeds(self, targets: Targets, columns: slice) -> Array:
        """(samples, targets, parts, output): a complex target is its real and imaginary part."""
        weights = targets.dense(columns, self.network.output.size // (1 + self.is_complex))
        if not self.is_complex:
            return weights[:, :, None]
        parts = [np.concatenate([w.real, -w.imag], -1) for w in (weights, -1j * weights)]
        return np.stack(parts, 2)

    def entered(self, points: Points) -> Points:
        """From the model's inputs to the network's."""
        return self.entrance(points) if self.entrance else points

    def reference_rows(self, background: Background, samples: Points) -> Sequence[Array]:
        """As the network takes them, for samples at the model's inputs with equal fixed ones."""
        source = self.entrance.source if self.entrance else self.network
        return self.entered(Points(background.rows(source, samples), samples[:1].fixed)).explained

    @np.errstate(all="ignore")
    def recorded(self, points: Points, count: int) -> References:
        """Runs forwards those that are kept. Those of several samples must fit in a block."""
        forward, sets = self.forward, len(points) // count
        keep = len(points) if sets > 1 else min(forward.budget.kept, count)
        room = self.device.empty(keep * forward.record_size, self.dtype)
        kept = room.reshape(keep, forward.record_size)
        references = References(
            points, count, kept, partial(_outputs, forward, points, self.is_complex)
        )
        if keep:
            references.note(0, self.typed(forward.record(points[:keep].rows, kept)))
        return references

    def _references(self, background: Background, given: Points, samples: Points) -> References:
        """Shared ones are remembered from call to call, until the fixed inputs change."""
        last, outer, fixed = self._remembered, given[:1].fixed, samples[:1].fixed
        if last and last.background is background and _equal(last.given, outer):
            if _equal(last.references.points.fixed, fixed):
                return last.references
            rows = last.references.points.explained
        else:
            rows = self.reference_rows(background, given)
        last = self._remembered = None  # first, so that two sets of records are never held
        found = self.recorded(Points(rows, [a.copy() for a in fixed]), self.job.references)
        if background.is_shared:
            self._remembered = _Remembered(background, [a.copy() for a in outer], found)
        return found

    @np.errstate(all="ignore")
    def batch(
        self, samples: Points, records: Any, references: References, targets: Targets | None
    ) -> Batch:
        outputs = self.typed(self.forward.record(samples.rows, records))
        predictions = self.predictions(outputs)
        targets = targets or Targets(predictions[:, None])
        return Batch(samples, records, outputs, predictions, references, targets)

    def along_legs(self, ends: Points, starts: Points, target: Targets) -> Array:
        """The mean contributions, (targets, slots), of going from each start to its own end."""
        total = np.zeros(())
        for span, records in self.forward.blocks(len(ends), share=2):
            targets = target.of_samples(np.zeros(length(span), int))
            batch = self.batch(ends[span], records, self.recorded(starts[span], 1), targets)
            total = total + self.attribute(batch, unreported).contributions.sum(0)
        return total / len(ends)

    @np.errstate(all="ignore")
    def _explained(self, batch: Batch, advance: Advance) -> Attribution:
        found = self.final(batch, advance)
        magnitude, errors = found.magnitude, found.errors
        if magnitude is None and self.job.options.polar:
            magnitude = magnitude_share(
                batch, found.contributions, self.job.features, self.along_legs
            )
        dtype = np.result_type(self.dtype, np.complex64) if self.is_complex else self.dtype
        is_inner = self.valued.network.entry is not None
        return replace(
            found,
            contributions=found.contributions.astype(dtype),
            errors=None if errors is None else errors.astype(self.dtype),
            magnitude=None if magnitude is None else magnitude.astype(dtype),
            data=batch.samples.slots if is_inner else None,
            all_outputs=batch.outputs.astype(dtype) if is_shown(self.valued.network) else None,
        )

    def batches(
        self, given: Points, background: Background, targets: Targets | None, first: int = 0
    ) -> Iterator[Batch]:
        share = 1 if background.is_shared else 1 + self.job.references
        share = share if background.is_shared or self.takes_own_references else sys.maxsize
        most = self.entrance.forward.budget.block // 2 if self.entrance else len(given)
        for some in even_slices(len(given) - first, most):
            some = slice(first + some.start, first + some.stop)
            outer, chosen = given[some], targets and targets.of_samples(some)
            samples = replace(self.entered(outer), numbers=outer.numbers)
            for run in equal_runs([*outer.fixed, *samples.fixed], len(samples)):
                for span, records in self.forward.blocks(run.stop, run.start, share):
                    block, own = samples[span], chosen and chosen.of_samples(span)
                    yield self.batch(
                        block, records, self._references(background, outer[span], block), own
                    )

    def explain(
        self, samples: Points, background: Background, targets: Targets | None, advance: Advance
    ) -> Iterator[tuple[slice, Attribution]]:
        """Block by block. What is not finite is left for the caller's check."""
        done, batch, self._calls = 0, None, self._calls + 1
        for program in self.forward.programs if self._calls == _CALLS_THAT_SHOW_REUSE else ():
            program.optimise()
        with self.device.active():
            while done < len(samples):
                try:
                    for batch in self.batches(samples, background, targets, done):
                        found, batch = self._explained(batch, advance), None
                        yield slice(done, done + len(found.targets)), found
                        done += len(found.targets)
                except MemoryError:
                    batch = None
                    self.release()
                    if not self.forward.shrink():
                        raise
