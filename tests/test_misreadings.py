"""Results that were once wrong or misnamed with no message, each on a small model."""

import copy
import json
import pickle

import numpy as np
import onnx
import pytest
from graphs import Graph
from onnx import TensorProto, helper, numpy_helper

from onnxcshap import (
    Difference,
    Explainer,
    Explanation,
    PhaseScrambled,
    explain_dataset,
    export,
    interactions,
)
from onnxcshap.cli.main import main
from onnxcshap.display.plots.view import views_of
from onnxcshap.errors import InputError
from onnxcshap.frontend.registry import LOWERINGS
from onnxcshap.validation import spot_check


def in_float64(offset, weight):
    """tanh(weight · (x − offset))."""
    nodes = [("Sub", ["x", "o"], ["d"]), ("Mul", ["d", "w"], ["s"]), ("Tanh", ["s"], ["y"])]
    ports = [[helper.make_tensor_value_info(n, TensorProto.DOUBLE, ["batch", 2])] for n in "xy"]
    constants = [
        numpy_helper.from_array(np.float64(v), n)
        for n, v in zip("ow", (offset, weight), strict=True)
    ]
    graph = helper.make_graph([helper.make_node(*n) for n in nodes], "g", *ports, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@pytest.mark.parametrize(("offset", "weight"), [(2.4e9, 0.1), (0, 1e60)])
def test_a_float64_model_runs_in_float64(offset, weight, tmp_path):
    model, r = in_float64(offset, weight), np.full((1, 2), float(offset))
    x = r + np.array([0.5, -1]) / weight
    e = Explainer(model, r)(x, "all")
    np.testing.assert_allclose(e.values[0], np.diag(np.tanh([0.5, -1])), 1e-12)
    with pytest.raises(InputError, match="needs its float64"):
        export(model, r, tmp_path / "e.onnx", inputs=x)


def test_a_feature_that_never_turns_has_no_phase_share():
    graph = Graph()
    total = graph.input("z", [2, 2]).op("ReduceSum", [1], keepdims=0)
    model = graph.model(total.op("ReduceL2", [-1]), [1])
    for method in ("deepcshap", "shapley"):
        e = Explainer(model, np.array([1, 4 + 0j]), method, polar=True)(np.array([3, -4 + 0j]), 0)
        assert abs(e.phase[0, 0, 0]) < 1e-6 and abs(e.magnitude[0, 1, 0]) < 1e-6
        assert abs(e.values[0, 1, 0]) > 1 and (method == "shapley" or abs(e.values[0, 0, 0]) > 1)


@pytest.mark.parametrize("shape", [(6,), (3, 3, 4, 4), (6, 5, 5), (5, 5, 6)])
def test_real_channels_are_not_scrambled(shape):
    graph, rng = Graph(), np.random.default_rng(0)
    flat = graph.input("t", [*shape, 2]).op("Flatten")
    model = graph.model(flat.op("MatMul", rng.normal(size=(2 * np.prod(shape), 1))), [1])
    z = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    real = {
        1: np.s_[:3],
        4: np.s_[[0, 1, 2], [0, 1, 2]],
        3: np.s_[:3] if shape[0] == 6 else np.s_[..., :3],
    }
    z[real[len(shape)]] = z[real[len(shape)]].real
    values = Explainer(model, PhaseScrambled(4), layout="axis:-1")(z[None], 0).values[0, ..., 0]
    assert np.array_equal(values == 0, z.imag == 0)


@pytest.mark.parametrize("method", ["gradient-x-input", "integrated-gradients", "guided-c"])
def test_a_gradient_that_rounding_makes_zero_is_refused(method):
    graph = Graph()
    model = graph.model((graph.input("x", [3]) * 8.0).op("Round").op("Tanh"), [3])
    with pytest.raises(InputError, match="zero everywhere, since Round 'Round1'.*deepcshap"):
        Explainer(model, method=method)(np.ones(3))


def test_a_zero_second_derivative_is_no_fault():
    graph = Graph()
    model = graph.model(graph.input("x", [3]).op("Relu"), [3])
    assert not interactions(model, np.ones(3), np.full(3, 2.0), exact=False).pairwise.any()


def test_columns_are_read_by_name_and_name_the_features(linear_model, tmp_path):
    pandas, (path, weights) = pytest.importorskip("pandas"), linear_model
    x, r = np.random.default_rng(0).normal(size=(2, 3, 5))
    inputs, background = (pandas.DataFrame(a, columns=list("abcde")) for a in (x, r))
    e = Explainer(path, background)(inputs[list("ecabd")], 0)
    store = explain_dataset(path, inputs[list("ecabd")], tmp_path / "s.zarr", background, targets=0)
    for found in (e, store.read()):
        np.testing.assert_allclose(found.values[..., 0], (x - r.mean(0)) * weights[:, 0], atol=1e-5)
    e.save(tmp_path / "e.npz")
    e = Explanation.load(tmp_path / "e.npz")
    assert views_of(e, None, None)[0].labels == list(e.to_shap().feature_names) == list("abcde")


def test_a_difference_is_named_by_both_classes(linear_model, tmp_path):
    e = Explainer(linear_model[0])(np.ones(5), Difference(2, 1))
    e.save(tmp_path / "e.npz")
    e, names = Explanation.load(tmp_path / "e.npz"), ["Water", "Wheat", "Rape", "Beet"]
    e.report(tmp_path / "r.html", class_names=names)
    assert "Rape minus Wheat" in (tmp_path / "r.html").read_text()
    texts = e.plot(class_names=names).findobj(lambda artist: hasattr(artist, "get_text"))
    assert any("Rape minus Wheat" in text.get_text() for text in texts)


def test_a_summary_names_samples_as_their_files_do(linear_model, tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(300, 5))
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "in").mkdir()
    for name in ("cat", "dog"):
        np.save(tmp_path / "in" / f"{name}.npy", x[0])

    def printed(source, *options):
        assert (
            main(["explain", str(linear_model[0]), "--input", f"{tmp_path / source}", *options])
            == 0
        )
        return capsys.readouterr().out

    for sample in json.loads(printed("x.npy:take=5", "--json", "--target", "0"))["samples"]:
        expected = x[int(sample["name"])] @ linear_model[1][:, 0]
        assert sample["targets"][0]["output"] == pytest.approx(expected, abs=1e-5)
    assert "sample dog.npy: prediction" in printed("in")


def test_an_explainer_can_be_copied_and_sent(linear_model):
    path, weights = linear_model
    x, r = np.random.default_rng(0).normal(size=(2, 3, 5))
    explainer, expected = Explainer(path, r, refine=8), (x - r.mean(0))[..., None] * weights
    r[:] = 0
    for other in (copy.deepcopy(explainer), pickle.loads(pickle.dumps(explainer))):
        assert other.settings == explainer.settings
        np.testing.assert_allclose(other(x, "all").values, expected, atol=1e-5)


def test_the_command_line_catches_a_misread_operator(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    graph = Graph()
    onnx.save(graph.model(graph.input("x", [3]).op("Tanh"), [3]), tmp_path / "m.onnx")
    command = ["explain", str(tmp_path / "m.onnx")]
    monkeypatch.setattr(spot_check, "expected_seconds", lambda *given: 0)
    assert main(command) == 0
    monkeypatch.setitem(LOWERINGS, ("", "Tanh"), lambda node, x: x.apply("sinh"))
    assert main(command) == 1
    assert "differs from ONNX Runtime's" in capsys.readouterr().err
    assert main([*command, "--no-runtime-check"]) == 0


def test_a_missing_input_is_named_before_compiling(tmp_path, monkeypatch, capsys):
    graph = Graph()
    onnx.save(
        graph.model(graph.input("x", [3]) + graph.input("state", [3]), [3]), tmp_path / "m.onnx"
    )
    np.savez(tmp_path / "x.npz", x=np.ones((2, 3)))
    monkeypatch.delattr(Explainer, "__init__")
    assert main(["explain", str(tmp_path / "m.onnx"), "--input", str(tmp_path / "x.npz")]) == 2
    assert "'state'" in capsys.readouterr().err
