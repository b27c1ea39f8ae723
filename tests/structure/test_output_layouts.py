"""An output is not complex just because it has the shape of a complex input."""

import numpy as np
import pytest
from graphs import Graph
from small_models import normal

from onnxcshap import Explainer, inspect
from onnxcshap.errors import InputError
from onnxcshap.inputs.intake import Intake
from onnxcshap.structure.inner_layer import at_layer

Z = normal(2, 4, 4) + 1j * normal(2, 4, 4, seed=1)


def of_magnitude(x):
    return x.op("ReduceL2", [1]).op("Conv", normal(2, 1, 3, 3), pads=[1] * 4)


def of_parts(x):
    hidden = x.op("Conv", normal(5, 2, 3, 3) / 4, pads=[1] * 4).op("Tanh")
    return hidden.op("Conv", normal(2, 5, 1, 1))


def model_of(body):
    graph = Graph()
    return graph.model(body(graph.input("x", [2, 4, 4])), [2, 4, 4])


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        *[(of_magnitude, ending) for ending in ("Softmax", "Identity")],
        *[(of_parts, ending) for ending in ("Softmax", "LogSoftmax", "Sigmoid")],
    ],
)
def test_scores_of_two_classes_are_real(body, ending):
    options = {"axis": 1} if "Softmax" in ending else {}
    found = Explainer(model_of(lambda x: body(x).op(ending, **options)))(Z, "all")
    assert found.outputs.shape == (2, 32) and not np.iscomplexobj(found.values)
    assert found.values.shape == (2, 4, 4, 32)


def test_an_enhanced_spectrum_is_complex():
    found = Explainer(model_of(of_parts))(Z, "all")
    assert found.outputs.shape == (2, 16) and np.iscomplexobj(found.outputs)


@pytest.mark.parametrize(
    ("body", "word", "shape"),
    [(of_parts, "real", (1, 2, 4, 4)), (of_magnitude, "axis:1", (1, 4, 4))],
)
def test_the_user_has_the_last_word(body, word, shape):
    intake = Intake(model_of(body), output_layout=word)
    network, _ = intake.points(Z)
    inner = at_layer(intake.model, network, [intake.model.graph.nodes[0].outputs[0].name])
    assert network.output_shape == inner.output_shape == shape


def test_an_output_layout_that_does_not_fit():
    with pytest.raises(InputError, match=r"output layout 'axis:2' does not fit.*'axis:-3'"):
        Intake(model_of(of_parts), output_layout="axis:2").points(Z)


def test_inspect_takes_the_word_too():
    assert inspect(model_of(of_parts), Z, output_layout="real").outputs[0].layout == "real"
