"""The Taylor framework, the table of coefficients, and the commands for both."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Graph
from method_cases import (
    cnn_outputs,
    complex_cnn,
    complex_layer,
    complex_normal,
    dense,
    entry,
    explain,
    polynomial,
    real_model,
)
from numpy.testing import assert_allclose

from onnxcshap import Explanation, interactions
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError

X = np.array([[1.5, 2.0, -0.75]])
TERMS = {(0, 1): 1.5 * 2**3, (0, 1, 2): 1.5**2 * 2 * 0.75**2}


def expand(model, *arguments, **options):
    return interactions(model, *arguments, device="cpu", **options)


def test_the_slides_polynomial_has_just_its_two_terms():
    found = expand(polynomial(), X, None, 0)
    assert found.terms() == pytest.approx(TERMS)
    assert not found.first_order.any() and not found.independent.any()
    assert found.remainder.item() == pytest.approx(0, abs=1e-12)
    assert_allclose(found.pairwise[0, ..., 0], [[0, 12, 0], [12, 0, 0], [0, 0, 0]])


def test_own_terms_are_taken_at_each_reference():
    model = real_model(2, lambda x: entry(x, 0).op("Exp") + 3.0 * entry(x, 1))
    r = np.array([[0.5, 1], [-1, 0]])
    found, change = expand(model, np.array([[2, 4.0]]), r), 2 - r[:, 0]
    first = np.mean(np.exp(r[:, 0]) * change)
    assert_allclose(found.first_order.ravel(), [first, 10.5])
    assert_allclose(found.independent.ravel(), [np.exp(2) - np.exp(r[:, 0]).mean() - first, 0])
    assert found.terms() == {}


def test_the_shapley_taylor_index_follows_its_definition():
    model, references, samples = complex_cnn()
    mask = np.arange(32).reshape(2, 4, 4) % 4
    found = expand(model, samples[:1], references, 1, groups=mask)

    def difference(members, present):
        subsets = [s for n in range(len(members) + 1) for s in itertools.combinations(members, n)]
        mixes = [np.where(np.isin(mask, [*s, *present]), samples[0], references) for s in subsets]
        signs = [(-1) ** (len(members) - len(s)) for s in subsets]
        return np.dot(signs, [cnn_outputs(mix)[:, 1].mean() for mix in mixes])

    for order in (1, 2, 3, 4):
        for members, value in found.shapley_taylor(order).items():
            befores = [
                list(itertools.takewhile(lambda i, s=members: i not in s, turn))
                for turn in itertools.permutations(range(4))
            ]
            expected = [
                difference(members, b) for b in (befores if len(members) == order else [[]])
            ]
            assert value.item() == pytest.approx(np.mean(expected), abs=1e-9)


def test_the_second_order_expansion_has_autograds_hessian():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    w, v = (rng.normal(size=shape).astype(np.float32) / 3 for shape in ((24, 6), (6, 3)))
    x, r = rng.normal(size=(2, 1, 24))

    def formula(x):
        hidden = dense(x, w)
        gated = hidden.op("Tanh") * hidden.op("Gather", [1, 2, 3, 4, 5, 0], axis=1)
        return dense(gated + hidden.op("Relu"), v).op("Softmax")

    def f(x):
        hidden = x @ torch.tensor(w).double()
        return (
            (hidden.tanh() * hidden.roll(-1) + hidden.relu()) @ torch.tensor(v).double()
        ).softmax(0)[2]

    found, change = expand(real_model(24, formula, 3), x, r, 2), (x - r)[0]
    start = torch.tensor(r[0])
    first = torch.autograd.functional.jacobian(f, start).numpy() * change
    second = torch.autograd.functional.hessian(f, start).numpy() * np.outer(change, change)
    assert not found.is_exact
    assert_allclose(found.first_order.ravel(), first, atol=1e-12)
    assert_allclose(found.independent.ravel(), second.diagonal() / 2, atol=1e-12)
    assert_allclose(found.pairwise[0, ..., 0], second - np.diag(second.diagonal()), atol=1e-12)
    left = (f(torch.tensor(x[0])) - f(start)).item() - first.sum() - second.sum() / 2
    assert found.remainder.item() == pytest.approx(left)


@pytest.mark.parametrize("exact", [True, False])
def test_a_complex_square_has_complex_terms(exact):
    w, x, r, graph = (
        complex_normal(0, 3, 2),
        complex_normal(1, 1, 3),
        complex_normal(2, 1, 3),
        Graph(),
    )
    re, im = complex_layer("MatMul", graph.input("re", [3]), graph.input("im", [3]), w)
    parts = [part.op("Unsqueeze", [2]) for part in (re * re - im * im, 2.0 * re * im)]
    model = graph.model(parts[0].op("Concat", parts[1], axis=2), [2, 2])
    found, terms = expand(model, x, r, 1, exact=exact), (x - r)[0] * w[:, 1]
    assert_allclose(found.first_order.ravel(), 2 * (r @ w)[0, 1] * terms)
    assert_allclose(found.independent.ravel(), terms**2)
    assert_allclose(found.pairwise[0, ..., 0], 2 * np.outer(terms, terms) * (1 - np.eye(3)))
    assert len([axes for axes in found.plot().axes if axes.images]) == 2


@pytest.mark.parametrize("name", ["keras_lstm_tf2onnx_dyn", "cm_attn_legacy_dyn_functions"])
def test_close_to_the_reference_the_expansion_is_exact(shared, name):
    folder = shared / "exports" / name
    r, far = (
        {n: a[:1].astype(float) for n, a in np.load(folder / f"{file}.npz").items()}
        for file in ("background", "inputs")
    )
    x = {n: r[n] + 1e-4 * (far[n] - r[n]) for n in r}
    exact, second = (
        expand(folder / "model.onnx", x, r, 0, groups="band:2", exact=e) for e in (True, False)
    )
    for field in ("independent", "pairwise"):
        expected = getattr(exact, field)
        assert_allclose(getattr(second, field), expected, atol=0.01 * abs(expected).max())


def test_bad_requests():
    model, references, samples = complex_cnn()
    with pytest.raises(InputError, match="up to 20 players, not 32"):
        expand(model, samples, references, exact=True)
    with pytest.raises(InputError, match="order must be from 1 to 3"):
        expand(polynomial(), X).shapley_taylor(4)
    with pytest.raises(InputError, match="needs exact terms"):
        expand(polynomial(), X, exact=False).shapley_taylor(2)
    with pytest.raises(InputError, match="would take about"):
        expand(
            model, samples, references, groups=np.arange(32).reshape(2, 4, 4) % 20, time_limit=1e-6
        )


def run(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_the_interactions_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(polynomial(), "model.onnx")
    np.save("x.npy", X)
    command = ["interactions", "model.onnx", "--input", "x.npy", "--target", 0, "--order", 2]
    document = json.loads(run(capsys, *command, "--json", "-o", "i.npz", "--plot", "i.png"))
    (target,) = document["samples"][0]["targets"]
    assert {tuple(t["players"]): t["value"] for t in target["interactions"]} == pytest.approx(TERMS)
    assert target["shapley_taylor"][0] == {"players": [0, 1], "value": 12 + TERMS[0, 1, 2] / 3}
    assert np.load("i.npz")["dividends"][0, 0b011, 0] == 12
    assert Path("i.png").read_bytes().startswith(b"\x89PNG")
    assert "I{0, 1} +12" in run(capsys, *command)


def test_explain_takes_a_methods_options(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, references, samples = complex_cnn()
    onnx.save(model, "model.onnx")
    mask = np.arange(27).reshape(3, 3, 3) % 5
    for name, array in {"x": samples, "r": references, "mask": mask}.items():
        np.save(name, array)
    command = "explain model.onnx --input x.npy --background r.npy --target 0 --method shapley"
    options = "--samples 6 --seed 3 --polar --groups mask.npy --layer a --layer b --dtype float64"
    run(capsys, *command.split(), *options.split(), "-o", "e.npz")
    given = {"samples": 6, "seed": 3, "polar": True, "groups": mask, "layer": ("a", "b")}
    expected = explain(model, samples, references, "shapley", **given)
    assert_allclose(Explanation.load("e.npz").phase, expected.phase)
    assert main([*command.split(), "--steps", "3"]) == 2
    assert "shapley does not take the option 'steps'" in capsys.readouterr().err


# α, γ, the members' c and an outsider's, as the slides give them for members that bring 3 and 1.
FIRST_ORDER, PROPORTIONAL, EVEN = (1, 0, [0, 0], 0), (1, 1, [0.75, 0.25], 0), (1, 1, [0.5, 0.5], 0)
SLIDES = {
    **dict.fromkeys(["gradient-x-input", "lrp-epsilon", "gradcam"], FIRST_ORDER),
    **dict.fromkeys(["integrated-gradients", "expected-gradients"], PROPORTIONAL),
    **dict.fromkeys(["deeplift", "expected-deeplift", "reveal-cancel"], PROPORTIONAL),
    "occlusion": (1, 1, [1, 1], 0),
    "occlusion-patch": (1, 1, [1, 1], 1),
    "shapley": EVEN,
    "deep-taylor": (1, 1, [0.75, 0.25], 1),
    "lrp-alpha-beta": (2, 2, [1.5, 0.5], 2),
}


def test_the_measured_coefficients_are_the_slides_and_the_manuals(capsys):
    rows = {row["method"]: row for row in json.loads(run(capsys, "methods", "--json"))["methods"]}
    for method, expected in SLIDES.items():
        assert (
            tuple(map(rows[method].get, ["alpha", "gamma", "c_members", "c_outsider"])) == expected
        )
    verdicts = {name: (row["principle_1"], row["principle_2"]) for name, row in rows.items()}
    assert (verdicts["shapley"], verdicts["occlusion"]) == ((True, True), (True, False))
    table = run(capsys, "methods").split("\n\n")[0]
    assert table in (Path(__file__).parents[2] / "docs" / "interactions.md").read_text("utf-8")
