"""`onnxcshap.validate`."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from onnxcshap.errors import InputError, LocalAccuracyError, ModelError
from onnxcshap.frontend.model import ModelSource
from onnxcshap.frontend.session import CannotRun, RuntimeRefusal
from onnxcshap.inputs.backgrounds import shared_background
from onnxcshap.runtime.machine import open_device
from onnxcshap.validation.axioms import check_axioms
from onnxcshap.validation.batches import check_batches
from onnxcshap.validation.complex_layers import check_complex_layers, take_census
from onnxcshap.validation.data import DRY_RUN, give_data
from onnxcshap.validation.distortions import DISTORTIONS
from onnxcshap.validation.drift import Comparison
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.finite import check_finite, check_zero
from onnxcshap.validation.forward import check_forward
from onnxcshap.validation.ignored import check_ignored
from onnxcshap.validation.model_file import check_format, check_rules
from onnxcshap.validation.pools import check_pools
from onnxcshap.validation.recorded import check_recorded
from onnxcshap.validation.report import Validation
from onnxcshap.validation.stream import check_stream
from onnxcshap.validation.subject import Reading, Subject
from onnxcshap.validation.sweeps import Sweeps

Check = Callable[[], Iterator[Finding]]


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
    stream: bool | Mapping[str, str] = False,
    sample_rate: float | None = None,
    hop: int | None = None,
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
        layout, output, output_layout, fixed, stream, sample_rate, hop, device, threads:
            as for `Explainer`.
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
    reading = Reading(
        layout, output, held, device, threads, output_layout, stream, sample_rate, hop
    )
    subject = Subject(model, reading)
    trial, note, recorded = give_data(subject, inputs, shared_background(background), expected)
    census = cache(partial(take_census, subject))
    sweeps = cache(partial(Sweeps, trial))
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
        **({"stream": partial(check_stream, trial)} if trial.frames else {}),
        "recorded": partial(check_recorded, trial, recorded, max_output_drift),
        "zero": partial(check_zero, subject),
        **{name: partial(lambda own: sweeps().check(own), name) for name in DISTORTIONS},
    }
    if subject.foreign and recorded:
        del checks["forward"]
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
    return Validation(subject.name, note, note.startswith(DRY_RUN), tuple(findings), seconds)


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
    other = Subject(
        source, dataclasses.replace(subject.reading, layout=None, fixed=(), stream=False)
    )
    declared = [[(p.name, (p.dims or ())[1:]) for p in s.model.inputs] for s in (subject, other)]
    layout = subject.reading.layout if declared[0] == declared[1] else None
    fixed = [name for name in subject.data_intake.fixed if name in other.input_names]
    names = {*other.input_names, *[port.name for port in other.model.declared_outputs]}
    is_named_alike = names >= {*subject.state, *subject.state.values()}
    stream = subject.reading.stream if is_named_alike else True
    other.read_as(dataclasses.replace(subject.reading, layout=layout, fixed=fixed, stream=stream))
    return other
