"""The methods against closed forms and enumeration, and what all of them promise."""

import itertools
import math
import os

import numpy as np
import pytest
from graphs import Graph
from method_cases import (
    HEAD,
    SEEDED,
    cheap_options,
    cnn_features,
    cnn_outputs,
    complex_cnn,
    complex_layer,
    complex_normal,
    crelu,
    dense,
    entry,
    explain,
    modulus,
    polynomial,
    real_model,
)
from numpy.testing import assert_allclose

from onnxcshap import Explainer, Explanation
from onnxcshap.errors import InputError, UnsupportedError
from onnxcshap.methods.table import METHODS

MODEL, REFERENCES, SAMPLES = complex_cnn()
POLAR = [name for name, method in METHODS.items() if "polar" in method.options]


def values_of(model, x, method, r=None, **options):
    return explain(model, np.array([x], float), r, method, layout="real", **options).values.ravel()


@pytest.mark.parametrize(
    ("method", "shares"),
    [
        ("integrated-gradients", (3 / 4, 1 / 5)),
        ("shapley", (1 / 2, 1 / 3)),
        ("kernel-shap", (1 / 2, 1 / 3)),
        ("occlusion", (1, 1)),
    ],
)
def test_shares_of_the_slides_polynomial(method, shares):
    a, b, c = x = 1.5, 2.0, -0.75
    expected = np.dot(shares, [a * b**3, a**2 * b * c**2])
    assert values_of(polynomial(), x, method)[1] == pytest.approx(expected, 1e-9)


@pytest.mark.parametrize("spelling", ["Gemm", "sum"])
@pytest.mark.parametrize(
    ("method", "expected", "absorbed"),
    [("lrp-epsilon", (3, -1), 1), ("lrp-alpha-beta", (4.5, -3), 1.5), ("deep-taylor", (3, 0), 0)],
)
def test_relevance_of_one_neuron(method, expected, absorbed, spelling):
    def neuron(x):
        by_sum = (x * [3.0, -1.0]).op("ReduceSum", [1]) + 1.0
        return dense(x, [3, -1], [1.0]) if spelling == "Gemm" else by_sum

    e = explain(real_model(2, neuron), np.ones((1, 2)), None, method, layout="real")
    assert_allclose(e.values.ravel(), expected, atol=2e-6)
    assert e.absorbed.item() == pytest.approx(absorbed, abs=2e-6)


def test_reveal_cancel_shows_what_rescale_hides():
    model = real_model(2, lambda x: (entry(x, 0) - entry(x, 1)).op("Relu"))
    assert_allclose(values_of(model, (5, 2), "reveal-cancel"), (4, -1))
    assert_allclose(values_of(model, (5, 2), "deeplift"), (5, -2))


def test_reveal_cancel_of_a_wider_neuron_is_the_game_of_its_two_signs():
    weights, x, r = np.array([2, -1, 0.5, 3]), np.array([1, 2, -1, 0.5]), np.array([0, 1, 1, -1.0])
    terms, start = weights * (x - r), weights @ r + 0.25
    up, down = terms[terms > 0].sum(), terms[terms < 0].sum()
    g = [np.tanh(start + change) for change in (0, up, down, up + down)]
    slopes = (g[1] - g[0] + g[3] - g[2]) / (2 * up), (g[2] - g[0] + g[3] - g[1]) / (2 * down)
    model = real_model(4, lambda x: dense(x, weights, [0.25]).op("Tanh"))
    assert_allclose(values_of(model, x, "reveal-cancel", r), terms * np.where(terms > 0, *slopes))


@pytest.mark.parametrize("method", ["lrp-epsilon", "lrp-alpha-beta", "deep-taylor"])
@pytest.mark.parametrize("after", ["nothing", "bias", "Sigmoid"])
def test_relevance_stays_bounded_at_a_residual_add(method, after):
    def formula(x):
        total = entry(x, 0) + entry(x, 1)
        ends = {"nothing": total, "bias": dense(total, [1], [1.0]), "Sigmoid": total.op("Sigmoid")}
        return ends[after]

    found = values_of(real_model(2, formula), (1, -0.999999), method, dtype="float32")
    assert 0 < abs(found).max() <= 2


def test_the_relevance_of_a_bias_is_reported():
    e = explain(real_model(1, lambda x: x * 2.0 + 1.0), np.ones((1, 1)), None, "lrp-epsilon")
    assert_allclose([e.values.item(), e.absorbed.item()], [2, 1], atol=1e-6)


def test_deep_taylor_conserves_relevance_through_complex_layers():
    e = explain(MODEL, SAMPLES, None, "deep-taylor", "all")
    assert_allclose(e.values.sum((1, 2, 3)), cnn_outputs(SAMPLES), 1e-10)


def pair_model(formula, size=1):
    graph = Graph()
    return graph.model(formula(graph.input("re", [size]), graph.input("im", [size])), [1])


@pytest.mark.parametrize("method", ["integrated-gradients", "shapley", "lrp-epsilon", "occlusion"])
def test_a_complex_value_is_one_feature(method):
    e = explain(pair_model(modulus), np.array([[3 + 4j]]), None, method)
    assert e.values.item() == pytest.approx(5)


def test_the_residual_of_integrated_gradients_is_the_jump():
    def real_part_of_z_relu(re, im):
        return re * re.op("Greater", 0.0).op("And", im.op("Greater", 0.0)).op("Cast", to=1)

    x, r = np.array([[2 + 1j]]), np.array([[2 - 1j]])
    e = explain(pair_model(real_part_of_z_relu), x, r, "integrated-gradients")
    assert e.residual.item() == pytest.approx(-2)


def test_deeplift_takes_the_mean_and_expected_deeplift_each_reference():
    mean = explain(MODEL, SAMPLES, REFERENCES.mean(0), "expected-deeplift")
    assert_allclose(explain(MODEL, SAMPLES, REFERENCES, "deeplift").values, mean.values, atol=1e-12)
    each = [explain(MODEL, SAMPLES, r, "deeplift").values for r in REFERENCES]
    found = explain(MODEL, SAMPLES, REFERENCES, "expected-deeplift").values
    assert_allclose(found, np.mean(each, 0), atol=1e-12)


MASK = np.arange(32).reshape(2, 4, 4) % 7


def enumerated_shapley(x):
    def worth(members):
        return cnn_outputs(np.where(np.isin(MASK, members), x, REFERENCES)).mean(0)

    return [
        sum(
            (worth([*others, i]) - worth(others)) / (7 * math.comb(6, size))
            for size in range(7)
            for others in itertools.combinations(set(range(7)) - {i}, size)
        )
        for i in range(7)
    ]


@pytest.mark.parametrize("method", ["shapley", "kernel-shap"])
def test_exact_shapley_values_of_groups(method):
    e = explain(MODEL, SAMPLES[:1], REFERENCES, method, "all", groups=MASK)
    assert_allclose(e.group_values[0], enumerated_shapley(SAMPLES[0]), atol=1e-8)
    assert e.standard_errors is None


@pytest.mark.parametrize(
    ("method", "samples", "truth"),
    [
        ("shapley", 300, {"method": "shapley"}),
        ("kernel-shap", 2000, {"method": "shapley"}),
        ("lime", 2000, {"method": "lime", "samples": 2**16}),
        ("expected-gradients", 480, {"method": "integrated-gradients", "steps": 1000}),
    ],
)
def test_standard_errors_measure_the_error(method, samples, truth):
    given = {"targets": "all", "groups": np.arange(32).reshape(2, 4, 4) % 13}
    exact = explain(MODEL, SAMPLES, REFERENCES, **truth, **given).group_values
    e = explain(MODEL, SAMPLES, REFERENCES, method, samples=samples, **given)
    assert 0.6 < np.sqrt(np.mean(((e.group_values - exact) / e.standard_errors) ** 2)) < 1.5


def test_shapley_samples_above_twenty_players_and_keeps_its_sum():
    e = explain(MODEL, SAMPLES[:1], REFERENCES, "shapley")
    assert e.standard_errors.shape == e.values.shape
    change = cnn_outputs(SAMPLES[:1])[0, 0] - cnn_outputs(REFERENCES)[:, 0].mean()
    assert e.values.sum() == pytest.approx(change, 1e-10)


@pytest.mark.parametrize("method", list(METHODS))
def test_a_sample_gets_the_same_values_in_any_batch_and_tiling(method):
    options = {"targets": [0, 2], **cheap_options(method)}
    together = explain(MODEL, SAMPLES, REFERENCES, method, **options)
    assert together.values.shape == (*SAMPLES.shape, 2) and together.values.any()
    counts = []
    small = Explainer(
        MODEL, REFERENCES, method, "cpu", "float64", memory_limit=9000, **cheap_options(method)
    )
    found = small(SAMPLES[[3, 1]], [0, 2], lambda done, total: counts.append(done / total))
    assert_allclose(found.values, together.values[[3, 1]], atol=1e-9)
    assert counts == sorted(counts) and counts[-1] == 1


@pytest.mark.parametrize("method", SEEDED)
def test_the_seed_chooses_the_draws(method):
    budget = {"refine" if method == "deepcshap" else "samples": 8}
    a, b = (explain(MODEL, SAMPLES, REFERENCES, method, **budget, seed=s).values for s in (1, 2))
    assert not np.allclose(a, b)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("channel", lambda c, h, w: c),
        (3, lambda c, h, w: h // 3 * 2 + w // 3),
        ("patch:4,2", lambda c, h, w: w // 2),
        ("band:2", lambda c, h, w: h // 2),
        ("band:1:-1", lambda c, h, w: w),
        (10 * np.arange(4), lambda c, h, w: w),
    ],
)
def test_groups_add_up_their_features(groups, expected):
    e, mask = explain(MODEL, SAMPLES, groups=groups), expected(*np.indices((2, 4, 4)))
    np.testing.assert_array_equal(e.groups, mask)
    sums = [e.values[:, mask == group].sum(1) for group in range(mask.max() + 1)]
    assert_allclose(e.group_values, np.stack(sums, 1), atol=1e-12)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "gradcam"])
def test_a_layer_is_the_input_of_the_rest(method):
    graph = Graph()
    re, im = (graph.input(name, [3, 3, 3]).op("Flatten") for name in ("re", "im"))
    rest = graph.model(modulus(*complex_layer("MatMul", re, im, HEAD)), [3])
    references = REFERENCES.mean(0, keepdims=True) if method == "deeplift" else REFERENCES
    x, r = (crelu(cnn_features(z)) for z in (SAMPLES, references))
    expected = explain(rest, x, r, method, **cheap_options(method))
    found = explain(MODEL, SAMPLES, REFERENCES, method, layer=("a", "b"), **cheap_options(method))
    assert_allclose(found.data, x, atol=1e-12)
    assert_allclose(found.values, expected.values, atol=1e-7)


def test_what_bypasses_a_layer_stays_at_the_sample():
    graph = Graph()
    x = graph.input("x", [2])
    inner = x.op("Tanh")
    model, samples = graph.model(dense(inner * x, [1, 2]), [1]), np.array([[1, 2.0], [-1, 0.5]])
    e = explain(model, samples, None, "deepcshap", layer=inner.name, layout="real")
    assert_allclose(e.values[..., 0], np.tanh(samples) * samples * [1, 2])


@pytest.mark.parametrize("sees", ["magnitude", "phase"])
@pytest.mark.parametrize("method", POLAR)
def test_a_network_that_sees_only_magnitude_or_phase(method, sees):
    def formula(re, im):
        seen = modulus(re, im) if sees == "magnitude" else re / modulus(re, im)
        return dense(dense(seen, np.cos(np.arange(12)).reshape(3, 4)).op("Tanh"), [1, -2, 3, 1])

    x, r = complex_normal(4, 2, 3), complex_normal(5, 3, 3)
    e = explain(pair_model(formula, 3), x, r, method, polar=True)
    assert abs(e.values).min() > 1e-4
    assert_allclose(getattr(e, sees), e.values, atol=1e-9)
    assert_allclose(e.magnitude + e.phase, e.values, atol=1e-12)


def test_the_polar_split_of_a_real_part():
    x, r = 2 * np.exp([[0.5j]]), 3 * np.exp([[2j]])
    e = explain(pair_model(lambda re, im: re + im * 0.0), x, r, polar=True)
    assert e.magnitude.item() == pytest.approx((2 - 3) * (np.cos(0.5) + np.cos(2)) / 2)
    assert e.phase.item() == pytest.approx((np.cos(0.5) - np.cos(2)) * (2 + 3) / 2)


@pytest.mark.parametrize(
    ("method", "options", "fields"),
    [
        ("shapley", {"samples": 4, "polar": True}, "standard_errors magnitude phase"),
        ("lrp-epsilon", {}, "absorbed"),
    ],
)
def test_a_file_keeps_the_optional_fields(method, options, fields, tmp_path):
    e = explain(MODEL, SAMPLES, REFERENCES, method, groups="channel", **options)
    e.save(tmp_path / "e.npz")
    loaded = Explanation.load(tmp_path / "e.npz")
    for name in ("groups", "group_values", *fields.split()):
        assert getattr(e, name).size
        np.testing.assert_array_equal(getattr(loaded, name), getattr(e, name))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("gradient", {"steps": 3}, "gradient does not take the option 'steps'.*integrated"),
        ("gradient", {"guard": False, "check": True}, "does not take the option 'check'"),
        ("deepcshap", {"stpes": 3}, "does not take the option 'stpes'"),
        ("shapley", {"split": "symmetric"}, "does not take the option 'split'"),
        ("gradient", {"reduce": "max"}, "reduce must be 'sum' or 'abs'"),
        ("integrated-gradients", {"steps": 2.5}, "steps must be a whole number"),
        ("lrp-epsilon", {"epsilon": float("nan")}, "epsilon must be a finite number"),
        ("lrp-alpha-beta", {"alpha": 3, "beta": 1}, "alpha less beta must be 1"),
        ("occlusion-patch", {"patch": 2, "stride": 3}, "skips features"),
        ("occlusion-patch", {"patch": (1, 1, 1, 1)}, "4 sizes do not fit"),
        ("shapley", {"groups": "rows"}, "groups must be"),
        ("shapley", {"groups": 0}, "groups must be"),
        ("deepcshap", {"groups": np.zeros((3, 3), int)}, r"shape \(3, 3\)"),
        ("deepcshap", {"groups": np.zeros((4, 4))}, "must hold integers"),
        ("deepcshap", {"layer": "c"}, "'c' is not a tensor"),
        ("deepcshap", {"layer": "a", "polar": True}, "polar needs complex features"),
        ("gradcam", {"layer": "y"}, "channels and positions"),
        ("shapley", {"samples": 2**31}, "would take about .* (days|hours).*groups"),
        ("deepcshap", {"time_limit": 0}, "positive number of hours"),
    ],
)
def test_bad_options(method, options, message):
    with pytest.raises(InputError, match=message):
        explain(MODEL, np.tile(SAMPLES, (8, 1, 1, 1)), REFERENCES, method, **options)


def test_gradcam_needs_a_convolution():
    with pytest.raises(InputError, match="gradcam needs a convolution"):
        values_of(polynomial(), (1, 1, 1), "gradcam")


def test_tokens_have_no_gradient_but_their_embedding_has():
    graph, table = Graph(), np.arange(8.0).reshape(4, 2)
    embedding = graph.op("Gather", table, graph.input("x", [3], element_type=7))
    model, x = graph.model(dense(embedding.op("Flatten"), np.ones(6)), [1]), np.array([[3, 0, 1]])
    with pytest.raises(UnsupportedError, match="tokens have no gradient"):
        explain(model, x, None, "gradient")
    with pytest.raises(InputError, match="tokens have no mean"):
        explain(model, x, np.array([[0, 0, 0], [1, 1, 1]]), "deeplift")
    e = explain(model, x, None, "gradient-x-input", layer=embedding.name)
    assert_allclose(e.values[0, ..., 0], table[x[0]])
    assert_allclose(explain(model, x, None, "occlusion").values.ravel(), [12, 0, 4])


@pytest.mark.parametrize(
    ("method", "x", "r", "where"),
    [
        ("gradient", (1, -1), (1, 1), "at sample 0"),
        ("lime", (1, 1), (1, -1), "at reference 0"),
        ("occlusion", (1, 1), (-1, -1), "at a mix of a reference and sample 0"),
        ("shapley", (1, 1), (-1, -1), "at a mix of a reference and sample 0"),
    ],
)
def test_what_is_not_finite_names_its_cause(method, x, r, where):
    model = real_model(2, lambda x: (entry(x, 0) * entry(x, 1)).op("Log"))
    with pytest.raises(InputError, match=f"not finite {where}, from Log"):
        values_of(model, x, method, np.array([r], float))


def test_the_methods_take_turns_on_real_exports(shared):
    """Each model gets one method. `ONNXCSHAP_SWEEP=1` gives each model all of them."""
    refusals = []
    for turn, folder in enumerate(sorted((shared / "exports").iterdir())):
        r, x = (
            {name: array[:count] for name, array in np.load(folder / f"{file}.npz").items()}
            for file, count in (("background", 2), ("inputs", 2))
        )
        others = list(METHODS)[1:]
        for method in others if os.environ.get("ONNXCSHAP_SWEEP") else [others[turn % len(others)]]:
            options = {"groups": 16, "dtype": "float32", **cheap_options(method)}
            try:
                e = explain(folder / "model.onnx", x, r, method, None, **options)
            except InputError as error:
                refusals.append((method, str(error)[:7]))
            else:
                assert e.group_values.any(), (folder.name, method)
    assert set(refusals) <= {("gradcam", "gradcam")}
