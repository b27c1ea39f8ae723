"""An `If` on an input of one number, which is whole or fixed."""

import numpy as np
import pytest
from exported import run_exported
from graphs import Graph
from onnx import TensorProto, helper

import onnxcshap
from onnxcshap import Explainer
from onnxcshap.errors import InputError, UnsupportedError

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
    with pytest.raises(UnsupportedError, match="If .*depends on the data"):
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
