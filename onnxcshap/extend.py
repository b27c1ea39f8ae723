"""All that it takes to add an operator or a rule. See docs/extending.md."""

from __future__ import annotations

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.contraction import convolve, matmul
from onnxcshap.frontend.custom_steps import elementwise_step
from onnxcshap.frontend.geometry import Geometry
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, stack
from onnxcshap.frontend.windows import mean_over, sum_over
from onnxcshap.graph.formula import (
    exp,
    finite_or_zero,
    log,
    maximum,
    minimum,
    sigmoid,
    sign,
    sqrt,
    tanh,
    where,
)
from onnxcshap.graph.node import Node
from onnxcshap.multipliers.registry import Site, rule
from onnxcshap.plumbing.plugins import load_builtins

__all__ = [
    "Constant",
    "Geometry",
    "Node",
    "OnnxNode",
    "Site",
    "Tensor",
    "UnsupportedError",
    "concatenate",
    "convolve",
    "elementwise_step",
    "exp",
    "finite_or_zero",
    "log",
    "matmul",
    "maximum",
    "mean_over",
    "minimum",
    "op",
    "rule",
    "sigmoid",
    "sign",
    "sqrt",
    "stack",
    "sum_over",
    "tanh",
    "where",
]

load_builtins()  # now, so that they cannot later replace what the importer registers
