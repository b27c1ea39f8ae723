"""Table 1: DeepCSHAP's local accuracy and missingness, over all outputs."""

import argparse
from pathlib import Path

import numpy as np

from experiments import common
from experiments.channels import two_sources
from experiments.data import DIGITS_MODEL, read_digits
from onnxcshap import Explainer
from onnxcshap.plumbing.arrays import Array

_SHARE_REMOVED = 0.2


def measured(model: Path, x: Array) -> list[str]:
    """A feature is missing if it equals the reference, which is zero."""
    explainer = Explainer(model)
    whole = explainer(x, "all")
    # Measured data has few exact zeros, so some more features are taken out.
    kept = np.random.default_rng(0).random(x.shape[:-1]) >= _SHARE_REMOVED
    holed = x * kept[..., None]
    at_missing = np.asarray(explainer(holed, "all").values)[~holed.any(-1)]
    return [
        f"{len(x):,}",
        f"{abs(whole.residual).mean():.1e}",
        f"{abs(whole.outputs).mean():.2f}",
        f"{abs(whole.residual).mean() / abs(whole.outputs).mean():.1e}",
        f"{np.count_nonzero(at_missing):,} of {at_missing.size:,}",
    ]


def experiment(arguments: argparse.Namespace) -> None:
    digits, task = read_digits(arguments.mnist)[1].x[: arguments.samples], two_sources(arguments)
    common.print_table(
        [
            "network",
            "samples",
            "local accuracy error",
            "mean output size",
            "relative",
            "missingness",
        ],
        [
            ["digits", *measured(DIGITS_MODEL, digits)],
            ["ResNet", *measured(task.model, task.test.x)],
        ],
    )


if __name__ == "__main__":
    common.run(common.parser_for(__doc__, "mnist", "data", samples=2000), experiment)
