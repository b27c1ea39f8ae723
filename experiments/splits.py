"""The two values of `split` on trained digit networks with CReLU, modReLU and the cardioid."""

import argparse
from pathlib import Path

import numpy as np

from experiments import common
from experiments.data import DIGITS_MODEL, Labelled, read_digits
from experiments.networks import ACTIVATIONS
from experiments.training import digits_network
from onnxcshap import evaluate
from onnxcshap.cli.options import positive_integer
from onnxcshap.evaluation.contenders import values_of
from onnxcshap.evaluation.measures import MEASURES
from onnxcshap.evaluation.trial import Trial
from onnxcshap.options import SPLITS
from onnxcshap.plumbing.arrays import Array

METHODS = {split: f"deepcshap:split={split}" for split in SPLITS}
COMPARED = ("shapley", "log-odds", "deletion", "insertion")


def compared(model: Path, held_out: Labelled, x: Array, background: Array) -> list[str]:
    accuracy = np.mean(Trial(model, held_out.x).outputs.argmax(1) == held_out.labels)
    trial = Trial(model, x, background)
    first, second = (values_of(method, trial, with_rivals=False)[0] for method in METHODS.values())
    apart = np.linalg.norm(first - second, axis=1) / np.linalg.norm(second, axis=1)
    found = evaluate(model, x, background, methods=METHODS, measures=COMPARED, groups=(10, 10))
    cells = [f"{accuracy:.1%}", f"{np.median(apart):.3f}"]
    for measure in COMPARED:
        gain = np.diff(list(found.scores[measure].values()), axis=0)
        wins = np.mean(gain > 0 if MEASURES[measure].higher_is_better else gain < 0)
        medians = " / ".join(f"{each:.3g}" for each in found.medians(measure).values())
        cells.append(f"{medians} ({wins:.0%})")
    return cells


def experiment(arguments: argparse.Namespace) -> None:
    training, held_out = read_digits(arguments.mnist)
    x, background = held_out.x[: arguments.samples], training.x[: arguments.references]
    models = {"CReLU": DIGITS_MODEL} | {
        name: digits_network(training, name, arguments.out) for name in ACTIVATIONS
    }
    rows = [[name, *compared(model, held_out, x, background)] for name, model in models.items()]
    print(f"{len(x)} digits and {len(background)} references. Medians, as {' / '.join(SPLITS)}.")
    print(f"In brackets: the share of the digits on which {SPLITS[1]} does better.")
    common.print_table(["network", "accuracy", "apart", *COMPARED], rows)


if __name__ == "__main__":
    parser = common.parser_for(__doc__, "mnist", samples=100)
    parser.add_argument("--references", type=positive_integer, default=8, help="training digits")
    common.run(parser, experiment)
