"""Pictures of recordings: streams in seconds and hertz, and the timeline of a capture."""

import json
from dataclasses import replace

import numpy as np
import pytest
from figures import bar_lengths, boxes, cells, heights, panel, panels, steps, texts, titles
from graphs import Graph
from scipy.io import wavfile
from streams import detector, enhancer

from onnxcshap import Explainer

RATE, CENTRE, FRAME = 8000, 433e6, 64
TONES = {"low": -2000, "high": 1000}  # hertz from the centre
BURSTS = {"low": range(4, 10), "high": range(14, 18)}  # frames


def strongest_place(axes):
    """The x and y of the cell of the greatest value."""
    values, (left, right, bottom, top) = cells(axes), axes.images[-1].get_extent()
    row, column = np.unravel_index(np.nanargmax(values), values.shape)
    return (
        left + (column + 0.5) / values.shape[1] * (right - left),
        bottom + (row + 0.5) / values.shape[0] * (top - bottom),
    )


def spans(axes):
    return [
        (round(path.vertices[:, 0].min() * RATE), round(path.vertices[:, 0].max() * RATE))
        for path in axes.collections[0].get_paths()
    ]


@pytest.fixture(scope="module")
def beep(tmp_path_factory):
    """Two seconds of faint noise, with 1 kHz from 1.2 to 1.25 s."""
    time, path = np.arange(2 * RATE) / RATE, tmp_path_factory.mktemp("sound") / "beep.wav"
    tone = np.sin(2 * np.pi * 1000 * time) * ((time >= 1.2) & (time < 1.25))
    wavfile.write(path, RATE, (tone + np.random.default_rng(0).normal(0, 1e-3, len(time))) / 2)
    return path


def test_an_enhancer_shows_its_output_with_the_targets_box_on_the_inputs_time(beep):
    explainer = Explainer(enhancer(), stream=True, history="0.1s")
    e = explainer(f"{beep}:stft=64,hop=32,window=hann", "energy:1.2-1.24s,0.5-2kHz")
    figure = e.plot()
    tracks = [panel(figure, words) for words in ("input", "output", "contributions to energy")]
    assert len({axes.get_xlim() for axes in tracks}) == 1
    assert [axes.get_ylabel() for axes in tracks] == ["frequency (kHz)"] * 3
    assert figure.axes[-1].get_xlabel() == "time (s)"
    assert tracks[0].images[0].get_clim() == tracks[1].images[0].get_clim()
    loudest = 20 * np.log10(abs(e.model_outputs).max())
    assert cells(tracks[1]).max() == pytest.approx(loudest)
    np.testing.assert_allclose(boxes(tracks[1]), [(1.198, 1.242, 437.5, 2062.5)])
    time, frequency = strongest_place(tracks[2])
    assert 1.2 <= time <= 1.24 and frequency == 1000
    assert "prediction" not in texts(figure) + " ".join(titles(figure))


def test_a_detector_is_zoomed_to_the_moment_with_contributions_by_span(beep):
    e = Explainer(detector(), stream=True)(f"{beep}:hop=80", "1.255s")
    figure = e.plot()
    assert panel(figure, "the whole input").get_xlim() == pytest.approx((0, 2), abs=1e-3)
    output, sums = figure.axes[-2:]
    assert 1.1 < sums.get_xlim()[0] < 1.2 and 1.255 < sums.get_xlim()[1] < 1.4
    times, scores = output.lines[0].get_data()
    np.testing.assert_array_equal(scores, e.model_outputs[0, np.floor(times * 100).astype(int)])
    assert np.mean(boxes(output)[0][:2]) == pytest.approx(1.255, abs=1e-3)
    assert heights(sums).sum() == pytest.approx((e.outputs - e.base_values).item(), rel=0.01)
    assert panel(e.plot(zoom=False), "contributions").get_xlim()[1] > 1.99


def test_groups_are_painted_over_their_span_and_band_and_named_by_them(beep):
    explainer = Explainer(
        detector(), stream=True, domain="stft:80,40", groups="band:1.5kHz,span:100ms"
    )
    e = explainer(f"{beep}:hop=80", "1.255s")
    figure = e.plot()
    assert cells(panel(figure, "contributions to")).max() == e.group_values.max()
    bars = panel(figure, "sum by group")
    assert bar_lengths(bars)[0] == e.group_values.max()
    assert bars.get_yticklabels()[0].get_text().endswith("1.2–1.295 s, 0–1.4 kHz")


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    """24 frames of IQ, with two annotated bursts of a tone."""
    samples = np.random.default_rng(0).normal(0, 0.01, (24 * FRAME, 2)) @ [1, 1j]
    annotations = []
    for label, frames in BURSTS.items():
        at = np.arange(frames.start * FRAME, frames.stop * FRAME)
        samples[at] += np.exp(2j * np.pi * TONES[label] * at / RATE)
        box = {"sample_start": int(at[0]), "sample_count": len(at), "label": label}
        box |= {
            f"freq_{e}_edge": CENTRE + TONES[label] + 300 * s
            for e, s in (("lower", -1), ("upper", 1))
        }
        annotations.append({f"core:{key}": value for key, value in box.items()})
    meta = {
        "global": {"core:datatype": "cf32_le", "core:sample_rate": RATE, "core:version": "1.0.0"},
        "captures": [{"core:sample_start": 0, "core:frequency": CENTRE}],
        "annotations": annotations,
    }
    path = tmp_path_factory.mktemp("radio") / "capture.sigmf-meta"
    path.write_text(json.dumps(meta))
    samples.astype(np.complex64).tofile(path.with_suffix(".sigmf-data"))
    return path


def tone_classifier(**options):
    """Scores silence at a half, and each tone by its power."""
    graph = Graph()
    waves = np.exp(-2j * np.pi * np.outer(np.arange(FRAME), [*TONES.values()]) / RATE) / FRAME
    weights = np.block([[waves.real, waves.imag], [-waves.imag, waves.real]])
    parts = graph.input("x", [2, FRAME]).op("Flatten").op("MatMul", weights)
    scores = (parts * parts).op("MatMul", np.tile(np.eye(2, 3, 1), (2, 1))) + [0.5, 0, 0]
    return Explainer(
        graph.model(scores, [3]), layout="axis:-2", class_names=["none", *TONES], **options
    )


@pytest.fixture(scope="module")
def classifier():
    return tone_classifier()


def test_a_capture_is_a_timeline_of_annotations_decisions_and_contributions(classifier, capture):
    e = classifier(capture)
    figure = e.plot()
    assert figure.axes[-1].get_xlim() == pytest.approx((0, 24 * FRAME / RATE), abs=1e-4)
    annotations, decisions = panel(figure, "annotations"), panel(figure, "prediction")
    assert [text.get_text() for text in annotations.texts] == ["low", "high"]
    assert [text.get_text() for text in decisions.texts] == ["none", "low", "none", "high", "none"]
    bursts = [(frames.start * FRAME, frames.stop * FRAME) for frames in BURSTS.values()]
    for drawn in (spans(annotations), spans(decisions)[1::2]):
        np.testing.assert_allclose(drawn, bursts, atol=1)
    np.testing.assert_allclose(
        [each.values for each in steps(panel(figure, "output"))], e.model_outputs.T
    )
    by_frame = heights(figure.axes[-1]).reshape(24, -1).sum(1)
    np.testing.assert_allclose(by_frame, (e.outputs - e.base_values)[:, 0], atol=1e-5)
    assert strongest_place(panel(figure, "input"))[1] - CENTRE in TONES.values()


def test_gaps_stay_empty_and_overlapping_frames_add_up(classifier, capture):
    e = classifier(f"{capture}:take=7")
    figure = e.plot()
    first = round(e.starts.min() * RATE / FRAME)
    is_taken = ~np.isnan(steps(panel(figure, "output"))[0].values)
    assert (first + np.flatnonzero(is_taken)).tolist() == sorted(e.starts * RATE / FRAME)
    assert "gaps" in texts(figure)

    dense = classifier(f"{capture}:hop=1", "low")
    figure, expected = dense.plot(), np.zeros(24 * FRAME)
    for start, values in enumerate(dense.values[..., 0]):
        expected[start : start + FRAME] += values.ravel()
    drawn = heights(figure.axes[-1])
    np.testing.assert_allclose(drawn, expected.reshape(len(drawn), -1).sum(1), atol=1e-5)
    assert "1,473 frames" in texts(figure) and "overlap" in texts(figure)


def test_by_frequency_a_timeline_and_a_frame_have_their_bins_in_order(capture):
    e = tone_classifier(domain="fft")(capture, "low")
    time, frequency = strongest_place(panel(e.plot(), "contributions to target low"))
    assert int(time * RATE / FRAME) in BURSTS["low"] and frequency == CENTRE + TONES["low"]
    figure = e.plot(samples=[5])
    assert "sample 5 at 40 ms: prediction low" in texts(figure)
    red = steps(figure.axes[-1])[0]
    assert red.edges[red.values.argmax() :][:2].mean() == CENTRE + TONES["low"]
    assert figure.axes[-1].get_xlabel() == "frequency (MHz)"
    assert [text.get_text() for text in panel(figure, "annotations").texts] == ["low"]


def test_a_chosen_frame_keeps_its_time_in_the_recording(classifier, capture):
    axes = panel(classifier(capture).plot(samples=[15]), "contributions")
    assert axes.get_xlim() == pytest.approx((0.12, 0.128), abs=1e-4)


def test_a_timeline_of_a_level_has_no_predictions(capture):
    graph = Graph()
    x = graph.input("x", [2, FRAME]).op("Flatten")
    e = Explainer(graph.model((x * x).op("ReduceSum", [1]), [1]), layout="axis:-2")(capture)
    figure = e.plot()
    np.testing.assert_allclose(steps(panel(figure, "output"))[0].values, e.outputs[:, 0])
    assert not panels(figure, "prediction") and not panels(figure, "target")
    assert "sample 0" in texts(replace(e, legend=None, starts=None).plot())
