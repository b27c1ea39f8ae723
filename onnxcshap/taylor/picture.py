"""The matrix of pairwise interactions: a row for each sample, and a column for each target."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure

from onnxcshap.display.labels import printable, target_label
from onnxcshap.display.plots.figure import MAX_SHOWN
from onnxcshap.display.plots.sheet import COLOURS, PANEL_INCHES
from onnxcshap.taylor.result import Interactions


def draw(found: Interactions, target_name: str | None) -> Figure:
    samples, targets = (range(count)[:MAX_SHOWN] for count in found.outputs.shape)
    is_complex = np.iscomplexobj(found.pairwise)
    parts = {", real part": np.real, ", imaginary part": np.imag} if is_complex else {"": np.real}
    columns = list(product(targets, parts.items()))
    size = (PANEL_INCHES + 1) * len(columns) + 0.6, PANEL_INCHES * len(samples) + 0.9
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(samples), len(columns), squeeze=False)
    for axes, (sample, (column, (name, part))) in zip(
        grid.flat, product(samples, columns), strict=True
    ):
        matrix = part(found.pairwise[sample, ..., column])
        limit = np.abs(matrix).max() or 1.0
        image = axes.imshow(matrix, cmap=COLOURS, clim=(-limit, limit), interpolation="nearest")
        label = printable(target_label(found.targets[sample, column], target_name))
        axes.set_title(f"sample {sample}, {label}{name}", fontsize="medium", parse_math=False)
        axes.set(xlabel="player j", ylabel="player i")
        axes.locator_params(integer=True)
        figure.colorbar(image, ax=axes, label="I({i, j})", shrink=0.85)
    kind = "exact" if found.is_exact else "second-order"
    counts = zip(found.outputs.shape, ("samples", "targets"), strict=True)
    cuts = "".join(f"\nshowing {MAX_SHOWN} of {n:,} {noun}" for n, noun in counts if n > MAX_SHOWN)
    figure.suptitle(f"{kind} pairwise interactions{cuts}", fontsize="medium")
    return figure
