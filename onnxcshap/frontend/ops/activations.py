"""Named activations, as the formulas that ONNX defines."""

from __future__ import annotations

import math

from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor
from onnxcshap.graph.formula import exp, maximum, minimum, sigmoid, tanh, where


@op("Relu")
def relu(node: OnnxNode, x: Tensor) -> Tensor:
    return maximum(x, 0)


@op("LeakyRelu")
def leaky_relu(node: OnnxNode, x: Tensor) -> Tensor:
    return where(x > 0, x, x * float(node.get("alpha", 0.01)))


@op("PRelu")
def prelu(node: OnnxNode, x: Tensor, slope: Tensor) -> Tensor:
    return maximum(x, 0) + slope * minimum(x, 0)


@op("Elu")
def elu(node: OnnxNode, x: Tensor) -> Tensor:
    return where(x > 0, x, x.apply("expm1") * float(node.get("alpha", 1)))


@op("Sigmoid")
def sigmoid_(node: OnnxNode, x: Tensor) -> Tensor:
    return sigmoid(x)


@op("HardSigmoid")
def hard_sigmoid(node: OnnxNode, x: Tensor) -> Tensor:
    line = x * float(node.get("alpha", 0.2)) + float(node.get("beta", 0.5))
    return minimum(maximum(line, 0), 1)


@op("HardSwish")
def hard_swish(node: OnnxNode, x: Tensor) -> Tensor:
    return x * minimum(maximum(x / 6 + 0.5, 0), 1)


@op("Softplus")
def softplus(node: OnnxNode, x: Tensor) -> Tensor:
    positive = x > 0
    return where(positive, x, 0) + exp(where(positive, -x, x)).apply("log1p")


@op("Gelu")
def gelu(node: OnnxNode, x: Tensor) -> Tensor:
    if node.get("approximate") == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + (x / math.sqrt(2)).apply("erf"))
