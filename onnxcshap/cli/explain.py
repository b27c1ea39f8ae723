"""`onnxcshap explain`."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from onnxcshap.cli import dataset, pictures
from onnxcshap.cli.options import (
    DRY_RUN,
    add_explainer_options,
    add_options,
    build_explainer,
    default_inputs,
    passed_on,
    stream_of,
)
from onnxcshap.cli.terminal import progress_bar, show
from onnxcshap.display.labels import printable
from onnxcshap.errors import InputError

if TYPE_CHECKING:
    from onnxcshap.explanation import Explanation
    from onnxcshap.frontend.model import Model
    from onnxcshap.inputs.question import Question

_SHOWN = 4  # samples and targets
_SILENT = 80  # decibels from full scale
_NOT_CHECKED = "not checked against the model, which would more than double the wait; --check does"

PURPOSE = "find what each input feature contributes to a model's output"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "input", "target")
    add_explainer_options(parser)
    group = add_output_options(parser, "the explanation; OUT.zarr streams a whole data set")
    group.add_argument("--graph", action="store_true", help="also print the multiplier graph")
    unchecked = "do not compare the first output with ONNX Runtime's"
    parser.add_argument("--no-runtime-check", action="store_true", help=unchecked)
    dataset.add_store_options(parser)
    pictures.add_picture_options(parser)


def add_output_options(parser: argparse.ArgumentParser, result: str) -> argparse._ArgumentGroup:
    add = (group := parser.add_argument_group("what is written")).add_argument
    add("-o", "--output", type=Path, metavar="OUT.npz", help=f"save {result}")
    add_options(group, "plot", "json", "quiet")
    return group


def _shown_samples(arguments: argparse.Namespace, count: int) -> list[int]:
    """Those that the summary, the plot or the report starts with."""
    chosen = [number for number in arguments.plot_samples or () if number < count]
    is_printed = arguments.json or not arguments.quiet
    first = range(min(count, _SHOWN)) if is_printed or arguments.plot or arguments.report else ()
    return list(dict.fromkeys([*first, *chosen]))


def _compare_with_runtime(
    arguments: argparse.Namespace, model: Model, e: Explanation, question: Question, seconds: float
) -> None:
    """Our forward pass is only a reading of the model, and ONNX Runtime is the judge of that."""
    from onnxcshap.validation.spot_check import check_first_output

    is_plain = e.subtracted is None and (e.targets[0] >= 0).all() and not arguments.tf32
    is_plain &= model.state is None
    reported = dict(zip(e.targets[0].tolist(), e.outputs[0], strict=True)) if is_plain else None
    example = question.as_the_model_sees()
    check_first_output(arguments.model, model, *example, seconds, arguments.threads, reported)


def _stream_advice(model: Model) -> str | None:
    from onnxcshap.frontend.state import find_pairs

    if model.state is not None or not (pairs := find_pairs(model).pairs):
        return None
    names = printable(", ".join(list(pairs)[:3])) + ", …" * (len(pairs) > 3)
    return f"this is one frame of a model with state ({names}); --stream explains a whole recording"


def _silence_advice(e: Explanation) -> str | None:
    """The floor that keeps a logarithm finite then sets the base value."""
    if not e.legend or e.legend.background != "zeros":
        return None
    is_level = any(mark.unit == "dB" for mark in e.legend.targets)
    if not (is_level and abs(e.base_values).max() > _SILENT):
        return None
    return "zeros are silence, whose level in dB is arbitrary; give a recording as --background"


def _label_advice(model: Model) -> str | None:
    from onnxcshap.frontend.tensor_names import scores_behind

    output, scores = model.outputs[0], scores_behind(model.graph.outputs[0])
    if scores is None and output.dtype != "int64":
        return None
    return printable(
        f"the output {output.name!r} holds whole numbers, and the size of a class's number means "
        f"nothing; --output-tensor {scores or 'NAME'} explains the scores behind it"
    )


def run(arguments: argparse.Namespace) -> int:
    begun = time.perf_counter()
    from onnxcshap.cli.summary import Summary
    from onnxcshap.inputs.intake import Intake
    from onnxcshap.inputs.target_text import read_targets

    to_store = dataset.check_store_options(arguments)
    check_destinations(arguments, to_store)
    pictures.check_pictures(arguments)
    if to_store:
        return dataset.run(arguments)
    targets, inputs = read_targets(arguments.target, arguments.class_names), arguments.input

    start = time.perf_counter()
    intake = Intake(arguments.model, **passed_on(arguments), stream=stream_of(arguments))
    if inputs is not None:
        intake.check_file(inputs)
    explainer = build_explainer(arguments, intake.model)
    compared = [
        build_explainer(each, intake.model) for each in pictures.compared_arguments(arguments)
    ]
    graph = explainer.multiplier_graph() if arguments.graph else None
    note = None
    if inputs is None:
        inputs, note = default_inputs(arguments.model, explainer.input_names, explainer.probe)
    question = explainer.question(inputs, targets)
    if arguments.plot or arguments.report:
        question = explainer.for_pictures(question)
    with progress_bar(arguments.quiet) as progress:
        explanation = explainer.answer(question, progress)
    seconds = time.perf_counter() - start
    if not (arguments.no_runtime_check or question.network.refused):
        waited = time.perf_counter() - begun
        _compare_with_runtime(arguments, intake.model, explanation, question, waited)
    sample_names = arguments.input and intake.sample_names(arguments.input)
    skipped = None
    if arguments.check is None and (shown := _shown_samples(arguments, len(explanation.targets))):
        waited = time.perf_counter() - begun
        explanation = explainer.checked(explanation, question, (shown, _SHOWN), waited)
        if explanation.refined is not None and explanation.distance is None:
            skipped = _NOT_CHECKED

    # Files come before printing, so that a closed pipe cannot lose them.
    if arguments.output:
        explanation.save(arguments.output)
    explanations = [explanation]
    for other in compared:
        with progress_bar(arguments.quiet, other.method) as progress:
            explanations.append(other(inputs, targets=targets, progress=progress))
    pictures.draw(arguments, explanations, sample_names, note)

    if note:
        show([note], sys.stderr if arguments.json or arguments.quiet else sys.stdout)
    summary = Summary(
        explanation,
        None,
        seconds,
        arguments.output,
        arguments.plot,
        arguments.report,
        arguments.class_names,
        sample_names,
    )
    if arguments.json:
        show([summary.as_json(dry_run=note == DRY_RUN, graph=graph)], sys.stdout)
        return 0
    if graph:
        show(graph.splitlines(), sys.stdout)
    if not arguments.quiet:
        model = intake.model
        notes = skipped, _stream_advice(model), _label_advice(model), _silence_advice(explanation)
        show([*summary.as_lines(), *filter(None, notes)], sys.stdout)
    return 0


def check_destinations(arguments: argparse.Namespace, to_store: bool = False) -> None:
    from onnxcshap.plumbing.files import check_not_source, check_writable

    sources = {role: getattr(arguments, role) for role in ("model", "input", "background")}
    if (output := arguments.output) and not to_store:
        check_writable(output)
        check_not_source(output, **sources)
        if output.suffix.lower() != ".npz":
            endings = ".npz or .zarr" if "ray" in arguments else ".npz"
            raise InputError(f"cannot write {output}: the result's name must end in {endings}")
    pictures.check_picture_files(arguments, **sources)
