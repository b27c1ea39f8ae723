"""The first sample's output against ONNX Runtime's."""

import sys

import numpy as np
import pytest
from export_copies import COPIES
from export_faults import cnn, cnn_data
from graphs import Graph
from small_models import normal

from onnxcshap.errors import MismatchError
from onnxcshap.frontend.registry import LOWERINGS
from onnxcshap.inputs.intake import Intake
from onnxcshap.validation.spot_check import check_first_output

pytest.importorskip("onnxruntime")


def check(model, data, seconds=1e3, output=None, **options):
    intake = Intake(model, output=output)
    return check_first_output(model, intake.model, *intake.points(data), seconds, **options)


def model_of(body, batch="batch", shape=(4,)):
    graph = Graph()
    return graph.model(body(graph.input("x", shape, batch)), shape)


@pytest.mark.parametrize("name", COPIES)
def test_an_honest_copy_passes(name, tmp_path):
    data = cnn_data()[0]
    assert check(COPIES[name](cnn(), [data], tmp_path), data) is not None


def test_a_fixed_batch_a_complex_output_and_an_inner_tensor():
    model = model_of(lambda x: x * x.op("ReduceL2", [2]).op("Tanh"), 8, (4, 2))
    assert check(model, normal(3, 4, 2)) < 1e-6
    assert check(model, normal(3, 4, 2), output="Tanh1_0") < 1e-6


def test_a_wrong_lowering_is_an_error(monkeypatch):
    model = model_of(lambda x: x.op("Relu"))
    assert check(model, -np.ones(4)) == 0
    monkeypatch.setitem(LOWERINGS, ("", "Relu"), lambda node, x: abs(x))
    with pytest.raises(MismatchError, match="differs from ONNX Runtime's"):
        check(model, np.array([1, -0.01, 1, 1]))


def test_a_wrong_kernel_is_an_error():
    model = model_of(lambda x: x.op("Relu"))
    assert check(model, np.ones(4), reported={2: 1.0}) == 0
    with pytest.raises(MismatchError):
        check(model, np.ones(4), reported={2: 1.01})


def test_rounding_is_no_mismatch():
    weights = normal(300, 300)
    model = model_of(
        lambda x: x.op("MatMul", weights) - (x * 3.0).op("MatMul", weights / 3), 1, (300,)
    )
    assert check(model, normal(300)) > 1e-3


def test_it_is_skipped(monkeypatch):
    model, refused = model_of(lambda x: x.op("Relu")), model_of(lambda x: x.op("Relu"))
    refused.ir_version = 99
    assert check(model, np.ones(4), seconds=0.1) is None
    assert check(refused, np.ones(4)) is None
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert check(model, np.ones(4)) is None
