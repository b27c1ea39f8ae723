"""`onnxcshap export`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from onnxcshap.cli.options import (
    add_background_option,
    add_memory_option,
    add_model_options,
    add_split_option,
)
from onnxcshap.cli.terminal import show

PURPOSE = "write a model and its explainer as one standard ONNX file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    add(
        "--input",
        type=Path,
        metavar="X",
        help="samples, as a file or a folder, to give the dynamic sizes",
    )
    add("--json", action="store_true", help="print one JSON document")
    add_model_options(parser)
    group = parser.add_argument_group("how it is explained")
    add_background_option(group)
    add_split_option(group)
    add_memory_option(group, "2G")


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.exporting.exporter import check_destination, export

    check_destination(arguments.output, input=arguments.input, background=arguments.background)
    written = export(
        arguments.model,
        arguments.background,
        arguments.output,
        inputs=arguments.input,
        split=arguments.split,
        layout=arguments.layout,
        output=arguments.output_tensor,
        fixed=arguments.fixed,
        memory_limit=arguments.memory_limit,
    )
    show([written.as_json()] if arguments.json else written.as_lines(), sys.stdout)
    if arguments.json:
        show(written.warnings(), sys.stderr)
    return 0
