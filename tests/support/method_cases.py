"""Small models and options that the tests of the methods share."""

import numpy as np
from graphs import Graph

from onnxcshap import Explainer
from onnxcshap.methods.table import METHODS

SEEDED = [name for name, method in METHODS.items() if "seed" in method.options]


def cheap_options(method):
    own = METHODS[method].options
    return {name: value for name, value in {"steps": 4, "samples": 4}.items() if name in own}


def explain(model, x, r=None, method="deepcshap", targets=0, **options):
    options = {"device": "cpu", "dtype": "float64", **options}
    return Explainer(model, r, method, **options)(x, targets)


def real_model(size, formula, outputs=1):
    graph = Graph()
    return graph.model(formula(graph.input("x", [size])), [outputs])


def dense(x, weights, *bias):
    return x.op("Gemm", np.array(weights, float).reshape(len(weights), -1), *bias)


def entry(x, index):
    return x.op("Gather", [index], axis=1)


def complex_normal(seed, *shape):
    """Numbers that float32 holds exactly, as the models' constants are."""
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape)).astype(np.float32)
    return real.astype(float) + 1j * imag


def complex_layer(op_type, re, im, weights, **attributes):
    def times(part, matrix):
        return part.op(op_type, matrix, **attributes)

    return (
        times(re, weights.real) - times(im, weights.imag),
        times(re, weights.imag) + times(im, weights.real),
    )


def modulus(re, im):
    return (re * re + im * im).op("Sqrt")


FILTERS, HEAD = complex_normal(0, 3, 2, 2, 2), complex_normal(1, 27, 3)


def complex_cnn(packed=False):
    """|dense(CReLU(conv(z)))|, references and samples. The CReLU's results are "a" and "b"."""
    graph = Graph()
    re, im = (graph.input(name, [2, 4, 4]) for name in ("re", "im"))
    re, im = complex_layer("Conv", re, im, FILTERS)
    if packed:
        re, im = re.op("Concat", im, axis=1).op("Relu").op("Split", [3, 3], axis=1, results=2)
    else:
        re, im = re.op("Relu"), im.op("Relu")
    names = {re.name: "a", im.name: "b"}
    parts = complex_layer("MatMul", re.op("Flatten"), im.op("Flatten"), HEAD)
    model = graph.model(modulus(*parts), [3])
    for node in model.graph.node:
        for ports in (node.input, node.output):
            ports[:] = [names.get(name, name) for name in ports]
    return model, complex_normal(2, 3, 2, 4, 4), complex_normal(3, 4, 2, 4, 4)


def cnn_features(z):
    """The convolution of `complex_cnn`, in NumPy."""
    windows = np.lib.stride_tricks.sliding_window_view(z, (2, 2), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, FILTERS)


def crelu(z):
    return np.maximum(z.real, 0) + 1j * np.maximum(z.imag, 0)


def cnn_outputs(z):
    return abs(crelu(cnn_features(z)).reshape(len(z), -1) @ HEAD)


def polynomial():
    """x₁x₂³ + x₁²x₂x₃², and a second output with the two terms' difference."""

    def formula(x):
        a, b, c = (entry(x, i) for i in range(3))
        first, second = a * b * b * b, a * a * b * c * c
        return (first + second).op("Concat", first - second, axis=1)

    return real_model(3, formula, 2)
