"""Backgrounds by name: zeros, a subsample of a file, and phase-scrambled copies."""

from pathlib import Path

import numpy as np
import pytest
from test_formats import IQ, magnitudes

from onnxcshap import Explainer, Noise, Paired, PhaseScrambled, explain_dataset, export, validate
from onnxcshap.errors import InputError
from onnxcshap.inputs.intake import Intake

DIGITS = Path(__file__).parents[2] / "models/digits"


def test_zeros_and_a_subsample(linear_model, tmp_path):
    model, weights = linear_model
    rows = np.arange(250.0).reshape(50, 5)
    np.save(tmp_path / "b.npy", rows)
    assert not Explainer(model, "zeros")(rows[:1]).base_values.any()
    e = Explainer(model, f"{tmp_path}/b.npy:take=4,seed=3")(rows[:1], 0)
    chosen = rows[np.random.default_rng(3).choice(50, 4, replace=False)]
    np.testing.assert_allclose(e.base_values[0, 0], chosen.mean(0) @ weights[:, 0], rtol=1e-5)


@pytest.mark.parametrize("method", ["deepcshap", "occlusion", "kernel-shap"])
def test_phase_contributes_nothing_to_a_model_of_magnitudes(method):
    e = Explainer(magnitudes(2, 12, axis=1), "phase-scrambled:copies=4", method)(IQ)
    np.testing.assert_allclose(e.base_values, e.outputs, rtol=1e-5)
    np.testing.assert_allclose(e.values, 0, atol=1e-6)


def test_each_sample_is_explained_against_its_own_copies():
    model, scrambled = DIGITS / "model.onnx", PhaseScrambled(copies=4, seed=1)
    digits = np.load(DIGITS / "inputs.npz")["x"][:2]
    explainer = Explainer(model, scrambled)
    e = explainer(digits, [3, 8])
    (rows,) = scrambled.of(Intake(model).network(), [digits[1].ravel()])
    copies = rows.view(complex).reshape(4, 1, 28, 28)
    np.testing.assert_allclose(abs(copies), abs(e.data[[1] * 4]), atol=1e-6)
    np.testing.assert_allclose(copies.mean(0), 0, atol=1e-6)
    alone = Explainer(model, copies)(digits[1], [3, 8])
    np.testing.assert_allclose(e.values[1], alone.values[0], atol=1e-5)
    assert abs(e.values).max() > 0.01


def test_what_cannot_be_scrambled_is_refused(linear_model, tmp_path):
    model = magnitudes(2, 12, axis=1)
    for words, attempt in {
        "needs a complex input": lambda: Explainer(linear_model[0], "phase-scrambled"),
        "mean .* is zero": lambda: Explainer(model, "phase-scrambled", "deeplift"),
        "copies=N": lambda: Explainer(model, "phase-scrambled:8"),
        "1 or more": lambda: PhaseScrambled(0),
        "only explain": lambda: export(model, "phase-scrambled", tmp_path / "e.onnx"),
        "each sample": lambda: validate(model, IQ, "phase-scrambled"),
    }.items():
        with pytest.raises(InputError, match=words):
            attempt()


@pytest.mark.parametrize("method", ["deepcshap", "integrated-gradients", "shapley"])
def test_each_sample_meets_its_own_paired_reference(linear_model, tmp_path, method):
    path, weights = linear_model
    noisy, clean = np.random.default_rng(0).normal(size=(2, 7, 5))
    np.save(tmp_path / "clean.npy", clean)
    expected = (noisy - clean)[..., None] * weights
    for e in (
        Explainer(path, Paired(clean), method)(noisy, "all"),
        Explainer(path, f"paired:{tmp_path / 'clean.npy'}", method, memory_limit=1)(noisy, "all"),
        Explainer(path, None, method)(noisy, "all", paired=clean),
        explain_dataset(
            path,
            noisy,
            tmp_path / "s.zarr",
            Paired(clean),
            targets="all",
            chunk_size=3,
            method=method,
        ).read(),
    ):
        np.testing.assert_allclose(e.values, expected, atol=1e-5)
    with pytest.raises(InputError, match="6 samples, but paired references for 7"):
        Explainer(path, Paired(clean))(noisy[:6])


def test_paired_references_in_one_batch_give_what_each_does_alone():
    model = DIGITS / "model.onnx"
    digits = np.load(DIGITS / "inputs.npz")["x"]
    explainer = Explainer(model)
    together = explainer(digits[:4], 3, paired=digits[4:]).values
    alone = [explainer(digits[i], 3, paired=digits[4 + i]).values[0] for i in range(4)]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    np.testing.assert_allclose(
        alone[2], Explainer(model, digits[6])(digits[2], 3).values[0], atol=1e-5
    )


def test_noise_has_its_level():
    model, z = magnitudes(2, 12, axis=1), IQ[:1] * np.array([[1], [100]])

    def rms(background):
        e = Explainer(model, background)(z, "all")
        return e.base_values.mean(1) / (np.pi**0.5 / 2)  # a Rayleigh variable's mean, over its RMS

    np.testing.assert_allclose(rms(Noise(0.5, copies=400)), 0.5, rtol=0.05)
    own = np.sqrt((abs(z) ** 2).mean(1))
    np.testing.assert_allclose(rms("noise:level=-40dB,copies=400"), own / 100, rtol=0.05)
    assert (rms("noise:seed=1") == rms(Noise(seed=1))).all() and (
        rms("noise") != rms(Noise(seed=1))
    ).all()
    for level in (0, -1, "loud", "nandB", "1e9dB"):
        with pytest.raises(InputError, match="level"):
            Noise(level)
