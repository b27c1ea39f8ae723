"""`onnxcshap explain`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxcshap.cli import dataset, pictures
from onnxcshap.cli.options import add_explainer_options, build_explainer
from onnxcshap.cli.terminal import progress_bar, show
from onnxcshap.errors import InputError
from onnxcshap.labels import counted

if TYPE_CHECKING:
    from onnxcshap.data.numpy_files import Arrays

DRY_RUN = "Dry run on a seeded random probe, not on real data. Give --input to explain yours."

PURPOSE = "find what each input feature contributes to a model's output"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sample_options(parser)
    add_explainer_options(parser)
    group = add_output_options(parser, "the explanation; OUT.zarr streams a whole data set")
    group.add_argument("--graph", action="store_true", help="also print the multiplier graph")
    dataset.add_store_options(parser)
    pictures.add_picture_options(parser)


def add_sample_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        type=Path,
        metavar="X",
        help="samples, as a file or a folder (default: the test_data_set_* folders beside the "
        "model, else a dry run)",
    )
    parser.add_argument(
        "--target",
        metavar="T",
        help="3, or 3,8, or all, or 8-3 for a difference, or a .npy file of one integer for each "
        "sample or of float weights over the output (default: each sample's top output)",
    )


def add_output_options(parser: argparse.ArgumentParser, result: str) -> argparse._ArgumentGroup:
    add = (group := parser.add_argument_group("what is written")).add_argument
    add("-o", "--output", type=Path, metavar="OUT.npz", help=f"save {result}")
    add("--plot", type=Path, metavar="P.png", help="draw it, as .png, .jpg, .pdf or .svg")
    add("--json", action="store_true", help="print the summary as one JSON document")
    add("-q", "--quiet", action="store_true", help="no progress bar and no summary for people")
    return group


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.cli.summary import Summary
    from onnxcshap.cli.targets import parse_targets

    to_store = dataset.check_store_options(arguments)
    check_destinations(arguments, to_store)
    pictures.check_pictures(arguments)
    if to_store:
        return dataset.run(arguments)
    targets, target_name = parse_targets(arguments.target)
    inputs = arguments.input

    start = time.perf_counter()
    explainer = build_explainer(arguments)
    compared = [build_explainer(each) for each in pictures.compared_arguments(arguments)]
    if arguments.class_names:
        pictures.check_class_names(arguments.class_names, explainer.output_count)
    graph = explainer.multiplier_graph() if arguments.graph else None
    note = None
    if inputs is None:
        inputs, note = default_inputs(arguments.model, explainer.input_names, explainer.probe)
    with progress_bar(arguments.quiet) as progress:
        explanation = explainer(inputs, targets=targets, progress=progress)
    seconds = time.perf_counter() - start

    # Files come before printing, so that a closed pipe cannot lose them.
    if arguments.output:
        explanation.save(arguments.output)
    explanations = [explanation]
    for other in compared:
        with progress_bar(arguments.quiet, other.method) as progress:
            explanations.append(other(inputs, targets=targets, progress=progress))
    pictures.draw(arguments, explanations, target_name, note)

    if note:
        show([note], sys.stderr if arguments.json or arguments.quiet else sys.stdout)
    summary = Summary(
        explanation,
        target_name,
        seconds,
        arguments.output,
        arguments.plot,
        arguments.report,
        arguments.class_names,
    )
    if arguments.json:
        show([summary.as_json(dry_run=note == DRY_RUN, graph=graph)], sys.stdout)
        return 0
    if graph:
        show(graph.splitlines(), sys.stdout)
    if not arguments.quiet:
        show(summary.as_lines(), sys.stdout)
    return 0


def default_inputs(
    model: Path, names: Sequence[str], probe: Callable[[], Arrays]
) -> tuple[Arrays, str]:
    """Return what to explain without --input, and a sentence that says what it is."""
    from onnxcshap.data.model_zoo import find_test_sets, read_test_sets

    if folders := find_test_sets(model):
        note = f"Inputs from {counted(len(folders), 'test_data_set_* folder')} beside the model."
        return read_test_sets(folders, names), note
    return probe(), DRY_RUN


def check_destinations(arguments: argparse.Namespace, to_store: bool = False) -> None:
    from onnxcshap.files import check_not_source, check_writable

    output = None if to_store else arguments.output
    for path in filter(None, (output, arguments.plot)):
        check_writable(path)
        check_not_source(
            path, model=arguments.model, input=arguments.input, background=arguments.background
        )
    if output and output.suffix.lower() != ".npz":
        endings = ".npz or .zarr" if "ray" in arguments else ".npz"
        raise InputError(f"cannot write {output}: the result's name must end in {endings}")
    if arguments.plot:
        from onnxcshap.plots.sheet import picture_format

        picture_format(arguments.plot)
