"""The paper's axioms on the trained digit classifier, in float32."""

from pathlib import Path

import numpy as np
import pytest
from measures import relative_error

from onnxcshap import Explainer

FOLDER = Path(__file__).parents[2] / "models" / "digits"
MODEL = FOLDER / "model.onnx"
DIGITS = np.load(FOLDER / "inputs.npz")["x"]
BACKGROUND = np.load(FOLDER / "background.npz")["x"]
LABELS = [3, 8, 0, 1, 4, 5, 7, 9]


@pytest.fixture(scope="module")
def explanation():
    return Explainer(MODEL, BACKGROUND, dtype="float32")(DIGITS, targets="all")


def test_the_digits_are_classified_right(explanation):
    assert explanation.outputs.argmax(1).tolist() == LABELS


def test_outputs_and_base_values_equal_onnx_runtime(explanation):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    outputs, of_references = (session.run(None, {"x": x})[0] for x in (DIGITS, BACKGROUND))
    base_values = np.broadcast_to(of_references.mean(0), outputs.shape)
    assert relative_error(explanation.outputs, outputs) <= 1e-5
    assert relative_error(explanation.base_values, base_values) <= 1e-5


def test_local_accuracy(explanation):
    assert explanation.values.shape == (len(DIGITS), 1, 28, 28, 10)
    sums = explanation.values.sum((1, 2, 3), dtype=np.float64)
    outputs = explanation.outputs.astype(np.float64)
    errors = sums - (outputs - explanation.base_values)
    assert np.abs(errors).mean() <= 2e-7 * np.abs(outputs).mean()


def test_missingness_against_the_whole_background(explanation):
    missing = (DIGITS[:, None] == BACKGROUND).all(1)
    assert missing[..., 0].any()
    assert not explanation.parts["x"][missing].any()
    assert explanation.parts["x"][~missing].any()


def test_missingness_against_one_reference():
    reference = BACKGROUND[:1]
    parts = Explainer(MODEL, reference, dtype="float32")(DIGITS, targets="all").parts["x"]
    missing = reference == DIGITS
    assert not parts[missing].any()
    assert parts[~missing].any()


def test_integrated_gradients_break_a_flat_images_ties_as_the_gradient_does():
    flat = np.full_like(DIGITS[:1], 0.7, np.float64)
    nodes, weights = np.polynomial.legendre.leggauss(16)
    points = flat * ((nodes + 1) / 2).reshape(-1, 1, 1, 1, 1)
    gradients = Explainer(MODEL, method="gradient", dtype="float64")(points, 3).parts["x"]
    expected = np.tensordot(weights / 2, gradients, 1) * flat[..., None]
    explainer = Explainer(MODEL, method="integrated-gradients", dtype="float64", steps=16)
    assert relative_error(explainer(flat, 3).parts["x"], expected) <= 1e-10
