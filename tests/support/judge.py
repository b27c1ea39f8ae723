"""ONNX Runtime as the judge of what a model computes."""

import numpy as np
import pytest


def run_one_at_a_time(model, arrays):
    """Every output for every sample: a list, by output, of arrays (samples, *shape)."""
    onnxruntime = pytest.importorskip("onnxruntime")
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    ranks = {port.name: len(port.shape) for port in session.get_inputs()}
    results = [
        session.run(
            None, {n: a[i, ...] if a.ndim > ranks[n] else a[i : i + 1] for n, a in arrays.items()}
        )
        for i in range(len(next(iter(arrays.values()))))
    ]
    return [np.stack(values).astype(np.float64) for values in zip(*results, strict=True)]


def first_output(outputs):
    return outputs[0]


def assert_sums_match(
    model, inputs, background, explanation, pick=first_output, fixed=(), weights=None
):
    """The contributions sum to f(x) − mean f(r), within 1e-4 of that or float32 rounding.

    `pick` makes the explained tensor from the model's outputs.
    """

    def outputs(arrays):
        values = pick(run_one_at_a_time(model, arrays))
        return values.reshape(len(values), -1)

    at_x, count = outputs(inputs), len(next(iter(background.values())))
    for i, targets in enumerate(explanation.targets):
        held = {name: np.repeat(inputs[name][i : i + 1], count, 0) for name in fixed}
        if fixed or i == 0:
            at_r = outputs(background | held)
        change, scale = at_x[i] - at_r.mean(0), np.maximum(abs(at_x[i]), abs(at_r).mean(0))
        if weights is None:
            change, scale = change[targets], scale.max()
        else:
            change, scale = change @ weights.ravel(), scale @ abs(weights).ravel()
        sums = sum(
            p[i].reshape(-1, len(targets)).sum(0, change.dtype) for p in explanation.parts.values()
        )
        excess = abs(sums - change) - (1e-4 * abs(change) + 16 * 2.0**-23 * scale)
        assert (excess <= 0).all(), f"sums {sums}, but changes {change}"
