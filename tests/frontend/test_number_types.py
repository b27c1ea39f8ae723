"""Narrow integers wrap as in ONNX Runtime, and a float64 model is known for one."""

import numpy as np
import pytest
from judge import run_one_at_a_time
from onnx import TensorProto, helper
from small_models import explained, model_of

from onnxcshap.frontend.model import load_model
from onnxcshap.frontend.number_types import computes_in_float64

NARROW = [np.uint8, np.int8, np.uint16, np.int16]


def values_of(dtype):
    bounds = np.iinfo(dtype)
    return np.array(
        [[bounds.min, 10, 100, bounds.max // 2 + 1, bounds.max - 55, bounds.max]], dtype
    )


def assert_as_the_runtime(body, x):
    model = model_of(lambda x: body(x).op("Cast", to=TensorProto.FLOAT), [6], 21, x.dtype)
    zeros = np.zeros_like(x)
    found = explained(model, x, zeros)
    wanted, base = (run_one_at_a_time(model, {"x": a})[0].reshape(1, -1) for a in (x, zeros))
    np.testing.assert_array_equal(found.outputs, wanted)
    np.testing.assert_allclose(found.values.sum(1), wanted - base, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("target", NARROW)
@pytest.mark.parametrize("source", [*NARROW, np.int32, np.float32])
def test_a_cast_wraps(source, target):
    wide = np.array([[-70000, -129, -1, 200, 300, 40000]], source if source not in NARROW else int)
    to = helper.np_dtype_to_tensor_dtype(np.dtype(target))
    assert_as_the_runtime(
        lambda x: x.op("Cast", to=to), values_of(source) if source in NARROW else wide
    )


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul"])
def test_arithmetic_wraps(op_type, dtype):
    x = values_of(dtype)
    assert_as_the_runtime(lambda t: t.op(op_type, x[0, ::-1].copy()), x)
    assert_as_the_runtime(lambda t: t.op(op_type, t.op("Gather", [5, 4, 3, 2, 1, 0], axis=1)), x)


@pytest.mark.parametrize("op_type", ["Neg", "Abs"])
def test_the_least_integer_has_no_opposite(op_type):
    assert_as_the_runtime(lambda x: x.op(op_type), values_of(np.int8))


def test_a_model_that_computes_in_float64():
    def widened(x):
        return x.op("Cast", to=TensorProto.DOUBLE)

    def scaled_by_size(x):
        return x * widened(x.op("Size")).op("Cast", to=TensorProto.FLOAT)

    assert computes_in_float64(load_model(model_of(lambda x: x.op("Tanh"), [3], dtype=np.float64)))
    assert computes_in_float64(load_model(model_of(widened, [3])))
    assert not computes_in_float64(load_model(model_of(scaled_by_size, [3])))
