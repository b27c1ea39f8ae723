"""The batch axis is found from the graph. ONNX Runtime says what one example gives."""

import numpy as np
import pytest
from graphs import Graph
from small_models import normal

import onnxcshap
from onnxcshap import Explainer
from onnxcshap.errors import InputError, UnsupportedError
from onnxcshap.frontend.model import load_model
from onnxcshap.structure import batching

onnxruntime = pytest.importorskip("onnxruntime")


def model_of(body, **dims):
    graph = Graph()
    inputs = [graph.input(name, own[1:], own[0]) for name, own in dims.items()]
    model = graph.model(body(*inputs), [])
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def run(model, **arrays):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)[0]


def recurrent(x, state=None, layers=1):
    """A GRU of 4 units along axis 0, for each layer of the state."""
    for layer in range(layers):
        weights = normal(1, 12, 4 if layer else 3), normal(1, 12, 4, seed=1), normal(1, 24)
        own = [] if state is None else [omitted(x), state.op("Slice", [layer], [layer + 1], [0])]
        x = x.op("GRU", *weights, *own, hidden_size=4).op("Squeeze", [1])
    return x


def omitted(x):
    return type(x)(x.graph, "")


def last_step(x):
    return recurrent(x).op("Gather", -1)


def attention(x):
    return x.op("MatMul", x.op("Transpose")).op("Softmax").op("MatMul", x)


def spectrum(x):
    rows = x.op("Unsqueeze", [0]).op("DFT", axis=1).op("DFT", axis=2).op("Squeeze", [0])
    return (rows * rows).op("ReduceSum", [-1], keepdims=0)


def centred(x):
    return (x - x.op("ReduceMean", [0])).op("Tanh")


def windows(x):
    return x.op("Reshape", [1, 1, -1]).op("Conv", normal(2, 1, 80)).op("Tanh")


ONE_EXAMPLE = {
    "time-major": (last_step, ["seq", "batch", 3], (5, 1, 3)),
    "time-major, unnamed": (recurrent, [None, None, 3], (5, 1, 3)),
    "time-major, of a fixed length": (recurrent, [5, "batch", 3], (5, 1, 3)),
    "time-major, for one sequence": (recurrent, ["seq", 1, 3], (5, 1, 3)),
    "time-major and static": (recurrent, [5, 1, 3], (5, 1, 3)),
    "a static batch of sequences": (recurrent, [5, 2, 3], (5, 2, 3)),
    "a bag": (lambda x: x.op("Tanh").op("ReduceMax", [0]), ["instances", 3], (5, 3)),
    "a bag of wide rows": (lambda x: x.op("Tanh").op("ReduceMean", [0]), ["n", 600], (3, 600)),
    "attention": (attention, ["tokens", 3], (5, 3)),
    "a 2-D FFT": (spectrum, [16, 16, 2], (16, 16, 2)),
    "a 2-D FFT of any size": (spectrum, ["h", "w", 2], (6, 4, 2)),
    "a mean": (lambda x: (x * x).op("ReduceMean"), ["n"], (5,)),
    "a signal less its mean": (centred, ["n"], (5,)),
    "a running sum": (lambda x: x.op("CumSum", 0).op("Tanh"), ["n", 3], (5, 3)),
    "differences": (lambda x: x.op("Slice", [1], [99]) - x.op("Slice", [0], [-1]), ["n"], (5,)),
    "positions": (lambda x: (x + normal(5, 3)).op("Tanh"), ["seq", 3], (5, 3)),
    "static positions": (lambda x: (x + normal(5, 3)).op("Tanh"), [5, 3], (5, 3)),
    "long windows": (windows, ["n"], (90,)),
    "frames that do not mix": (lambda x: x.graph.op("MatMul", normal(2, 3), x), [3, "t"], (3, 5)),
}


@pytest.mark.parametrize("name", ONE_EXAMPLE)
def test_an_array_that_the_model_takes_as_one_example_is_one(name):
    body, dims, shape = ONE_EXAMPLE[name]
    model, x, r = model_of(body, x=dims), normal(3, *shape), normal(*shape, seed=1)
    explainer = Explainer(model, r, layout="real")
    one, all_ = explainer(x[0], [0, 0]), explainer(x, [0, 0])
    wanted = np.array([run(model, x=each).flat[0] for each in x])
    assert one.parts["x"].shape == (1, *shape, 2)
    np.testing.assert_allclose(all_.outputs[:, 0].real, wanted, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(one.parts["x"][0], all_.parts["x"][0], rtol=1e-4, atol=1e-5)
    change = wanted[0] - run(model, x=r).flat[0]
    assert one.parts["x"][..., 0].sum().real == pytest.approx(change, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in ONE_EXAMPLE if "time-major" in name])
def test_validate_does_not_blame_a_time_major_model(name):
    body, dims, shape = ONE_EXAMPLE[name]
    model = model_of(body, x=dims)
    for report in (onnxcshap.validate(model), onnxcshap.validate(model, normal(*shape))):
        assert report.passed, str(report)
    assert onnxcshap.inspect(model, normal(*shape)).inputs[0].shape == shape


def test_inspect_shows_a_batch_of_fixed_size():
    found = onnxcshap.inspect(model_of(lambda x: x.op("Tanh"), x=[5, 1, 3]))
    assert found.inputs[0].shape == found.outputs[0].shape == (5, 1, 3)


@pytest.mark.parametrize("batch", ["batch", "N", None, 4])
def test_an_axis_that_no_node_mixes_counts_samples(batch):
    def body(x):
        turned = x.op("Transpose", perm=[1, 0, 2])
        return last_step(turned) + x.op("Softmax", axis=1).op("ReduceMean", [1, 2], keepdims=0).op(
            "Unsqueeze", [1]
        )

    model, x = model_of(body, x=[batch, 5, 3]), normal(4, 5, 3)
    np.testing.assert_allclose(Explainer(model)(x, "all").outputs, run(model, x=x), atol=1e-5)


def with_state(layers, batch, other):
    def body(x, h):
        return recurrent(x.op("Transpose", perm=[1, 0, 2]), h, layers).op("Gather", -1)

    return model_of(body, x=[batch, 5, 3], h=[layers, other, 4])


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("names", [("batch", "batch"), ("a", "b"), (None, None), (3, 3)])
def test_a_state_has_its_batch_axis_inside(layers, names):
    model, x, h = with_state(layers, *names), normal(3, 5, 3), normal(layers, 3, 4)
    for state in (h, h.swapaxes(0, 1)[:, :, None], h.swapaxes(0, 1)):
        found = Explainer(model, fixed="h")({"x": x, "h": state}, "all").outputs
        np.testing.assert_allclose(found, run(model, x=x, h=h), atol=1e-5)
    report = onnxcshap.validate(model)
    assert report.passed and "in a batch of 3, no sample" in str(report)


def test_an_input_that_the_batch_shares_is_no_false_alarm():
    model = model_of(lambda x, gain: (x * gain).op("Tanh"), x=["batch", 3], gain=[1, 3])
    assert onnxcshap.validate(model).passed


def test_an_input_of_another_length_is_whole():
    def body(x, keys):
        return x.op("MatMul", keys.op("Transpose")).op("ReduceMax", [1])

    model, x, keys = model_of(body, x=["N", 3], keys=["M", 3]), normal(4, 3), normal(4, 3, seed=1)
    found = Explainer(model, fixed="keys")({"x": x, "keys": keys}).outputs
    np.testing.assert_allclose(found, run(model, x=x, keys=keys), atol=1e-5)


def test_samples_along_either_of_two_axes_are_refused():
    model = model_of(last_step, x=["seq", "batch", 3])
    with pytest.raises(InputError, match=r"along axis 0 or .* axis 1.*\(5, 2, 1, 3\) or \(2, 5, 1"):
        Explainer(model)(normal(5, 2, 3))


def test_a_file_is_read_as_an_array_is(tmp_path):
    model = model_of(last_step, x=["seq", "batch", 3])
    np.save(tmp_path / "one.npy", normal(5, 1, 3))
    np.save(tmp_path / "either.npy", normal(5, 2, 3))
    assert Explainer(model)(tmp_path / "one.npy").values.shape == (1, 5, 1, 3, 1)
    with pytest.raises(InputError, match=r"along axis 0 or .* axis 1"):
        Explainer(model)(tmp_path / "either.npy")


@pytest.mark.parametrize(
    ("body", "dims"),
    [(lambda x: x.op("Softmax", axis=0), ["N", 1, 3]), (recurrent, ["batch", 1, 3])],
)
def test_a_mixed_axis_that_looks_like_a_batch_is_left_to_the_user(body, dims):
    model, x = model_of(body, x=dims), normal(5, 1, 3)
    with pytest.raises(InputError, match=r"as 5 samples or as one.*mixes axis 0.*\(1, 5, 1, 3\)"):
        Explainer(model)(x)
    found = Explainer(model)(x[None], "all").outputs
    np.testing.assert_allclose(found.ravel(), run(model, x=x).ravel(), atol=1e-5)
    assert len(Explainer(model)(x[:, None]).outputs) == 5


def channels_first(x):
    rows = x.op("Transpose", perm=[1, 0, 2]).op("Reshape", [3, -1])
    return x - rows.op("ReduceMean", [-1])


@pytest.mark.parametrize(
    ("body", "batch"),
    [
        *[(centred, batch) for batch in ("batch", "N", None, 1, 8)],
        (lambda x: x - x.op("ReduceMean", [0, 2]), "batch"),
        (lambda x: x - x.op("ReduceSum", [-3]) / 4.0, "batch_size"),
        (channels_first, "batch"),
    ],
)
@pytest.mark.parametrize("count", [1, 4])
def test_a_mean_over_the_batch_is_training_mode(body, batch, count):
    with pytest.raises((InputError, UnsupportedError), match="training mode") as caught:
        Explainer(model_of(body, x=[batch, 3, 5]))(normal(count, 3, 5))
    assert "Reduce" in str(caught.value)


def test_a_mean_of_the_whole_tensor_is_each_samples_own():
    model = model_of(lambda x: (x - x.op("ReduceMean")).op("Transpose"), x=["batch", 3])
    x = normal(4, 3)
    found = Explainer(model)(x, "all").outputs
    np.testing.assert_allclose(found, x - x.mean(1, keepdims=True), atol=1e-6)


def test_dynamic_quantisation_does_not_hide_the_batch():
    def body(x):
        levels, scale, zero = x.op("DynamicQuantizeLinear", results=3)
        return levels.op("DequantizeLinear", scale, zero)

    assert len(Explainer(model_of(body, x=["N", 6]))(normal(4, 6)).outputs) == 4


def test_a_plain_named_batch_costs_no_trial(monkeypatch):
    monkeypatch.setattr(batching, "lower", None)
    model = model_of(lambda x: x.op("Relu").op("ReduceMean", [-1, -2]), x=["batch", 3, 4, 4])
    assert batching.batching_of(load_model(model)).axes == {"x": 0}
