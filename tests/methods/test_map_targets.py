"""Classes, boxes and masks of a map, against ONNX Runtime's outputs."""

import numpy as np
import onnx
import pytest
import rasterio
from figures import cells, heights, panel
from judge import run_one_at_a_time
from PIL import Image
from small_models import model_of, normal
from stores import assert_same_explanation

from onnxcshap import Difference, Explainer, Explanation, Mask, explain_dataset
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError

NAMES = ["water", "bare-soil", "forest"]
SEGMENTER = model_of(lambda x: x.op("Conv", normal(3, 2, 3, 3), pads=[1] * 4).op("Tanh"), [2, 7, 9])
CLASSIFIER = model_of(
    lambda x: x.op("Flatten").op("MatMul", normal(126, 3) / 9).op("Tanh"), [2, 7, 9]
)
X, R = normal(5, 2, 7, 9), normal(2, 2, 7, 9, seed=1)
Y, BASE = (run_one_at_a_time(SEGMENTER, {"x": x})[0][:, 0] for x in (X, R))
SAMPLES = np.arange(5)


def explain(targets, model=SEGMENTER, **options):
    return Explainer(model, R, device="cpu", class_names=NAMES, **options)(X, targets)


def assert_explains(e, weights):
    """`weights` are each sample's, over its output."""
    change = ((Y - BASE.mean(0)) * weights).sum((1, 2, 3))
    np.testing.assert_allclose(e.values.sum((1, 2, 3, 4)), change, atol=1e-5)


def weights_of(classes, masks):
    masks = np.broadcast_to(masks, (5, 7, 9))
    means = masks / masks.sum((1, 2), keepdims=True)
    return np.eye(3)[np.broadcast_to(classes, 5), :, None, None] * means[:, None]


def test_a_pixel_is_explained_for_the_class_that_wins_there():
    e, top = explain("row=2,column=4"), Y[:, :, 2, 4].argmax(1)
    assert len(set(top)) > 1 and e.classes.ravel().tolist() == top.tolist()
    assert e.targets.ravel().tolist() == (top * 63 + 22).tolist()


@pytest.mark.parametrize("options", [{}, {"method": "shapley", "samples": 2}, {"refine": 8}])
def test_a_class_in_a_box(options):
    box = np.zeros((7, 9))
    box[1:4, 2:6] = 1
    e = explain("class=bare-soil-forest,row=1-3,column=2-5", **options)
    assert_explains(e, weights_of(1, box) - weights_of(2, box))
    top = (Y * box).sum((2, 3)).argmax(1)
    assert_explains(explain("row=1-3,column=2-5", **options), weights_of(top, box))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_a_mask_of_any_type_for_all_samples_or_for_each(dtype, tmp_path):
    masks = normal(5, 7, 9) > 0
    np.save(tmp_path / "m.npy", (masks[0] * 200).astype(dtype))
    assert_explains(explain(f"class=2,mask={tmp_path}/m.npy"), weights_of(2, masks[0]))
    e = explain(Mask((masks * 200).astype(dtype), "water"))
    assert_explains(e, weights_of(0, masks))
    np.testing.assert_array_equal(e.regions[..., 0], masks)


def test_the_predicted_mask_of_a_class():
    assert_explains(explain("class=forest,mask=predicted"), weights_of(2, Y.argmax(1) == 2))


def test_each_sample_has_its_own_difference_also_in_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores, labels = run_one_at_a_time(CLASSIFIER, {"x": X})[0][:, 0], np.array([0, 1, 2, 1, 0])
    np.save("true-labels.npy", labels)
    e = explain(Difference("predicted", labels), CLASSIFIER)
    np.testing.assert_allclose(e.outputs[:, 0], scores.max(1) - scores[SAMPLES, labels], atol=1e-6)
    assert (e.targets[:, 0] == scores.argmax(1)).all() and (e.subtracted[:, 0] == labels).all()
    options = {"chunk_size": 2, "device": "cpu", "class_names": NAMES}
    store = explain_dataset(
        CLASSIFIER, X, "s.zarr", R, targets="predicted-true-labels.npy", **options
    )
    assert_same_explanation(store.read(), e)
    assert explain("forest,water", CLASSIFIER).targets[0].tolist() == [2, 0]


def test_the_command_names_a_segmenters_classes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(SEGMENTER, "m.onnx")
    np.save("x.npy", X[:1])
    line = f"explain m.onnx --input x.npy --class-names {','.join(NAMES)} -o e.npz"
    assert not main([*line.split(), "--target", "class=forest,row=1-3,column=2"])
    assert "forest: mean output in row 1–3, column 2: output" in capsys.readouterr().out
    assert Explanation.load("e.npz").legend.output[0].labels == tuple(NAMES)
    assert not main(line.split())
    channel, row, column = np.unravel_index(Y[0].argmax(), Y[0].shape)
    text = capsys.readouterr().out
    assert f"output at {NAMES[channel]}, row {row}, column {column}" in text
    assert "prediction" not in text


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ("class=sea,row=1", "no class 'sea': the classes are 'water'"),
        ("class=3,row=1", "class 3 is out of range"),
        (Mask(np.ones((9, 7))), r"shape \(9, 7\).*shape \(7, 9\)"),
        (Mask(np.zeros((7, 9))), "mask is empty"),
        (Difference("predicted", np.zeros(4, int)), "each of the 5 samples"),
        ("energy:mask=predicted", "no mask"),
        (["row=1", 3], "of one kind"),
    ],
)
def test_a_target_that_does_not_fit_is_refused(targets, message):
    with pytest.raises(InputError, match=message):
        explain(targets)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("region", ["row=11-13,column=22-25", "mask=m.png", "mask=m.tif"])
def test_a_crop_keeps_the_pixels_of_its_scene(region, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene, mask = np.zeros((2, 30, 40), "f4"), np.zeros((30, 40), "u1")
    scene[:, 10:17, 20:29], mask[11:14, 22:26] = X[0], 200
    np.save("scene.npy", scene)
    Image.fromarray(np.stack([0 * mask, mask, 0 * mask, 0 * mask + 255], -1)).save("m.png")
    with rasterio.open("m.tif", "w", "GTiff", 40, 30, 1, dtype="int16", nodata=-9) as file:
        file.write(np.where(mask, 1, -9), 1)
    e = Explainer(SEGMENTER, device="cpu")("scene.npy:at=13x24", f"class=1,{region}")
    np.testing.assert_allclose(e.outputs, Y[0, 1, 1:4, 2:6].mean(), atol=1e-6)
    assert e.to_xarray()["column"].values.tolist() == [*range(20, 29)]


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_the_predicted_mask_of_a_single_map(last):
    model = model_of(lambda x: x.op("Conv", normal(1, 2, 3, 3), pads=[1] * 4).op(last), [2, 7, 9])
    scores = run_one_at_a_time(model, {"x": X})[0].reshape(5, -1)
    expected = scores.mean(1, where=scores > (0.5 if last == "Sigmoid" else 0))
    e = Explainer(model, device="cpu")(X, "mask=predicted")
    np.testing.assert_allclose(e.outputs[:, 0], expected, rtol=1e-5)


def test_a_box_in_a_volume_is_drawn_at_its_slice(tmp_path):
    model = model_of(lambda x: x.op("Conv", normal(3, 2, 3, 3, 3), pads=[1] * 6), [2, 6, 7, 9])
    x = normal(1, 2, 6, 7, 9)
    scores = run_one_at_a_time(model, {"x": x})[0][0, 0]
    e = Explainer(model, device="cpu")(x, "class=2,slice=4,row=1-3,column=2-5")
    np.testing.assert_allclose(e.outputs, scores[2, 4, 1:4, 2:6].mean(), atol=1e-6)
    figure, values = e.plot(), e.values[0, ..., 0]
    np.testing.assert_array_equal(cells(panel(figure, "output, slice 4")), scores[:, 4].argmax(0))
    np.testing.assert_allclose(cells(panel(figure, "summed over")), values.sum((0, 1)), atol=1e-6)
    by_slice = heights(panel(figure, "sum by slice"))
    np.testing.assert_allclose(by_slice, values.sum((0, 2, 3)), atol=1e-6)
    e.report(tmp_path / "r.html")


def test_a_channel_is_painted_with_its_own_part_of_each_group():
    e = explain("class=1,row=1-3", groups="band:1:2")
    painted = cells(panel(e.plot(samples=[0]), "channel 1: sum"))
    np.testing.assert_allclose(painted[0], e.values[0, 1, ..., 0].sum(0), atol=1e-6)
