"""The operators of `ai.onnx.ml` that skl2onnx writes for scalers and linear models. Where a
classifier's label comes first, its probabilities are what is explained. A `ZipMap` output is the
tensor of its values, and its keys name the classes if they are strings."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.accumulation import max_over
from onnxcshap.frontend.classifiers import MACHINE_LEARNING
from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.ops.resampling import named
from onnxcshap.frontend.ops.softmax import softmax
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import standard
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, full
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.formula import exp, log, sigmoid, sign, sqrt, where

_ZERO_SCORE = 1e-7
_WINITZKI = 0.147


def _numbers(node: OnnxNode, name: str, default: float | None = None) -> Tensor:
    numbers = node.attrs[name] if default is None else node.get(name, default)
    return Constant(np.array(numbers, np.float32))


def _as_rows(x: Tensor) -> Tensor:
    return x.retyped(np.float32).reshape(-1, x.shape[-1])


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    powers = where(abs(scores) > _ZERO_SCORE, exp(scores - max_over(scores, [-1])), 0)
    return powers / sum_over(powers, [-1])


def _probit(chances: Tensor) -> Tensor:
    """With Winitzki's approximation of erf⁻¹, which is what ONNX Runtime computes."""
    x = 2 * chances - 1
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    return sign(x) * sqrt(2 * (sqrt(middle * middle - logarithm / _WINITZKI) - middle))


_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": sigmoid,
    "SOFTMAX": lambda scores: softmax(scores, -1),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def _transformed(node: OnnxNode, scores: Tensor) -> Tensor:
    """ONNX Runtime leaves a single score as it is, but for a probit."""
    name = node.get("post_transform", "NONE")
    transform = named(_TRANSFORMS, name)
    return transform(scores) if scores.shape[-1] > 1 or name == "PROBIT" else scores


def _scores(node: OnnxNode, x: Tensor) -> Tensor:
    weights = _numbers(node, "coefficients").reshape(-1, x.shape[-1]).transpose(1, 0)
    return matmul(_as_rows(x), weights) + _numbers(node, "intercepts", 0)


@op("Scaler", domain=MACHINE_LEARNING)
def scaler(node: OnnxNode, x: Tensor) -> Tensor:
    return (x.retyped(np.float32) - _numbers(node, "offset", 0)) * _numbers(node, "scale", 1)


@op("Normalizer", domain=MACHINE_LEARNING)
def normalizer(node: OnnxNode, x: Tensor) -> Tensor:
    x = x.retyped(np.float32)
    norms: dict[str, Callable[[], Tensor]] = {
        "MAX": lambda: max_over(x, [-1]),
        "L1": lambda: sum_over(abs(x), [-1]),
        "L2": lambda: sqrt(sum_over(x * x, [-1])),
    }
    norm = named(norms, node.get("norm", "MAX"))()
    return x / where(norm.equals(0), 1, norm)


@op("Binarizer", domain=MACHINE_LEARNING)
def binarizer(node: OnnxNode, x: Tensor) -> Tensor:
    return (x > _numbers(node, "threshold", 0)).retyped(x.dtype)


@op("Imputer", domain=MACHINE_LEARNING)
def imputer(node: OnnxNode, x: Tensor) -> Tensor:
    """A NaN in the data is explained as the number that is put in for it."""
    if "imputed_value_floats" in node.attrs:
        missing, fill = node.get("replaced_value_float", 0), node.attrs["imputed_value_floats"]
    else:
        missing, fill = node.get("replaced_value_int64", 0), node.attrs["imputed_value_int64s"]
    is_missing = ~x.equals(x) if math.isnan(missing) else x.equals(missing)
    return where(is_missing, Constant(np.array(fill, x.dtype)), x)


@op("OneHotEncoder", domain=MACHINE_LEARNING)
def one_hot_encoder(node: OnnxNode, x: Tensor) -> Tensor:
    """Of whole numbers. An unknown category gives zeros."""
    if "cats_int64s" not in node.attrs:
        raise UnsupportedError("no rule for categories that are strings")
    categories = Constant(np.array(node.attrs["cats_int64s"], np.int64))
    return x.astype(np.int64)[..., None].equals(categories).retyped(np.float32)


@op("ArrayFeatureExtractor", domain=MACHINE_LEARNING)
def array_feature_extractor(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    if x.dtype.kind == "O":
        raise UnsupportedError("no rule for strings")
    return standard("Gather", x[None] if x.ndim == 1 else x, indices.reshape(-1), axis=-1)


@op("FeatureVectorizer", domain=MACHINE_LEARNING)
def feature_vectorizer(node: OnnxNode, *inputs: Tensor) -> Tensor:
    columns = []
    for x, width in zip(inputs, node.attrs["inputdimensions"], strict=True):
        rows = x.retyped(np.float32).reshape(x.shape[0] if x.ndim > 1 else 1, -1)[:, :width]
        columns += [rows, full([rows.shape[0], width - rows.shape[1]], 0, np.float32)]
    return concatenate(columns, 1)


@op("LinearRegressor", domain=MACHINE_LEARNING)
def linear_regressor(node: OnnxNode, x: Tensor) -> Tensor:
    return _transformed(node, _scores(node, x))


@op("LinearClassifier", domain=MACHINE_LEARNING)
def linear_classifier(node: OnnxNode, x: Tensor) -> list[Tensor | None]:
    """A label that is a string has no rule."""
    scores, labels = _scores(node, x), node.get("classlabels_ints")
    is_binary = scores.shape[1] == 1 and len(labels or node.get("classlabels_strings", ())) == 2
    label = None
    if labels and node.wanted[0]:
        sides = concatenate([scores * 0, scores], 1) if is_binary else scores
        best = standard("ArgMax", sides, axis=1, keepdims=0)
        label = standard("Gather", Constant(np.array(labels, np.int64)), best)
    if not is_binary:
        return [label, _transformed(node, scores)]
    if (transform := node.get("post_transform")) == "PROBIT":
        raise UnsupportedError("no rule for a probit of one score for two classes")
    both = [sigmoid(-scores), sigmoid(scores)] if transform == "LOGISTIC" else [1 - scores, scores]
    return [label, concatenate(both, 1)]


@op("SVMRegressor", domain=MACHINE_LEARNING)
def svm_regressor(node: OnnxNode, x: Tensor) -> Tensor:
    """With any kernel."""
    x, weights = _as_rows(x), _numbers(node, "coefficients").reshape(-1, 1)
    if node.get("n_supports", 0):
        vectors = _numbers(node, "support_vectors").reshape(-1, x.shape[1]).transpose(1, 0)
        gamma, shift, degree = node.get("kernel_params", [0, 0, 0])
        rows = x
        kernels: dict[str, Callable[[Tensor], Tensor]] = {
            "LINEAR": lambda dots: dots,
            "POLY": lambda dots: (gamma * dots + shift).apply("pow", degree),
            "SIGMOID": lambda dots: (gamma * dots + shift).apply("tanh"),
            "RBF": lambda _: exp(
                -gamma * sum_over((rows[..., None] - vectors).apply("pow", 2), [1])[:, 0]
            ),
        }
        x = named(kernels, node.get("kernel_type", "LINEAR"))(matmul(x, vectors))
    scores = matmul(x, weights) + _numbers(node, "rho", 0)
    return where(scores > 0, 1, -1).retyped(np.float32) if node.get("one_class", 0) else scores
