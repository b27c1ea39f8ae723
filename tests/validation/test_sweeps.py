"""The sweeps, on models whose answer to each distortion has a closed form."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from graphs import Graph

from onnxcshap import validate
from onnxcshap.validation import sweeps

onnxruntime = pytest.importorskip("onnxruntime")

RADIO = Path(__file__).parents[2] / "models" / "radio"


def swept(*arguments, **options):
    report = validate(*arguments, **options)
    assert report.status != "not run", str(report)
    return {finding.check: finding for finding in report.findings}


def complex_noise(*shape):
    return (np.random.default_rng(0).standard_normal((*shape, 2)) @ [1, 1j]).astype(np.complex64)


def identity(*shape):
    graph = Graph()
    return graph.model(graph.input("x", shape).op("Identity"), shape)


def tone(length, cycles):
    return np.exp(2j * np.pi * cycles * np.arange(length))


def test_an_identity_follows_every_distortion_by_its_closed_form():
    x = tone(128, 4 / 128)[None]
    found = swept(identity(128, 2), x, layout="axis:-1", output_layout="axis:-1", sample_rate=1e3)
    closed_forms = {
        "phase": lambda turn: abs(np.exp(1j * turn) - 1),
        "frequency": lambda hertz: np.linalg.norm(tone(128, hertz / 1e3) - 1) / 128**0.5,
        "gain": lambda decibels: abs(10 ** (decibels / 20) - 1),
        "time shift": lambda seconds: abs(np.exp(2j * np.pi * 4 / 128 * 1e3 * seconds) - 1),
    }
    for name, closed_form in closed_forms.items():
        figures = found[name].figures
        assert len(figures["steps"]) >= 5 and found[name].evidence.endswith("the output with it")
        assert figures["changes"] == pytest.approx([*map(closed_form, figures["steps"])], abs=1e-5)
        assert max(figures["changes_beyond"]) < 1e-6 and "decisions_changed" not in figures
    assert [found[name].figures["unit"] for name in closed_forms] == ["rad", "Hz", "dB", "s"]


def test_a_power_meter_answers_only_to_gain():
    graph = Graph()
    power = graph.input("x", [64, 2]).op("ReduceSumSquare", [1, 2], keepdims=0)
    found = swept(graph.model(power, []), complex_noise(3, 64), layout="axis:-1")
    for name in ("phase", "frequency", "time shift"):
        assert found[name].evidence.endswith("leaves the output as it is")
    assert (found["frequency"].figures["unit"], found["time shift"].figures["unit"]) == (
        "cycles/sample",
        "samples",
    )
    gain = found["gain"].figures
    assert gain["changes"] == pytest.approx(abs(10 ** (np.array(gain["steps"]) / 10) - 1), 1e-5)


def test_the_share_of_decisions_and_the_smallest_step_that_changes_one():
    """The class is the sign of the real part, so a sample changes it when it is turned past 90°."""
    graph = Graph()
    scores = graph.input("x", [2]).op("MatMul", [[1.0, -1.0], [0.0, 0.0]])
    x = np.exp(1j * np.radians([10, 40, 70, 80]))
    x = np.stack([x.real, x.imag], -1)
    phase = swept(graph.model(scores, [2]), x, layout="axis:-1", output_layout="real")["phase"]
    assert phase.figures["labels"] == ["5°", "15°", "30°", "57°", "90°", "180°"]
    assert phase.figures["decisions_changed"] == [0, 0.25, 0.5, 0.75, 1, 1]
    assert phase.figures["smallest_step_to_change_one"] == pytest.approx(np.radians(15))
    assert phase.evidence.endswith("the top class first changes at 15°")


def test_a_detector_decides_by_the_side_of_a_half():
    graph = Graph()
    level = graph.input("x", [16]).op("Abs").op("ReduceMean", [1])
    x = np.outer([0.6, 0.8, 1.05, 4], np.ones(16))
    gain = swept(graph.model((level - 1.0).op("Sigmoid"), [1]), x)["gain"].figures
    shares = dict(zip(gain["steps"], gain["decisions_changed"], strict=True))
    assert shares == {-1: 0.25, 1: 0, -3: 0.25, 3: 0.25, -6: 0.25, 6: 0.5, -20: 0.5, 20: 0.5}


def test_what_has_no_meaning_says_so_or_is_left_out():
    image = swept(identity(12, 12, 2), complex_noise(1, 12, 12), layout="axis:-1")
    assert {"phase", "gain"} <= image.keys() and not {"frequency", "time shift"} & image.keys()
    sound = swept(
        identity(64),
        np.random.default_rng(0).standard_normal((1, 64)),
        layout="real",
        sample_rate=8000,
    )
    assert "no phase" in sound["phase"].evidence and "no carrier" in sound["frequency"].evidence
    assert sound["time shift"].figures["steps"][0] == 1 / 8000


def test_a_spectrogram_is_distorted_as_its_recording_would_be(tmp_path):
    """With a hop of a quarter frame, an offset of one bin also turns each frame by a quarter."""
    graph = Graph()
    weights = np.random.default_rng(0).standard_normal((9 * 64 * 2, 5))
    model = graph.model(graph.input("x", [9, 64, 2]).op("Flatten").op("MatMul", weights), [5])
    x = complex_noise(64 + 8 * 16)
    x.tofile(path := tmp_path / "x.cf32")
    options = "stft=64,hop=16,pad=none,window=rect,rate=6400"
    figures = swept(model, f"{path}:{options}", layout="axis:-1")["frequency"].figures

    def output(signal):
        spectra = np.fft.fft(np.lib.stride_tricks.sliding_window_view(signal, 64)[::16])
        return np.stack([spectra.real, spectra.imag], -1).ravel() @ weights

    assert figures["steps"] == pytest.approx([-100, 100, 200, 400, 1600])
    for hertz, change in zip(figures["steps"], figures["changes"], strict=True):
        moved = output(x * tone(len(x), hertz / 6400)) - output(x)
        assert change == pytest.approx(np.linalg.norm(moved) / np.linalg.norm(output(x)), 1e-4)


def test_a_slow_model_gets_one_step_and_still_its_radian_on_every_sample(monkeypatch):
    monkeypatch.setattr(sweeps, "pass_seconds", lambda *_: 100.0)
    x = np.outer([1, 1, 3 * np.exp(-1.5j)], np.ones(32))  # the last has far to go
    graph = Graph()
    model = graph.model(graph.input("x", [32, 2]).op("Relu"), [32, 2])
    found = swept(model, x, layout="axis:-1", output_layout="real")
    for name in ("phase", "frequency", "gain", "time shift"):
        assert (len(found[name].figures["steps"]), found[name].figures["samples"]) == (1, 1)
        assert found[name].evidence.endswith("(on 1 of 3 samples)")
    assert found["phase"].figures["change"] == pytest.approx(3 * (np.cos(0.5) - np.cos(1.5)))


def test_the_radio_example_in_text_json_and_junit():
    report = validate(RADIO / "model.onnx", RADIO / "capture.sigmf-meta")
    assert report.passed
    figures = {f["check"]: f["figures"] for f in json.loads(report.as_json())["findings"]}
    frames = np.fromfile(RADIO / "capture.sigmf-data", "<c8").reshape(-1, 512)
    session = onnxruntime.InferenceSession(RADIO / "model.onnx")

    def classes(hertz):
        x = frames * tone(512, hertz / 1e6)
        return session.run(None, {"x": np.stack([x.real, x.imag], 1, dtype="f")})[0].argmax(1)

    sweep = figures["frequency"]
    assert sweep["samples"] == 32
    assert sweep["decisions_changed"] == [(classes(f) != classes(0)).mean() for f in sweep["steps"]]
    case = ElementTree.fromstring(report.as_junit()).find(".//testcase[@name='frequency']")
    for text in (str(report), case.find("system-out").text):
        assert "the top class first changes at +30 kHz" in text and "+100 kHz\n" in text


def test_a_flattened_map_has_no_top_class():
    graph = Graph()
    model = graph.model(graph.input("x", [1, 40, 40]).op("Relu").op("Flatten"), [1600])
    assert "decisions_changed" not in swept(model, layout="real")["gain"].figures


def test_a_detector_with_several_scores_in_its_time_decides_each():
    graph, x = Graph(), np.repeat(np.float32([[0.1, 0.3, 0.6, 2]]), 16, 1)
    levels = graph.input("x", [64]).op("Reshape", [-1, 4, 16]).op("MatMul", np.ones((16, 1)) / 16)
    model = graph.model((levels - 0.5).op("Sigmoid").op("Flatten"), [4])
    sweep = swept(model, x, layout="real", sample_rate=1e3)["gain"].figures
    changed = [((x * 10 ** (step / 20) > 0.5) != (x > 0.5)).mean() for step in sweep["steps"]]
    assert sweep["decisions_changed"] == changed and any(changed)
