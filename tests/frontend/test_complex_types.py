"""Models with tensors of complex types, as tf2onnx leaves them."""

import numpy as np
import pytest
from measures import relative_error
from onnx import TensorProto
from small_models import assert_same_parts, explained, model_of, normal

from onnxcshap.errors import UnsupportedError


def complex_normal(*shape, seed=0):
    return normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)


MATRIX, BIAS = complex_normal(4, 3), complex_normal(3)
INPUTS, BACKGROUND = complex_normal(2, 3, 4, seed=1), complex_normal(5, 3, 4, seed=2)

FORMULAS = {
    "layer": (lambda z: z.op("MatMul", MATRIX) + BIAS, lambda z: z @ MATRIX + BIAS),
    "gemm": (
        lambda z: z.op("Flatten", axis=2).op("Gemm", MATRIX, BIAS),
        lambda z: z @ MATRIX + BIAS,
    ),
    "product": (lambda z: z * z.op("Conj").op("Neg") * z, lambda z: z * -z.conj() * z),
    "quotient": (lambda z: z / (z - MATRIX.T), lambda z: z / (z - MATRIX.T)),
    "views": (
        lambda z: z.op("Concat", MATRIX.T[None], axis=1).op("Transpose").op("Gather", [3, 0]),
        lambda z: np.concatenate([z, MATRIX.T]).T[[3, 0]],
    ),
    "padded sum": (
        lambda z: z.op("Pad", [0, 0, 1, 0, 0, 0]).op("ReduceMean", [2]),
        lambda z: z.sum(1) / 5,
    ),
    "real scale": (
        lambda z: z * z.op("Imag").op("Relu").op("Cast", to=TensorProto.COMPLEX64),
        lambda z: z * np.maximum(z.imag, 0),
    ),
    "polar": (
        lambda z: z.op("ComplexAbs").op("Complex", z.op("Angle")),
        lambda z: abs(z) + 1j * np.angle(z),
    ),
    "real part": (lambda z: z.op("Cast", to=TensorProto.FLOAT), lambda z: z.real),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_sums_are_numpys(name):
    body, function = FORMULAS[name]
    e = explained(model_of(body, [3, 4], dtype=np.complex64), INPUTS, BACKGROUND)
    at_x, at_r = (np.array([function(z).ravel() for z in data]) for data in (INPUTS, BACKGROUND))
    assert e.values.shape == (2, 3, 4, at_x.shape[1])
    assert np.iscomplexobj(e.values) == np.iscomplexobj(at_x)
    assert relative_error(e.values.sum((1, 2)), at_x - at_r.mean(0)) < 1e-5


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_an_input_takes_complex_numbers_or_pairs(dtype):
    model = model_of(lambda z: z.op("Real"), [3, 4], dtype=dtype)
    pairs = [np.stack([z.real, z.imag], -1) for z in (INPUTS, BACKGROUND)]
    e = explained(model, *pairs)
    np.testing.assert_array_equal(e.data, INPUTS)
    assert_same_parts(e, explained(model, INPUTS, BACKGROUND))


@pytest.mark.parametrize("domain", ["", "ai.onnx.converters.tensorflow"])
def test_a_typed_network_has_the_values_of_its_real_form(domain):
    def typed(z):
        y = z.op("MatMul", MATRIX) + BIAS
        parts = [y.op(part, domain=domain).op("Tanh") for part in ("Real", "Imag")]
        y = parts[0].op("Complex", parts[1], domain=domain).op("MatMul", MATRIX.T)
        return y.op("ComplexAbs", domain=domain)

    def times(a, b, matrix):
        c, d = matrix.real, matrix.imag
        return a.op("MatMul", c) - b.op("MatMul", d), a.op("MatMul", d) + b.op("MatMul", c)

    def spelled(x):
        a, b = times(x.op("Gather", 0, axis=-1), x.op("Gather", 1, axis=-1), MATRIX)
        a, b = times((a + BIAS.real).op("Tanh"), (b + BIAS.imag).op("Tanh"), MATRIX.T)
        return (a * a + b * b).op("Sqrt")

    models = model_of(typed, [3, 4], dtype=np.complex64), model_of(spelled, [3, 4, 2])
    assert_same_parts(*[explained(model, INPUTS, BACKGROUND) for model in models])


def test_an_operator_with_no_complex_meaning_is_refused():
    with pytest.raises(UnsupportedError, match="Relu.*on complex tensors"):
        explained(model_of(lambda z: z.op("Relu"), [3, 4], dtype=np.complex64), INPUTS)
