"""Arrays that live on the GPU, TF32 and running out of memory, through the API."""

import math
from pathlib import Path

import numpy as np
import pytest
from device_arrays import DeviceArray
from measures import relative_error
from method_cases import cheap_options, complex_cnn
from small_models import model_of, normal
from streams import detector, enhancer

from onnxcshap import Explainer, Explanation, PerSample
from onnxcshap.errors import InputError

DIGITS = Path(__file__).parents[2] / "models" / "digits"
PIXELS = 28 * 28


@pytest.fixture(scope="module")
def digits():
    references, samples = (np.load(DIGITS / f"{n}.npz")["x"][:2] for n in ("background", "inputs"))
    return DIGITS / "model.onnx", references, samples


def test_samples_and_values_stay_on_the_device(cuda, digits, tmp_path):
    model, references, samples = digits
    expected = Explainer(model, references, device="cpu")(samples, PerSample([3, 8]))
    explainer = Explainer(model, cuda.xp.asarray(references), device="cuda")
    as_complex = samples[..., 0] + 1j * samples[..., 1]
    explainer(samples, PerSample([3, 8]))  # the first call is compared with the CPU
    for given in (samples, as_complex.astype(np.complex64)):
        DeviceArray.fetched.clear()
        found = explainer(cuda.xp.asarray(given), PerSample(cuda.xp.asarray(np.array([3, 8]))))
        assert max(DeviceArray.fetched, default=0) < PIXELS
        for array in (found.values, found.parts["x"], found.data, found.residual):
            assert array.__dlpack_device__() == (2, 0)
        assert relative_error(found.to_numpy().values, expected.values) <= 1e-4
    found.save(tmp_path / "e.npz")
    np.testing.assert_array_equal(Explanation.load(tmp_path / "e.npz").values, found.values.get())
    assert found.plot().axes


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gradient"},
        {"method": "lrp-epsilon"},
        {"method": "integrated-gradients"},
        {"method": "occlusion"},
        {"method": "gradient", "reduce": "abs"},
        {"polar": True},
        {"groups": "channel"},
        {"layer": ["a", "b"]},
        {"memory_limit": 1},
    ],
    ids=str,
)
def test_any_method_takes_and_gives_device_arrays(cuda, options):
    model, references, samples = complex_cnn()
    options = cheap_options(options.get("method", "deepcshap")) | options
    explainer = Explainer(model, references, device="cuda", dtype="float64", **options)
    found, expected = explainer(cuda.xp.asarray(samples), [0, 2]), explainer(samples, [0, 2])
    assert isinstance(expected.values, np.ndarray) and not isinstance(found.values, np.ndarray)
    assert relative_error(found.to_numpy().parts, expected.parts) <= 1e-12


def test_a_sample_on_the_device_is_redone_or_refused_like_any_other(cuda, monkeypatch):
    model, references, samples = complex_cnn()
    explainer = Explainer(model, references, device="cuda")
    exact = Explainer(model, references, device="cpu", dtype="float64")(samples, 0).values
    with monkeypatch.context() as patch:
        verdicts = [np.arange(len(samples)) == 1, np.array([False]), np.array([False])]
        patch.setattr("onnxcshap.engine.accuracy.misses", lambda *args: verdicts.pop(0))
        found = explainer(cuda.xp.asarray(samples), 0).values.get()
    assert not verdicts and relative_error(found, exact) <= 1e-5
    samples = samples.copy()
    samples[1, 0, 2, 3] = np.nan
    with pytest.raises(InputError, match=r"NaN at index \(1, 0, 2, 3\)"):
        explainer(cuda.xp.asarray(samples))


def test_the_cpu_fetches_an_array_from_a_gpu(cuda):
    model, references, samples = complex_cnn()
    explainer = Explainer(model, references, device="cpu")
    found = explainer(cuda.xp.asarray(samples)).values
    np.testing.assert_array_equal(found, explainer(samples).values)


def test_tf32_is_only_on_request_and_reports_its_residual(cuda, digits):
    model, references, samples = digits
    strict, rounded = (Explainer(model, references, device="cuda", tf32=on) for on in (False, True))
    assert "tf32" not in strict.settings and rounded.settings["tf32"]
    exact, found = strict(samples[:1]), rounded(samples[:1])
    scale = abs(exact.outputs).max()
    assert abs(exact.residual).max() <= 1e-5 * scale < abs(found.residual).max() <= 1e-2 * scale
    sums = found.values.sum(dtype=float) - (found.outputs - found.base_values)
    np.testing.assert_allclose(found.residual, sums, atol=1e-6 * scale)
    assert relative_error(found.values, exact.values) <= 0.05


def test_the_default_memory_limit_follows_what_is_free(host):
    assert host.memory_limit() == 2**32
    host.xp.pool.limit = 3000
    assert host.memory_limit() == 1024


def dense_on(*shape):
    size = math.prod(shape)
    return model_of(
        lambda x: x.op("Flatten").op("MatMul", normal(size, 3) / 8).op("Tanh"), list(shape)
    )


# A model, the shape of a sample, a target, and the options.
SIGNALS = {
    "stream": (detector(), (9, 80), 8, {"stream": True}),
    "history": (detector(), (9, 80), 8, {"stream": True, "history": 4}),
    "measure": (enhancer(), (6, 33, 2), "energy", {"stream": True}),
    "stream-stft": (detector(), (9, 80), 8, {"stream": True, "domain": "stft:40,20"}),
    "fft": (dense_on(96), (96,), 1, {"domain": "fft"}),
    "image": (dense_on(8, 6, 2), (8, 6, 2), 1, {"domain": "image", "layout": "axis:-1"}),
    "kspace": (dense_on(8, 6, 2), (8, 6, 2), 1, {"domain": "kspace", "layout": "axis:-1"}),
    "chains": (dense_on(96), (96,), 1, {"refine": 64}),
    "coalitions": (dense_on(5), (5,), 1, {"refine": 64}),
    "check": (dense_on(96), (96,), 1, {"check": True}),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_streams_domains_and_refining_leave_the_samples_on_the_device(cuda, monkeypatch, name):
    model, shape, target, options = SIGNALS[name]
    references, samples = normal(2, *shape, seed=1) / 4, normal(1, *shape, seed=2)
    expected = Explainer(model, references, device="cpu", **options)(samples, target)
    explainer, given = (
        Explainer(model, references, device="cuda", **options),
        cuda.xp.asarray(samples),
    )
    first = explainer(given, target).to_numpy()  # which is compared with the CPU
    fetched, get = [], DeviceArray.get
    monkeypatch.setattr(DeviceArray, "get", lambda self: fetched.append(get(self)) or fetched[-1])
    found = explainer(given, target)
    monkeypatch.setattr(DeviceArray, "get", get)
    assert found.values.__dlpack_device__() == (2, 0)
    assert relative_error(first.parts, expected.parts) <= 1e-4
    assert np.array_equal(found.to_numpy().values, first.values)
    # Neither the samples nor their coefficients are among what the host has read.
    data = np.concatenate([samples, expected.data.real], axis=None, dtype=np.float32)
    read = np.concatenate([[0], *[each.real for each in fetched]], axis=None, dtype=np.float32)
    assert not np.isin(data[data != 0], read).any()
