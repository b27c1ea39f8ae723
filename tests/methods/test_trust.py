"""Refining, the guard and the check, against enumerated Shapley values and closed forms."""

import json

import numpy as np
import onnx
import pytest
from graphs import Graph
from method_cases import complex_cnn
from shapley import distance, exact_values, excess

from onnxcshap import Explainer, Explanation, explain_dataset, export, validate
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError, UnstableError


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def network(width):
    graph = Graph()
    hidden = graph.input("x", [width]).op("MatMul", normal(0, width, 6)).op("Tanh")
    return graph.model((hidden * hidden.op("MatMul", normal(1, 6, 6))).op("Relu"), [6])


def triples(count):
    """Σ x₀x₁x₂ over triples, against zeros: each factor's Shapley value is a third of its term."""
    graph, x = Graph(), normal(0, 3, count) + 1
    a, b, c = graph.input("x", [3, count]).op("Split", results=3, axis=1, num_outputs=3)
    model = graph.model((a * b * c).op("ReduceSum", [2], keepdims=0), [1])
    return model, x, np.tile(x.prod(0) / 3, 3)


def test_few_players_are_enumerated():
    model, x, r = network(5), normal(2, 5), normal(3, 3, 5)
    e = Explainer(model, r, refine=64)(x, 1)
    np.testing.assert_allclose(e.values.ravel(), exact_values(model, x, r, target=1), 0, 1e-5)
    assert not e.standard_errors.any()


@pytest.mark.parametrize("count", [4, 20], ids=["regression", "chains"])
def test_a_larger_budget_comes_closer_and_knows_its_errors(count):
    model, x, truth = triples(count)
    plain, some, more = (
        Explainer(model, layout="real", refine=budget)(x, 0) for budget in (0, 128, 2000)
    )
    distances = [distance(e.values, truth) for e in (plain, some, more)]
    assert distances[0] > 0.3 and distances[2] < min(0.07, distances[1])
    assert 0.5 < np.linalg.norm(more.standard_errors) / np.linalg.norm(truth) / distances[2] < 4
    assert abs(more.residual).max() < 1e-4


@pytest.mark.parametrize(("references", "budget"), [(1, 1), (1, 256), (3, 256), (40, 16)])
def test_a_linear_model_stays_exact_with_a_dominant_feature(references, budget):
    graph, weights = Graph(), normal(0, 60, 2) * np.logspace(3, -2, 60)[:, None]
    model = graph.model(graph.input("x", [60]).op("MatMul", weights), [2])
    x, r = normal(1, 60), normal(2, references, 60)
    e = Explainer(model, r, refine=budget, dtype="float64")(x, "all")
    expected = (x - r.mean(0, float))[:, None] * weights.astype(np.float32)
    np.testing.assert_allclose(e.values[0], expected, 0, 1e-9)


@pytest.mark.parametrize("groups", [None, 2, 8])
def test_refining_keeps_missingness_and_is_seeded_sample_by_sample(groups):
    model, x, r = network(40), normal(2, 3, 40), normal(3, 2, 40)
    x[:, ::3] = r[:, ::3] = 0.5
    x[2] = r[0] = r[1]
    explain = Explainer(model, r, refine=256, groups=groups)
    e = explain(x, "all")
    assert not e.values[:, ::3].any() and not e.values[2].any() and e.values[0, 1].any()
    np.testing.assert_allclose(explain(x[1], "all").values[0], e.values[1], 0, 1e-6)
    other = Explainer(model, r, refine=256, groups=groups, seed=1)(x, "all")
    assert np.array_equal(other.values, e.values) == (groups == 8)  # which are enumerated


def test_refining_in_little_memory_gives_the_same_values():
    model, x, _ = triples(20)
    roomy, tight = (
        Explainer(model, layout="real", refine=48, memory_limit=limit)(x, 0) for limit in (None, 1)
    )
    np.testing.assert_allclose(tight.values, roomy.values, 0, 1e-5)


def test_a_complex_output_and_an_inner_layer():
    graph, z = Graph(), normal(0, 30, 2)
    x = graph.input("x", [30, 2])
    inner = x * 2.0
    model = graph.model(inner * (inner * inner).op("ReduceMean", [1, 2]), [30, 2])
    whole, at_layer = (
        Explainer(model, layout="axis:2", refine=128, **options)(z, 4)
        for options in ({}, {"layer": inner.name})
    )
    assert np.iscomplexobj(whole.values) and abs(whole.residual).max() < 1e-4
    assert abs(at_layer.residual).max() < 1e-4
    np.testing.assert_allclose(at_layer.outputs, whole.outputs, rtol=1e-5)
    # Of z₄·Σ|z|², each other feature shares its term equally with feature 4.
    own = 8 * (z[4, 0] + 1j * z[4, 1]) * (z * z).sum(1) / 60
    truth = np.where(np.arange(30) == 4, (own.sum() + own[4]) / 2, own / 2)
    assert distance(whole.values, truth) < 0.01


def test_refining_and_the_check_on_cuda(cuda):
    model, references, samples = complex_cnn()
    options = {"dtype": "float64", "refine": 16, "check": True}
    ours, theirs = (
        Explainer(model, references, device=d, **options)(samples) for d in ("cuda", "cpu")
    )
    np.testing.assert_allclose(ours.values, theirs.values, 0, 1e-9)
    np.testing.assert_allclose(ours.distance, theirs.distance, 0, 1e-6)


def unruly(width=8, then=lambda x, y: y):
    """A norm whose gain, a dense layer between a logarithm and an exponential, no rule finds."""
    graph = Graph()
    x = graph.input("x", [width])
    level = ((x * x).op("ReduceMean", [-1]) + 1e-8).op("Log")
    gain = level.op("MatMul", np.full((1, width), -0.5)).op("Exp")
    return graph.model(then(x, (x * gain).op("MatMul", normal(0, width, 2))), [2])


def test_the_guard_redoes_only_absurd_samples():
    model, x = unruly(), normal(1, 2, 8) * np.float32([[1], [1e-6]])
    truth = exact_values(model, x[0], [0 * x[0]])
    raw, guarded = (Explainer(model, guard=guard)(x, 0) for guard in (False, True))
    assert excess(raw.values[0], truth) > 100 and not raw.refined.any()
    assert guarded.refined.tolist() == [True, False] and distance(guarded.values[0], truth) < 1e-4
    assert np.array_equal(guarded.values[1], raw.values[1].astype(guarded.values.dtype))


def test_the_guard_mends_many_players_and_too_small_a_budget():
    x = normal(1, 60)
    y = x / np.sqrt((x * x).mean()) * normal(0, 60, 2)[:, 0]
    nearly_exact = 2 * y - y.sum() * x * x / (x * x).sum()
    for options in ({}, {"refine": 2}):
        e = Explainer(unruly(60), **options)(x, 0)
        assert e.refined.all() and distance(e.values, nearly_exact) < 0.4


def test_large_values_that_really_cancel_are_left_alone():
    graph = Graph()
    model = graph.model(graph.input("x", [4]).op("MatMul", np.ones((4, 1))), [1])
    x = np.float32([1000, -1000, 500, -499])
    e = Explainer(model)(x, 0)
    assert not e.refined.any() and np.array_equal(e.values.ravel(), x)


def beyond_mending():
    """Not finite where feature 0 is present without feature 1."""
    first = np.eye(8)[:, [1]] - np.eye(8)[:, [0]]
    return unruly(then=lambda x, y: y + (x.op("MatMul", first) + 0.5).op("Log"))


def test_what_refining_cannot_mend_names_its_node():
    with pytest.raises(UnstableError, match=r"sample 0 .* from Mul 'Mul\d+' on.*background"):
        Explainer(beyond_mending())(np.append([1, 1], normal(1, 6)), 0)


def test_refining_names_a_mix_that_is_not_finite():
    with pytest.raises(InputError, match="not finite at a mix of .* from Log"):
        Explainer(beyond_mending(), refine=256)(np.append([1, 1], normal(1, 6)), 0)


def test_stores_validate_and_export_follow_the_guard(tmp_path):
    x = normal(1, 3, 8) * np.float32([[1], [1e-6], [1]])
    store = explain_dataset(unruly(), x, tmp_path / "s.zarr", check=True)
    assert store.read().refined.tolist() == [True, False, True]
    assert (store.read().distance < 0.1).all()
    x[:, :2] = [[1, 1], [1e-6, 1e-6], [1, 1]]
    assert list(explain_dataset(beyond_mending(), x, tmp_path / "t.zarr").failures()) == [0, 2]
    assert "the guard redid 2 samples" in str(validate(unruly(), x))
    with pytest.raises(UnstableError, match="from Mul"):
        export(unruly(), None, tmp_path / "e.onnx")
    assert not (tmp_path / "e.onnx").exists()
    assert export(unruly(), normal(2, 4, 8), tmp_path / "e.onnx").files


@pytest.mark.parametrize("references", [1, 3, 20])
def test_the_check_leaves_the_values_and_estimates_their_distance(references):
    model, x, r = network(8), normal(2, 8), normal(3, references, 8)
    plain, checked = (Explainer(model, r, check=check)(x, "all") for check in (False, True))
    assert np.array_equal(plain.values, checked.values) and plain.distance is None
    target = int(abs(plain.values[0]).sum(0).argmax())
    true = distance(plain.values[..., target], exact_values(model, x, r, target=target))
    assert true / 2 < checked.distance[0, target] < 2 * true
    if references == 1:
        assert checked.standard_errors is None
        return
    each = np.stack([Explainer(model)(x, "all", paired=one).values for one in r[:3]])
    if references == 3:
        np.testing.assert_allclose(checked.standard_errors, each.std(0, ddof=1) / 3**0.5, 0, 1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_command_line_checks_what_it_shows(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(8), "m.onnx")
    np.save("x.npy", normal(2, 6, 8))
    np.save("r.npy", normal(3, 4, 8))
    command = ["explain", "m.onnx", "--input", "x.npy", "--background", "r.npy", "-o", "e.npz"]

    def measured(*options):
        assert main([*command, *options]) == 0
        found = Explanation.load("e.npz").distance
        return capsys.readouterr().out, None if found is None else np.isfinite(found).sum()

    # However quick the explanation, the check has time here.
    checked = Explainer.checked
    monkeypatch.setattr(Explainer, "checked", lambda *given: checked(*given[:-1], 1e3))
    text, count = measured("--report", "r.html")
    assert count == 4 and "from the Shapley values" in text and "standard errors are" in text
    assert "from the Shapley values" in (tmp_path / "r.html").read_text()
    assert measured("--no-check")[1] is None and measured("--check")[1] == 6
    (target,) = json.loads(measured("--refine", "--json")[0])["samples"][0]["targets"]
    assert target["distance"] < 0.2
    monkeypatch.setattr(Explainer, "checked", lambda *given: checked(*given[:-1], 0))
    text, count = measured()
    assert count is None and "not checked" in text


def test_unpooling_stays_near_the_shapley_values_with_or_without_the_guard():
    graph, window = Graph(), {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled, indices = graph.input("x", [4, 4, 6]).op("MaxPool", results=2, **window)
    model = graph.model(pooled.op("Tanh").op("MaxUnpool", indices, **window), [4, 4, 6])
    x, references = np.split(np.random.default_rng(0).normal(size=(5, 4, 4, 6)), [2])
    truth = Explainer(model, references, "shapley", samples=120)(x, "all").values
    unguarded, guarded = (
        Explainer(model, references, guard=guard)(x, "all").values for guard in (False, True)
    )
    assert np.linalg.norm(unguarded - truth) < 0.5 * np.linalg.norm(truth)
    assert np.linalg.norm(guarded - truth) < 0.5 * np.linalg.norm(truth)
