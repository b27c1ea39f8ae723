"""An `If` on an input of one number, which is whole or fixed."""

import numpy as np
import pytest
from exported import run_exported
from graphs import Graph
from onnx import TensorProto, helper
from streams import with_outputs

import onnxcshap
from onnxcshap import Explainer
from onnxcshap.errors import InputError, OnnxCShapWarning, UnsupportedError

X = np.float32([[1, -2, 3]])
TYPES = [(TensorProto.INT64, 2, ()), (TensorProto.FLOAT, 0.75, ["mode"])]


def model_of(element_type):
    """Relu(x) if the mode is above ½, and else −x."""
    graph = Graph()
    graph.input("x", [3])
    mode = graph.input("mode", [], batch=1, element_type=element_type)
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op_type, ["x"], [side])],
            side,
            [],
            [helper.make_tensor_value_info(side, TensorProto.FLOAT, None)],
        )
        for side, op_type in (("then", "Relu"), ("else", "Neg"))
    }
    return graph.model(mode.op("Cast", to=1).op("Greater", 0.5).op("If", **branches), [3])


@pytest.mark.parametrize(("element_type", "high", "fixed"), TYPES)
def test_each_value_takes_its_branch(element_type, high, fixed):
    model = model_of(element_type)
    explainer = Explainer(model, fixed=fixed)
    for mode, wanted in ((high, [1, 0, 3]), (0, [-1, 2, -3])):
        found = explainer({"x": X, "mode": [mode]}, "all").parts["x"][0]
        np.testing.assert_array_equal(found, np.diag(wanted))
    assert [layer.name for layer in onnxcshap.inspect(model, fixed=fixed).layers] == ["ReLU"]
    assert onnxcshap.validate(model, {"x": X, "mode": [high]}, fixed=fixed).passed


def test_a_float_that_is_explained_chooses_no_branch():
    with pytest.raises(UnsupportedError, match="(?s)If .*depends on the data.*--fixed mode"):
        Explainer(model_of(TensorProto.FLOAT))({"x": X, "mode": [1.0]})


@pytest.mark.parametrize(("element_type", "high", "fixed"), TYPES)
def test_an_export_has_one_branch_and_gives_nan_for_the_other(element_type, high, fixed, tmp_path):
    model, path = model_of(element_type), tmp_path / "explainer.onnx"
    with pytest.raises(InputError, match="'mode' chooses the model's branch"):
        onnxcshap.export(model, None, path, fixed=fixed)
    written = onnxcshap.export(model, None, path, inputs={"x": X, "mode": [0]}, fixed=fixed)
    found = run_exported(written, {"x": X.repeat(2, 0), "mode": np.array([0, high])}, [1, 1])
    np.testing.assert_array_equal(found["x_shap"], [[0, 2, 0], [np.nan] * 3])


def test_inspect_guesses_a_frame_that_is_long_enough(shared):
    found = onnxcshap.inspect(shared / "public/silero_vad_if/model.onnx")
    assert [each.shape for each in found.inputs] == [(1, 512), (2, 1, 128), ()]
    assert any(layer.name.startswith("LSTM") for layer in found.layers)


def with_lengths():
    """A speech model's mask, as long as the longest utterance: it runs only if that is all of x."""
    graph = Graph()
    x = graph.input("x", ["time"], "n")
    lengths = graph.input("x_lens", [], "n", TensorProto.INT64)
    places = graph.op("Range", 0, lengths.op("ReduceMax", keepdims=0), 1)
    is_live = places.op("Less", lengths.op("Unsqueeze", [1]))
    return graph.model(is_live.op("Where", x.op("Relu"), 0.0), ["time"])


def test_a_length_that_sizes_a_mask_is_taken_from_the_data_or_else_guessed():
    explainer = Explainer(with_lengths(), {"x": 0 * X})
    found = explainer({"x": X, "x_lens": [3]}, "all").values[0]
    np.testing.assert_array_equal(found, np.diag([1, 0, 3]))
    assert explainer.probe()["x_lens"] == [3]
    with pytest.raises(InputError, match="'x_lens' chooses the model's branch or sizes"):
        explainer({"x": X.repeat(2, 0), "x_lens": [3, 2]})


def test_lengths_that_go_in_and_out_are_no_state():
    model = with_lengths()
    model.graph.node.append(helper.make_node("Identity", ["x_lens"], ["out_lens"]))
    model.graph.output.append(helper.make_tensor_value_info("out_lens", TensorProto.INT64, ["n"]))
    found = onnxcshap.inspect(model)
    assert found.layers and not found.state and not found.state_doubt


def test_a_streams_counter_is_no_switch():
    """Held at its first value, it would read the table's first entry at every frame."""
    graph = Graph()
    x, at = graph.input("x", [1], 1), graph.input("offset", [], 1, TensorProto.INT64)
    after = at.op("Add", [1])
    y = x * graph.constant(np.float32([2, 3, 5, 7, 11, 13])).op("Slice", at, after)
    model = with_outputs(graph, {"y": (y, [1, 1]), "next": (after, [1])})
    model.graph.output[1].type.tensor_type.elem_type = TensorProto.INT64
    assert Explainer(model)({"x": [[1.0]], "offset": [2]}).values.sum() == 5
    explainer = Explainer(model, None, "occlusion", stream={"offset": "next"})
    with pytest.warns(OnnxCShapWarning, match="Slice"):
        assert explainer(np.ones((1, 3, 1)), [2]).values.ravel().tolist() == [0, 0, 5]
