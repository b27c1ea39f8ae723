"""Models that only ONNX Runtime can run."""

import numpy as np
import onnx
import pytest
from graphs import Graph
from method_cases import complex_layer, complex_normal, modulus
from shapley import exact_values
from small_models import TypedGraph, model_of, normal
from streams import FrameByFrame, with_outputs

from onnxcshap import Explainer, explain_dataset, validate
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError, OnnxCShapWarning, UnsupportedError
from onnxcshap.frontend.session import Session

X, R = normal(2, 6), normal(2, 6, seed=1)
pytestmark = pytest.mark.filterwarnings("ignore:ONNX Runtime runs the model")


def sum_of_positives(x):
    """`Compress` has a shape that depends on the data."""
    flat = x.op("Reshape", [-1])
    return flat.op("Compress", flat.op("Greater", 0.0)).op("ReduceSum").op("Reshape", [1, 1])


def hidden(x):
    return x.op("MatMul", normal(6, 9)).op("Tanh")


MODEL = model_of(lambda x: sum_of_positives(hidden(x)), [6])
TWIN = model_of(lambda x: hidden(x).op("Relu").op("ReduceSum"), [6])


def test_its_shapley_values_are_exact_and_one_warning_says_how_it_ran():
    explainer = Explainer(MODEL, R, "shapley", "cpu")
    with pytest.warns(OnnxCShapWarning, match="ONNX Runtime runs the model.*Compress") as caught:
        e, _ = explainer(X), explainer(X)
    assert len(caught) == 1
    np.testing.assert_allclose(e.values[0, :, 0], exact_values(MODEL, X[0], R), atol=1e-5)


@pytest.mark.parametrize("method", ["occlusion", "occlusion-patch", "kernel-shap", "lime"])
def test_each_method_gives_what_it_does_on_an_equal_model_that_is_lowered(method, tmp_path):
    found = explain_dataset(MODEL, X, tmp_path / "s.zarr", R, method=method, device="cpu").read()
    np.testing.assert_allclose(found.values, Explainer(TWIN, R, method, "cpu")(X).values, atol=1e-5)


def test_the_part_before_the_refused_node_still_shows_a_complex_input():
    def body(x):
        parts = [x.op("Gather", np.array(k), axis=-1) for k in (0, 1)]
        return sum_of_positives(
            modulus(*complex_layer("MatMul", *parts, complex_normal(0, 4, 5).astype("F"))) - 1.0
        )

    e = Explainer(model_of(body, [4, 2]), method="shapley", device="cpu")(normal(1, 4, 2))
    assert e.values.shape == (1, 4, 1) and np.iscomplexobj(e.data)


def test_a_stream_of_it():
    graph = TypedGraph()
    x, h = graph.input("x", [2], 1), graph.input("h", [1], 1)
    new = sum_of_positives(x + h)
    model, x = (
        with_outputs(graph, {"y": (new, [1, 1]), "hn": (new * 0.5, [1, 1])}),
        normal(1, 3, 2) + 1,
    )
    e = Explainer(model, None, "shapley", "cpu", stream=True)(x, [2])
    np.testing.assert_allclose(e.values.sum(), FrameByFrame(model, {"h": "hn"})(x[0])[2], 1e-5)


def test_a_refusal_names_the_ways_on_and_each_works(tmp_path, capsys):
    onnx.save(MODEL, path := tmp_path / "m.onnx")
    assert main(["explain", str(path)]) == 2
    *_, tensors, methods = capsys.readouterr().err.splitlines()
    assert "--method shapley" in methods
    assert not main(["explain", str(path), "--output-tensor", tensors.split("'")[-2]])


def test_an_output_whose_size_varies_and_an_operator_that_nobody_runs_are_refused():
    model = model_of(lambda x: (x + 9.0).op("Relu").op("NonZero").op("Cast", to=1), [6])
    with pytest.raises(InputError, match="depends on the data.*--output-tensor"):
        Explainer(model, None, "occlusion", "cpu")(X * 20)
    model = model_of(lambda x: hidden(x).op("Mystery", domain="com.acme"), [6])
    with pytest.raises(UnsupportedError, match="ONNX Runtime cannot run it either"):
        Explainer(model, None, "occlusion", "cpu")
    with pytest.raises(UnsupportedError, match="(?s)Mystery.*--plugin") as refusal:
        Explainer(model, device="cpu")
    assert "ONNX Runtime" not in str(refusal.value)


def detector():
    """Its first output lists the boxes that score highly, and its second all the logits."""
    graph = TypedGraph()
    logits = graph.input("x", [6], 1).op("MatMul", normal(6, 4))
    scores = logits.op("Sigmoid").op("Reshape", [-1])
    kept = scores.op("Greater", 0.7).op("NonZero").op("Reshape", [-1])
    outputs = {"kept": (scores.op("Gather", kept), ["n"]), "logits": (logits, [1, 4])}
    return with_outputs(graph, outputs)


def test_a_detectors_refusals_name_its_scores_and_its_other_outputs(tmp_path, capsys):
    onnx.save(model := detector(), path := tmp_path / "m.onnx")
    scores = next(node.output[0] for node in model.graph.node if node.op_type == "Sigmoid")
    for command in (["explain"], ["inspect"], ["explain", "--method", "shapley"]):
        assert main([*command, str(path)])
        text = "".join(capsys.readouterr())
        assert "'logits' [1, 4]" in text and f"{scores!r} [1, 4]" in text and "\\n" not in text
        assert ("if 'kept' has the same size" in text) == ("shapley" not in command)


def test_a_random_model_is_not_sent_to_the_runtime_and_is_refused_there():
    model = model_of(lambda x: hidden(x) + hidden(x).op("RandomNormalLike"), [6], opset=17)
    with pytest.raises(UnsupportedError, match="random") as refusal:
        Explainer(model, device="cpu")
    assert "shapley" not in str(refusal.value)
    with pytest.raises(UnsupportedError, match="two runs.*differ"):
        Explainer(model, R, "shapley", "cpu")(X)


def test_the_time_limit_counts_the_runtimes_work():
    def body(x):
        wide = x.op("MatMul", normal(6, 400)).op("Reshape", [400, 1]) * normal(1, 400)
        return sum_of_positives(wide.op("MatMul", wide).op("MatMul", wide))

    explainer = Explainer(model_of(body, [6]), None, "shapley", "cpu", time_limit=1e-3 / 3600)
    with pytest.raises(InputError, match="would take"):
        explainer(X[:1])


def tree(input_type=onnx.TensorProto.FLOAT):
    """3 if x₀ > 0 and x₁ > 0, and else 0."""
    node = onnx.helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=[0] * 5,
        nodes_nodeids=range(5),
        nodes_featureids=[0, 0, 1, 0, 0],
        nodes_modes=["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_values=[0.0] * 5,
        nodes_truenodeids=[1, 0, 3, 0, 0],
        nodes_falsenodeids=[2, 0, 4, 0, 0],
        target_treeids=[0] * 3,
        target_nodeids=[1, 3, 4],
        target_ids=[0] * 3,
        target_weights=[0.0, 0.0, 3.0],
    )
    x = onnx.helper.make_tensor_value_info("x", input_type, [None, 3])
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, 1])
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("ai.onnx.ml", 1)]
    graph = onnx.helper.make_graph([node], "tree", [x], [y])
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)


def test_a_tree_runs_on_many_rows_at_once(monkeypatch):
    rows, run = [], Session.__call__
    monkeypatch.setattr(Session, "__call__", lambda s, x: rows.append(len(x["x"])) or run(s, x))
    e = Explainer(tree(), None, "shapley", "cpu", threads=1)(np.float32([[1, 1, 1], [1, -1, 1]]))
    np.testing.assert_allclose(e.values[..., 0], [[1.5, 1.5, 0], [0, 0, 0]], atol=1e-6)
    assert max(rows) >= 8


def test_an_input_of_text_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="takes text in 'x'"):
        Explainer(tree(onnx.TensorProto.STRING), None, "shapley", "cpu")


def test_tokens_are_explained_beside_an_input_of_floats():
    graph, table = TypedGraph(), normal(5, 6)
    ids, gain = graph.input("ids", [3], 1, onnx.TensorProto.INT64), graph.input("gain", [1], 1)
    y = sum_of_positives(graph.constant(table).op("Gather", ids) * gain)
    model, given = with_outputs(graph, {"y": (y, [1, 1])}), {"ids": [[1, 4, 2]], "gain": [[2.0]]}
    e = Explainer(model, None, "shapley", "cpu")(given)
    sums = np.maximum(table, 0).sum(1)
    np.testing.assert_allclose(e.values["ids"][0, :, 0], sums[[1, 4, 2]] - sums[0], 1e-5)


def test_a_class_number_as_the_output_gets_a_pointer_to_the_scores(tmp_path, capsys):
    model = model_of(lambda x: hidden(x).op("ArgMax", axis=1).op("Cast", to=1), [6])
    onnx.save(model, path := tmp_path / "m.onnx")
    scores = next(node.output[0] for node in model.graph.node if node.op_type == "Tanh")
    assert not main(["explain", str(path), "--method", "occlusion"])
    assert f"--output-tensor {scores} explains the scores" in capsys.readouterr().out


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x + x.op("RandomNormalLike"),
        lambda x: x.op("Relu").op("NonZero").op("Cast", to=1),
    ],
)
def test_noise_or_a_varying_shape_is_not_taken_for_samples_that_mix(build):
    x = Graph().input("x", [6])
    data = np.float32(np.tri(3, 6) - 0.5)
    findings = validate(x.graph.model(build(x), [None]), data).findings
    assert [each.status for each in findings if each.check == "batch"] == ["not run"]
