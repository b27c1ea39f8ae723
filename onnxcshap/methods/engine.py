"""Runs a multiplier graph over samples, references and targets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.graph.node import Axes
from onnxcshap.graph.printing import format_graph
from onnxcshap.methods.forward import length
from onnxcshap.methods.multipliers import MultiplierGraph
from onnxcshap.methods.runner import Advance, Job, References, Runner, Shares, unreported
from onnxcshap.residence import is_resident, on_host
from onnxcshap.runtime.memory import FIRST_OPEN, Buffer, Counts, Place
from onnxcshap.runtime.program import Program
from onnxcshap.runtime.tiling import even_slices
from onnxcshap.targets import Targets


class Engine(Runner):
    """One backward pass for each sample, target and, if the graph reads any, reference."""

    def __init__(self, job: Job, graph: MultiplierGraph, points: int = 0) -> None:
        """`points` stand on the references' axis, if it is not the background that does."""
        super().__init__(job, graph.saved, list(graph.at_r))
        self.reads_references = bool(graph.at_r)
        if self.reads_references and not points:
            self.forward.budget.references = len(self.background[0])
        self.points = points or (len(self.background[0]) if graph.at_r else 1)
        self.width = sum(node.size for node in graph.contributions)
        self.backward = self._backward_program(graph)
        self.forward.forget_saved()
        self.listing = format_graph(
            dict(zip(job.network.explained, graph.contributions, strict=False))
        )
        self._tiler = self.forward.tiler(self.backward, 3 * self.width + graph.seed.size)

    def _backward_program(self, graph: MultiplierGraph) -> Program:
        places = self.forward.places
        inputs = places(graph.at_x, Axes.SAMPLE, 0) | places(graph.at_r, Axes.REFERENCE, 1)
        inputs[graph.seed] = Place(Buffer(graph.seed.size, graph.seed.axes, FIRST_OPEN + 2))
        axes = Axes.SAMPLE | Axes.TARGET | (Axes.REFERENCE if graph.at_r else Axes.NONE)
        result = Buffer(self.width, axes, FIRST_OPEN + 3)
        starts = itertools.accumulate((node.size for node in graph.contributions), initial=0)
        outputs = [
            (node, Place(result, start), node.size)
            for node, start in zip(graph.contributions, starts, strict=False)
        ]
        # Faster forms of the layers need more weights, and get less room beside many references.
        kept = self.points * self.forward.budget.record
        limit = self.forward.machine.memory_limit
        spare = max(limit // 5 - kept, limit // 32)
        examples = min(self.points, self.device.tile_examples)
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
        """Adds those of these sample and reference records, summed over the references."""
        parts = 1 + self.is_complex
        tiling = self._tiler.tiling(Counts(len(x), len(r), targets.indices.shape[1]))
        cells = list(itertools.product(tiling.samples, tiling.targets))
        # With few cells the threads split the references. The sums keep a fixed order either way.
        wanted = 8 * tiling.threads // len(cells) if tiling.threads > 1 else 1
        shares = even_slices(len(tiling.references), len(r), max(wanted, 1))
        pairs = len(self.background[0]) / (self.points * parts * targets.indices.shape[1])

        def run(item: tuple[tuple[slice, slice], slice]) -> Array:
            (samples, columns), share = item
            seeds = self._seeds(targets.of_samples(samples), columns)
            total: Any = None
            for references in tiling.references[share]:
                counts = Counts(length(samples), length(references), parts * length(columns))
                with self.forward.results.lend(counts.total * self.width) as result:
                    arrays = [x[samples].reshape(-1), r[references].reshape(-1), seeds, result]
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

    def _shares(
        self, rows: Sequence[Array], x: Any, known: References, targets: Targets, advance: Advance
    ) -> Shares:
        totals = self._zeros(targets, self.device.xp if is_resident(rows[0]) else np)
        if not self.reads_references:
            self._add_contributions(totals, x, x[:1], targets, advance)
            return Shares(totals)
        if len(known.kept):
            self._add_contributions(totals, x, known.kept, targets, advance)
        for span, r in self.forward.blocks(self.points, len(known.kept)):
            self._record_references(span, known.fixed, r)
            self._add_contributions(totals, x, r, targets, advance)
        return Shares(totals / self.points)

    def _between(
        self, ends: Array, starts: Array, fixed: Sequence[Array], targets: Targets
    ) -> Array:
        totals, forward = self._zeros(targets), self.forward
        for span, x in forward.blocks(len(ends), share=2):
            with forward.records.lend(x.size) as room:
                r = room.reshape(x.shape)
                for rows, records in ((ends, x), (starts, r)):
                    forward.record([*self.by_input(rows[span]), *fixed], records)
                for i in range(len(x)):
                    self._add_contributions(totals, x[i : i + 1], r[i : i + 1], targets, unreported)
        return np.asarray(totals[0] / len(ends))
