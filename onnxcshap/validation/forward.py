"""Our forward pass equals ONNX Runtime's, on the CPU and on CUDA."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.frontend.session import (
    CPU,
    CUDA,
    CannotRun,
    RuntimeRefusal,
    Session,
    Tensors,
    onnx_runtime,
)
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.model_file import nodes_named_in
from onnxcshap.validation.precision import CONDITIONING, Limits, distance, distances, typical_norm
from onnxcshap.validation.subject import Subject


def first_difference(
    subject: Subject, sample: Tensors, outputs: list[str], provider: str
) -> list[str]:
    """The first node behind these outputs that we compute otherwise, if one is found."""
    wiring, threads = subject.wiring, subject.reading.threads
    with contextlib.suppress(CannotRun, RuntimeRefusal):
        session = Session(subject.source, subject.model, [*wiring.makers], True, threads, provider)
        theirs, ours = session(subject.feed(sample)), subject.inner_lowered(sample)
        for name in wiring.behind(outputs, lambda _: True):
            comparable = name in ours and name in theirs and theirs[name].dtype.kind == "f"
            if comparable and distance(ours[name], theirs[name]) > subject.precision.output:
                return wiring.labels([name])
    return []


def _compared(
    subject: Subject, ours: list[Tensors], theirs: list[Tensors], provider: str
) -> Finding:
    limits, largest = Limits.of(subject.precision.output, None), 0.0
    for name in [name for name in ours[0] if name in theirs[0]]:
        gaps = distances([each[name] for each in ours], [each[name] for each in theirs])
        largest = max(largest, *gaps)
        if limits.admit(gaps):
            continue
        unexplained, doubted = list(gaps), limits.at_fault(gaps)
        exact = subject.lowered.each([subject.samples[i] for i in doubted], np.float64)
        typical = typical_norm([each[name] for each in ours])
        for i, redone in zip(doubted, exact, strict=True):
            if gaps[i] <= CONDITIONING * distance(ours[i][name], redone[name], typical) < 1:
                unexplained[i] = 0
        if not limits.admit(unexplained):
            sample = subject.samples[int(np.argmax(unexplained))]
            return Finding(
                Status.FAIL,
                f"{name!r} differs from {provider}'s: {limits.describe(gaps)}",
                first_difference(subject, sample, [name], provider)
                or subject.wiring.labels([name]),
                "the explanations are not of what this runtime computes; "
                "spell the node another way, or run it in float32",
                {"distance": max(gaps)},
            )
    evidence = f"equals {provider}'s within {largest:.2g} on {counted(len(ours), 'sample')}"
    return Finding(Status.PASS, evidence, figures={"distance": largest})


def _on_cuda(subject: Subject, ours: list[Tensors]) -> Finding:
    inner, threads = subject.reading.output is not None, subject.reading.threads
    reason = "it fell back to the CPU"
    try:
        session = Session(subject.source, subject.model, subject.output_names, inner, threads, CUDA)
    except RuntimeRefusal as error:
        reason = str(error)
    else:
        if CUDA in session.session.get_providers():
            theirs = [session(subject.feed(sample)) for sample in subject.samples]
            return _compared(subject, ours, theirs, CUDA)
    return Finding(
        Status.INFO, f"{CUDA} is installed but did not start, and was not compared: {reason}"
    )


def try_one_sample(subject: Subject) -> None:
    session = subject.session
    try:
        if not subject.has_runtime:  # for the reason
            session(subject.feed(subject.samples[0]))
    except RuntimeRefusal as error:
        if not subject.sizes_are_guessed:
            raise
        raise CannotRun(
            f"ONNX Runtime cannot run the model at a guess of its dynamic sizes: {error}",
            "give inputs of a real size",
        ) from None


def check_forward(subject: Subject) -> Iterator[Finding]:
    try:
        try_one_sample(subject)
        ours = subject.lowered.each(subject.samples)
        yield _compared(subject, ours, subject.results, CPU)
        if CUDA in onnx_runtime().get_available_providers():
            yield _on_cuda(subject, ours)
    except RuntimeRefusal as error:
        yield Finding(
            Status.FAIL,
            f"ONNX Runtime cannot run the model: {error}",
            nodes_named_in(subject, str(error)),
            "export with operators, types and an opset that this ONNX Runtime has",
        )
