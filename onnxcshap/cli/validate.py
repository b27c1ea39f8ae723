"""`onnxcshap validate`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from onnxcshap.cli.options import (
    PLAIN_BACKGROUND,
    add_model_options,
    add_options,
    background_of,
    passed_on,
    stream_of,
)
from onnxcshap.cli.terminal import progress_bar, show

_EXIT_STATUS = {"pass": 0, "fail": 1, "not run": 2}

PURPOSE = "check that an export is a sound complex network, or the same as another"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "input")
    add_options(parser, "background", help=PLAIN_BACKGROUND)
    add_model_options(parser)
    group = parser.add_argument_group("sound and radio", "See docs/validation.md.")
    add_options(group, "stream", "state", "sample-rate", "hop")
    add = parser.add_argument_group("what it is compared with").add_argument
    add("--expected", type=Path, metavar="Y", help="the training framework's outputs for --input")
    add("--against", type=Path, metavar="OTHER.onnx", help="a trusted export of the same network")
    for what in ("output", "attribution"):
        add(
            f"--max-{what}-drift",
            type=float,
            metavar="D",
            help=f"the relative {what} drift that a sample may have (default: by the precision)",
        )
    add_options(parser.add_argument_group("how it runs"), "device", "threads")
    add = (group := parser.add_argument_group("what is written")).add_argument
    add_options(group, "json")
    add("--junit", type=Path, metavar="REPORT.xml", help="also write the report as JUnit XML")
    add_options(group, "quiet", help="no progress bar, and no report for a pass")


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.inputs.formats.readers import read_data
    from onnxcshap.plumbing.files import atomic_write, check_not_source, check_writable
    from onnxcshap.validation.run import validate

    if arguments.junit:
        check_writable(arguments.junit)
        roles = "model", "input", "background", "expected", "against"
        check_not_source(arguments.junit, **{role: getattr(arguments, role) for role in roles})
    expected = read_data(arguments.expected) if arguments.expected else None
    drifts = "max-output-drift", "max-attribution-drift"
    options = passed_on(arguments, "against", *drifts, "sample-rate", "hop", "device", "threads")
    options |= {"background": background_of(arguments), "stream": stream_of(arguments)}
    with progress_bar(arguments.quiet, "validating", "checks") as progress:
        report = validate(
            arguments.model, arguments.input, expected=expected, progress=progress, **options
        )
    # The file comes before printing, so that a closed pipe cannot lose it.
    if arguments.junit:
        with atomic_write(arguments.junit) as file:
            file.write(report.as_junit())
    if arguments.json:
        show([report.as_json()], sys.stdout)
    elif not (arguments.quiet and report.passed):
        show(report.as_lines(), sys.stdout)
    elif report.dry_run:
        show([report.data], sys.stderr)
    return _EXIT_STATUS[report.status]
