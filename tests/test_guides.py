"""The PolSAR and MRI guides, run as written, find the causes that their simulations planted."""

import numpy as np
import pytest
import rasterio
from PIL import Image
from test_docs import CHECKOUT, folder, run_examples  # noqa: F401

from onnxcshap import Explanation

T11, T12, T13, T22, T23, T33 = range(6)
WATER, FOREST, BUILDINGS, WHEAT, MAIZE = range(5)


def follow(guide, *pictures):
    run_examples((CHECKOUT / "docs" / guide).read_text(encoding="utf-8"), guide)
    for name in pictures:
        Image.open(name).verify()


def test_the_polsar_guide():
    follow("guide-polsar.md", "polsar.png", "polar.png", "polsar-wrong.png")
    labels = np.load("models/polsar/labels.npy")

    with rasterio.open("maps.tif") as maps, rasterio.open("models/polsar/T3/T11.bin") as scene:
        assert maps.crs == scene.crs and maps.xy(0, 0) == pytest.approx(scene.xy(5, 5))
        classes, channels = maps.read(1), maps.read()[2:]
    true = labels[5:-5:2, 5:-5:2]
    assert (classes == true).mean() > 0.98
    for label, cause in {FOREST: T33, BUILDINGS: T22, WHEAT: T12, MAIZE: T12}.items():
        assert channels[:, true == label].mean(1).argmax() == cause

    wheat, forest = (Explanation.load(f"scrambled-{at}.npz") for at in ("80x55", "55x10"))
    assert wheat.group_values[0, T12].item() > 0.8 * wheat.outputs.item()
    assert abs(forest.group_values).sum() < 0.1 * forest.outputs.item()
    polar = Explanation.load("polar.npz")
    assert polar.phase[0, T12].sum() > 0.75 * polar.values.sum() > 0

    errors = np.load("errors.npz")
    is_wrong = errors["classes"] != labels[np.ix_(errors["rows"], errors["columns"])]
    assert is_wrong[errors["rows"] == 30, errors["columns"] == 94].item()
    assert (errors["contributions"][is_wrong].argmax(1) == T22).all()
    assert not errors["contributions"][~is_wrong].any()

    wrong = Explanation.load("wrong.npz")
    values = wrong.values[0, ..., 0]
    assert wrong.predictions.item() == BUILDINGS and values[T12].sum() < 0
    assert values[T22, 4:7, 4:7].sum() > 0.9 * values[values > 0].sum()  # the reflector's pixels


def test_the_mri_guide():
    follow("guide-mri.md", "mri-lines.png", "mri.png")

    values = Explanation.load("stripe.npz").values[0, ..., 0]
    lines, offsets = values.sum((0, 1)), np.arange(64) - 32
    outer = np.flatnonzero(abs(offsets) > 4)
    assert sorted(offsets[outer[abs(lines[outer]).argsort()[-2:]]]) == [-15, 15]
    assert not values[..., outer[offsets[outer] % 3 > 0]].any()  # they were not measured
    assert values[2:].sum() > 0.8 * values.sum()  # the coils at the bottom

    spots, phantom = Explanation.load("spots.npz"), np.load("models/mri/phantom.npy")
    in_phantom = [phantom[19:22, 20:23].mean(), phantom[27:30, 46:49].mean()]
    by_coil = spots.values[0].sum((1, 2))
    np.testing.assert_allclose(in_phantom, [0.85, 0.35], atol=1e-6)
    np.testing.assert_allclose(spots.outputs[0], [0.85, 0.85], atol=0.05)
    np.testing.assert_allclose(spots.base_values[0], [0, 0.5], atol=0.05)
    np.testing.assert_allclose(by_coil.sum(0), in_phantom, atol=0.05)
    assert by_coil.argmax(0).tolist() == [0, 1]
