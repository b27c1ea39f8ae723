"""The exported file's inputs and outputs, how it is written, and `onnxcshap export`."""

import json

import numpy as np
import onnx
import pytest
from exported import assert_matches_explainer, run_exported, session_of
from graphs import Graph
from measures import relative_error
from onnx import TensorProto, helper
from small_models import model_of, normal

import onnxcshap
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError
from onnxcshap.exporting import exporter, saving


@pytest.fixture
def path(tmp_path):
    return tmp_path / "explainer.onnx"


def classifier(dtype=np.float32):
    """Its batch is fixed at 1. `Gemm2_0` holds the logits."""

    def body(x):
        hidden = x.op("Gemm", normal(24, 32).astype(dtype) / 4).op("Tanh")
        return hidden.op("Gemm", normal(32, 3).astype(dtype) / 4).op("Softmax")

    return model_of(body, (24,), 18, dtype)


@pytest.mark.parametrize("count", [1, 37])
def test_any_number_of_samples_each_with_its_target(linear_model, path, count):
    model, weights = linear_model
    x, r, targets = normal(count, 5), normal(3, 5, seed=1), np.arange(count) % 4
    found = run_exported(onnxcshap.export(model, r, path), {"x": x}, targets)
    assert list(found) == ["y", "x_shap"]
    assert relative_error(found["y"], x @ weights) <= 1e-6
    assert relative_error(found["x_shap"], (x - r.mean(0)) * weights.T[targets]) <= 1e-6


@pytest.mark.parametrize("target", [4, -2])
def test_a_target_out_of_range_fails_the_run(linear_model, path, target):
    written = onnxcshap.export(linear_model[0], None, path)
    with pytest.raises(Exception, match="check target"):
        run_exported(written, {"x": normal(1, 5)}, [target])


@pytest.mark.parametrize("memory_limit", [1, 20_000, 50_000, 2**31])
def test_tiles_of_any_size_give_the_same_values(path, memory_limit):
    inputs, background = {"x": normal(3, 24)}, normal(11, 24)
    assert_matches_explainer(classifier(), inputs, background, path, memory_limit=memory_limit)


def test_an_inner_tensor_is_explained_and_the_model_s_output_kept(path):
    inputs, background = {"x": normal(2, 24)}, normal(3, 24)
    found = assert_matches_explainer(classifier(), inputs, background, path, output="Gemm2_0")
    assert list(found) == ["y", "Gemm2_0", "x_shap"]
    odds = np.exp(found["Gemm2_0"])
    assert relative_error(found["y"], odds / odds.sum(1, keepdims=True)) <= 1e-6


def test_a_half_precision_model_keeps_its_types(path):
    model = classifier(np.float16)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT16, [1, 3]))
    found = assert_matches_explainer(model, {"x": normal(2, 24)}, normal(3, 24), path)
    assert (found["y"].dtype, found["x_shap"].dtype) == (np.float16, np.float32)


def test_one_row_of_a_fixed_mask_of_infinities_serves_all_samples(path):
    graph = Graph()
    scores = graph.input("x", [4]) + graph.input("mask", [4])
    model = graph.model(scores.op("Softmax"), [4])
    inputs = {"x": normal(3, 4), "mask": np.array([[0, -np.inf, 0, 0]], np.float32)}
    found = assert_matches_explainer(model, inputs, {"x": normal(2, 4)}, path, fixed="mask")
    assert not found["x_shap"][:, 1].any()


def test_the_model_s_names_are_kept_whatever_they_are(path):
    graph, names = Graph(), ["target", "v0", "v_1", "v0_shap", "a\n'b'"]
    terms = [graph.input(name, [2]) * float(i) for i, name in enumerate(names, 1)]
    model = graph.model(graph.op("Sum", *terms), [2])
    written = onnxcshap.export(model, None, path, layout="real")
    assert [slot.name for slot in written.inputs] == [*names, "target_"]
    found = run_exported(written, dict.fromkeys(names, np.ones((1, 2))), [1])
    assert found["v0_shap_"].tolist() == [[0, 2]]
    assert found["v0_shap_shap"].tolist() == [[0, 4]]
    assert found["a\n'b'_shap"].tolist() == [[0, 5]]


def test_other_outputs_are_returned_or_named_as_left_out(linear_model, path):
    model, weights = onnx.load(linear_model[0]), linear_model[1]
    for op_type, name, attributes in ("ArgMax", "label", {"axis": 1}), ("NonZero", "found", {}):
        model.graph.node.append(helper.make_node(op_type, ["y"], [name], **attributes))
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.INT64, None))
    written, x = onnxcshap.export(model, None, path), normal(6, 5)
    assert "'found' has no rule" in str(written)
    labels = run_exported(written, {"x": x}, [0] * 6)["label"]
    assert labels.dtype == np.int64
    assert labels[:, 0].tolist() == (x @ weights).argmax(1).tolist()


def test_an_input_that_is_never_read_gets_zeros(path, capfd):
    graph = Graph()
    x, _ = graph.input("x", [3]), graph.input("spare", [2])
    inputs, background = ({"x": normal(n, 3), "spare": normal(n, 2)} for n in (2, 3))
    found = assert_matches_explainer(graph.model(x.op("Tanh"), [3]), inputs, background, path)
    assert found["spare_shap"].tolist() == [[0, 0], [0, 0]]
    assert capfd.readouterr().err == ""  # of constants that nothing reads


def test_a_dynamic_size_comes_from_the_data(path):
    graph = Graph()
    model = graph.model(graph.input("x", ["length"]).op("Tanh"), ["length"])
    with pytest.raises(InputError, match="'x' has a dynamic size"):
        onnxcshap.export(model, None, path)
    assert onnxcshap.export(model, None, path, inputs=normal(2, 7)).inputs[0].shape == (7,)
    assert onnxcshap.export(model, normal(2, 9), path).inputs[0].shape == (9,)


def test_a_reference_at_which_the_model_is_not_finite_is_refused(path):
    with pytest.raises(InputError, match="not finite at reference 0, from Log"):
        onnxcshap.export(model_of(lambda x: x.op("Log"), (3,)), None, path)
    assert not path.exists()


def test_a_large_job_searches_only_the_references_that_are_not_finite(path, monkeypatch):
    searched, search = [], exporter.not_finite_error
    monkeypatch.setattr(exporter, "_FEW_VALUES", 0)
    monkeypatch.setattr(exporter, "not_finite_error", lambda *a: searched.append(a) or search(*a))
    background = np.ones((4, 3), np.float32)
    background[2, 1] = -1
    with pytest.raises(InputError, match="not finite at reference 2, from Log"):
        onnxcshap.export(model_of(lambda x: x.op("Log"), (3,)), background, path)
    assert len(searched) == 1


def test_constants_past_the_limit_go_to_a_second_file(path, monkeypatch):
    monkeypatch.setattr(saving, "_PROTOBUF_LIMIT", 1000)
    assert_matches_explainer(classifier(), {"x": normal(2, 24)}, normal(30, 24), path)
    assert {file.name for file in path.parent.iterdir()} == {path.name, f"{path.name}.data"}
    constants = onnx.load(path, load_external_data=False).graph.initializer
    assert max(len(tensor.raw_data) for tensor in constants) <= 1024


def test_a_failed_write_leaves_both_earlier_files(path, monkeypatch):
    monkeypatch.setattr(saving, "_PROTOBUF_LIMIT", 1000)
    before = {f: f.read_bytes() for f in onnxcshap.export(classifier(), None, path).files}

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        onnxcshap.export(classifier(), normal(30, 24), path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_the_command_says_that_the_file_holds_the_background(linear_model, path, capsys):
    np.save(background := path.with_name("background.npy"), normal(3, 5))
    command = ["export", str(linear_model[0]), "--background", str(background), "-o", str(path)]
    assert main(command) == 0
    assert "contains the background (3 samples)" in capsys.readouterr().out
    assert "contains the background" in session_of(path).get_modelmeta().description
    assert main([*command, "--json"]) == 0
    printed = capsys.readouterr()
    assert "contains the background" in printed.err
    assert json.loads(printed.out)["outputs"][1] == {
        "name": "x_shap",
        "dtype": "float32",
        "shape": [5],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "required: -o"),
        ("-o model.onnx", "is the model file"),
        ("-o b.npy --background b.npy", "is the background file"),
        ("-o nowhere/e.onnx", "cannot write nowhere/e.onnx"),
        ("-o .", "Not a regular file"),
        ("-o e.onnx --background b.npy", "does not fit the model"),
        ("-o e.onnx --fixed mask", "unknown input to fix 'mask'"),
    ],
)
def test_bad_usage_is_one_clear_error(linear_model, monkeypatch, capsys, options, message):
    monkeypatch.chdir(folder := linear_model[0].parent)
    np.save("b.npy", normal(3, 7))
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main(["export", "model.onnx", *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
