"""A patch classifier over a scene, against its patches cut by hand."""

import json

import numpy as np
import onnx
import pytest
import rasterio
import scipy.io
from judge import run_one_at_a_time
from PIL import Image
from small_models import model_of, normal

from onnxcshap import Explainer, Store, explain_scene, scene_maps
from onnxcshap.cli.main import main
from onnxcshap.dataset import work
from onnxcshap.errors import InputError

SCENE = normal(2, 13, 17)
WEIGHTS = normal(2, 3, 5, 4) / 3


def classifier(channels_last=False):
    weights = np.moveaxis(WEIGHTS, 0, 2) if channels_last else WEIGHTS
    matrix = weights.reshape(-1, 4)
    return model_of(lambda x: x.op("Flatten").op("MatMul", matrix).op("Tanh"), weights.shape[:3])


def patches(spacing, scene=SCENE):
    """(rows, columns, channels, 3, 5)."""
    windows = np.lib.stride_tricks.sliding_window_view(scene, (3, 5), (1, 2))
    return np.moveaxis(windows, 0, 2)[::spacing, ::spacing]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(work, "_PIXELS_AT_ONCE", 100)
    monkeypatch.setattr("onnxcshap.inputs.formats.patches._BAND_BYTES", 1000)
    np.save("scene.npy", SCENE)


@pytest.mark.parametrize(("spacing", "channels_last"), [(1, False), (2, True), (7, False)])
def test_the_maps_are_those_of_each_patch(spacing, channels_last):
    cut = patches(spacing)
    x, grid = cut.reshape(-1, 2, 3, 5), cut.shape[:2]
    maps = explain_scene(
        classifier(channels_last), "scene.npy", "s.zarr", spacing=spacing, device="cpu"
    )
    scores = run_one_at_a_time(classifier(), {"x": x})[0].reshape(*grid, 4)
    np.testing.assert_array_equal(maps.classes, scores.argmax(2))
    np.testing.assert_allclose(maps.margin, np.diff(np.sort(scores))[..., -1], atol=1e-5)
    expected = Explainer(classifier(), device="cpu")(x).values.sum((2, 3))
    np.testing.assert_allclose(maps.contributions, expected.reshape(*grid, 2, 1), atol=1e-5)
    np.testing.assert_array_equal(
        maps.pixels, SCENE.transpose(1, 2, 0)[np.ix_(*maps.grid.centres())]
    )
    assert Store("s.zarr").names([1]) == [f"1x{2 + spacing}"]


def write_geotiff(scene):
    place = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open(
        "scene.tif", "w", "GTiff", 17, 13, 2, dtype="float32", nodata=-9999, **place
    ) as file:
        file.write(scene)
        file.descriptions = "VV", "VH"
    onnx.save(classifier(), "m.onnx")


def test_a_georeferenced_scene_gives_a_geotiff_whose_pixels_lie_on_the_centres(capsys):
    write_geotiff(SCENE)
    line = "scene m.onnx --input scene.tif:row=1-12,column=2-16 --spacing 3 -o s.zarr --target b"
    assert not main(
        [*line.split(), "--class-names", "a,b,c,d", "--maps", "m.tif", "--plot", "m.png"]
    )
    assert "mean contributions to target b" in capsys.readouterr().out
    with rasterio.open("m.tif") as maps, rasterio.open("scene.tif") as scene:
        assert maps.descriptions == ("class", "margin", "contribution of VV", "contribution of VH")
        assert maps.crs == scene.crs and maps.xy(1, 2) == pytest.approx(scene.xy(5, 10))
        patch = Explainer("m.onnx", device="cpu")("scene.tif:at=5x10", 1)
        np.testing.assert_allclose(maps.read()[2:, 1, 2], patch.values.sum((0, 2, 3, 4)), 1e-5)


def test_patches_with_no_data_are_blank_and_another_scene_does_not_resume(capsys):
    holed = SCENE.copy()
    holed[0, 0, 0] = -9999
    write_geotiff(holed)
    line = ["scene", "m.onnx", "--input", "scene.tif", "-o", "s.zarr", "--maps", "m.npz", "--json"]
    assert not main(line) and json.loads(capsys.readouterr().out)["skipped"] == 1
    saved = np.load("m.npz")
    assert np.argwhere(saved["classes"] < 0).tolist() == [[0, 0]] and np.isnan(
        saved["margin"][0, 0]
    )
    np.testing.assert_array_equal(scene_maps("s.zarr").contributions, saved["contributions"])
    write_geotiff(SCENE)
    assert main(line) == 2 and "differs from this one in: data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scene", "message"),
    [("scene.npy:row=0-1", "2×17 pixels, and the model takes 3×5"), (SCENE, "given as a file")],
)
def test_what_is_no_scene_for_the_model_is_refused(scene, message):
    with pytest.raises(InputError, match=message):
        explain_scene(classifier(), scene, "s.zarr")


def test_a_map_of_labels_gives_each_patch_of_a_crop_its_true_class():
    labels = np.random.default_rng(0).integers(4, size=(13, 17), dtype=np.uint8)
    np.save("labels.npy", labels)
    asked = {"targets": "predicted-labels.npy", "spacing": 2, "device": "cpu"}
    maps = explain_scene(classifier(), "scene.npy:row=1-12,column=4-16", "s.zarr", **asked)
    x = patches(2, SCENE[:, 1:, 4:]).reshape(-1, 2, 3, 5)
    scores = run_one_at_a_time(classifier(), {"x": x})[0].reshape(-1, 4)
    true = labels[2:12:2, 6:15:2].ravel()
    expected = scores.max(1) - scores[np.arange(len(x)), true]
    np.testing.assert_allclose(maps.outputs.ravel(), expected, atol=1e-5)
    np.save("labels.npy", labels.T)
    with pytest.raises(InputError, match=r"\(17, 13\), and the whole scene \(13, 17\)"):
        explain_scene(classifier(), "scene.npy", "t.zarr", **asked)


@pytest.mark.parametrize("spacing", [1, 2])
def test_just_the_patches_that_touch_a_gap_are_skipped(spacing):
    holed = SCENE.copy()
    holed[1, 6, 9] = holed[0, 12, 0] = np.nan
    np.save("holed.npy", holed)
    maps = explain_scene(classifier(), "holed.npy", "s.zarr", spacing=spacing, device="cpu")
    expected = np.isnan(patches(spacing, holed)).any((2, 3, 4))
    np.testing.assert_array_equal(maps.classes < 0, expected)
    assert not maps.store.failures() and maps.store.counts()["skipped"] == expected.sum()


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("name", ["l.png", "l.tif", "l.mat:from=1"])
def test_unlabelled_pixels_are_skipped(name):
    labels = np.random.default_rng(0).integers(-1, 4, (13, 17))
    labels[5, 8] = 2
    picture = Image.fromarray(labels.astype("u1"))
    picture.putpalette(bytes(range(256))[::-1] * 3)
    picture.save("l.png")
    with rasterio.open("l.tif", "w", "GTiff", 17, 13, 1, dtype="uint8", nodata=99) as file:
        file.write(np.where(labels < 0, 99, labels), 1)
    scipy.io.savemat("l.mat", {"truth": labels + 1.0})
    maps = explain_scene(classifier(), "scene.npy", "s.zarr", targets=name, device="cpu")
    scores = run_one_at_a_time(classifier(), {"x": patches(1).reshape(-1, 2, 3, 5)})[0]
    true = labels[1:-1, 2:-2].ravel()
    expected = np.where(true < 0, np.nan, scores.reshape(-1, 4)[np.arange(len(true)), true])
    np.testing.assert_allclose(maps.outputs.ravel(), expected, atol=1e-5)
    assert not maps.store.failures()
    assert Explainer(classifier(), device="cpu")("scene.npy:at=5x8", name).targets == 2
    with pytest.raises(InputError, match="the labels reach 4.*FILE:from=1"):
        explain_scene(classifier(), "scene.npy", "t.zarr", targets="class=l.mat", device="cpu")


def test_a_segmenter_needs_a_part_of_its_map():
    model = model_of(lambda x: x.op("Conv", normal(4, 2, 3, 3), pads=[1] * 4), [2, 3, 5])
    with pytest.raises(InputError, match="gives a map for each patch"):
        explain_scene(model, "scene.npy", "s.zarr", spacing=5, device="cpu")
    maps = explain_scene(model, "scene.npy", "s.zarr", targets="row=1,column=2", device="cpu")
    scores = run_one_at_a_time(model, {"x": patches(1).reshape(-1, 2, 3, 5)})[0]
    np.testing.assert_array_equal(maps.classes.ravel(), scores[:, 0, :, 1, 2].argmax(1))
