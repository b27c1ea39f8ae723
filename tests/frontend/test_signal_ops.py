"""Fourier transforms, Einsum and determinants."""

import numpy as np
import pytest
from measures import relative_error
from small_models import assert_same_parts, assert_sums, explained, model_of, normal, samples_for

from onnxcshap.errors import ModelError, UnsupportedError


def assert_linear_map(model, function):
    """Each contribution is an entry of the function's dense matrix, times the difference."""
    inputs, background = samples_for(model)
    e = explained(model, inputs, background)
    basis = np.eye(inputs[0].size).reshape(-1, *inputs.shape[1:])
    matrix = function(basis @ np.array([1, 1j])[: inputs.shape[-1]])
    if np.iscomplexobj(matrix) and not np.iscomplexobj(e.outputs):
        matrix = np.stack([matrix.real, matrix.imag], -1)
    differences = (inputs - background.mean(0)).reshape(len(inputs), -1, 1)
    expected = (differences * matrix.reshape(len(basis), -1)).reshape(*inputs.shape, -1)
    assert relative_error(e.parts["x"], expected) < 1e-6


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize(
    ("function", "parts", "length", "axis"),
    [
        ("fft", 1, None, 1),
        ("fft", 2, 8, 2),
        ("fft", 2, 3, -3),
        ("rfft", 1, None, -2),
        ("rfft", 1, 7, 1),
        ("ifft", 2, None, 2),
        ("ifft", 1, 9, 1),
        ("irfft", 2, None, 1),
        ("irfft", 2, 7, 2),
        ("irfft", 2, 14, -2),
    ],
)
def test_dft_is_its_dense_matrix(function, parts, length, axis, opset):
    mode = {"inverse": int(function[0] == "i"), "onesided": int("r" in function)}

    def body(x):
        if opset >= 20:
            return x.op("DFT", length, axis, **mode)
        return x.op("DFT", length, axis=axis, **mode)

    def transform(z):
        return getattr(np.fft, function)(z.real if parts == 1 else z, length, axis % 4)

    assert_linear_map(model_of(body, [5, 6, parts], opset), transform)


@pytest.mark.parametrize(
    ("parts", "step", "window", "length", "onesided"),
    [(1, 4, normal(8), None, 1), (1, 3, None, 5, 0), (2, 5, normal(6), 6, 0), (1, 9, None, 4, 1)],
)
def test_stft_is_its_dense_matrix(parts, step, window, length, onesided):
    def transform(z):
        frames = np.lib.stride_tricks.sliding_window_view(z, length or len(window), 1)[:, ::step]
        spectra = np.fft.fft(frames * (1 if window is None else window))
        return spectra[..., : frames.shape[-1] // 2 + 1] if onesided else spectra

    model = model_of(lambda x: x.op("STFT", step, window, length, onesided=onesided), [21, parts])
    assert_linear_map(model, transform)


def test_magnitude_spectrogram_keeps_its_sums():
    def body(x):
        return x.op("STFT", 4, normal(8)).op("ReduceL2", [-1]).op("Log")

    assert_sums(model_of(body, [24, 1]))


@pytest.mark.parametrize(
    ("equation", "others"),
    [
        ("bij,jk->bik", [(3, 5)]),
        ("bij,bkj->bik", ["x"]),
        ("bij,jk,blk->bil", [(3, 3), "x"]),
        ("bij,bjk,bki->b", ["x", "x"]),
        ("bii->bi", []),
        ("bij->b", []),
        ("...ij,...j->...i", [(1, 3)]),
        ("aji,kb", [(4, 3)]),
        ("b i j, i j -> b j i", [(1, 3)]),
    ],
)
def test_einsum(equation, others):
    def body(x):
        operands = [x if other == "x" else normal(*other) for other in others]
        return x.op("Einsum", *operands, equation=equation)

    assert_sums(model_of(body, [3, 3]))


def test_einsum_has_the_values_of_matrix_products():
    def fused(x):
        return x.op("Einsum", normal(4, 4), x, equation="bij,jk,blk->bil")

    def spelled(x):
        return x.op("MatMul", normal(4, 4)).op("MatMul", x.op("Transpose", perm=[0, 2, 1]))

    assert_same_parts(*[explained(model_of(body, [3, 4])) for body in (fused, spelled)])


@pytest.mark.parametrize("order", [1, 2, 3, 6])
def test_determinant_of_a_singular_reference(order):
    model = model_of(lambda x: x.op("Det"), [3, order, order])
    inputs, background = samples_for(model)
    background[0] = 0
    assert_sums(model, inputs, background)


@pytest.mark.parametrize(
    ("body", "shape", "error", "message"),
    [
        (lambda x: x.op("Det"), [13, 13], UnsupportedError, "limit is 12×12"),
        (lambda x: x.op("DFT", 2**40), [4, 1], ModelError, "past the limit"),
        (lambda x: x.op("DFT"), [4, 3], ModelError, "1 or 2 long"),
        (lambda x: x.op("STFT", 0, None, 2), [4, 1], ModelError, "frame step must be positive"),
        (lambda x: x.op("STFT", 1, None, 5), [4, 1], ModelError, "shorter than its frame"),
        (lambda x: x.op("Einsum", equation="bi->bj"), [4], ModelError, "no operand has"),
        (lambda x: x.op("Einsum", equation="bij"), [4], ModelError, "does not fit"),
    ],
)
def test_refusals(body, shape, error, message):
    with pytest.raises(error, match=message):
        explained(model_of(body, shape))
