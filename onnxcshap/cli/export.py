"""`onnxcshap export`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from onnxcshap.cli.options import FOR_SIZES, add_model_options, add_options, passed_on
from onnxcshap.cli.terminal import show

PURPOSE = "write a model and its explainer as one standard ONNX file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    add_options(parser, "input", help=FOR_SIZES)
    add_options(parser, "json")
    add_model_options(parser)
    add_options(group := parser.add_argument_group("how it is explained"), "background", "split")
    add_options(group, "memory-limit", default="2G", help="working memory (default: 2G)")


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.exporting.exporter import check_destination, export

    check_destination(arguments.output, input=arguments.input, background=arguments.background)
    options = passed_on(arguments, "split", "memory-limit") | {"inputs": arguments.input}
    written = export(arguments.model, arguments.background, arguments.output, **options)
    show([written.as_json()] if arguments.json else written.as_lines(), sys.stdout)
    if arguments.json:
        show(written.warnings(), sys.stderr)
    return 0
