"""Reads back what a matplotlib figure shows."""

import numpy as np
from matplotlib.patches import Rectangle, StepPatch


def titles(figure):
    return [axes.get_title().replace("\n", " ") for axes in figure.axes]


def texts(figure):
    """The heading, the notes and the samples' captions."""
    return " ".join(text.get_text() for text in figure.texts).replace("\n", " ")


def panels(figure, words):
    return [axes for axes, title in zip(figure.axes, titles(figure), strict=True) if words in title]


def panel(figure, words):
    """The first whose title has these words."""
    found = panels(figure, words)
    assert found, titles(figure)
    return found[0]


def cells(axes):
    """Of the uppermost image."""
    return np.ma.filled(axes.images[-1].get_array().astype(float), np.nan)


def steps(axes):
    return [patch.get_data() for patch in axes.patches if isinstance(patch, StepPatch)]


def heights(axes):
    """The red steps and the blue ones together."""
    return sum(each.values for each in steps(axes))


def bar_lengths(axes):
    return [bar.get_width() for bar in axes.patches]


def boxes(axes):
    """The left, right, bottom and top of each rectangle."""
    found = [each.get_bbox() for each in axes.patches if isinstance(each, Rectangle)]
    return [(box.x0, box.x1, box.y0, box.y1) for box in found]
