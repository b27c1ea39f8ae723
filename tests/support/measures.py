"""How far a result is from what it should be."""

import numpy as np


def relative_error(actual, expected):
    """The relative L2 error between two arrays, or two dicts of arrays, of the same shapes."""
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    shapes = {name: array.shape for name, array in actual.items()}
    assert shapes == {name: array.shape for name, array in expected.items()}
    wanted = np.concatenate([array.ravel() for array in expected.values()])
    found = np.concatenate([actual[name].ravel() for name in expected])
    precise = np.result_type(wanted, np.float64)
    return np.linalg.norm(found - wanted.astype(precise)) / np.linalg.norm(wanted.astype(precise))
