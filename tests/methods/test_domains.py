"""Domains, units and regions, against closed forms and NumPy's transforms."""

import json

import numpy as np
import pytest
from graphs import Graph
from judge import run_one_at_a_time
from method_cases import complex_layer, complex_normal, modulus
from shapley import distance, shapley_values
from small_models import model_of, normal

from onnxcshap import Explainer, Explanation, PhaseScrambled
from onnxcshap.errors import InputError
from onnxcshap.legend import Axis
from onnxcshap.quantities import read_span


def explain(model, x, r=None, targets=0, **options):
    return Explainer(model, r, device="cpu", dtype="float64", **options)(x, targets)


def linear(weights):
    """Re Σ conj(w)·x, with the parts in a last axis if the weights are complex."""
    flat = np.stack([weights.real, weights.imag], -1) if np.iscomplexobj(weights) else weights
    return model_of(
        lambda x: x.op("Flatten").op("MatMul", flat.reshape(-1, 1).tolist()), flat.shape
    )


def network(length):
    """|dense(CReLU(dense(z)))|, of two inputs."""
    graph = Graph()
    parts = complex_layer(
        "MatMul", *(graph.input(n, [length]) for n in ("re", "im")), complex_normal(0, length, 5)
    )
    parts = complex_layer("MatMul", *(part.op("Relu") for part in parts), complex_normal(1, 5, 3))
    return graph.model(modulus(*parts), [3])


def run(model, z):
    parts = {"re": z.real.astype(np.float32), "im": z.imag.astype(np.float32)}
    return run_one_at_a_time(model, parts)[0][:, 0]


def centred(transform):
    return lambda z: np.fft.fftshift(
        transform(np.fft.ifftshift(z, (-2, -1)), norm="ortho"), (-2, -1)
    )


@pytest.mark.parametrize(
    ("domain", "shape", "transform"),
    [
        ("fft", (2, 31), lambda z: np.fft.fft(z, norm="ortho")),
        ("kspace", (2, 7, 6), centred(np.fft.fft2)),
        ("kspace:corner", (7, 6), lambda z: np.fft.fft2(z, norm="ortho")),
        ("image:centred", (8, 7, 6), centred(np.fft.ifft2)),
        ("image", (7, 6), lambda z: np.fft.ifft2(z, norm="ortho")),
    ],
)
def test_a_linear_model_gives_each_coefficient_its_term(domain, shape, transform):
    weights, x, r = (complex_normal(seed, *shape) for seed in range(3))
    e = explain(linear(weights), x, r, domain=domain, layout="axis:-1")
    np.testing.assert_allclose(e.data[0], transform(x), atol=1e-12)
    terms = (transform(weights).conj() * transform(x - r)).real
    np.testing.assert_allclose(e.values[0, ..., 0], terms, atol=1e-9)


@pytest.mark.parametrize("length", [30, 31])
def test_a_real_signal_has_one_side(length):
    weights, x = normal(2, length).astype(float)
    terms = (np.fft.fft(weights).conj() * np.fft.fft(x)).real / length
    folded = np.bincount(np.minimum(np.arange(length), length - np.arange(length)), terms)
    e = explain(linear(weights), x, domain="fft", sample_rate=100)
    np.testing.assert_allclose(e.values.ravel(), folded, atol=1e-9)
    np.testing.assert_allclose(e.to_xarray()["frequency"], np.fft.rfftfreq(length, 0.01))


@pytest.mark.parametrize("shift", [np.fft.fftshift, np.asarray])
def test_kspace_shows_where_its_origin_is(shift):
    image = 1 + complex_normal(0, 12, 10) / 10
    k = np.fft.fft2(image if shift is np.asarray else np.fft.ifftshift(image), norm="ortho")
    e = explain(linear(complex_normal(1, 12, 10)), shift(k), domain="image", layout="axis:-1")
    np.testing.assert_allclose(e.data[0], image, atol=1e-12)


@pytest.mark.parametrize(("shape", "plane"), [((20, 16, 5), (0, 1)), ((5, 20, 16), (1, 2))])
def test_coils_may_come_first_or_last(shape, plane):
    k = complex_normal(0, *shape)
    e = explain(linear(complex_normal(1, *shape)), k, domain="image:corner", layout="axis:-1")
    np.testing.assert_allclose(e.data[0], np.fft.ifft2(k, axes=plane, norm="ortho"), atol=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_any_stft_that_is_taken_inverts(seed):
    rng = np.random.default_rng(seed)
    length, model = int(rng.integers(2, 30)), network(37)
    window = ["", ",hamming", ",rect"][seed % 3]
    domain = f"stft:{length},{rng.integers(1, length + 1)}{window}"
    x, r = complex_normal(seed, 2, 37), complex_normal(99, 3, 37)
    e = explain(model, x, r, domain=domain)
    np.testing.assert_allclose(
        e.values.sum((1, 2, 3)), run(model, x)[:, 0] - run(model, r)[:, 0].mean(), 1e-4
    )
    weights, x = normal(2, 2, 37, seed=seed).astype(float)
    np.testing.assert_allclose(
        explain(linear(weights), x, domain=domain).values.sum(), np.vdot(weights, x)
    )


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ("stft:8,9", "does not invert"),
        ("stft:8,8,hann", "does not invert"),
        ("stft:64,8", "takes 64 samples, and the input has 37"),
        ("stft:8,0", "the domain must be"),
        ("wavelet", "the domain must be"),
        ("image", "has two axes"),
    ],
)
def test_a_domain_that_does_not_fit_is_refused(domain, message):
    with pytest.raises(InputError, match=message):
        explain(network(37), complex_normal(0, 37), domain=domain)


def test_refining_groups_polar_and_scrambling_act_on_the_coefficients():
    model, x = network(8), complex_normal(0, 1, 8)
    bins = np.fft.fft(x)
    truth = shapley_values(lambda present: run(model, np.fft.ifft(bins * present))[0, 0], 8)
    assert distance(explain(model, x, domain="fft", refine=256).values, truth) < 1e-5
    e = explain(model, x, domain="fft", sample_rate=8000, groups="band:2kHz")
    assert e.groups.tolist() == [2, 2, 3, 3, 0, 0, 1, 1]
    # A turn of each bin's phase keeps the spectrum's magnitudes, and not the signal's.
    e = explain(model, x, PhaseScrambled(2), domain="fft", polar=True)
    assert abs(e.magnitude).max() < 1e-9 < abs(e.phase).max()


def test_the_energy_of_a_waveform_in_a_band():
    time = np.arange(400) / 1000
    x = np.sin(2 * np.pi * 100 * time) + 2 * np.sin(2 * np.pi * 300 * time)
    model, targets = model_of(lambda x: x * 3.0, [400]), "0.1-0.199s,50-150Hz"
    e = explain(
        model, x, x / 2, [f"energy:{targets}", f"gain:{targets}"], sample_rate=1000, domain="fft"
    )
    np.testing.assert_allclose(e.outputs[0], 10 * np.log10([9 * 50, 9]))
    np.testing.assert_allclose(e.values[0, 40], [20 * np.log10(2), 0], atol=1e-6)


def test_positions_and_means_name_the_outputs():
    model, x = model_of(lambda x: x * x, [3, 5, 7]), normal(1, 3, 5, 7)
    for position in ("at:1,2,3", "at:0,1,2,3", "channel=1,row=2,column=3"):
        assert explain(model, x, targets=position).targets.item() == 35 + 14 + 3
    e = explain(model, x, targets="channel=0-2,row=1-2,column=6")
    np.testing.assert_allclose(e.outputs.item(), (x[0, :, 1:3, 6] ** 2).mean(), 1e-6)
    assert np.argwhere(e.regions[0, ..., 0]).tolist() == [[1, 6], [2, 6]]
    for text, message in (
        ("at:3,0,0", "does not fit"),
        ("row=5", "outside"),
        ("1s", "no known time"),
    ):
        with pytest.raises(InputError, match=message):
            explain(model, x, targets=text)


@pytest.fixture
def capture(tmp_path):
    z = complex_normal(0, 256).astype(np.complex64)
    z.tofile(tmp_path / "c.sigmf-data")
    burst = {"core:sample_start": 64, "core:sample_count": 64, "core:label": "burst"}
    burst |= {"core:freq_lower_edge": 868.1e6, "core:freq_upper_edge": 868.3e6}
    described = {
        "global": {"core:datatype": "cf32_le", "core:sample_rate": 1e6, "core:version": "1.2.0"},
        "captures": [{"core:sample_start": 0, "core:frequency": 868e6}],
        "annotations": [burst],
    }
    (tmp_path / "c.sigmf-meta").write_text(json.dumps(described))
    return f"{tmp_path}/c.sigmf-meta", z


def test_a_capture_keeps_its_times_and_frequencies_in_a_file(capture, tmp_path):
    explain(network(64), f"{capture[0]}:hop=32,only=2-4", domain="fft").save(tmp_path / "e.npz")
    e = Explanation.load(tmp_path / "e.npz")
    found = e.to_xarray()
    assert found["values"].dims == ("sample", "frequency", "target")
    np.testing.assert_allclose(found["time"], [64e-6, 96e-6, 128e-6])
    np.testing.assert_allclose(found["frequency"], 868e6 + np.fft.fftfreq(64, 1e-6))
    np.testing.assert_allclose(
        e.model_outputs[:1], run(network(64), capture[1][None, 64:128]), 1e-5
    )
    assert e.legend.annotations[0].spans == {
        "time": (64e-6, 127e-6),
        "frequency": (868.1e6, 868.3e6),
    }


def test_annotations_choose_samples_groups_and_targets(capture):
    path, z = capture
    np.testing.assert_array_equal(
        explain(network(64), f"{path}:annotation=burst").data[0], z[64:128]
    )
    e = explain(network(256), path, groups="annotations")
    assert np.flatnonzero(e.groups).tolist() == list(range(64, 128))
    band = (np.fft.fftfreq(64) >= 0.1) & (np.fft.fftfreq(64) <= 0.3)
    energy = 10 * np.log10((abs(np.fft.fft(z[64:128], norm="ortho")[band]) ** 2).sum())
    for target in ("energy:annotation=burst", "energy:64-127us,100-300kHz"):
        e = explain(model_of(lambda x: x * 1.0, [256, 2]), path, targets=target, layout="axis:-1")
        np.testing.assert_allclose(e.outputs.item(), energy, 1e-6)


def test_spans_are_read_and_written_as_people_do():
    assert read_span("200ms-1.5s") == (0.2, 1.5, "s") and read_span("-5--2kHz") == (
        -5e3,
        -2e3,
        "Hz",
    )
    assert read_span("1s-2Hz") is None and read_span("1e999s") is None
    assert Axis(9, "frequency", 868e6, 15625, "Hz").text(868.125e6) == "868.125 MHz"
    assert Axis(9, "time", 0, 0.016, "s").text(2.4000000001, 2.592) == "2.4–2.592 s"
