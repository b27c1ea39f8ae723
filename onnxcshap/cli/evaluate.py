"""`onnxcshap evaluate`."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from onnxcshap.cli.explain import check_destinations
from onnxcshap.cli.options import add_model_options, add_running_options, read_groups
from onnxcshap.cli.terminal import progress_bar, show
from onnxcshap.errors import InputError

PURPOSE = "rank attribution methods by how well they explain a model on your data"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(output=None)
    add = parser.add_argument
    add("--input", type=Path, metavar="X", required=True, help="samples, as a file or a folder")
    add("--background", type=Path, metavar="B", help="references (default: zeros)")
    add(
        "--target",
        metavar="T",
        help="3, or 8-3 for a class and its rival, or a .npy file of one integer for each sample "
        "or of float weights over the output (default: each sample's top two outputs)",
    )
    add_model_options(parser)
    add = parser.add_argument_group("what is measured").add_argument
    add(
        "--methods",
        nargs="+",
        metavar="M",
        help="names with any options, such as deepcshap gradient:reduce=abs random; or all "
        "(default: ten fast ones, and random)",
    )
    add(
        "--measures",
        nargs="+",
        metavar="M",
        help="of log-odds, channels, deletion, insertion and shapley (default: all that can be)",
    )
    add(
        "--mask",
        choices=("mean", "zeros"),
        default="mean",
        help="what a masked feature becomes (default: the background's mean)",
    )
    add(
        "--fraction",
        type=float,
        default=0.2,
        metavar="F",
        help="the most of the features that log-odds masks (default: %(default)s)",
    )
    add(
        "--correct-channels",
        metavar="C",
        help="where the evidence lies: 0,1, or a .npy file with a row for each sample",
    )
    add(
        "--groups",
        metavar="G",
        help="up to 20 players for the exact Shapley values: channel, band:WIDTH, patch:SIZE, or "
        "a .npy or .npz mask (default: up to 8 equal blocks)",
    )
    add("--seed", type=int, default=0, metavar="S", help="of the random control and of ties")
    add_running_options(parser)
    add = parser.add_argument_group("what is written").add_argument
    add("--plot", type=Path, metavar="P.png", help="draw it, as .png, .jpg, .pdf or .svg")
    add("--json", action="store_true", help="print one JSON document, with every sample's scores")
    add("-q", "--quiet", action="store_true", help="no progress bar and no table")


def _read_channels(text: str | None) -> Any:
    from onnxcshap.data.readers import read_data

    if text is None or text.lower().endswith(".npy"):
        return text and read_data(text)
    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*", text):
        raise InputError(f"--correct-channels takes a list (0,1) or a .npy file, not {text!r}")
    return [int(channel) for channel in text.split(",")]


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.cli.targets import parse_targets
    from onnxcshap.evaluation.run import evaluate

    check_destinations(arguments)
    same_names = (
        *("methods", "measures", "mask", "fraction", "seed", "layout", "fixed"),
        *("device", "dtype", "memory_limit", "time_limit", "threads"),
    )
    with progress_bar(arguments.quiet, "evaluating", "methods") as progress:
        found = evaluate(
            arguments.model,
            arguments.input,
            arguments.background,
            parse_targets(arguments.target)[0],
            correct_channels=_read_channels(arguments.correct_channels),
            groups=read_groups(arguments.groups),
            output=arguments.output_tensor,
            progress=progress,
            **{name: getattr(arguments, name) for name in same_names},
        )
    # The file comes before printing, so that a closed pipe cannot lose it.
    if arguments.plot:
        found.plot(arguments.plot)
    if arguments.json or not arguments.quiet:
        show([found.as_json()] if arguments.json else found.as_lines(), sys.stdout)
    return 0
