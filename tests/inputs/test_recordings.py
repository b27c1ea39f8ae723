"""What recordings say of themselves: markers and tunings, in files written byte by byte."""

import json
import struct

import numpy as np
import pytest
import soundfile
from graphs import Graph
from small_models import normal
from streams import FrameByFrame, detector, with_outputs

from onnxcshap import Explainer, Explanation
from onnxcshap.cli.main import main
from onnxcshap.display.plots.captions import group_name

RATE = 8000
TIME = np.arange(1601)
SOUND = 0.01 * normal(1601) + 0.5 * np.sin(np.pi / 4 * TIME) * (TIME // 400 == 2)
TONE = 0.5 * np.exp(0.25j * np.pi * TIME[:256])


def chunk(kind, body):
    return kind + struct.pack("<I", len(body)) + body + b"\0" * (len(body) % 2)


def wav_with(path, samples, *chunks, **options):
    soundfile.write(path, samples, RATE, **options)
    data = path.read_bytes()
    data += b"\0" * (len(data) % 2) + b"".join(chunks)
    path.write_bytes(data[:4] + struct.pack("<I", len(data) - 8) + data[8:])
    return str(path)


def cues(*marks):
    """Each is a start, a length and a label."""
    points, texts = struct.pack("<I", len(marks)), b"adtl"
    for number, (start, length, label) in enumerate(marks, 7):
        points += struct.pack("<2I4s3I", number, 0, b"data", 0, 0, start)
        texts += chunk(b"ltxt", struct.pack("<2I4s8x", number, length, b"rgn ")) * bool(length)
        texts += chunk(b"labl", struct.pack("<I", number) + label.encode() + b"\0")
    return chunk(b"cue ", points) + chunk(b"LIST", texts)


def explained(source, target=None, **options):
    return Explainer(detector(), stream=True, device="cpu", **options)(source, target)


def by_frequency(source):
    graph = Graph()
    z = graph.input("z", [64, 2], 1)
    model = with_outputs(graph, {"y": ((z * z).op("ReduceSum", [1, 2]), [1, 1, 1])})
    return Explainer(model, domain="fft", device="cpu")(source)


def loudest(e):
    return e.legend.features[""][0].coordinates()[abs(e.data[0]).argmax()]


@pytest.mark.parametrize("options", [{"subtype": "PCM_24"}, {"format": "RF64"}])
def test_a_wavs_regions_reach_targets_groups_and_files(tmp_path, options):
    marks = cues((800, 400, "Pfiff ä"), (80, 160, "hush"))
    path = wav_with(tmp_path / "x.wav", SOUND, marks, **options)
    explained(path, "annotation=Pfiff ä", groups="annotations").save(tmp_path / "e.npz")
    e = Explanation.load(tmp_path / "e.npz")
    outputs = FrameByFrame(detector(), {"state": "stateN"})(
        soundfile.read(path)[0][:-1].reshape(-1, 80)
    )
    np.testing.assert_allclose(e.outputs[0, 0], outputs[10:15].mean(), 1e-5)
    np.testing.assert_array_equal(e.groups, np.repeat([0, 1, 0, 2, 0], [80, 160, 560, 400, 400]))
    names = ["the rest", "hush", "Pfiff ä"]
    assert group_name(e, 2, None) == "2: Pfiff ä"
    assert e.to_xarray()["annotation"].values.tolist() == names


def test_markers_are_instants_that_divide_the_recording(tmp_path, capsys):
    path = wav_with(tmp_path / "x.wav", SOUND, cues((400, 0, "a"), (840, 0, "b"), (1200, 0, "a")))
    assert explained(path, "annotation=b").targets[0, 0] == 10
    assert explained(f"{path}:annotation=b").data.shape == (1, 320)
    (tmp_path / "m.onnx").write_bytes(detector().SerializeToString())
    words = ["--stream", "--input", path, "--groups", "annotations", "--target", "0.19s"]
    assert main(["explain", str(tmp_path / "m.onnx"), *words, "--no-check"]) == 0
    assert "top groups: b in [0.105–0.14988 s]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "auxi",
    [
        struct.pack("<32xI128x", 2_400_000_000),
        '<?xml version="1.0"?><SDR><Definition RadioCenterFreq="2400000000"/></SDR>'.encode(
            "utf-16"
        ),
    ],
    ids=["binary", "xml"],
)
def test_a_receivers_wav_has_i_and_q_and_a_centre(tmp_path, auxi):
    path = wav_with(tmp_path / "x.wav", np.c_[TONE.real, TONE.imag], chunk(b"auxi", auxi))
    assert loudest(by_frequency(path)) == 2.4e9 + RATE / 8


def test_a_part_of_a_retuned_recording_has_its_captures_centre(tmp_path):
    TONE.astype(np.complex64).tofile(tmp_path / "r.sigmf-data")
    about = {"core:datatype": "cf32_le", "core:version": "1.0.0", "core:sample_rate": RATE}
    captures = [{"core:sample_start": s, "core:frequency": f} for s, f in ((0, 1e6), (128, 2e6))]
    marks = [{"core:sample_start": 64, "core:label": "up to the retuning"}]
    path = tmp_path / "r.sigmf-meta"
    path.write_text(json.dumps({"global": about, "captures": captures, "annotations": marks}))
    for part, centre in ((":start=128", 2e6), (":annotation=0", 1e6), ("", 0)):
        assert loudest(by_frequency(f"{path}{part}")) == centre + RATE / 8


def test_two_channels_may_be_mixed(tmp_path):
    path = wav_with(tmp_path / "x.wav", np.c_[SOUND, SOUND / 2], subtype="FLOAT")
    np.testing.assert_allclose(explained(f"{path}:stereo=mean").data[0], 0.75 * SOUND[:-1], 1e-6)
