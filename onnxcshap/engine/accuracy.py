"""Checks that each sample's contributions sum, and redoes in float64 those that do not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxcshap.engine.batch import Advance, Attribution, unreported
from onnxcshap.engine.diagnosis import diagnose
from onnxcshap.engine.runner import Runner
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.points import Points
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.runtime.machine import Machine
from onnxcshap.targets import Targets

_OF_THE_DIFFERENCE = {4: 5e-5, 8: 1e-8}  # by the bytes of the number type
_ROUNDINGS = 32  # of the output's scale
_TF32_ROUNDINGS = 16 * 2.0**-11  # likewise


def residual(found: Attribution, contributions: Array) -> Array:
    sums = on_host(contributions.sum(-1, found.outputs.dtype))
    return np.asarray(sums - (found.outputs - found.base_values))


def misses(found: Attribution, machine: Machine) -> Array:
    """For each sample, whether some target's contributions fail to sum to its difference.

    A target that is small by cancellation is judged by the terms that cancel, but never by more
    than the largest output.
    """
    dtype, numbers = machine.dtype, np.finfo(machine.dtype)
    of_the_scale = _TF32_ROUNDINGS if machine.uses_tf32 else _ROUNDINGS * numbers.eps
    with np.errstate(all="ignore"):
        terms = np.minimum(on_host(abs(found.contributions).sum(-1)), found.largest)
        rounding = of_the_scale * np.maximum(found.scale, terms)
        allowed = _OF_THE_DIFFERENCE[dtype.itemsize] * abs(found.outputs - found.base_values)
        error = abs(residual(found, found.contributions))
        holds = np.isfinite(error) & (error <= allowed + np.fmax(rounding, numbers.tiny))
    return np.asarray(~holds.all(1))


def not_finite(found: Attribution) -> Array:
    """For each sample, whether any of its results is NaN or infinite."""
    finite = np.isfinite(found.outputs).all(1)
    for array in (found.base_values, found.contributions, found.errors, found.magnitude):
        if array is not None:
            finite &= on_host(np.isfinite(array).reshape(len(array), -1).all(1))
    return np.asarray(~finite)


def checked_blocks(
    runner: Runner,
    exact: Callable[[], Runner] | None,
    samples: Points,
    background: Background,
    targets: Targets | None,
    advance: Advance,
) -> list[tuple[Attribution, int]]:
    """Explains, and checks each block. If the method promises a sum, `exact` is it in float64.

    With each block comes the number of its samples that were redone in float64.
    """
    machine = runner.job.machine

    def redone(found: Attribution, missed: Array, numbers: Array, exact: Runner) -> Attribution:
        arrays = {name: array.copy() for name, array in found.arrays().items()}
        chosen = targets and targets.of_samples(numbers)
        for span, better in exact.explain(samples[numbers], background, chosen, unreported):
            for number in numbers[span][misses(better, machine)]:
                raise diagnose(exact, samples, background, number, sums=True)
            rounded = better.contributions.astype(found.contributions.dtype)
            # Huge contributions that cancel keep their sum only with all their digits.
            widens = misses(replace(better, contributions=rounded), machine).any()
            for name, values in better.arrays().items():
                arrays[name] = arrays[name].astype(values.dtype) if widens else arrays[name]
                arrays[name][missed[span]] = values
        return Attribution(**arrays)

    def finite(span: slice, found: Attribution) -> Attribution:
        for number in span.start + not_finite(found).nonzero()[0]:
            raise diagnose(runner, samples, background, number, sums=False)
        return found

    blocks = []
    for span, found in runner.explain(samples, background, targets, advance):
        missed = misses(found, machine).nonzero()[0] if exact else np.zeros(0, int)
        blocks.append((span, found if missed.size else finite(span, found), missed))
    if not exact or not any(missed.size for _, _, missed in blocks):
        return [(found, 0) for _, found, _ in blocks]
    wider = exact()  # only now, so that the first runner's memory is free for it
    return [
        (finite(span, redone(found, missed, span.start + missed, wider)), missed.size)
        if missed.size
        else (found, 0)
        for span, found, missed in blocks
    ]
