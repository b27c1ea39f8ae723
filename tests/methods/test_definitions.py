"""The explainer against DeepCSHAP computed from its definitions."""

from itertools import cycle

import numpy as np
import pytest
from definitions import forward
from measures import relative_error
from networks import LAYOUTS, build_model, feed, lay_out
from specimens import RECIPES, expected_parts, specimen

from onnxcshap import Explainer

TARGETS = [0, 2]
TOLERANCES = {"float64": 1e-10, "float32": 1e-4}
OTHER_LAYOUTS = [layout for layout in LAYOUTS if layout != "two-inputs"]


def in_turn(layouts):
    """Every network with one of the layouts: all the combinations would take minutes."""
    return list(zip(RECIPES, cycle(layouts)))


def check_against_definitions(name, layout, split, dtype):
    case = specimen(name)
    model = build_model(case.layers, case.shape, layout)
    explainer = Explainer(model, feed(case.references, layout), dtype=dtype, split=split)
    explanation = explainer(feed(case.samples, layout), targets=TARGETS)

    real, imag = expected_parts(name, split)[..., TARGETS]
    by_target = [lay_out(real[..., t], imag[..., t], layout) for t in range(len(TARGETS))]
    parts = {key: np.stack([each[key] for each in by_target], -1) for key in by_target[0]}
    outputs = forward(case.layers, case.samples)[:, TARGETS]
    base = forward(case.layers, case.references)[:, TARGETS].mean(0)
    tolerance = TOLERANCES[dtype]
    assert relative_error(explanation.parts, parts) <= tolerance
    assert relative_error(explanation.values, real + imag) <= tolerance
    assert relative_error(explanation.outputs, outputs) <= tolerance
    assert (
        relative_error(explanation.base_values, np.broadcast_to(base, outputs.shape)) <= tolerance
    )


@pytest.mark.parametrize("name", RECIPES)
def test_real_first_split(name):
    check_against_definitions(name, "two-inputs", "real-first", "float64")


@pytest.mark.parametrize(("name", "layout"), in_turn(OTHER_LAYOUTS))
def test_symmetric_split(name, layout):
    check_against_definitions(name, layout, "symmetric", "float64")


@pytest.mark.parametrize(("name", "layout"), in_turn(OTHER_LAYOUTS[::-1]))
def test_float32(name, layout):
    check_against_definitions(name, layout, "real-first", "float32")


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
@pytest.mark.parametrize("name", ["cardioid", "resnet"])
def test_every_layout_finds_the_real_part(name, layout):
    check_against_definitions(name, layout, "real-first", "float64")


@pytest.mark.parametrize("split", ["real-first", "symmetric"])
@pytest.mark.parametrize("name", RECIPES)
def test_the_definitions_are_locally_accurate(name, split):
    case = specimen(name)
    change = forward(case.layers, case.samples) - forward(case.layers, case.references).mean(0)
    values = expected_parts(name, split).sum(0)
    assert relative_error(values.reshape(len(values), -1, change.shape[1]).sum(1), change) <= 1e-12


@pytest.mark.parametrize("name", RECIPES)
def test_the_models_compute_what_the_definitions_do(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    case = specimen(name)
    for layout in LAYOUTS:
        model = build_model(case.layers, case.shape, layout).SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        (output,) = session.run(None, feed(case.samples, layout))
        if output.ndim == 3:
            output = output[..., 0] + 1j * output[..., 1]
        assert relative_error(output, forward(case.layers, case.samples)) <= 1e-5, layout
