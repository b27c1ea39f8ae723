"""Section 6.2: two sources enter as channels; is a class credited to its own? (Figure 5)"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from experiments import common
from experiments.data import Labelled, pairs, read_complex
from experiments.training import two_source_resnet
from onnxcshap import PerSample, evaluate
from onnxcshap.evaluation.trial import Trial


@dataclass(frozen=True)
class TwoSources:
    model: Path
    training: Labelled  # single samples
    test: Labelled  # pairs


def two_sources(arguments: argparse.Namespace) -> TwoSources:
    training, test = read_complex(arguments.data)
    classes = 1 + int(max(training.labels.max(), test.labels.max()))
    model = two_source_resnet(training, classes, arguments.steps, arguments.out)
    return TwoSources(model, training, pairs(test, arguments.samples, np.random.default_rng(0)))


def experiment(arguments: argparse.Namespace) -> None:
    task, rng = two_sources(arguments), np.random.default_rng(1)
    x, labels = task.test.x, task.test.labels
    background = pairs(task.training, arguments.references, rng).x if arguments.references else None
    source, each = np.arange(len(x)) % 2, x.shape[1] // 2
    found = evaluate(
        task.model,
        x,
        background,
        PerSample(labels[np.arange(len(x)), source]),
        methods=common.RANKED,
        measures="channels",
        correct_channels=source[:, None] * each + np.arange(each),
    )
    found.plot(arguments.out / "figure5.png")
    logits = Trial(task.model, x).outputs
    present = (labels[..., None] == np.arange(logits.shape[1])).any(1)
    right = (logits > 0) == present
    print(f"{len(x)} pairs of test samples of {arguments.data.name}")
    print(
        f"Right: {right.mean():.1%} of the decisions on a class, {right[present].mean():.1%} of "
        f"those on a class that is present, and all the decisions for {right.all(1).mean():.1%} "
        "of the pairs."
    )
    common.print_scores(found, "channels")


if __name__ == "__main__":
    parser = common.parser_for(__doc__, "data", samples=300)
    common.add_references_option(parser)
    common.run(parser, experiment)
