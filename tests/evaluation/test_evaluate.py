"""The measures of `evaluate` against cases worked out by hand, its ranking, and its command."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Graph
from numpy.testing import assert_allclose
from PIL import Image

from onnxcshap import Difference, Explainer, PerSample, evaluate
from onnxcshap.cli.main import main
from onnxcshap.errors import InputError

DIGITS = Path(__file__).parents[2] / "models" / "digits"
# At an input of ones, class 0 is 10 and leads class 1 by (4, 1, -1, 2, 0). Class 2 is 5.
WEIGHTS = np.array([[4, 3, 2, 1, 0], [0, 2, 3, -1, 0], [1, 1, 1, 1, 1]], float).T
ONES = np.ones((1, 5))


def linear(last="Identity"):
    graph = Graph()
    return graph.model(graph.input("x", [5]).op("MatMul", WEIGHTS).op(last), [3])


def given(*columns):
    """A method that always answers with these values, a list for each target."""
    return lambda inputs, targets: np.array(columns, float).T[None]


def score(measure, model, inputs, *arguments, methods="deepcshap", **options):
    found = evaluate(model, inputs, *arguments, methods=methods, measures=measure, **options)
    (scores,) = found.scores[measure].values()
    return scores


@pytest.mark.parametrize(("fraction", "fall"), [(0.2, 4), (0.4, 6), (0.59, 6), (1, 7)])
def test_log_odds_masks_only_features_that_favour_the_class(fraction, fall):
    assert_allclose(
        score("log-odds", linear(), ONES, None, Difference(0, 1), fraction=fraction), fall
    )


def test_the_rival_is_the_best_other_class():
    # Class 0 leads class 2 by (3, 2, 1, 0, -1), and class 1 leads class 0 by 1 at most.
    scores = score("log-odds", linear(), np.ones((2, 5)), None, PerSample([0, 1]))
    assert_allclose(scores, [3, 1])


def test_probabilities_give_the_log_odds_of_their_logits():
    methods = {"mine": given(WEIGHTS[:, 0], WEIGHTS[:, 1])}
    scores = score("log-odds", linear("Softmax"), ONES, None, Difference(0, 1), methods=methods)
    assert_allclose(scores, 4, rtol=1e-5)


@pytest.mark.parametrize(("mask", "fall"), [("mean", 3), ("zeros", 4)])
def test_a_masked_feature_becomes_the_mean_reference_or_zero(mask, fall):
    background = np.array([[0.0] * 5, [0.5] * 5])
    assert_allclose(
        score("log-odds", linear(), ONES, background, Difference(0, 1), mask=mask), fall
    )


def test_curves_and_their_areas():
    found = evaluate(linear(), ONES, methods="deepcshap", measures=["deletion", "insertion"])
    assert_allclose(found.fractions, [0, 0.2, 0.4, 0.6, 0.8, 1])
    assert_allclose(found.curves["deletion"]["deepcshap"], [[10, 6, 3, 1, 0, 0]])
    assert_allclose(found.curves["insertion"]["deepcshap"], [[0, 4, 7, 9, 10, 10]])
    assert_allclose([found.medians(name)["deepcshap"] for name in found.curves], [3, 7])


def test_a_complex_value_is_masked_as_one():
    graph = Graph()
    x = graph.input("x", [2, 2])
    real, imaginary = (x.op("Gather", part, axis=-1) for part in (0, 1))
    sizes = (real * real + imaginary * imaginary).op("Sqrt")
    model = graph.model(sizes.op("MatMul", np.ones((2, 1))), [1])
    found = evaluate(model, np.array([[3 + 4j, 5 + 12j]]), methods="deepcshap")
    assert_allclose(found.curves["deletion"]["deepcshap"], [[18, 5, 0]], rtol=1e-6)
    assert "two or more real outputs" in found.skipped["log-odds"]


def test_a_complex_output_counts_along_its_own_direction():
    graph = Graph()
    model = graph.model(graph.input("x", [3, 2]).op("CumSum", 1), [3, 2])
    z = np.array([[3, 4j, 0]])  # their sum is 5 long, and they bring 9/5 and 16/5 to it
    found = evaluate(model, z, None, 2, methods="deepcshap", measures="deletion")
    assert_allclose(found.curves["deletion"]["deepcshap"], [[5, 1.8, 0, 0]], atol=1e-6)


def test_each_sample_keeps_its_own_fixed_input():
    graph = Graph()
    gated = graph.input("x", [5]) * graph.input("gain", [1])
    model = graph.model(gated.op("MatMul", WEIGHTS), [3])
    inputs = {"x": np.ones((2, 5)), "gain": np.array([[1.0], [2.0]])}
    assert_allclose(score("deletion", model, inputs, fixed="gain"), [3, 6])


@pytest.mark.parametrize(
    ("channels", "shares"), [([0], [1.5, 1.5, np.nan]), ([[0], [1], [0]], [1.5, -0.5, np.nan])]
)
def test_the_share_in_the_correct_channels(channels, shares):
    graph = Graph()
    model = graph.model(graph.input("x", [2, 3, 3]).op("ReduceSum", [1, 2, 3]), [1, 1, 1])
    x = np.zeros((3, 2, 3, 3))
    x[:2, 0, 0], x[:2, 1, 1] = [1, 2, 3], [-1, -1, 0]  # 6 of 4; the last sample has no share
    assert_allclose(score("channels", model, x, correct_channels=channels), shares)


def test_the_distance_from_exact_shapley_values():
    graph = Graph()
    neuron = graph.input("x", [3]).op("MatMul", [[2.0], [1.0], [1.0]]) - 3.0
    model = graph.model(neuron.op("Relu"), [1])
    found = evaluate(
        model, np.ones((1, 3)), methods=["deepcshap", "gradient"], groups=np.array([0, 0, 1])
    )
    # The output needs both groups, so each has ½. The methods give (¾, ¼) and (3, 1).
    expected = {"deepcshap": 0.5, "gradient": np.sqrt(13)}
    assert found.medians("shapley") == pytest.approx(expected)


def test_random_and_inverted_attributions_rank_last():
    model, inputs = DIGITS / "model.onnx", DIGITS / "inputs.npz"
    explainer = Explainer(model)
    methods = {
        "inverted": lambda x, targets: -explainer(x, targets).values,
        "random": "random",
        "explainer": explainer,
        "gradient-x-input": "gradient-x-input",
    }
    found = evaluate(model, inputs, methods=methods, groups=14)
    assert list(found.ranking)[2:] == ["random", "inverted"]
    assert list(found.scores) == ["log-odds", "deletion", "insertion", "shapley"]
    for measure in found.scores:
        ranks = found.ranks(measure)
        assert {ranks["random"], ranks["inverted"]} == {3, 4}


def test_equal_methods_share_a_rank():
    found = evaluate(linear(), ONES, methods=["deepcshap", "gradient-x-input", "random"])
    assert found.ranks("shapley") == {"deepcshap": 1.5, "gradient-x-input": 1.5, "random": 3}


def test_a_method_that_fails_is_listed_and_the_rest_go_on():
    methods = {
        "cam": "gradcam",
        "short": given([1, 2]),
        "nan": given([np.nan] * 5),
        "ok": "deeplift",
    }
    found = evaluate(linear(), ONES, methods=methods, measures="deletion")
    assert list(found.ranking) == ["ok"]
    assert "convolution" in found.refused["cam"]
    assert "shape (1, 2, 1), not (1, 5, 1)" in found.refused["short"]
    assert "nan did not run: its values are not all finite" in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "lrp"}, "unknown method 'lrp'"),
        ({"methods": "gradient:steps=3"}, "does not take the option 'steps'"),
        ({"methods": "integrated-gradients:steps=many"}, "steps must be a whole number"),
        ({"methods": "gradient:abs"}, "NAME:OPTION=VALUE"),
        ({"methods": []}, "no method to evaluate"),
        ({"methods": "gradcam"}, "no method ran. gradcam: "),
        ({"measures": "area"}, "unknown measure 'area'"),
        ({"measures": "channels"}, "needs the correct channels"),
        ({"correct_channels": [5]}, "no channel 5"),
        ({"correct_channels": [[0], [1]]}, "each of the 1 samples"),
        ({"correct_channels": range(5)}, "every channel"),
        ({"fraction": 20}, "at most 1"),
        ({"seed": -1}, "seed must be"),
        ({"targets": [0, 1]}, "one target for each sample"),
        ({"targets": Difference(1, 1)}, "two different classes"),
        ({"model": linear("Log")}, "not finite at sample 0 once features are masked"),
        (
            {"model": DIGITS / "model.onnx", "inputs": DIGITS / "inputs.npz", "groups": 4},
            "up to 20 groups, and these are 49",
        ),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"model": linear(), "inputs": ONES, "methods": "random", **options})


@pytest.fixture
def command(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.concatenate([ONES, 0 * ONES]))
    return ["evaluate", str(tmp_path / "model.onnx"), "--input", str(tmp_path / "x.npy")]


def test_the_command_needs_only_a_model_and_data(command, capsys):
    assert main(command) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split()[3:] == ["log-odds", "deletion", "insertion", "shapley"]
    assert lines[10].startswith("random")
    assert lines[-2].startswith("channels was not measured: it needs")
    assert lines[-1].startswith("gradcam did not run: ")


def test_the_command_prints_json_and_draws(command, tmp_path, capsys):
    options = ["--methods", "occlusion-patch:patch=1", "--target", "0-1", "--json"]
    options += ["--correct-channels", "0,1", "--plot", str(tmp_path / "p.png")]
    assert main([*command, *options]) == 0
    (found,) = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["methods"]
    assert found["log-odds"] == {"median": 2, "rank": 1, "scores": [4, 0]}
    assert found["channels"]["scores"] == [0.7, None]
    assert found["deletion"]["curve"] == [5, 3, 1.5, 0.5, 0, 0]
    with Image.open(tmp_path / "p.png") as picture:
        assert np.ptp(picture) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plot", "nowhere/p.png"], "cannot write"),
        (["--correct-channels", "left"], "takes a list"),
        (["--background", "phase-scrambled"], "only explain"),
    ],
)
def test_the_command_refuses_bad_input_in_one_line(command, options, message, capsys):
    assert main([*command, *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
