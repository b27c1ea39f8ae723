"""The two ways of going from r to x by magnitude and by phase."""

from __future__ import annotations

import numpy as np

from onnxcshap.graph.index import Array
from onnxcshap.methods.features import Features


def corners(x: Array, r: Array, features: Features) -> tuple[Array, Array]:
    """r scaled to the magnitude of x, and r turned to its phase.

    Zero has no phase, so a change from or to it is all of magnitude. So is that of a real feature.
    """
    at_x, at_r = features.magnitudes(x), features.magnitudes(r)
    turns = (at_x > 0) & (at_r > 0) & (features.partner >= 0)
    return np.where(turns, r * (at_x / at_r), x), np.where(turns, x * (at_r / at_x), r)
