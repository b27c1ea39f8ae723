"""Exports a model, runs the file in plain ONNX Runtime, and compares it with Explainer."""

import numpy as np
import pytest
from measures import relative_error

import onnxcshap


def session_of(path):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def run_exported(written, inputs, targets):
    """Every output by name. `inputs` may have the model's batch axis of 1 after axis 0."""
    *ports, target = written.inputs
    feed = {p.name: inputs[p.name].reshape(-1, *p.shape).astype(p.dtype) for p in ports}
    session = session_of(written.files[0])
    values = session.run(None, feed | {target.name: np.asarray(targets, np.int64)})
    return {port.name: value for port, value in zip(session.get_outputs(), values, strict=True)}


def assert_matches_explainer(model, inputs, background, path, targets=None, **options):
    """Without targets, each sample's top output. Returns the outputs of the exported file."""
    explainer = onnxcshap.Explainer(model, background, device="cpu", threads=1, **options)
    expected = explainer(inputs, None if targets is None else onnxcshap.PerSample(targets))
    written = onnxcshap.export(model, background, path, **options)
    found = run_exported(written, inputs, targets or [-1] * len(expected.targets))
    parts = {
        name: (found[f"{name}_shap"] + 1j * found.get(f"{name}_shap_imag", 0))[..., None]
        for name in expected.parts
    }
    assert relative_error(parts, expected.parts) <= 1e-4
    return found
