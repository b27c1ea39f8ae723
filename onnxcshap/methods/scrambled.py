"""Runs a compiled method against references that are made from each sample."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.backgrounds import PhaseScrambled
from onnxcshap.errors import InputError, OnnxCShapError
from onnxcshap.graph.index import Array
from onnxcshap.methods.compiled import AtLayer, Compiled
from onnxcshap.methods.runner import Advance, Attribution, Job
from onnxcshap.targets import Targets


def with_room_for(copies: int, job: Job) -> Job:
    """The job with as many references as each sample will bring."""
    if not job.network.layouts:
        raise InputError("a phase-scrambled background needs a complex input, and this one is real")
    if job.options.get("baseline") == "mean":
        raise InputError(
            "the mean of phase-scrambled copies is zero; use a method that takes each reference, "
            "such as expected-deeplift"
        )
    blank = [np.broadcast_to(0.0, (copies, rows.shape[1])) for rows in job.background]
    return replace(job, background=blank)


class Scrambled(Compiled):
    def __init__(self, inner: Compiled, background: PhaseScrambled) -> None:
        self.method, self.whole, self.job = inner.method, inner.whole, inner.job
        self.runner, self._inner, self._background = inner.runner, inner, background

    def _for(self, sample: Sequence[Array]) -> Compiled:
        own, references = copy.copy(self._inner), self._background.of(self.whole.network, sample)
        own.whole = replace(own.whole, background=references)
        if isinstance(own, AtLayer):  # which finds the layer's references from the whole job's
            return own
        own.runner = own.runner.with_background(references)
        return own

    def explain(
        self, rows: Sequence[Array], targets: Targets | None, advance: Advance
    ) -> Iterator[tuple[slice, Attribution]]:
        for number in range(len(rows[0])):
            one = slice(number, number + 1)
            own = self._for([values[number] for values in rows])
            for _, found in own.explain(
                [values[one] for values in rows], targets and targets.of_samples(one), advance
            ):
                yield one, found

    def diagnose(self, number: int, sample: Sequence[Array], sums: bool) -> OnnxCShapError:
        return self._for(sample).diagnose(number, sample, sums)
