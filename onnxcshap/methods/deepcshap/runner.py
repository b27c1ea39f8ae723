"""The default method: one backward pass, with the guard, refining and the check around it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import Advance, Attribution, Batch
from onnxcshap.engine.diagnosis import unstable_node
from onnxcshap.engine.job import Job
from onnxcshap.errors import UnstableError
from onnxcshap.inputs.points import Points
from onnxcshap.methods.deepcshap.distance import full_budget, measured
from onnxcshap.methods.deepcshap.guard import Responses, exceeds, limits
from onnxcshap.methods.deepcshap.players import Players
from onnxcshap.methods.deepcshap.refining import Refining
from onnxcshap.multipliers.passes import multiplier_graph
from onnxcshap.plumbing.arrays import Array, is_resident, on_host

GUARD_BUDGET = 256  # legs, for a sample that the guard redoes


class DeepCShap(Engine):
    def __init__(self, job: Job) -> None:
        inputs = list(job.network.explained.values())
        super().__init__(job, multiplier_graph(job.output, inputs, job.settings))
        self.options = job.options

    def passes(self, targets: int) -> float:
        legs = self.options.refine + full_budget(self.job) * self.options.check
        pairs = self.points * (1 + self.options.check) * (not self.options.refine)
        pairs += max(legs, 4 * self.points) if legs else 0
        return pairs * (1 + targets * (1 + self.is_complex))

    def _players(self, sample: Points, references: Points) -> Players:
        return Players(self.job.features, sample, references, self.dtype)

    def _refining(self, players: Players, budget: int = 0) -> Refining:
        return Refining(self, players, max(budget, self.options.refine), self.options.seed)

    def suspects(self, sample: Points, references: Points) -> Iterator[Points]:
        with self.device.active():
            players = self._players(sample, references)
            yield from self._refining(players).suspects() if self.options.refine else ()

    def _refined(self, batch: Batch, advance: Advance) -> Attribution:
        estimates = [
            self._refining(self._players(one.samples, one.references.points)).estimate(
                one.targets, advance
            )
            for one in map(batch.of_sample, range(len(batch.samples)))
        ]
        return batch.attribution(*map(np.stack, zip(*estimates, strict=True)))

    def _redone(self, one: Batch, values: Array, change: Array, limit: Array) -> Array | None:
        """Better contributions, if the model shows a suspect's to be absurd."""
        players = self._players(one.samples, one.references.points)
        responses = Responses(self, players, one.targets, self.options.seed)
        if not responses.are_overstated_by(values, change, limit):
            return None
        refining, is_done = (
            self._refining(players, GUARD_BUDGET),
            self.options.refine >= GUARD_BUDGET,
        )
        better = values if is_done else refining.estimate(one.targets).contributions
        is_finite = np.isfinite(better).all()
        if is_finite and (
            refining.is_exact or not responses.are_overstated_by(better, change, limit)
        ):
            return None if is_done else better
        node = unstable_node(self, one.samples.on_host(), one.references.points)
        raise UnstableError(
            f"the values of sample {one.samples.places[0]} are far larger than the model's "
            f"response, from {node} on, and "
            "refining does not mend them; give a background of realistic samples, or a few groups"
        )

    def _guarded(self, batch: Batch, found: Attribution) -> Attribution:
        values, refined = found.contributions, np.zeros(len(found.targets), bool)
        if self.options.guard:
            grouped = self.options.groups is not None
            limit = limits(found)
            suspect = exceeds(self.job.features.sums(values, True) if grouped else values, limit)
            for i in map(int, np.flatnonzero(suspect.any(1))):
                change = found.outputs[i] - found.base_values[i]
                better = self._redone(batch.of_sample(i), on_host(values[i]), change, limit[i])
                if better is not None:
                    values[i] = self.device.xp.asarray(better) if is_resident(values) else better
                    refined[i] = True
        return replace(found, refined=refined)

    def attribute(self, batch: Batch, advance: Advance) -> Attribution:
        way = self._refined if self.options.refine else super().attribute
        return self._guarded(batch, way(batch, advance))

    def with_check(self, batch: Batch, found: Attribution, budget: int) -> Attribution:
        assert found.refined is not None
        shape = (*found.targets.shape, self.job.features.groups)
        distance, errors = np.empty(shape[:2]), np.full(shape, np.nan)
        for i in range(len(batch.samples)):
            is_refined = bool(self.options.refine or found.refined[i])
            values = on_host(found.contributions[i]) if is_refined else None
            distance[i], errors[i] = measured(self, batch.of_sample(i), values, budget)
        has_errors = found.errors is None and batch.references.count > 1
        return replace(found, distance=distance, errors=errors if has_errors else found.errors)

    def final(self, batch: Batch, advance: Advance) -> Attribution:
        found, budget = self.attribute(batch, advance), full_budget(self.job)
        return self.with_check(batch, found, budget) if self.options.check else found
