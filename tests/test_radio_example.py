"""What models/radio/README.md says of its capture."""

from pathlib import Path

import numpy as np
import pytest

from onnxcshap import Explainer
from onnxcshap.errors import InputError

onnxruntime = pytest.importorskip("onnxruntime")
sigmf = pytest.importorskip("sigmf")

FOLDER = Path(__file__).parents[1] / "models" / "radio"
CLASSES = np.array((FOLDER / "classes.txt").read_text().split())
OFFSET = 78_125  # of the tone, in hertz


def classified(samples):
    frames, session = samples.reshape(-1, 512), onnxruntime.InferenceSession(FOLDER / "model.onnx")
    logits = session.run(None, {"x": np.stack([frames.real, frames.imag], 1, dtype="f")})[0]
    return CLASSES[logits.argmax(1)].tolist()


def test_each_frame_is_classified_as_annotated_unless_the_tone_is_there():
    recording = sigmf.fromfile(FOLDER / "capture.sigmf-meta")
    samples, labels = np.array(recording.read_samples()), np.full(32, "noise", object)
    for each in recording.get_annotations():
        if each["core:label"] != "interferer":
            first, count = each["core:sample_start"] // 512, each["core:sample_count"] // 512
            labels[first : first + count] = each["core:label"]
    assert classified(samples) == [*labels[:17], *["16QAM"] * 3, *labels[20:]]
    samples[17 * 512 : 20 * 512] -= 10**-0.3 * np.exp(2j * np.pi * OFFSET / 1e6 * np.arange(1536))
    assert classified(samples) == labels.tolist()


def test_the_tone_is_found_at_its_frequency():
    explainer = Explainer(FOLDER / "model.onnx", FOLDER / "background.npz", domain="fft")
    e = explainer(f"{FOLDER / 'capture.sigmf-meta'}:annotation=interferer", "4-3")
    values = e.to_xarray()["values"].squeeze()
    assert values.idxmax("frequency").to_numpy() == pytest.approx([868e6 + OFFSET] * 3, abs=1)


def test_an_annotation_within_another_keeps_its_group_and_needs_one_frame():
    explainer = Explainer(FOLDER / "model.onnx", domain="stft:128,64", groups="annotations")
    e = explainer(f"{FOLDER / 'capture.sigmf-meta'}:start=9.216ms,stop=9.728ms")
    assert e.group_values.shape[1] == 3  # the tone, the burst around it, and the rest
    with pytest.raises(InputError, match="from frame to frame"):
        explainer(FOLDER / "capture.sigmf-meta")
