"""What must leave the values unchanged, or change them in a known way."""

import numpy as np
import pytest
from measures import relative_error
from networks import build_model, feed
from specimens import specimen

from onnxcshap import Explainer

LAYOUT = "trailing"
ROUNDING = 1e-5
CROWD = specimen("resnet", samples=8, references=40)


def explain(case, samples, references, targets="all", **options):
    model = build_model(case.layers, case.shape, LAYOUT)
    explainer = Explainer(model, feed(references, LAYOUT), **options)
    return explainer(feed(samples, LAYOUT), targets=targets).parts["x"]


@pytest.fixture(scope="module")
def all_at_once():
    return explain(CROWD, CROWD.samples, CROWD.references)


@pytest.mark.parametrize("name", ["crelu", "zrelu", "pool-2x2", "pool-3x3-padded"])
def test_values_scale_with_the_data_without_biases(name):
    case, scale = specimen(name, bias_scale=0), 2.0**-24
    ordinary = explain(case, case.samples, case.references)
    tiny = explain(case, case.samples * scale, case.references * scale)
    assert relative_error(tiny, ordinary * scale) <= 1e-6


@pytest.mark.parametrize("index", [0, 5])
def test_a_sample_alone_equals_itself_among_eight(all_at_once, index):
    alone = explain(CROWD, CROWD.samples[[index]], CROWD.references)
    assert relative_error(alone, all_at_once[[index]]) <= ROUNDING


@pytest.mark.parametrize(
    "options", [{"memory_limit": 2**18}, {"threads": 1}, {"threads": 3}], ids=str
)
def test_resources_do_not_change_the_values(all_at_once, options):
    constrained = explain(CROWD, CROWD.samples, CROWD.references, **options)
    assert relative_error(constrained, all_at_once) <= ROUNDING


def test_targets_one_at_a_time_equal_all_at_once(all_at_once):
    model = build_model(CROWD.layers, CROWD.shape, LAYOUT)
    explainer = Explainer(model, feed(CROWD.references, LAYOUT))
    singly = [explainer(feed(CROWD.samples, LAYOUT), targets=t).parts["x"] for t in range(3)]
    assert relative_error(np.concatenate(singly, -1), all_at_once) <= ROUNDING


@pytest.mark.parametrize("name", ["resnet", "zrelu", "real-gate", "tied-pool"])
def test_a_sample_equal_to_the_reference_gets_exact_zeros(name):
    case = specimen(name)
    parts = explain(case, case.samples[:1], case.samples[:1])
    np.testing.assert_array_equal(parts, np.zeros((1, *case.shape, 2, 3)))
