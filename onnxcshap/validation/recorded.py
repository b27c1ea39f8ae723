"""The outputs equal those recorded from the training framework."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.session import Tensors
from onnxcshap.plumbing.arrays import Array
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.precision import Limits, distances
from onnxcshap.validation.subject import Subject
from onnxcshap.validation.trial import Trial


def recorded_outputs(subject: Subject, given: Any, count: int) -> Tensors:
    """The user's outputs for `count` samples, as (samples, values) by output name."""
    names = subject.answers
    arrays = dict(given) if isinstance(given, Mapping) else {names[0]: given}
    if len(arrays) == 1 and next(iter(arrays)) not in names:
        arrays = {names[0]: next(iter(arrays.values()))}
    if not arrays:
        raise InputError("the expected outputs hold no arrays")
    found = {}
    for name, values in arrays.items():
        if name not in names:
            raise InputError(f"the expected output {name!r} is not one of the model's, {names}")
        try:
            array = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"the expected {name!r} is not an array: {error}") from None
        if array.dtype.kind not in "biufc" or not array.size:
            raise InputError(f"the expected {name!r} must hold numbers")
        if array.size % count or (array.ndim > 1 and count > 1 and len(array) not in (1, count)):
            raise InputError(
                f"the expected {name!r} has shape {array.shape}, but there are {count} samples; "
                "axis 0 counts samples"
            )
        found[name] = array.reshape(count, -1)
    return found


def _computed(trial: Trial, outputs: Tensors, name: str, wanted: Array) -> Array:
    values = outputs[name]
    if wanted.dtype.kind != "c":
        return values
    if name == trial.subject.output_names[0] and trial.base.output_layout:
        return trial.explained_output(outputs)
    return values[..., 0] + 1j * values[..., 1] if values.shape[-1:] == (2,) else values


def check_recorded(trial: Trial, recorded: Tensors, limit: float | None) -> Iterator[Finding]:
    if not recorded:
        yield Finding(Status.INFO, "no recorded outputs were given, so none were compared")
    subject = trial.subject
    limits = Limits.of(subject.precision.output, limit)
    for name, wanted in recorded.items():
        found = [_computed(trial, outputs, name, wanted) for outputs in trial.outputs]
        gaps = distances(found, list(wanted))
        evidence = f"{name!r} from the record: {limits.describe(gaps)}"
        figures = {"drift": gaps, **vars(limits)}
        if limits.admit(gaps):
            yield Finding(Status.PASS, evidence, figures=figures)
            continue
        if (size := found[0].size) != wanted.shape[1]:
            evidence = f"{name!r} has {size} values a sample, and the record {wanted.shape[1]}"
        advice = "check the checkpoint and the preprocessing; --against finds the layer"
        yield Finding(Status.FAIL, evidence, subject.wiring.labels([name]), advice, figures)
