"""How far an explanation can be trusted, in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Arrays

_VERDICTS = {0.15: "close", 0.5: "a fair guide", 1: "rough", math.inf: "not to be relied on"}
_CLOSE = 0.15


def _norm(arrays: Arrays, sample: int, column: int) -> float:
    return math.hypot(*[np.linalg.norm(a[sample, ..., column]) for a in by_input(arrays).values()])


def distance_of(e: Explanation, sample: int, column: int) -> float:
    """NaN where it was not measured."""
    return math.nan if e.distance is None else float(e.distance[sample, column])


def noise_of(e: Explanation, sample: int, column: int) -> float:
    """The standard errors, relative to the values. NaN where there are none."""
    if e.standard_errors is None:
        return math.nan
    size = _norm(e.values if e.group_values is None else e.group_values, sample, column)
    return _norm(e.standard_errors, sample, column) / (size or math.inf)


def assessment(e: Explanation, sample: int, column: int) -> Iterator[str]:
    """What the guard and the check found, and what would help."""
    distance, noise = distance_of(e, sample, column), noise_of(e, sample, column)
    if e.refined is not None and e.refined[sample]:
        yield "redone: the first values overstated the model's response, so these are refined"
    if math.isnan(distance):
        return
    verdict = next(words for most, words in _VERDICTS.items() if distance <= most)
    cure = "; more refining (--refine N) brings them closer" * (distance > _CLOSE)
    yield f"{verdict}: about {distance:.0%} from the Shapley values{cure}"
    if not math.isnan(noise):
        cure = "; more references would steady them (or, if they were refined, more refining)"
        yield f"standard errors are {noise:.0%} of the values{cure * (noise > _CLOSE)}"
