"""Section 6.1: turn 8s into 3s by masking up to 20% of the pixels (Figures 2 and 3)."""

import argparse

import numpy as np
from matplotlib.figure import Figure

from experiments import common
from experiments.data import DIGITS_MODEL, read_digits
from onnxcshap import Difference, evaluate
from onnxcshap.display.plots.sheet import Scale, save
from onnxcshap.evaluation.contenders import values_of
from onnxcshap.evaluation.measures import most_in_favour
from onnxcshap.evaluation.trial import Trial
from onnxcshap.plumbing.arrays import Array

CLASSES = Difference(8, 3)
FRACTION = 0.2


def draw_example(digit: Array, background: Array | None) -> Figure:
    trial = Trial(DIGITS_MODEL, digit, background, CLASSES, mask="zeros")
    figure = Figure(figsize=(14, 4.6), layout="constrained")
    figure.suptitle("Red raises the output and blue lowers it. Each map has its own scale.")
    grid = figure.subplots(
        3, 1 + len(common.PAPER_METHODS), subplot_kw={"xticks": [], "yticks": []}
    )
    grid[0, 0].set_title("input", size=9)
    names = (f"for {CLASSES.first}", f"for {CLASSES.second}", "masked")
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.imshow(digit[0, 0, ..., 0], cmap="gray")
        axes.set_ylabel(name)
    for column, (label, method) in zip(grid.T[1:], common.PAPER_METHODS.items(), strict=True):
        own, rival = values_of(method, trial, with_rivals=True)
        for axes, values in zip(column, (own, rival), strict=False):
            scale = Scale([values])
            axes.imshow(values.reshape(28, 28), cmap=scale.cmap, norm=scale.norm)
        masked = trial.masked(most_in_favour(trial, own - rival, FRACTION))
        column[2].imshow(masked.reshape(28, 28, 2)[..., 0], cmap="gray", clim=(0, 1))
        column[0].set_title(label.replace(", ", "\n").replace("integrated", "int."), size=9)
    return figure


def experiment(arguments: argparse.Namespace) -> None:
    training, held_out = read_digits(arguments.mnist)
    eights = held_out.x[held_out.labels == CLASSES.first][: arguments.samples]
    background = training.x[: arguments.references] if arguments.references else None
    found = evaluate(
        DIGITS_MODEL,
        eights,
        background,
        CLASSES,
        methods=common.RANKED,
        measures="log-odds",
        fraction=FRACTION,
        mask="zeros",
    )
    save(draw_example(eights[:1], background), arguments.out / "figure2.png")
    found.plot(arguments.out / "figure3.png")
    print(f"{len(eights)} eights that the model was not trained on")
    common.print_scores(found, "log-odds")
    scores = found.scores["log-odds"]
    ours = ("DeepCSHAP", common.REFINED)
    other = next(name for name in found.ranking if name not in ours)
    for name, rival in ((ours[0], other), (ours[1], other), (ours[1], ours[0])):
        print(f"'{name}' beats '{rival}' on {np.mean(scores[name] > scores[rival]):.0%} of them.")


if __name__ == "__main__":
    parser = common.parser_for(__doc__, "mnist", samples=1000)
    common.add_references_option(parser)
    common.run(parser, experiment)
