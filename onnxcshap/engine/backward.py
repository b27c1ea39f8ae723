"""Runs a multiplier graph over samples, references and targets."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxcshap.engine.batch import Advance, Attribution, Batch, References, unreported
from onnxcshap.engine.job import Job
from onnxcshap.engine.runner import Runner, held_numbers
from onnxcshap.graph.node import Axes, ancestors
from onnxcshap.graph.printing import format_graph
from onnxcshap.multipliers.passes import MultiplierGraph
from onnxcshap.multipliers.segments import in_segments
from onnxcshap.plumbing.arrays import Array, is_resident, on_host
from onnxcshap.plumbing.spans import even_slices, length
from onnxcshap.runtime.planning.memory import FIRST_OPEN, Buffer, Counts, Place
from onnxcshap.runtime.program import Program
from onnxcshap.targets import Targets


def _room_for_a_pair(job: Job, graph: MultiplierGraph) -> int:
    """In numbers: the limit less the weights of both passes, the background and the results."""
    nodes, limit = ancestors(graph.saved.values()), job.machine.memory_limit
    weights = sum(node.layer.weights.size for node in nodes if node.op == "linear")
    numbers = limit // job.machine.dtype.itemsize
    return max(numbers - 3 * weights - held_numbers(job), numbers // 2)


class Engine(Runner):
    """One backward pass for each sample, target and, if the graph reads any, reference."""

    takes_own_references = True

    def __init__(self, job: Job, graph: MultiplierGraph, points: int = 0) -> None:
        """A path method runs so many `points` on its paths in place of the references."""
        if not points:
            graph = in_segments(graph, _room_for_a_pair(job, graph))
        super().__init__(job, graph.saved, list(graph.at_r))
        self.reads_references = bool(graph.at_r)
        if self.reads_references and not points:
            self.forward.budget.references = job.references
        self.points = points or (job.references if graph.at_r else 1)
        self.width = sum(node.size for node in graph.contributions)
        self.backward = self._backward_program(graph)
        self.forward.forget_saved()
        self.listing = format_graph(
            dict(zip(job.network.explained, graph.contributions, strict=False))
        )
        self._tiler = self.forward.tiler(self.backward, 3 * self.width + graph.seed.size)

    @property
    def stays_on_device(self) -> bool:
        options = self.job.options
        plain = options.groups is None and options.reduce == "sum" and not options.polar
        return plain and self.takes_own_references and not self.entrance

    def _backward_program(self, graph: MultiplierGraph) -> Program:
        places = self.forward.places
        inputs = places(graph.at_x, Axes.SAMPLE, 0) | places(graph.at_r, Axes.REFERENCE, 1)
        inputs |= {alias: inputs[stand_in] for alias, stand_in in graph.aliases.items()}
        inputs[graph.seed] = Place(Buffer(graph.seed.size, graph.seed.axes, FIRST_OPEN + 2))
        axes = Axes.SAMPLE | Axes.TARGET | (Axes.REFERENCE if graph.at_r else 0)
        result = Buffer(self.width, axes, FIRST_OPEN + 3)
        starts = itertools.accumulate((node.size for node in graph.contributions), initial=0)
        outputs = [
            (node, Place(result, start), node.size)
            for node, start in zip(graph.contributions, starts, strict=False)
        ]
        # Faster layer forms take more memory for weights. Many references leave less for that.
        kept = self.points * self.forward.budget.record
        limit = self.forward.machine.memory_limit
        spare = max(limit // 5 - kept, limit // 32)
        examples = min(max(self.points, self.job.options.refine), self.device.tile_examples)
        return Program(inputs, outputs, self.forward.arenas, examples, spare)

    def passes(self, targets: int) -> float:
        return self.points * (1 + targets * (1 + self.is_complex))

    def _seeds(self, targets: Targets, columns: slice) -> Any:
        seeds = self.seeds(targets, columns)
        return self.device.xp.asarray(np.ascontiguousarray(seeds, self.dtype).reshape(-1))

    def _zeros(self, targets: Targets, xp: Any = np) -> Array:
        shape = (*targets.indices.shape, self.width)
        zeros: Array = xp.zeros(shape, complex if self.is_complex else float)
        return zeros

    def _add_contributions(
        self, totals: Array, x: Any, r: Any, targets: Targets, advance: Advance
    ) -> None:
        """Sums over the references, whose records `r` has as (1 or samples, references, record)."""
        parts = 1 + self.is_complex
        tiling = self._tiler.tiling(Counts(len(x), r.shape[1], targets.indices.shape[1]))
        cells = list(itertools.product(tiling.samples, tiling.targets))
        # With few cells the threads split the references. The sums keep a fixed order either way.
        wanted = 8 * tiling.threads // len(cells) if tiling.threads > 1 else 1
        shares = even_slices(len(tiling.references), r.shape[1], max(wanted, 1))
        pairs = self.job.references / (self.points * parts * targets.indices.shape[1])

        def run(item: tuple[tuple[slice, slice], slice]) -> Array:
            (samples, columns), share = item
            seeds = self._seeds(targets.of_samples(samples), columns)
            total: Any = None
            for references in tiling.references[share]:
                own = r[samples if len(r) > 1 else slice(1), references]
                counts = Counts(
                    length(samples), own.shape[1], parts * length(columns), len(own) > 1
                )
                with self.forward.results.lend(counts.total * self.width) as result:
                    arrays = [x[samples].reshape(-1), own.reshape(-1), seeds, result]
                    self.backward.run(counts, arrays, tiling.threads == 1)
                    with np.errstate(all="ignore"):
                        summed = result.reshape(*counts[:2], -1).sum(1, np.float64)
                        total = summed if total is None else total + summed
                advance(counts.total * pairs)
            summed = total if is_resident(totals) else on_host(total)
            return self.typed(summed.reshape(length(samples), length(columns), -1))

        items = list(itertools.product(cells, shares))
        found = self.forward.each(tiling.threads, run, items)
        for (cell, _), total in zip(items, found, strict=True):
            totals[cell] += total

    def _reference_records(self, references: References) -> Iterator[Any]:
        """Block by block, as (1 or samples, references, record). Those not kept run again."""
        points, kept = references.points, references.kept
        if len(kept):
            yield kept.reshape(len(points) // references.count, -1, kept.shape[1])
        for span, r in self.forward.blocks(len(points), len(kept)):
            references.note(span.start, self.typed(self.forward.record(points[span].rows, r)))
            yield r[None]

    def attribute(self, batch: Batch, advance: Advance) -> Attribution:
        x, references, targets = batch.records, batch.references, batch.targets
        totals = self._zeros(targets, self.device.xp if is_resident(batch.samples.rows[0]) else np)
        if not self.reads_references:
            self._add_contributions(totals, x, x[None, :1], targets, advance)
            return batch.attribution(totals)
        for r in self._reference_records(references):
            self._add_contributions(totals, x, r, targets, advance)
        return batch.attribution(totals / references.count)

    def pairwise(self, ends: Any, starts: Any, targets: Targets) -> Any:
        """On the device, the contributions of going to each record from its own start."""
        totals = self._zeros(targets, self.device.xp)
        self._add_contributions(totals, ends, starts[:, None], targets, unreported)
        return totals

    def by_reference(self, batch: Batch) -> Iterator[Array]:
        """Each reference's contributions, for a batch of one sample."""
        for r in self._reference_records(batch.references):
            for i in range(r.shape[1]):
                yield on_host(self.pairwise(batch.records, r[0, i : i + 1], batch.targets))[0]
