"""Our compiled stream, and the sum of its explanation, against ONNX Runtime run frame by frame."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.errors import LocalAccuracyError, UnstableError
from onnxcshap.explainer import Explainer
from onnxcshap.frontend.session import CPU, Tensors
from onnxcshap.inputs.backgrounds import Given
from onnxcshap.inputs.question import Question, ask
from onnxcshap.inputs.samples import Samples
from onnxcshap.legend import SECONDS
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.forward import first_difference, try_one_sample
from onnxcshap.validation.model_file import nodes_named_in
from onnxcshap.validation.precision import CONDITIONING, Limits, distances, typical_norm
from onnxcshap.validation.subject import stacked
from onnxcshap.validation.trial import Trial

_FRAMES_EXPLAINED = 1000


def _by_frame(trial: Trial, outputs: Tensors) -> Array:
    return trial.explained_output(outputs).reshape(trial.frames, -1)


def _as_samples(trial: Trial, samples: list[Tensors], frames: int) -> Samples:
    """The first frames of these."""
    examples = {
        name: replace(example, frames=example.frames and frames)
        for name, example in trial.given.examples.items()
    }
    arrays = {n: a[:, :frames] if examples[n].frames else a for n, a in stacked(samples).items()}
    return replace(trial.given, arrays=arrays, examples=examples)


def _explainer(trial: Trial) -> Explainer:
    subject, reading = trial.subject, trial.subject.reading
    return Explainer(
        subject.data_intake.model,
        device=reading.device,
        layout=subject.data_intake.checked_layout,
        output_layout=reading.output_layout,
        fixed=subject.data_intake.fixed,
        sample_rate=reading.sample_rate,
        hop=reading.hop,
        threads=reading.threads,
    )


def _frame_text(question: Question, frame: int, frames: int) -> str:
    time = question.legend.output[0]
    moment = time.text(time.coordinates()[frame * time.length // frames])
    return f"frame {frame:,}" + f" ({moment})" * (time.unit == SECONDS)


def _beyond_rounding(trial: Trial, number: int, gaps: list[float]) -> list[float]:
    """Without the gaps that ONNX Runtime shows itself, when the input is rounded other ways."""
    subject, sample, rng = trial.subject, trial.samples[number], np.random.default_rng(0)
    shaken = {
        name: a * (1 + subject.precision.unit * rng.choice([-1, 1], a.shape))
        for name, a in sample.items()
        if subject.varies(name)
    }
    runs = trial.run(sample | shaken), trial.outputs[number]
    noise = distances(*[list(_by_frame(trial, run)) for run in runs])
    return [
        0 if gap <= CONDITIONING * own < 1 else gap for gap, own in zip(gaps, noise, strict=True)
    ]


def _compared(trial: Trial, explainer: Explainer) -> Finding:
    subject, limits = trial.subject, Limits.of(trial.subject.precision.output, None)
    question, largest = ask(explainer.intake, trial.given, None, None), 0.0
    for number, ours in enumerate(on_host(explainer.outputs(question))):
        theirs = _by_frame(trial, trial.outputs[number])
        gaps = distances(list(ours.reshape(trial.frames, -1)), list(theirs))
        largest = max(largest, *gaps)
        if limits.admit(gaps) or limits.admit(gaps := _beyond_rounding(trial, number, gaps)):
            continue
        level = limits.worst_limit if max(gaps) > limits.worst_limit else limits.median_limit
        first = next(frame for frame, gap in enumerate(gaps) if gap > level)
        place = _frame_text(question, first, trial.frames)
        # A wrong state shows in the output of the next frame.
        before = itertools.islice(trial.turns(trial.samples[number]), max(first - 1, 0), first + 1)
        found = (first_difference(subject, frame, subject.output_names, CPU) for frame, _ in before)
        return Finding(
            Status.FAIL,
            f"our stream first departs from {CPU}'s at {place} of sample {number}, "
            f"by {gaps[first]:.2g} (limit {level:g}); the worst frame by {max(gaps):.2g}",
            next(filter(None, found), subject.wiring.labels(subject.output_names[:1])),
            "the explanations are not of what this runtime computes; "
            "spell the node another way, or run it in float32",
            {"distance": max(gaps), "sample": number, "first_frame": first},
        )
    frames = trial.frames * len(trial.samples)
    evidence = f"equals {CPU}'s, run with its state fed back, within {largest:.2g}"
    figures = {"distance": largest, "frames": frames, "state": dict(subject.state)}
    return Finding(Status.PASS, f"{evidence} on {counted(frames, 'frame')}", figures=figures)


def _references(trial: Trial) -> tuple[list[Tensors], list[Tensors]]:
    """With their outputs. With no background: zeros, or half the sample if those are singular."""
    if trial.background:
        return trial.background, trial.background_outputs
    subject = trial.subject
    is_singular = any(subject.references[0][name].any() for name in subject.network.explained)
    reference = subject.scaled(trial.samples[0], 0.5 * is_singular)
    return [reference], [trial.run(reference)]


def _summed(trial: Trial, explainer: Explainer) -> Finding:
    """For the output that the input moves most, late enough to depend on many states."""
    subject, frames = trial.subject, min(trial.frames, _FRAMES_EXPLAINED)
    references, at_references = _references(trial)
    outputs = _by_frame(trial, trial.outputs[0])[:frames]
    base = np.mean([_by_frame(trial, each)[:frames] for each in at_references], 0)
    moved, start = (outputs - base).ravel(), frames // 2 * outputs.shape[1]
    target = start + int(abs(moved[start:]).argmax())
    question = ask(explainer.intake, _as_samples(trial, trial.samples[:1], frames), target, None)
    question = replace(question, background=Given(_as_samples(trial, references, frames)))
    parts = explainer.answer(question).parts.values()
    total = sum(on_host(each).sum(dtype=np.result_type(each, float)) for each in parts)
    frame = target // outputs.shape[1]
    size = max(
        *[np.linalg.norm(each[frame]) for each in (outputs, base)], typical_norm(list(outputs))
    )
    gap = float(abs(total - moved[target]) / (size or 1))
    evidence = (
        f"the contributions to {_frame_text(question, frame, frames)} sum to that run's change "
        f"of {moved[target]:.4g}, within {gap:.2g} of the output's size"
    )
    if gap <= subject.precision.inner:
        return Finding(Status.PASS, evidence, figures={"distance": gap, "target": target})
    return Finding(
        Status.FAIL,
        evidence.replace("sum to", "miss").replace("within", "by"),
        subject.wiring.labels(subject.output_names[:1]),
        "do not trust this stream's explanations",
        {"distance": gap, "target": target},
    )


def check_stream(trial: Trial) -> Iterator[Finding]:
    subject = trial.subject
    try_one_sample(subject)
    explainer = _explainer(trial)
    yield _compared(trial, explainer)
    try:
        yield _summed(trial, explainer)
    except (LocalAccuracyError, UnstableError) as error:
        advice = "explain this stream with a background like its input, or with a shorter history"
        yield Finding(Status.FAIL, str(error), nodes_named_in(subject, str(error)), advice)
