"""Gradients along the straight lines from the references to a sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import Advance, Attribution, Batch
from onnxcshap.engine.job import Job
from onnxcshap.graph.formula import where
from onnxcshap.graph.node import Axes, Node, variable
from onnxcshap.graph.primitives import concatenate, sized, take
from onnxcshap.inputs.points import Points
from onnxcshap.multipliers.linearise import recomputed
from onnxcshap.multipliers.passes import MultiplierGraph, Saved, multipliers, output_alone
from onnxcshap.plumbing.arrays import Array

_REPLICATES = 8


@dataclass(frozen=True)
class Quadrature:
    """One estimate of the integral: Σ weight · gradient at r + position · (x − r)."""

    references: Array
    positions: Array
    weights: Array


@lru_cache(4)
def _gauss_legendre(steps: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return (nodes + 1) / 2, weights / 2


def quadrature(references: int, steps: int) -> list[Quadrature]:
    """Gauss–Legendre points on the line from each reference."""
    positions, weights = (np.tile(each, references) for each in _gauss_legendre(steps))
    return [Quadrature(np.arange(references).repeat(steps), positions, weights / references)]


def random_points(references: int, samples: int, seed: int) -> list[Quadrature]:
    """Independent estimates, each with positions spread evenly and references in random turn."""
    rng, estimates = np.random.default_rng(seed), []
    for count in map(len, np.array_split(np.arange(samples), min(samples, _REPLICATES))):
        turns = np.resize(rng.permutation(references), count)
        positions = (rng.permutation(count) + rng.random(count)) / count
        estimates.append(Quadrature(turns, positions, np.full(count, 1 / count)))
    return estimates


def _radial(point: Node, change: Node, partner: Array) -> Node:
    """The component of each feature's change that lies along its value."""
    other = take(point, partner)
    size = abs(point) + abs(other)
    own, other = point / size, other / size
    along = (own * change + other * take(change, partner)) / (own * own + other * other)
    return where(size > 0, own * along, change)


def _path_graph(job: Job, place: Node) -> MultiplierGraph:
    """The forward pass at each point runs inside the backward program, and saves nothing."""
    network, inputs = job.network, list(job.network.explained.values())
    output = job.output
    x, r = Saved("x", Axes.SAMPLE), Saved("r", Axes.REFERENCE)

    def spread(entry: int, size: int) -> Node:
        return take(r(place), np.full(size, entry))

    changes = [x(node) - r(node) for node in inputs]
    points = [r(n) + spread(0, n.size) * change for n, change in zip(inputs, changes, strict=True)]
    held = {node: x(node) for node in network.fixed.values()}
    at_point = recomputed([output], dict(zip(inputs, points, strict=True)) | held)
    seed, gradients = multipliers(output, inputs, at_point, at_point, job.settings)
    sizes = [node.size for node in inputs]
    change = concatenate(changes)
    weighted = concatenate(gradients, sizes) * spread(1, change.size)
    columns = [change]
    if job.options.polar:
        columns.append(_radial(concatenate(points), change, job.features.partner))
    contributions = [sized(weighted * column, change.size) for column in columns]
    return MultiplierGraph(output_alone(output), x.saved, r.saved, seed, contributions)


class PathEngine(Engine):
    """Each point on a path runs as if it were a reference: its record holds the path's start,
    and the point's position and weight."""

    takes_own_references = False

    def __init__(self, job: Job, estimates: Sequence[Quadrature]) -> None:
        self.estimates, self.place = estimates, variable("position and weight", 2)
        count = sum(len(points.weights) for points in estimates)
        super().__init__(job, _path_graph(job, self.place), count)

    def _integral(self, points: Quadrature, batch: Batch, advance: Advance) -> Array:
        totals, places = self._zeros(batch.targets), np.stack([points.positions, points.weights], 1)
        for span, r in self.forward.blocks(len(places)):
            starts = batch.references.points[points.references[span]].explained
            self.forward.fill(r, [*self.explained, self.place], [*starts, places[span]])
            self._add_contributions(totals, batch.records, r[None], batch.targets, advance)
        return totals

    def attribute(self, batch: Batch, advance: Advance) -> Attribution:
        count, slots = len(self.estimates), sum(node.size for node in self.explained)
        mean, by_group = self._zeros(batch.targets), []
        for points in self.estimates:
            integral = self._integral(points, batch, advance)
            mean += integral / count
            if count > 1:
                by_group.append(self.job.features.sums(integral[..., :slots], of_groups=True))
        errors = np.std(by_group, 0, ddof=1) / np.sqrt(count) if by_group else None
        magnitude = mean[..., slots:] if self.width > slots else None
        return batch.attribution(mean[..., :slots], errors, magnitude)

    def suspects(self, sample: Points, references: Points) -> Iterator[Points]:
        for points in self.estimates:
            for i, t in zip(points.references, points.positions, strict=True):
                ends = zip(sample.explained, references.explained, strict=True)
                yield Points([r[i] + t * (x - r[i]) for x, r in ends], sample.fixed)
