"""Finds the data for a validation, and fits it to the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from onnxcshap.display.labels import counted
from onnxcshap.errors import InputError
from onnxcshap.frontend.session import Tensors
from onnxcshap.inputs.formats.model_zoo import find_test_sets, read_recorded_outputs, read_test_sets
from onnxcshap.inputs.samples import Samples, explained_frames
from onnxcshap.inputs.shapes import completed_examples, declared_examples
from onnxcshap.validation.recorded import recorded_outputs
from onnxcshap.validation.subject import Subject
from onnxcshap.validation.trial import Trial

DRY_RUN = "Dry run on a seeded random probe, not on real data. Give inputs to validate on yours."


def _one_by_one(
    given: Samples, names: Sequence[str], shared: Sequence[str], role: str
) -> list[Tensors]:
    rows = dict(zip(names, given.rows(names, shared, role), strict=True))
    return [
        {name: rows[name][i].reshape(given.arrays[name].shape[1:]) for name in names}
        for i in range(len(rows[names[0]]))
    ]


def _references(
    subject: Subject, references: Samples, given: Samples, held: Sequence[str]
) -> list[Tensors]:
    """Each has those inputs that are not to be the first sample's."""
    names, arrays = subject.input_names, dict(references.arrays)
    for name, example in references.examples.items():
        if name not in held and example.shape != subject.examples[name].shape:
            raise InputError(
                f"{name!r} has shape {subject.examples[name].shape} in the input, "
                f"but {example.shape} in the background"
            )
        if name not in held and (frames := given.examples[name].frames):
            arrays[name] = explained_frames(arrays[name], range(frames), "background")
    alike = [n for n in held if references.examples.get(n) == given.examples[n]]
    own = [n for n in names if n not in held or (n in alike and not subject.state)]
    return _one_by_one(replace(references, arrays=arrays), own or names, held, "background")


def _note(trial: Trial, origin: str, references: int) -> str:
    against = counted(references, "reference") if references else "no background"
    frames = f" of {counted(trial.frames, 'frame')}" * bool(trial.frames)
    return f"On {counted(len(trial.samples), 'sample')}{frames}{origin}, with {against}."


def give_data(
    subject: Subject, inputs: Any, background: Any, expected: Any
) -> tuple[Trial, str, Tensors]:
    """Also returns a note on where the data is from, and the outputs that are recorded for it."""
    names, intake, origin = subject.input_names, subject.data_intake, ""
    references = None if background is None else subject.fitted(background, "background")
    examples = completed_examples(intake.model, references.examples if references else {})
    if inputs is None:
        if expected is not None:
            raise InputError("expected outputs need the inputs that they were recorded for")
        has_sets = not (subject.state or isinstance(subject.source, onnx.ModelProto))
        if folders := find_test_sets(Path(subject.name)) if has_sets else []:
            inputs = read_test_sets(folders, names)
            if subject.reading.output is None:
                expected = read_recorded_outputs(folders, subject.output_names)
            origin = f" from {counted(len(folders), 'test_data_set_* folder')} beside the model"
    given = subject.fitted(intake.probe(examples) if inputs is None else inputs, "input")
    subject.examples = {n: replace(e, frames=None) for n, e in (examples | given.examples).items()}
    is_dynamic = declared_examples(subject.model, guess=False) is None
    subject.sizes_are_guessed = is_dynamic and inputs is None and references is None
    held = [name for name in names if not subject.varies(name)]
    samples = _one_by_one(given, names, held, "input")
    rows = _references(subject, references, given, held) if references else []
    recorded = {} if expected is None else recorded_outputs(subject, expected, len(samples))
    trial = Trial(subject, given, samples, [samples[0] | row for row in rows])
    note = DRY_RUN if inputs is None else _note(trial, origin, len(trial.background))
    if trial.frames:
        chosen = ", ".join(map(str, trial.chosen_frames))
        note += f" The checks of one frame take these as their samples: {chosen}."
    return trial, note, recorded
