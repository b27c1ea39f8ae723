"""Streams, against ONNX Runtime run frame by frame."""

import numpy as np
import onnx
import pytest
import soundfile
from graphs import Graph
from method_cases import cheap_options
from shapley import distance, shapley_values
from small_models import model_of, normal
from stores import assert_same_explanation
from streams import FrameByFrame, detector, enhancer, recurrent, with_outputs

from onnxcshap import Explainer, Explanation, Paired, Weights, explain_dataset, inspect
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError
from onnxcshap.frontend import loops
from onnxcshap.methods.table import METHODS
from onnxcshap.runtime.program import Program

X, R = normal(2, 6, 4), normal(3, 6, 4, seed=1)
RUN = FrameByFrame(recurrent(), {"h": "h_out"})
RATE = 8000


def explain(x=X, r=R, targets=None, model=None, **options):
    return Explainer(model or recurrent(), r, **{"device": "cpu", "stream": True} | options)(
        x, targets
    )


def sums(e):
    return e.values.reshape(len(e.values), -1, e.values.shape[-1]).sum(1)


def close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def unrolled(frames=6):
    """The same stream as one model: the weights are those of `recurrent`."""
    graph = Graph()
    x, h, outputs = graph.input("x", [frames, 4], 1), graph.constant(np.zeros((1, 3))), []
    for t in range(frames):
        maps = x.op("Gather", [t], axis=1).op("Conv", normal(2, 1, 2)).op("Relu").op("Flatten")
        drive = maps.op("MatMul", normal(6, 3) / 2) + h.op("MatMul", normal(3, 3) / 2)
        h = drive.op("Tanh") * 0.5 + h * drive.op("Sigmoid")
        outputs.append(h.op("MatMul", normal(3, 2)))
    return graph.model(graph.op("Concat", *outputs, axis=1), [2 * frames])


def test_the_sums_are_those_of_the_runtime_and_flat_targets_count_frames_first():
    e, outputs = explain(targets="all"), np.array([RUN(x).ravel() for x in X])
    assert e.values.shape == (2, 6, 4, 12) and list(e.parts) == ["x"]
    close(e.outputs, outputs)
    close(e.model_outputs, outputs.reshape(2, 6, 2))
    close(sums(e), outputs - np.mean([RUN(r).ravel() for r in R], 0))
    assert not e.values[:, 3:, :, :6].any() and e.values[:, 0, :, 11].any()


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"gradcam"}))
def test_each_method_gives_what_it_does_on_the_unrolled_model(method):
    options = {"method": method, "dtype": "float64", "targets": [9], **cheap_options(method)}
    options |= {"samples": 64} if method in ("lime", "kernel-shap") else {}
    expected = explain(model=unrolled(), stream=False, **options)
    close(explain(**options).values, expected.values)
    assert expected.values.any()


def test_a_layer_and_gradcam_reach_into_each_frame():
    layer = next(node.output[0] for node in recurrent().graph.node if node.op_type == "Conv")
    e = explain(targets=[9], layer=layer)
    assert e.values.shape == (2, 6, 2, 3, 1)
    close(sums(e), sums(explain(targets=[9])))
    slopes = explain(targets=[9], layer=layer, method="gradient")
    heat = slopes.values[..., 0].mean((1, 3), keepdims=True) * slopes.data
    close(explain(targets=[9], method="gradcam").values.sum((2, 3)), heat.sum((2, 3)))


def test_the_data_may_keep_its_batch_axis_and_the_state_may_be_given():
    state = normal(2, 3)
    close(explain(X[:, :, None], R[:, :, None], [9]).values, explain(targets=[9]).values)
    close(explain(X[0], R[0], [9]).values, explain(X[:1], R[:1], [9]).values)
    e = explain({"x": X, "h": state}, targets=[9])
    for i, h in enumerate(state[:, None]):
        close(e.outputs[i], RUN(X[i], {"h": h})[4, 1])
        close(e.base_values[i], np.mean([RUN(r, {"h": h})[4, 1] for r in R]))


@pytest.mark.parametrize("background", [R, Paired(R[:2])])
def test_frames_before_the_history_only_set_the_state(background):
    e = explain(r=background, targets=[9], history=2)
    assert e.values.shape == (2, 3, 4, 1) and e.targets.tolist() == [[9], [9]]
    assert e.legend.features[""][0].coordinates().tolist() == [2, 3, 4]
    for i, x in enumerate(X):
        references = R if background is R else R[i : i + 1]
        base = np.mean([RUN([*x[:2], *r[2:]])[4, 1] for r in references])
        close(sums(e)[i], RUN(x)[4, 1] - base)


def test_a_long_stream_in_chunks_gives_the_same_values(monkeypatch):
    x, r = normal(1, 27, 4), normal(2, 27, 4, seed=1)
    whole = explain(x, r, [53, 20])
    monkeypatch.setattr(loops, "_LONGEST_HISTORY", 8)
    close(explain(x, r, [53, 20]).values, whole.values)


def test_refining_reaches_the_shapley_values():
    x, r = X[0, :3], R[0, :3]
    truth = shapley_values(lambda present: RUN(np.where(present.reshape(3, 4), x, r))[2, 0], 12)
    assert distance(explain(x, r, [4]).values, truth) < 0.4
    assert distance(explain(x, r, [4], refine=256).values, truth) < 0.05


def test_a_second_input_may_come_for_each_frame_or_for_the_stream():
    graph = Graph()
    x, gain, h = (graph.input(name, [2], 1) for name in ("x", "gain", "h"))
    model = with_outputs(graph, {"y": (x * gain + h, [1, 2]), "hn": (x * gain + h, [1, 2])})
    x = normal(1, 5, 2)
    for gain in (normal(1, 2), normal(1, 5, 2, seed=1)):
        e = explain({"x": x, "gain": gain}, None, [8], model, fixed="gain")
        close(e.values[..., 0, 0], (x * gain)[..., 0])


def passing(inputs, outputs):
    graph = Graph()
    given = {size: graph.input(name, [size], 1) for name, size in inputs.items()}
    return with_outputs(graph, {name: (given[size], [1, size]) for name, size in outputs.items()})


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ({"x": 4, "h0": 3, "c0": 3}, {"y": 4, "cn": 3, "hn": 3}, {"h0": "hn", "c0": "cn"}),
        ({"input": 3, "state": 3}, {"output": 3, "stateN": 3}, {"state": "stateN"}),
        ({"h": 3, "x": 4}, {"new_h": 3, "y": 4}, {"h": "new_h"}),
        (
            {"x": 4, "a": 3, "b": 2, "c": 3},
            {"y": 4, "p": 2, "q": 3, "r": 3},
            {"a": "q", "b": "p", "c": "r"},
        ),
        (
            {"input_1": 4, "input_2": 3, "input_3": 3},
            {"output_0": 4, "output_1": 3, "output_2": 3},
            {"input_2": "output_1", "input_3": "output_2"},
        ),
        (
            {"x": 4, "s_1": 3, "s_2": 3},
            {"y": 4, "new_s_0": 3, "new_s_1": 3},
            {"s_1": "new_s_0", "s_2": "new_s_1"},
        ),
        ({"x": 4, "h0": 3, "c0": 3}, {"y": 4, "c1": 3, "h1": 3}, {"h0": "h1", "c0": "c1"}),
        ({"x": 4, "hx": 3, "cx": 3}, {"y": 4, "cy": 3, "hy": 3}, {"hx": "hy", "cx": "cy"}),
        ({"in1": 3, "in2": 3}, {"a": 3, "b": 3}, {"in2": "b"}),
        ({"in_real": 3, "in_imag": 3}, {"out_real": 3, "out_imag": 3}, {}),
        ({"x": 3}, {"y": 3, "z": 3}, {}),
    ],
)
def test_state_is_paired_by_name_and_then_by_order_and_shape(inputs, outputs, pairs):
    found = inspect(passing(inputs, outputs))
    assert found.state == pairs and not found.state_doubt
    assert ("--stream" in str(found)) == bool(pairs)


def test_state_that_could_pair_in_two_ways_needs_the_pairs():
    model = passing({"x": 4, "a": 3}, {"y": 4, "p": 3, "q": 3})
    with pytest.raises(InputError, match=r"\['a'\] and the outputs \['p', 'q'\].*--state a=p"):
        explain(model=model)
    close(sums(explain(X, None, [0], model, stream={"a": "q"})), X[:, 0, :1])


@pytest.fixture
def sound(tmp_path, monkeypatch):
    """A second of faint noise with two tones, of which the detector hears the one at 1 kHz."""
    monkeypatch.chdir(tmp_path)
    time = np.arange(RATE) / RATE
    noise = np.random.default_rng(0).normal(size=(2, RATE)) / 100
    tones = [
        np.sin(2 * np.pi * f * time) * (abs(time - t) < 0.02)
        for f, t in ((1000, 0.5), (2500, 0.53))
    ]
    soundfile.write("x.wav", noise[0] + sum(tones) / 2, RATE, "FLOAT")
    soundfile.write("r.wav", noise[1], RATE, "FLOAT")
    soundfile.write("fast.wav", noise[1], 2 * RATE, "FLOAT")
    for name, model in (("detector", detector()), ("enhancer", enhancer())):
        onnx.save(model, f"{name}.onnx")
    return soundfile.read("x.wav")[0]


def test_frames_that_overlap_add_up_on_the_recording(sound):
    frames = np.lib.stride_tricks.sliding_window_view(sound, 80)[::64]
    by_frame = explain(frames, None, [66], detector())
    e = explain("x.wav:hop=64", None, "0.534s", detector())
    added = np.bincount(
        (64 * np.arange(len(frames))[:, None] + np.arange(80)).ravel(), by_frame.values.ravel()
    )
    assert e.targets.item() == 66
    close(e.values.ravel(), added)
    close(e.data[0], sound[: len(added)])
    close(explain(frames, None, [66], detector(), hop=64).values, e.values)


@pytest.mark.parametrize("refine", [0, 64])
def test_a_planted_tone_is_found_at_its_time_and_frequency(sound, refine):
    options = {"domain": "stft:64,32", "history": "0.2s", "refine": refine}
    e = explain("x.wav:hop=64", "r.wav:hop=64", "0.55s", detector(), **options)
    values = e.to_xarray()["values"].squeeze()
    assert (
        values.sel(time=slice(0.47, 0.53), frequency=slice(800, 1200)).sum() > 0.9 * sums(e).item()
    )
    assert sums(e) > 0.1 and abs(values.sel(frequency=slice(2000, 3000))).sum() < 0.02


@pytest.mark.parametrize("measure", ["energy", "gain"])
def test_energy_and_gain_are_explained_as_they_are(sound, measure):
    torch = pytest.importorskip("torch")

    def level(file):
        wave = torch.from_numpy(soundfile.read(file)[0])
        z = torch.stft(wave, 64, 32, window=torch.hann_window(64).sqrt(), return_complex=True)
        frames = torch.view_as_real(z.T).numpy()
        y = FrameByFrame(enhancer(), {"cache_in": "cache_out"})(frames)
        output, given = (np.square(each[120:131, 4:13]).sum() for each in (y, frames))
        return 10 * np.log10(output / (given if measure == "gain" else 1))

    line = "explain enhancer.onnx --stream --input x.wav:stft=64,hop=32,window=sqrt-hann -o e.npz"
    target = f"{measure}:0.48-0.52s,0.5-1.5kHz"
    assert not main([*line.split(), "--background", "r.wav", "--target", target, "--no-check"])
    e = Explanation.load("e.npz")
    close([e.outputs.item(), e.base_values.item()], [level("x.wav"), level("r.wav")])
    close(sums(e), level("x.wav") - level("r.wav"))
    assert e.legend.targets[0].label == f"{measure} in 0.48–0.52 s, 0.5–1.5 kHz"
    assert e.model_outputs.shape == (1, 251, 33) and np.iscomplexobj(e.model_outputs)
    by_bin = abs(e.to_xarray()["values"]).sum("time").squeeze()
    assert by_bin.sel(frequency=slice(500, 1500)).sum() > 0.999 * by_bin.sum()


def test_the_summary_speaks_in_seconds_and_suggests_the_stream(sound, capsys):
    line = "explain detector.onnx --stream --input x.wav:hop=64 --target 0.55s"
    assert not main(line.split())
    text = capsys.readouterr().out
    assert "output at 0.55 s" in text and "prediction" not in text and "--stream" not in text
    assert not main(["explain", "enhancer.onnx"])
    text = capsys.readouterr().out
    assert "--stream" in text and "prediction" not in text


def test_a_store_holds_a_stream_with_its_units(sound, tmp_path):
    (tmp_path / "calls").mkdir()
    for name, gain in (("a", 1), ("b", 0.5)):
        soundfile.write(f"calls/{name}.wav", gain * sound, RATE, "FLOAT")
    options = {"stream": True, "history": "0.1s", "device": "cpu", "groups": "span:20ms"}
    data, r = "calls:hop=64", "r.wav:hop=64"
    store = explain_dataset("detector.onnx", data, "s.zarr", r, targets="0.55s", **options)
    assert_same_explanation(store.read(), Explainer("detector.onnx", r, **options)(data, "0.55s"))
    assert store.read().legend.sample_rate == RATE
    with pytest.raises(InputError, match="history"):
        explain_dataset(
            "detector.onnx", data, "s.zarr", r, targets="0.55s", **options | {"history": 3}
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "detector.onnx --input x.wav --background fast.wav",
            "8,000 Hz, and the background 16,000",
        ),
        ("detector.onnx --input x.wav --sample-rate 16k", "8,000 Hz, and the option 16,000"),
        ("detector.onnx --input x.wav --target 0.9-1.2s", "lies outside the output, which covers"),
        ("detector.onnx --input x.wav --target energy:0.1s,1-2kHz", "no known frequency axis"),
        ("detector.onnx --input x.wav:stop=50", "it has 50 samples, and one frame takes 80"),
        (
            "detector.onnx --input x.wav --background r.wav:stop=0.5s",
            "50 frames, and the stream needs 100",
        ),
        (
            "detector.onnx --input x.wav --background r.wav:hop=64",
            "hop of 80, and the background 64",
        ),
        ("detector.onnx --input x.wav:hop=81", "would skip samples"),
        ("detector.onnx --input x.wav --state state=missing", "state output"),
        ("detector.onnx --input x.wav --history soon", "the history is a time"),
        ("enhancer.onnx --input x.wav", "add stft=64,hop=32"),
        ("enhancer.onnx --input x.wav:stft=128,hop=32", "has 65 bins, and does not fit"),
        ("enhancer.onnx --input x.wav:stft=64,hop=32,window=bell", "none of SciPy's"),
        ("enhancer.onnx --input x.wav:stft=64,hop=32 --target 0-5kHz", "covers 0–4 kHz"),
        ("enhancer.onnx --input x.wav:stft=64,hop=32 --domain fft", "are spectra"),
        ("unpaired.onnx --input x.wav", "'b' is not in the input, and is paired with no output"),
        ("stateless.onnx --input x.wav", "no state to stream"),
    ],
)
def test_bad_input_gets_one_message_before_any_compiling(
    sound, monkeypatch, capsys, arguments, message
):
    onnx.save(passing({"x": 4, "a": 3, "b": 2}, {"y": 4, "p": 3}), "unpaired.onnx")
    onnx.save(passing({"x": 4}, {"y": 4}), "stateless.onnx")
    monkeypatch.setattr(Program, "__init__", lambda *given: pytest.fail("compiled"))
    assert main(["explain", "--stream", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


SPECTRA = "stft=512,hop=256,window=sqrt-hann"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, SPECTRA) for name in ("gtcrn", "ulunas", "fspen", "fastenhancer_t")],
        ("dtln1", "stft=512,hop=128,window=rect"),
        ("silero_vad", "hop=512"),
        ("silero_vad_if", "frame=576,hop=512"),
    ],
)
def test_public_models_sum_as_the_runtime_does(shared, name, options):
    model, files = shared / "public" / name / "model.onnx", ("noisy_speech", "speech")
    x, r = (f"{shared}/data/{file}.wav:{options},stop=1.5s" for file in files)
    explainer = Explainer(model, r, device="cpu", stream=True)
    held = {"sr": np.array(16000)} if name.endswith("_if") else {}
    run, outputs = FrameByFrame(model, explainer.settings["stream"], held), []
    for data in (x, r):
        y = run(explainer.intake.samples(data).arrays[run.name][0])
        outputs.append((y[..., 0] + 1j * y[..., 1] if y.shape[-1] == 2 else y).ravel())
    weights = np.random.default_rng(0).random(len(outputs[0]))
    e = explainer(x, Weights(weights))
    np.testing.assert_allclose(sums(e), (outputs[0] - outputs[1]) @ weights, 1e-4)
    np.testing.assert_allclose(e.model_outputs.ravel(), outputs[0], 1e-3, 1e-3)


@pytest.mark.parametrize(("padding", "first"), [("reflect", -32), ("zeros", -32), ("none", 0)])
def test_a_lone_spectrum_begins_with_its_window(sound, padding, first):
    model = model_of(lambda x: x * 2.0, [33])
    e = Explainer(model, device="cpu")(f"x.wav:stft=64,hop=24,window=rect,pad={padding},only=0-3")
    np.testing.assert_allclose(e.starts * RATE, first + 24 * np.arange(4))
    padded = np.pad(sound, -first, "constant" if padding == "zeros" else "reflect")
    close(e.data, [abs(np.fft.rfft(padded[24 * i :][:64])) for i in range(4)])


@pytest.mark.parametrize("shape, unit", [((5, 64), "frames"), ((2, 64), "samples")])
def test_a_chunk_of_feature_rows_is_not_taken_for_channels_of_sound(shape, unit):
    model = model_of(lambda x: x.op("Tanh").op("ReduceSum"), shape)
    e = explain(normal(1, 3, *shape), None, model=model, stream={}, method="gradient")
    assert next(iter(e.legend.features.values()))[0].unit == unit
