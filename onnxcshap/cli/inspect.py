"""`onnxcshap inspect`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from onnxcshap.cli.options import add_model_options
from onnxcshap.cli.terminal import show

PURPOSE = "show a model as complex layers, with the rule that each gets"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        type=Path,
        metavar="X",
        help="samples, as a file or a folder, to give the dynamic sizes",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.inspection.survey import inspect

    found = inspect(
        arguments.model,
        arguments.input,
        layout=arguments.layout,
        output=arguments.output_tensor,
        fixed=arguments.fixed,
    )
    show([found.as_json()] if arguments.json else found.as_lines(), sys.stdout)
    return 1 if found.unsupported else 0
