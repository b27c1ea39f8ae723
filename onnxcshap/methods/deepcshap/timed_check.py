"""The check, for as many samples as a deadline allows. The command line runs this by default."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.explanation import Explanation
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.points import Points
from onnxcshap.methods.deepcshap.distance import full_budget, measured
from onnxcshap.methods.deepcshap.runner import DeepCShap
from onnxcshap.methods.focus import Focus
from onnxcshap.methods.results import errors_field
from onnxcshap.plumbing.arrays import Array
from onnxcshap.targets import Targets

_FEWEST_LEGS = 32  # below this, the estimate is mostly noise
_UNHURRIED = 1 / 3  # of the time, that may go on more legs than the fewest
_HOPELESS = 2  # times the time left. Finding out more exactly would itself take forward passes.


def _slots(found: Explanation, sample: int, columns: int) -> Array:
    """(targets, slots)."""
    parts = [part[sample].reshape(-1, part.shape[-1]) for part in found.parts.values()]
    return np.concatenate(parts).T[:columns]


@np.errstate(all="ignore")  # as in the runner: what is not finite is found by its value
def check_in_time(
    whole: DeepCShap,
    focus: Focus | None,
    found: Explanation,
    question: tuple[Points, Background, Targets],
    numbers: Sequence[int],
    deadline: float,
) -> Explanation:
    runner, (samples, background, targets) = focus.part if focus else whole, question
    assert found.refined is not None and isinstance(runner, DeepCShap)
    features, references = runner.job.features, runner.job.references
    columns = len(targets.indices[0])
    passes = 1 + columns * (1 + runner.is_complex)  # of a leg
    least = (_FEWEST_LEGS + references) * passes * runner.forward.quickest
    if least > _HOPELESS * (deadline - time.perf_counter()):
        return found
    distance = np.full(found.targets.shape, np.nan, runner.dtype)
    errors = np.full((*distance.shape, features.groups), np.nan, runner.dtype)
    leg = math.inf  # seconds
    unhurried = _UNHURRIED * deadline + (1 - _UNHURRIED) * time.perf_counter()
    for done, number in enumerate(numbers):
        one, refine = slice(number, number + 1), runner.options.refine
        with runner.device.active():
            for batch in runner.batches(samples[one], background, targets.of_samples(one)):
                start = time.perf_counter()
                if not done:
                    runner.forward.run(batch.records)
                    leg = (time.perf_counter() - start) * passes
                is_refined = bool(refine or found.refined[number])
                fewest = max(_FEWEST_LEGS, 4 * references * is_refined, refine // 2)
                affordable = (deadline - start) / leg - references
                if affordable < fewest:
                    continue
                spare = (unhurried - start) / leg / (len(numbers) - done) - references
                budget = int(min(max(spare, fewest), full_budget(runner.job)))
                values = _slots(found, number, columns)[:, focus.slots if focus else slice(None)]
                distance[number, :columns], errors[number, :columns] = measured(
                    runner, batch, values if is_refined else None, budget
                )
                leg = (time.perf_counter() - start) / (max(budget, fewest) + references)
    if np.isnan(distance).all():
        return found
    if references > 1 and found.standard_errors is None:
        errors = focus.by_feature(errors) if focus else errors
        found = replace(found, standard_errors=errors_field(whole.job.features, errors))
    return replace(found, distance=distance)
