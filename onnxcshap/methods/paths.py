"""Gradients along the straight lines from the references to a sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Array
from onnxcshap.graph.node import Axes, Node, variable
from onnxcshap.graph.primitives import concatenate, sized, take
from onnxcshap.methods.engine import Engine
from onnxcshap.methods.forward import output_alone
from onnxcshap.methods.linearise import recomputed
from onnxcshap.methods.multipliers import MultiplierGraph, Side, multipliers
from onnxcshap.methods.runner import Advance, Job, References, Shares
from onnxcshap.targets import Targets

_REPLICATES = 8


@dataclass(frozen=True)
class Points:
    """One estimate of the integral: Σ weight · gradient at r + position · (x − r)."""

    references: Array
    positions: Array
    weights: Array


@lru_cache(4)
def _gauss_legendre(steps: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return (nodes + 1) / 2, weights / 2


def quadrature(references: int, steps: int) -> list[Points]:
    """Gauss–Legendre points on the line from each reference."""
    positions, weights = (np.tile(each, references) for each in _gauss_legendre(steps))
    return [Points(np.arange(references).repeat(steps), positions, weights / references)]


def random_points(references: int, samples: int, seed: int) -> list[Points]:
    """Independent estimates, each with positions spread evenly and references in random turn."""
    rng, estimates = np.random.default_rng(seed), []
    for count in map(len, np.array_split(np.arange(samples), min(samples, _REPLICATES))):
        turns = np.resize(rng.permutation(references), count)
        positions = (rng.permutation(count) + rng.random(count)) / count
        estimates.append(Points(turns, positions, np.full(count, 1 / count)))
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
    x, r = Side("x", Axes.SAMPLE), Side("r", Axes.REFERENCE)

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
    if job.options.get("polar"):
        columns.append(_radial(concatenate(points), change, job.features.partner))
    contributions = [sized(weighted * column, change.size) for column in columns]
    return MultiplierGraph(output_alone(output), x.saved, r.saved, seed, contributions)


class PathEngine(Engine):
    """Each point is a reference's record, with its position and weight beside the inputs."""

    def __init__(self, job: Job, estimates: Sequence[Points]) -> None:
        self.estimates, self.place = estimates, variable("position and weight", 2)
        count = sum(len(points.weights) for points in estimates)
        super().__init__(job, _path_graph(job, self.place), count)

    def _integral(self, points: Points, x: Any, targets: Targets, advance: Advance) -> Array:
        totals, places = self._zeros(targets), np.stack([points.positions, points.weights], 1)
        for span, r in self.forward.blocks(len(places)):
            rows = [*[rows[points.references[span]] for rows in self.background], places[span]]
            self.forward.fill(r, [*self.explained, self.place], rows)
            self._add_contributions(totals, x, r, targets, advance)
        return totals

    def _shares(
        self, rows: Sequence[Array], x: Any, known: References, targets: Targets, advance: Advance
    ) -> Shares:
        count, slots = len(self.estimates), sum(node.size for node in self.explained)
        mean, by_group = self._zeros(targets), []
        for points in self.estimates:
            integral = self._integral(points, x, targets, advance)
            mean += integral / count
            if count > 1:
                by_group.append(self.job.features.sums(integral[..., :slots], of_groups=True))
        errors = np.std(by_group, 0, ddof=1) / np.sqrt(count) if by_group else None
        return Shares(mean[..., :slots], errors, mean[..., slots:] if self.width > slots else None)

    def suspects(self, sample: Sequence[Array]) -> Iterator[Sequence[Array]]:
        for points in self.estimates:
            for i, t in zip(points.references, points.positions, strict=True):
                ends = zip(sample, self.background, strict=False)
                yield [*[r[i] + t * (x - r[i]) for x, r in ends], *sample[len(self.background) :]]
