"""What kind of thing an output is: classes, a sequence, a mask, or none of those."""

import numpy as np
import pytest
import soundfile
from graphs import Graph
from small_models import normal
from streams import FrameByFrame, recurrent, with_outputs

from onnxcshap import Difference, Explainer, explain_dataset
from onnxcshap.errors import InputError

RATE = 8000


def dense(x, inputs, outputs):
    return x.op("MatMul", normal(inputs, outputs) / inputs**0.5)


def head(x, outputs, inputs=60):
    return dense(dense(x, inputs, 8).op("Relu"), 8, outputs)


def by_frame(x, outputs):
    return dense(x.op("Reshape", [1, 3, 20]), 20, outputs)


def model_of(make, length, name="y", inputs=60):
    graph = Graph()
    return with_outputs(graph, {name: (make(graph.input("x", [inputs], 1)), length)})


def unit(y):
    return y / y.op("ReduceL2", [1])


KINDS = {
    "logits": (lambda x: head(x, 35), 35, "y", True),
    "softmax as long as the input": (lambda x: head(x, 60).op("Softmax"), 60, "y", True),
    "named logits": (lambda x: head(x, 64), 64, "class_logits", True),
    "a few labels": (lambda x: head(x, 6).op("Sigmoid"), 6, "y", True),
    "flat tokens": (lambda x: by_frame(x, 7).op("Softmax").op("Flatten"), 21, "logits", False),
    "a copy": (lambda x: head(x, 60), 60, "y", False),
    "a spectrum": (lambda x: head(x, 31).op("Abs"), 31, "y", False),
    "band gains": (lambda x: head(x, 22).op("Sigmoid"), 22, "y", False),
    "a unit vector": (lambda x: unit(head(x, 10)), 10, "y", False),
    "a wide vector": (lambda x: head(x, 192), 192, "y", False),
    "a named vector": (lambda x: head(x, 10), 10, "speakerEmbedding", False),
}


@pytest.mark.parametrize(("make", "length", "name", "expected"), KINDS.values(), ids=KINDS)
def test_only_a_list_of_classes_is_called_one(make, length, name, expected):
    explainer = Explainer(model_of(make, [1, length], name), device="cpu")
    assert explainer.question(normal(1, 60), None).legend.has_classes == expected


def test_a_target_of_classes_makes_a_list_into_them():
    model = model_of(lambda x: head(x, 64), [1, 64])
    x = normal(1, 60)
    e, y = Explainer(model)(x, Difference("predicted", 3)), FrameByFrame(model, {})(x)[0]
    np.testing.assert_allclose(e.outputs[0, 0], y.max() - y[3], 1e-5)


def test_a_sequence_of_outputs_is_spread_over_the_inputs_time():
    model = model_of(lambda x: by_frame(x, 7), [1, 3, 7])
    e = Explainer(model, sample_rate=1000)(normal(1, 60), "30ms,class=2")
    assert e.targets[0, 0] == 7 + 2
    np.testing.assert_allclose(e.legend.output[0].coordinates(), [0.0095, 0.0295, 0.0495])
    assert np.flatnonzero(e.values).tolist() == [*range(20, 40)]
    e = Explainer(model, sample_rate=1000, stream={}, hop=60)(normal(1, 4, 60), "150ms,class=2")
    assert np.flatnonzero(e.values).tolist() == [*range(140, 160)]


@pytest.fixture
def wav(tmp_path):
    soundfile.write(tmp_path / "x.wav", 0.2 * normal(640, 2), RATE, "FLOAT")
    return str(tmp_path / "x.wav")


def decibels(output, given):
    return 10 * np.log10(np.sum(abs(output) ** 2) / np.sum(abs(given) ** 2))


def test_the_gain_of_a_mask_is_that_of_the_masked_input(wav):
    """Its four spectra would also fit as the halves of two complex ones."""
    graph = Graph()
    mask = head(graph.input("x", [4, 33], 1), 33, 33).op("Sigmoid")
    model = with_outputs(graph, {"y": (mask, [1, 4, 33])})
    source = f"{wav}:stereo=left,stft=64,hop=32"
    e = Explainer(model, stream={})(source, "gain:20-40ms,1-2kHz")
    spectra = e.data[0]
    masked = FrameByFrame(model, {})(spectra.reshape(5, 4, 33)).reshape(20, 33) * spectra
    np.testing.assert_allclose(
        e.outputs[0, 0], decibels(masked[5:11, 8:17], spectra[5:11, 8:17]), 1e-5
    )


def test_frames_with_their_channels_first_join_for_a_measure(wav):
    graph = Graph()
    y = graph.input("x", [2, 80], 1).op("Conv", normal(2, 2, 1)).op("Tanh")
    model, sound = with_outputs(graph, {"y": (y, [1, 2, 80])}), soundfile.read(wav)[0].T
    output = np.hstack(FrameByFrame(model, {})(np.split(sound, 8, 1)))
    given, made = (np.fft.rfft(each[1, 100:300])[25:51] for each in (sound, output))
    target = "gain:12.5-37.4ms,1-2kHz,channel=1"
    e = Explainer(model, stream={}, history=0)(wav, target)
    np.testing.assert_allclose(e.outputs[0, 0], decibels(made, given), 1e-4)
    layer, target = model.graph.node[0].output[0], target.replace("gain", "energy")
    inner, outer = (Explainer(model, stream={}, layer=own)(wav, target) for own in (layer, None))
    np.testing.assert_allclose(inner.outputs, outer.outputs, 1e-5)


def two_layers(outputs):
    graph = Graph()
    x, a, b = (graph.input(name, [length], 1) for name, length in (("x", 4), ("a", 3), ("b", 3)))
    first = (dense(x, 4, 3) + a).op("Tanh")
    made = {"y": dense((first + b).op("Tanh"), 3, 2), "p": first, "q": (first + b).op("Tanh")}
    return with_outputs(graph, {n: (made[n], [1, 2 if n == "y" else 3]) for n in outputs})


def test_an_order_of_states_that_the_graph_contradicts_is_refused():
    with pytest.raises(InputError, match="suggests {'a': 'p', 'b': 'q'}"):
        Explainer(two_layers("yqp"), stream=True)
    assert Explainer(two_layers("ypq"), stream=True).intake.model.state == {"a": "p", "b": "q"}


def test_a_bare_cell_answers_with_its_state():
    graph, x = Graph(), normal(1, 5, 4)
    new = (dense(graph.input("x", [4], 1), 4, 3) + graph.input("h", [3], 1)).op("Tanh")
    model = with_outputs(graph, {"h_out": (new, [1, 3])})
    expected = FrameByFrame(model, {"h": "h_out"})(x[0])
    np.testing.assert_allclose(
        Explainer(model, stream=True)(x, "all").outputs[0], expected.ravel(), 1e-5
    )


@pytest.mark.parametrize(
    ("target", "weights"), [("yes,no", [[0, 1], [1, 0]]), ("yes-no", [[-1], [1]])]
)
def test_a_class_by_name_is_its_mean_over_a_stream(target, weights, tmp_path):
    x, options = normal(1, 5, 4), {"stream": True, "class_names": ["no", "yes"], "device": "cpu"}
    expected = FrameByFrame(recurrent(), {"h": "h_out"})(x[0]).mean(0) @ weights
    np.testing.assert_allclose(
        Explainer(recurrent(), **options)(x, target).outputs[0], expected, 1e-5
    )
    store = explain_dataset(recurrent(), x, tmp_path / "s.zarr", targets=target, **options)
    np.testing.assert_allclose(store.read().outputs[0], expected, 1e-5)


def test_arrays_of_ten_milliseconds_have_a_time_and_a_gain():
    x, model = normal(1, 6, 80), model_of(lambda x: x.op("Tanh"), [1, 80], inputs=80)
    e = Explainer(model, stream={}, sample_rate=RATE)(x, "gain:10-29.9ms")
    np.testing.assert_allclose(e.outputs[0, 0], decibels(np.tanh(x[0, 1:3]), x[0, 1:3]), 1e-5)


@pytest.mark.parametrize(
    ("dims", "options", "stream", "shape"),
    [
        (["time", 33], ",stft=64,hop=32", False, [21, 33]),
        (["time", 1, 33], ",stft=64,hop=32", {}, [21, 33]),
        (["time", 80], "", {}, [640]),
    ],
)
def test_a_dynamic_time_takes_the_whole_recording_or_one_frame(wav, dims, options, stream, shape):
    graph = Graph()
    model = with_outputs(graph, {"y": (graph.input("x", dims, 1).op("Tanh"), [1, *dims])})
    question = Explainer(model, stream=stream).question(f"{wav}:stereo=left{options}", None)
    lengths = [axis.length for axis in question.legend.features[""] if axis.length > 1]
    assert lengths == shape


def test_the_last_frame_keeps_its_own_span():
    model = model_of(lambda x: head(x, 2, 80), [1, 2], inputs=80)
    e = Explainer(model, stream={}, sample_rate=RATE, groups="span:20ms")(normal(1, 5, 80), [8])
    assert e.groups[:, 0].tolist() == [0, 0, 1, 1, 2]
