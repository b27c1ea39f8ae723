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


@op("Selu")
def selu(node: OnnxNode, x: Tensor) -> Tensor:
    below = x.apply("expm1") * float(node.get("alpha", 1.6732631921768188))
    return where(x > 0, x, below) * float(node.get("gamma", 1.0507010221481323))


@op("Celu")
def celu(node: OnnxNode, x: Tensor) -> Tensor:
    alpha = float(node.get("alpha", 1))
    return where(x > 0, x, (x / alpha).apply("expm1") * alpha)


@op("ThresholdedRelu")
def thresholded_relu(node: OnnxNode, x: Tensor) -> Tensor:
    return where(x > float(node.get("alpha", 1)), x, 0)


@op("Shrink")
def shrink(node: OnnxNode, x: Tensor) -> Tensor:
    threshold, bias = float(node.get("lambd", 0.5)), float(node.get("bias", 0))
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))


@op("Softsign")
def softsign(node: OnnxNode, x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@op("Swish")
def swish(node: OnnxNode, x: Tensor) -> Tensor:
    return x * sigmoid(x * float(node.get("alpha", 1)))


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


@op("Mish")
def mish(node: OnnxNode, x: Tensor) -> Tensor:
    return x * tanh(softplus(node, x))


@op("Gelu")
def gelu(node: OnnxNode, x: Tensor) -> Tensor:
    if node.get("approximate") == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + (x / math.sqrt(2)).apply("erf"))


@op("SwiGLU", "GeGLU")
def gated(node: OnnxNode, gate: Tensor, values: Tensor) -> Tensor:
    activation = swish if node.op_type == "SwiGLU" else gelu
    return (activation(node, gate.retyped(float)) * values).retyped(gate.dtype)
