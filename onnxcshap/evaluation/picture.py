"""An evaluation as the quartiles of its scores, above its mean curves."""

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxcshap.display.labels import counted, printable
from onnxcshap.display.plots.sheet import shortened
from onnxcshap.evaluation.measures import MEASURES
from onnxcshap.evaluation.result import Evaluation, quartiles

# Okabe and Ito's colours, which colour-blind readers can tell apart
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_DASHES = ("-", "--", ":", "-.")
_CURVE_AXES = {"deletion": "share of features masked", "insertion": "share of features restored"}


def _boxes(axes: Axes, found: Evaluation, measure: str, names: list[str]) -> None:
    """Only the middle half of the scores: ratios have far outliers, which would flatten it."""
    low, median, high = np.transpose([quartiles(found.scores[measure][name]) for name in names])
    rows = np.arange(len(names))
    axes.use_sticky_edges = False
    axes.barh(rows, high - low, 0.6, low, color=_COLOURS[4])
    axes.vlines(median, rows - 0.4, rows + 0.4, color="black", linewidth=2)
    if measure == "channels":
        axes.axvline(1, color="gray", linestyle=":")
    if measure == "shapley":  # a gradient has other units, and may be far off
        axes.set_xscale("symlog", linthresh=0.1)
        axes.set_xlim(0, max(1.0, 1.2 * np.nan_to_num(high).max()))
        axes.xaxis.set_major_formatter("{x:g}")
    better = "higher" if MEASURES[measure].higher_is_better else "lower"
    axes.set_xlabel(f"{MEASURES[measure].title}\n({better} is better)")
    axes.grid(axis="x", alpha=0.3)


@rc_context({"text.parse_math": False, "font.size": 9})
def draw(found: Evaluation) -> Figure:
    names = list(found.ranking)
    labels = [shortened(printable(name), 40) for name in names]
    heights = [1.1 + 0.27 * len(names), *[max(3.2, 0.2 * len(names))] * bool(found.curves)]
    size = (max(3 + 2.4 * len(found.scores), 5 + 3 * len(found.curves), 7), sum(heights) + 0.3)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(
        f"Best mean rank first. Medians and quartiles of {counted(found.samples, 'sample')}."
    )
    rows = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    panels = rows[0].subplots(1, len(found.scores), squeeze=False)[0]
    for axes, measure in zip(panels, found.scores, strict=True):
        _boxes(axes, found, measure, names)
        axes.set_yticks(range(len(names)), labels, parse_math=False)
        axes.tick_params(labelleft=axes is panels[0])
        axes.set_ylim(len(names) - 0.4, -0.6)
    if found.curves:
        panels = rows[1].subplots(1, len(found.curves), squeeze=False, sharey=True)[0]
        for axes, (measure, curves) in zip(panels, found.curves.items(), strict=True):
            for number, name in enumerate(names):
                dash, colour = divmod(number, len(_COLOURS))
                style = {"color": _COLOURS[colour], "linestyle": _DASHES[dash % len(_DASHES)]}
                axes.plot(found.fractions, curves[name].mean(0), **style)
            axes.set(title=measure, xlabel=_CURVE_AXES[measure])
        panels[0].set_ylabel("target, mean of the samples")
        panels[-1].legend(labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure
