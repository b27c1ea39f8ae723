"""`onnxcshap evaluate`."""

from __future__ import annotations

import argparse
import re
import sys
from typing import Any

from onnxcshap.cli.explain import check_destinations
from onnxcshap.cli.options import (
    PLAIN_BACKGROUND,
    RUNNING,
    add_model_options,
    add_options,
    passed_on,
    read_groups,
)
from onnxcshap.cli.terminal import progress_bar, show
from onnxcshap.errors import InputError

PURPOSE = "rank attribution methods by how well they explain a model on your data"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(output=None)
    add_options(parser, "input", required=True, help="samples, as a file or a folder")
    add_options(parser, "background", help=PLAIN_BACKGROUND)
    add_options(
        parser,
        "target",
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
    add_options(parser.add_argument_group("how it runs"), *RUNNING)
    add_options(parser.add_argument_group("what is written"), "plot", "json", "quiet")


def _read_channels(text: str | None) -> Any:
    from onnxcshap.inputs.formats.readers import read_data

    if text is None or text.lower().endswith(".npy"):
        return text and read_data(text)
    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*", text):
        raise InputError(f"--correct-channels takes a list (0,1) or a .npy file, not {text!r}")
    return [int(channel) for channel in text.split(",")]


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.evaluation.run import evaluate
    from onnxcshap.inputs.target_text import read_targets

    check_destinations(arguments)
    with progress_bar(arguments.quiet, "evaluating", "methods") as progress:
        found = evaluate(
            arguments.model,
            arguments.input,
            arguments.background,
            read_targets(arguments.target),
            correct_channels=_read_channels(arguments.correct_channels),
            groups=read_groups(arguments.groups),
            progress=progress,
            **passed_on(arguments, "methods", "measures", "mask", "fraction", "seed", *RUNNING),
        )
    # The file comes before printing, so that a closed pipe cannot lose it.
    if arguments.plot:
        found.plot(arguments.plot)
    if arguments.json or not arguments.quiet:
        show([found.as_json()] if arguments.json else found.as_lines(), sys.stdout)
    return 0
