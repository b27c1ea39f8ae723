"""TensorFlow's operators on complex tensors, which tf2onnx leaves unconverted."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxcshap.frontend.complex_tensor import ComplexTensor, is_complex, parts
from onnxcshap.frontend.registry import L, OnnxNode, op
from onnxcshap.frontend.tensor import Tensor
from onnxcshap.graph.formula import sign, sqrt, where

_TENSORFLOW = "ai.onnx.converters.tensorflow"


def _tensorflow_op(op_type: str) -> Callable[[L], L]:
    """Registers in the default domain, and in the one that tf2onnx gives to custom operators."""
    return lambda lowering: op(op_type)(op(op_type, domain=_TENSORFLOW)(lowering))


@_tensorflow_op("Complex")
def complex_(node: OnnxNode, real: Tensor, imaginary: Tensor) -> Tensor:
    """Views, casts, sums, products, quotients and layers then work on the complex tensor."""
    return ComplexTensor(real, imaginary)


@_tensorflow_op("Real")
def real_part(node: OnnxNode, z: Tensor) -> Tensor:
    return parts(z)[0]


@_tensorflow_op("Imag")
def imaginary_part(node: OnnxNode, z: Tensor) -> Tensor:
    return parts(z)[1]


@_tensorflow_op("Conj")
def conjugate(node: OnnxNode, z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return ComplexTensor(real, -imaginary) if is_complex(z) else z


@_tensorflow_op("ComplexAbs")
def magnitude(node: OnnxNode, z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return sqrt(real * real + imaginary * imaginary)


@_tensorflow_op("Angle")
def angle(node: OnnxNode, z: Tensor) -> Tensor:
    """In (−π, π], and 0 at zero."""
    real, imaginary = parts(z)
    half_turn = where(real < 0, where(imaginary < 0, -math.pi, math.pi), 0)
    upright = sign(imaginary) * (math.pi / 2)
    return where(real.equals(0), upright, (imaginary / real).apply("atan") + half_turn)
