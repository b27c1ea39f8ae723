"""The operators of ai.onnx.ml, and classifiers whose label comes first, judged by ONNX Runtime."""

import numpy as np
import pytest
from exported import assert_matches_explainer
from graphs import Graph
from judge import assert_sums_match, run_one_at_a_time
from onnx import TensorProto, helper
from varying_reads import finished

import onnxcshap
from onnxcshap import Explainer
from onnxcshap.errors import InputError

ML = "ai.onnx.ml"
RNG = np.random.default_rng(0)
X, R = np.split(RNG.normal(size=(6, 4)).astype(np.float32), 2)
X[:, 0], R[:, 0] = [1, 2, 0], [2, 0, 5]
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")


def numbers(count, scale=1.0, shift=0.0):
    return (RNG.normal(size=count) * scale + shift).tolist()


def weights(rows, transform):
    """Small enough for a probit, which takes a chance."""
    scale = 0.01 if transform == "PROBIT" else 1
    given = {"coefficients": numbers(4 * rows, scale), "intercepts": numbers(rows, scale, 0.5)}
    return given | {"post_transform": transform}


def machine(kernel):
    vectors = {"n_supports": 3, "support_vectors": numbers(12), "coefficients": numbers(3)}
    return vectors | {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "rho": [0.2]}


NODES = [
    ("Scaler", {"offset": numbers(4), "scale": numbers(4)}),
    ("Scaler", {"offset": [0.5], "scale": [2.0]}),
    *[("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")],
    ("Binarizer", {"threshold": 0.3}),
    ("Imputer", {"imputed_value_floats": numbers(4), "replaced_value_float": 2.0}),
    ("Imputer", {"imputed_value_floats": [1.0], "replaced_value_float": np.nan}),
    ("OneHotEncoder", {"cats_int64s": [2, 0, 1], "zeros": 1}),
    *[("FeatureVectorizer", {"inputdimensions": [width]}) for width in (3, 6)],
    *[("LinearRegressor", weights(n, t) | {"targets": n}) for n in (1, 3) for t in TRANSFORMS],
    *[
        ("LinearClassifier", weights(n, t) | {"classlabels_ints": [4, 7, 9][: max(n, 2)]})
        for n in (1, 2, 3)
        for t in TRANSFORMS
        if (n, t) != (1, "PROBIT")  # where ONNX Runtime leaves a column unwritten
    ],
    *[("SVMRegressor", machine(kernel)) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")],
    ("SVMRegressor", {"coefficients": numbers(4), "rho": [0.2], "kernel_params": [0.0] * 3}),
]


@pytest.mark.parametrize(("op_type", "attributes"), NODES)
def test_an_operator_matches_onnx_runtime(op_type, attributes):
    x = Graph().input("x", [4], batch=1)
    if op_type == "LinearClassifier":
        label, scores = x.op(op_type, results=2, domain=ML, **attributes)
        y = scores.op("Concat", label.op("Cast", to=1).op("Unsqueeze", [1]), axis=1)
    else:
        y = x.op(op_type, domain=ML, **attributes)
    model = finished(y)
    explanation = Explainer(model, R, guard=False)(X, "all")
    wanted = run_one_at_a_time(model, {"x": X})[0][:, 0]
    np.testing.assert_allclose(explanation.outputs, wanted, 1e-4, 1e-4)
    if attributes.get("post_transform") != "PROBIT":  # which loses digits near ½ in float32
        assert_sums_match(model, {"x": X}, {"x": R}, explanation)


def classifier(labels, has_map):
    """As skl2onnx writes a logistic regression. Returns it, and the same for its scores alone."""
    graph, is_text = Graph(), isinstance(labels[0], str)
    given = {"coefficients": np.sin(np.arange(12.0)).tolist(), "intercepts": [0.1, 0.2, 0.3]}
    given["classlabels_strings" if is_text else "classlabels_ints"] = labels
    x = graph.input("x", [4], batch=None)
    label, scores = x.op(
        "LinearClassifier", results=2, domain=ML, post_transform="SOFTMAX", **given
    )
    model, alone = finished(scores), finished(scores)
    key = TensorProto.STRING if is_text else TensorProto.INT64
    kind, last = helper.make_tensor_type_proto(TensorProto.FLOAT, [None, 3]), ("Identity", {})
    if has_map:
        value = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
        kind = helper.make_sequence_type_proto(helper.make_map_type_proto(key, value))
        last = "ZipMap", {"domain": ML, f"classlabels_{'strings' if is_text else 'int64s'}": labels}
    del model.graph.node[1:], model.graph.output[:], model.graph.initializer[:]
    model.graph.node.append(helper.make_node("Identity", [label.name], ["label"]))
    model.graph.node.append(helper.make_node(last[0], [scores.name], ["chances"], **last[1]))
    model.graph.output.append(helper.make_tensor_value_info("label", key, [None]))
    model.graph.output.append(helper.make_value_info("chances", kind))
    return model, alone


@pytest.mark.parametrize("has_map", [True, False])
@pytest.mark.parametrize("labels", [[9, 4, 7], ["wheat", "rape", "rye"]])
def test_the_probabilities_are_explained_where_the_label_comes_first(labels, has_map, tmp_path):
    model, alone = classifier(labels, has_map)
    assert_sums_match(alone, {"x": X}, {"x": R}, Explainer(model, R)(X))
    report = onnxcshap.validate(model, X, R)
    assert report.passed, report
    found = assert_matches_explainer(model, {"x": X}, R, tmp_path / "explainer.onnx")
    if labels[0] == 9:
        np.testing.assert_array_equal(found["label"], np.take(labels, found["chances"].argmax(1)))


def test_the_keys_of_a_map_name_the_classes():
    explainer = Explainer(classifier(["wheat", "rape", "rye"], True)[0], R)
    np.testing.assert_array_equal(explainer(X, "rye").values, explainer(X, [2]).values)


def with_gaps(array, *places):
    array = array.copy()
    array[tuple(zip(*places, strict=True))] = np.nan
    return array


def imputing():
    """The last column and the first are imputed, and the others are used as they are."""
    x = Graph().input("x", [4])
    fill = {"imputed_value_floats": [3.0, -1.0], "replaced_value_float": np.nan}
    filled = x.op("ArrayFeatureExtractor", [3, 0], domain=ML).op("Imputer", domain=ML, **fill)
    return x.graph.model((filled * x.op("Gather", [1, 2], axis=1)).op("Tanh"), [2])


def one_tree():
    """Gives 1 where the first column is below 0.5 or missing, and else 5."""
    x = Graph().input("x", [4])
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.5] * 3}
    nodes |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    nodes |= {"modes": ["BRANCH_LT", "LEAF", "LEAF"], "missing_value_tracks_true": [1, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [1.0, 5.0]}
    given = {f"nodes_{k}": v for k, v in nodes.items()} | {
        f"target_{k}": v for k, v in leaves.items()
    }
    return x.graph.model(x.op("TreeEnsembleRegressor", domain=ML, n_targets=1, **given), [1])


@pytest.mark.parametrize("method", ["deepcshap", "shapley"])
def test_an_imputer_takes_nan(method):
    x, r = with_gaps(X, (0, 0), (1, 3)), with_gaps(R, (2, 0), (2, 3))
    explainer = Explainer(imputing(), r, method=method)
    assert_sums_match(imputing(), {"x": x}, {"x": r}, explainer(x, "all"))
    with pytest.raises(InputError, match=r"NaN at index \(1, 2\).*before any imputer"):
        explainer(with_gaps(X, (1, 2)))


def test_a_table_may_lack_what_is_imputed():
    table = pytest.importorskip("pandas").DataFrame(X).astype({0: "Int64", 3: "Float32"})
    table.iloc[0, 0] = table.iloc[1, 3] = None
    explainer = Explainer(imputing(), R)
    wanted = explainer(with_gaps(X, (0, 0), (1, 3)), [0, 1])
    np.testing.assert_array_equal(explainer(table, [0, 1]).values, wanted.values)


@pytest.mark.filterwarnings("ignore::onnxcshap.errors.OnnxCShapWarning")
def test_a_tree_takes_nan():
    explanation = Explainer(one_tree(), with_gaps(R, (1, 0)), method="shapley")(
        with_gaps(X, (0, 0))
    )
    np.testing.assert_allclose(
        explanation.values[:, :, 0].sum(1), np.array([1, 5, 1]) - 11 / 3, 1e-6
    )
    assert not explanation.values[:, 1:].any()
