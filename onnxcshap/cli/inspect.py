"""`onnxcshap inspect`."""

from __future__ import annotations

import argparse
import sys

from onnxcshap.cli.options import FOR_SIZES, add_model_options, add_options, passed_on
from onnxcshap.cli.terminal import show

PURPOSE = "show a model as complex layers, with the rule that each gets"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "input", help=FOR_SIZES)
    add_options(parser, "json")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.inspection.survey import inspect

    found = inspect(arguments.model, arguments.input, **passed_on(arguments))
    show([found.as_json()] if arguments.json else found.as_lines(), sys.stdout)
    return 1 if found.unsupported else 0
