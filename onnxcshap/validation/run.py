"""`onnxcshap.validate`."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx

from onnxcshap.display.labels import counted
from onnxcshap.errors import InputError, LocalAccuracyError, ModelError
from onnxcshap.frontend.model import ModelSource
from onnxcshap.inputs.backgrounds import shared_background
from onnxcshap.inputs.formats.model_zoo import find_test_sets, read_recorded_outputs, read_test_sets
from onnxcshap.inputs.samples import Samples
from onnxcshap.inputs.shapes import completed_examples, declared_examples
from onnxcshap.runtime.machine import open_device
from onnxcshap.validation.axioms import check_axioms
from onnxcshap.validation.batches import check_batches
from onnxcshap.validation.complex_layers import check_complex_layers, take_census
from onnxcshap.validation.drift import Comparison
from onnxcshap.validation.findings import CannotRun, Finding, Status
from onnxcshap.validation.finite import check_finite, check_zero
from onnxcshap.validation.forward import check_forward
from onnxcshap.validation.ignored import check_ignored
from onnxcshap.validation.model_file import check_format, check_rules
from onnxcshap.validation.pools import check_pools
from onnxcshap.validation.recorded import check_recorded, recorded_outputs
from onnxcshap.validation.report import Validation
from onnxcshap.validation.rotation import check_rotation
from onnxcshap.validation.runners import RuntimeRefusal, Tensors
from onnxcshap.validation.subject import Reading, Subject

Check = Callable[[], Iterator[Finding]]

_DRY_RUN = "Dry run on a seeded random probe, not on real data. Give inputs to validate on yours."


def validate(
    model: ModelSource,
    inputs: Any = None,
    background: Any = None,
    *,
    expected: Any = None,
    against: ModelSource | None = None,
    max_output_drift: float | None = None,
    max_attribution_drift: float | None = None,
    layout: str | None = None,
    output: str | None = None,
    output_layout: str | None = None,
    fixed: str | Sequence[str] = (),
    device: str = "auto",
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Validation:
    """Checks that an export is a sound complex network. See docs/validation.md.

    Args:
        model: a path, or an `onnx.ModelProto`.
        inputs, background: as `Explainer` takes them. Without inputs, the `test_data_set_*`
            folders beside the model are used, or else a seeded probe.
        expected: the training framework's outputs for the inputs: an array, or a dict by name.
        against: a trusted export of the same network.
        max_output_drift: from `expected` and from `against`; by default, as suits the precision.
        max_attribution_drift: from `against`; likewise.
        layout, output, output_layout, fixed, device, threads: as for `Explainer`.
        progress: called with the counts of checks done and in all.
    """
    start = time.perf_counter()
    for limit in (max_output_drift, max_attribution_drift):
        if limit is not None and not limit >= 0:
            raise InputError(f"a limit on drift must be 0 or more, not {limit}")
    if threads is not None and threads < 1:
        raise InputError("the number of threads must be positive")
    open_device(device, threads)
    held = [fixed] if isinstance(fixed, str) else list(fixed)
    subject = Subject(model, Reading(layout, output, held, device, threads, output_layout))
    note, recorded = _give_data(subject, inputs, shared_background(background), expected)
    census = cache(partial(take_census, subject))
    checks: dict[str, Check] = {
        "format": partial(check_format, subject),
        "rules": partial(check_rules, subject),
        "forward": partial(check_forward, subject),
        "finite": partial(check_finite, subject),
        "complex": lambda: check_complex_layers(subject, census()),
        "pools": partial(check_pools, subject),
        "inputs": lambda: check_ignored(subject, bool(census().complex)),
        "batch": partial(check_batches, subject),
        "axioms": partial(check_axioms, subject),
        "recorded": partial(check_recorded, subject, recorded, max_output_drift),
        "zero": partial(check_zero, subject),
        "phase": partial(check_rotation, subject),
    }
    if against is not None:
        comparison = Comparison(subject, _trusted(subject, against))
        checks["output drift"] = partial(comparison.check_outputs, max_output_drift)
        checks["attribution drift"] = partial(comparison.check_attributions, max_attribution_drift)
    _ = subject.refusal  # a layout that does not fit is the caller's error, and no finding
    findings: list[Finding] = []
    for done, (name, check) in enumerate(checks.items(), 1):
        findings += [dataclasses.replace(found, check=name) for found in _findings(check)]
        if progress:
            progress(done, len(checks))
    seconds = time.perf_counter() - start
    return Validation(subject.name, note, note == _DRY_RUN, tuple(findings), seconds)


def _findings(check: Check) -> Iterator[Finding]:
    try:
        yield from check()
    except CannotRun as error:
        yield Finding(Status.NOT_RUN, str(error), advice=error.advice)
    except RuntimeRefusal as error:
        yield Finding(Status.NOT_RUN, f"ONNX Runtime cannot run the model: {error}")
    except (InputError, LocalAccuracyError, ModelError) as error:
        yield Finding(Status.NOT_RUN, str(error))


def _trusted(subject: Subject, source: ModelSource) -> Subject:
    """The other export. The user's words about the inputs hold for it where its are the same."""
    other = Subject(source, dataclasses.replace(subject.reading, layout=None, fixed=()))
    declared = [[(p.name, (p.dims or ())[1:]) for p in s.model.inputs] for s in (subject, other)]
    layout = subject.reading.layout if declared[0] == declared[1] else None
    fixed = [name for name in subject.reading.fixed if name in other.input_names]
    other.read_as(dataclasses.replace(subject.reading, layout=layout, fixed=fixed))
    return other


def _one_by_one(
    given: Samples, names: Sequence[str], shared: Sequence[str], role: str
) -> list[Tensors]:
    rows = dict(zip(names, given.rows(names, shared, role), strict=True))
    return [
        {name: rows[name][i].reshape(given.examples[name].shape) for name in names}
        for i in range(len(rows[names[0]]))
    ]


def _give_data(
    subject: Subject, inputs: Any, background: Any, expected: Any
) -> tuple[str, Tensors]:
    """Returns a sentence on where the data is from, and the outputs that are recorded for it."""
    names, origin = subject.input_names, ""
    references = None if background is None else subject.fitted(background, "background")
    subject.examples = completed_examples(subject.model, references.examples if references else {})
    if inputs is None:
        if expected is not None:
            raise InputError("expected outputs need the inputs that they were recorded for")
        is_file = not isinstance(subject.source, onnx.ModelProto)
        if folders := find_test_sets(Path(subject.name)) if is_file else []:
            inputs = read_test_sets(folders, names)
            if subject.reading.output is None:
                expected = read_recorded_outputs(folders, subject.output_names)
            origin = f" from {counted(len(folders), 'test_data_set_* folder')} beside the model"
    given = subject.fitted(
        subject.intake.probe(subject.examples) if inputs is None else inputs, "input"
    )
    subject.examples |= given.examples
    is_dynamic = declared_examples(subject.model, guess=False) is None
    subject.sizes_are_guessed = is_dynamic and inputs is None and references is None
    held = [name for name in names if not subject.varies(name)]
    subject.samples = _one_by_one(given, names, held, "input")
    if references:
        for name, example in references.examples.items():
            if name not in held and example.shape != subject.examples[name].shape:
                raise InputError(
                    f"{name!r} has shape {subject.examples[name].shape} in the input, "
                    f"but {example.shape} in the background"
                )
        own = [n for n in names if n not in held or references.examples.get(n) == given.examples[n]]
        rows = _one_by_one(references, own or names, held, "background")
        subject.background = [subject.samples[0] | row for row in rows]
    count = len(subject.samples)
    recorded = {} if expected is None else recorded_outputs(subject, expected, count)
    against = counted(len(subject.background), "reference") if references else "no background"
    note = f"On {counted(count, 'sample')}{origin}, with {against}."
    return _DRY_RUN if inputs is None else note, recorded
