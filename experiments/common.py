"""The paper's methods, and the command line and tables that all the experiments share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxcshap.cli.options import positive_integer
from onnxcshap.errors import OnnxCShapError
from onnxcshap.evaluation.result import Evaluation, quartiles
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import check_writable

_GRADIENTS = {
    "gradient": "gradient:",
    "gradient × input": "gradient-x-input:",
    "guided ℂ": "guided-c:",
    "guided z": "guided-z:",
    "integrated gradients": "integrated-gradients:steps=5,baseline=mean,",  # as in section 12
}
PAPER_METHODS = {"DeepCSHAP": "deepcshap"} | {
    f"{name}, {variant}": f"{method}reduce={reduce}"
    for name, method in _GRADIENTS.items()
    for variant, reduce in (("abs", "abs"), ("R+I", "sum"))
}
REFINED = "DeepCSHAP, refined"
RANKED = PAPER_METHODS | {REFINED: "deepcshap:refine=256", "random": "random"}

_DATA_HELP = {
    "mnist": "MNIST's 10,000 test digits: a .npz file with `images` (0-255) and `labels`",
    "data": "a .npz file with a complex `x`, `labels`, and optionally `is_test`",
}


def parser_for(description: str | None, *data: str, samples: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    for name in data:
        add(name, type=Path, help=_DATA_HELP[name])
    add("--samples", type=positive_integer, default=samples, help="at most (default: %(default)s)")
    add(
        "--out",
        type=Path,
        default=Path("build/experiments"),
        help="for pictures and trained networks (default: %(default)s)",
    )
    if "data" in data:
        add("--steps", type=positive_integer, default=2500, help="of training the ResNet")
    return parser


def add_references_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--references",
        type=positive_integer,
        help="so many training samples as the background (default: one reference of zeros)",
    )


def run(parser: argparse.ArgumentParser, experiment: Callable[[argparse.Namespace], None]) -> None:
    arguments = parser.parse_args()
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        check_writable(arguments.out / "figure.png")
        experiment(arguments)
    except (OnnxCShapError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, as the docs have it."""
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    print("", lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n")


def spread(scores: Array) -> str:
    low, median, high = quartiles(scores)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def print_scores(found: Evaluation, measure: str) -> None:
    rows = [[name, spread(found.scores[measure][name])] for name in found.ranking]
    print_table(["method", f"{measure}: median (quartiles)"], rows)
    for name, why in found.refused.items():
        print(f"{name} did not run: {why}", file=sys.stderr)
