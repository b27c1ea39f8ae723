"""Receptive fields, segments and bounded probes change what a model costs, and not its values."""

import tracemalloc

import numpy as np
import pytest
from growth import Growth
from judge import assert_sums_match
from measures import relative_error
from small_models import model_of, normal

from onnxcshap import Explainer, Weights
from onnxcshap.methods import focus
from onnxcshap.structure import sampling


def on_receptive_fields(monkeypatch):
    for name, value in {"WORTH_COMPILING": 0, "_FEWEST_OUTPUTS": 0, "_LARGEST_SHARE": 99}.items():
        monkeypatch.setattr(focus, name, value)


def random_job(seed):
    growth = Growth(seed)
    model = growth.model(14)
    return model, *(growth.numbers(count, *growth.shape) for count in (2, 3))


def complex_conv(parts, fan_in, fan_out, seed, op_type="Conv", **attributes):
    shape = (fan_out, fan_in, 3, 3) if op_type == "Conv" else (fan_in, fan_out, 2, 2)
    a, b = normal(2, *shape, seed=seed) / np.float32(3 * fan_in**0.5)
    (aa, ab), (ba, bb) = ([part.op(op_type, w, **attributes) for w in (a, b)] for part in parts)
    return aa - bb, ab + ba


def mod_relu(parts):
    size = (parts[0] * parts[0] + parts[1] * parts[1] + 1e-6).op("Sqrt")
    return [part * ((size - 0.2).op("Relu") / size) for part in parts]


def magnitude_pool(parts):
    size = parts[0] * parts[0] + parts[1] * parts[1]
    _, winners = size.op("MaxPool", kernel_shape=[2, 2], strides=[2, 2], results=2)
    return [part.op("Reshape", np.array([-1])).op("Gather", winners) for part in parts]


def segmenter(height, width, depth=1, channels=4):
    """A complex U-Net of two levels, with a softmax over three classes at each pixel."""

    def body(x):
        parts = [x.op("Gather", np.array(k), axis=-1) for k in (0, 1)]
        top = mod_relu(complex_conv(parts, 1, channels, 0, pads=[1] * 4))
        for seed in range(depth):
            top = mod_relu(complex_conv(top, channels, channels, 10 + seed, pads=[1] * 4))
        low = mod_relu(complex_conv(magnitude_pool(top), channels, channels, 1, pads=[1] * 4))
        up = complex_conv(low, channels, channels, 2, "ConvTranspose", strides=[2, 2])
        both = [a.op("Concat", b, axis=1) for a, b in zip(top, up, strict=True)]
        real, imaginary = complex_conv(both, 2 * channels, 3, 3, pads=[1] * 4)
        return (real * real + imaginary * imaginary).op("Softmax", axis=1)

    shape = [1, height, width, 2]
    return model_of(body, shape), normal(1, *shape, seed=1), normal(2, *shape, seed=2)


@pytest.mark.parametrize("seed", range(24))
def test_a_receptive_field_has_the_values_of_the_whole(seed, monkeypatch):
    model, x, r = random_job(seed)
    explainer = Explainer(model, r, device="cpu", dtype="float64")
    targets = np.random.default_rng(seed).integers(explainer.output_count, size=1 + seed % 2)
    expected = explainer(x, targets.tolist())
    on_receptive_fields(monkeypatch)
    found = explainer(x, targets.tolist())
    assert (found.predictions == -1).all()
    np.testing.assert_array_equal(found.targets, expected.targets)
    np.testing.assert_allclose(found.outputs, expected.outputs, 1e-12, 1e-12)
    np.testing.assert_allclose(found.parts["x"], expected.parts["x"], 1e-8, 1e-10)


@pytest.mark.parametrize(
    "options",
    [{}, {"polar": True}, {"method": "integrated-gradients", "steps": 4}, {"method": "deeplift"}],
)
@pytest.mark.parametrize("corner", [(0, 0), (21, 30), (44, 52)])
def test_a_region_of_a_segmenter(options, corner, monkeypatch):
    model, x, r = segmenter(48, 56)
    region = np.zeros((1, 3, 48, 56))
    region[0, 1, corner[0] :, corner[1] :][:4, :4] = 1
    explainer = Explainer(model, r, device="cpu", dtype="float64", **options)
    expected = explainer(x, Weights(region))
    monkeypatch.setattr(focus, "WORTH_COMPILING", 0)
    found = explainer(x, Weights(region))
    assert found.predictions[0] == -1 < expected.predictions[0]
    assert relative_error(found.values, expected.values) < 1e-9
    np.testing.assert_array_equal(found.data, expected.data)
    if options.get("polar"):
        assert relative_error(found.phase, expected.phase) < 1e-9


def test_refined_values_and_their_errors_are_zero_outside_the_field(monkeypatch):
    monkeypatch.setattr(focus, "WORTH_COMPILING", 0)
    model, x, r = segmenter(48, 56)
    e = Explainer(model, r, device="cpu", refine=32)(x, [5])
    assert_sums_match(model, {"x": x}, {"x": r}, e)
    for array in (e.values, e.standard_errors):
        assert array[0, 0, :4, :10].any() and not array[0, 0, 16:].any()


def test_a_model_that_mixes_all_positions_is_explained_whole(monkeypatch):
    monkeypatch.setattr(focus, "WORTH_COMPILING", 0)
    model = model_of(lambda x: x.op("MatMul", normal(90, 90)).op("Tanh").op("Softmax"), [90])
    assert Explainer(model, device="cpu")(normal(1, 90), [3]).predictions[0] >= 0


@pytest.mark.parametrize("seed", range(30, 46))
def test_segments_give_the_same_values(seed):
    model, x, r = random_job(seed)
    whole, redone = (
        Explainer(model, r, device="cpu", dtype="float64", memory_limit=limit)
        for limit in (None, 2000)
    )
    np.testing.assert_allclose(redone(x, [0]).parts["x"], whole(x, [0]).parts["x"], 1e-9, 1e-12)


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_pair_that_outgrows_the_limit_is_explained_inside_it():
    model, x, r = segmenter(128, 128, depth=24)
    limit = 28 * 2**20
    whole, redone = (Explainer(model, r, device="cpu", memory_limit=n) for n in (None, limit))
    (expected, before), (found, after) = (peak_bytes(lambda e=e: e(x)) for e in (whole, redone))
    assert after < limit < 0.6 * before
    assert relative_error(found.values, expected.values) < 1e-5


def test_probes_around_a_few_elements_find_the_same_structure(monkeypatch):
    model, x, r = segmenter(64, 80)
    values = []
    for cheap in (0, 2**40):
        monkeypatch.setattr(sampling, "_CHEAP", cheap)
        values.append(Explainer(model, r, device="cpu")(x, [77]).values)
    np.testing.assert_array_equal(*values)
    assert values[0].shape == (1, 1, 64, 80, 1)


def test_compiling_takes_less_memory_than_one_activation():
    side, channels = 1024, 32
    model = segmenter(side, side, channels=channels)[0]
    assert peak_bytes(lambda: Explainer(model, device="cpu"))[1] < 4 * side**2 * channels


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x.op("AveragePool", kernel_shape=[7, 7], pads=[3] * 4),
        lambda x: x.op("LRN", size=5),
        lambda x: x.op("InstanceNormalization", np.ones(32, "f"), np.zeros(32, "f")),
    ],
    ids=["boxcar", "lrn", "instance norm"],
)
def test_sums_over_a_large_image_compile_in_less_than_one_activation(layer):
    model = model_of(lambda x: layer(x.op("Conv", normal(32, 2, 3, 3))), (2, 1024, 1024))
    assert peak_bytes(lambda: Explainer(model, device="cpu"))[1] < 4 * 1024**2 * 32
