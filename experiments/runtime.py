"""Table 3: milliseconds to explain one output of one sample, once compiled."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.timing import interleaved_medians
from experiments import common
from experiments.channels import two_sources
from experiments.data import DIGITS_MODEL, read_digits
from onnxcshap import Explainer
from onnxcshap.cli.options import positive_integer
from onnxcshap.evaluation.contenders import parse_method
from onnxcshap.plumbing.arrays import Array


def milliseconds(model: Path, x: Array, repeats: int) -> list[str]:
    def one_by_one(explainer: Explainer) -> None:
        for sample in x:
            explainer(sample[None])

    calls = {
        label: partial(one_by_one, Explainer(model, **parse_method(method)))
        for label, method in common.PAPER_METHODS.items()
    }
    return [f"{1000 * each / len(x):.2f}" for each in interleaved_medians(calls, repeats).values()]


def experiment(arguments: argparse.Namespace) -> None:
    digits, task = read_digits(arguments.mnist)[1].x[: arguments.samples], two_sources(arguments)
    columns = [
        milliseconds(model, x, arguments.repeats)
        for model, x in ((DIGITS_MODEL, digits), (task.model, task.test.x))
    ]
    print(f"On {Explainer(DIGITS_MODEL).device}, with one reference of zeros")
    rows = list(zip(common.PAPER_METHODS, *columns, strict=True))
    common.print_table(["method", "digits, ms", "ResNet, ms"], rows)


if __name__ == "__main__":
    parser = common.parser_for(__doc__, "mnist", "data", samples=20)
    parser.add_argument("--repeats", type=positive_integer, default=5, help="for the median")
    common.run(parser, experiment)
