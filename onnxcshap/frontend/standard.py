"""Lets the lowering of a fused operator call those of the operators that it stands for."""

from __future__ import annotations

from typing import Any

import onnx

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.registry import LOWERINGS, OnnxNode
from onnxcshap.frontend.tensor import Tensor

MICROSOFT = "com.microsoft"


def standard(op_type: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
    """The first output of a standard operator, as the newest opset defines it."""
    if (lowering := LOWERINGS.get(("", op_type))) is None:
        raise UnsupportedError(f"no rule for the {op_type} inside it")
    made = lowering(OnnxNode(op_type, onnx.defs.onnx_opset_version(), attrs, (True,)), *inputs)
    first = made if isinstance(made, Tensor) else made[0]
    assert first is not None
    return first


def plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    """The sum with those optional inputs that are given."""
    return sum((term for term in terms if term is not None), x)
