"""Made-up explanations, for testing files and pictures without the engine."""

import numpy as np

from onnxcshap.explanation import Explanation


def counting(shape, dtype=np.float32):
    """Distinct values of both signs that are exact in any precision and on any machine."""
    real = (np.arange(np.prod(shape)).reshape(shape) - 3) / 4
    return (real * (1 - 2j) if np.issubdtype(dtype, np.complexfloating) else real).astype(dtype)


def made_up(features=(3,), samples=2, targets=2, dtype=np.float32, **replaced):
    """`features` is a shape, or a dict of shapes by input name."""
    shapes = features if isinstance(features, dict) else {"x": features}
    values = {name: counting((samples, *s, targets), dtype) for name, s in shapes.items()}
    data = {name: counting((samples, *s), np.complex64) for name, s in shapes.items()}
    table = counting((samples, targets), dtype)
    fields = {
        "values": values if isinstance(features, dict) else values["x"],
        "parts": {name: 2 * array for name, array in values.items()},
        "outputs": table,
        "base_values": table + 1,
        "targets": np.tile(np.arange(targets, dtype=np.int64), (samples, 1)),
        "residual": table / 1024,
        "data": data if isinstance(features, dict) else data["x"],
        "predictions": np.arange(samples, dtype=np.int64),
        "method": "deepcshap",
        "device": "cpu",
    }
    return Explanation(**fields | replaced)
