"""Tensors of ONNX's complex types, and the standard operators on them, part by part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.helper import tensor_dtype_to_np_dtype

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.registry import Lowering, OnnxNode
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, full, stack
from onnxcshap.plumbing.arrays import Array

# Linear, with real coefficients, in all their complex inputs together.
_LINEAR = {
    *("Add", "Sub", "Neg", "Sum", "Mean", "Where", "Identity", "Trilu", "CumSum"),
    *("ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool", "Resize", "Einsum"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Pad"),
    *("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND"),
    *("DepthToSpace", "SpaceToDepth"),
}
# Linear in each of their first two inputs; a third is added.
_BILINEAR = {"Mul", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_TYPE_BLIND = {"Shape", "Size", "If"}


@dataclass(eq=False)
class ComplexTensor(Tensor):
    """Two real tensors."""

    real: Tensor
    imaginary: Tensor

    def __post_init__(self) -> None:
        self.shape = np.broadcast_shapes(self.real.shape, self.imaginary.shape)
        self.real, self.imaginary = (
            p.broadcast_to(self.shape) for p in (self.real, self.imaginary)
        )
        self.dtype = np.dtype(np.complex128 if self.real.dtype == np.float64 else np.complex64)

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        return ComplexTensor(self.real.view(rearrange), self.imaginary.view(rearrange))

    def addressed(self) -> Addressed:
        raise UnsupportedError("no rule for this operator on complex tensors")


def is_complex(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype.kind == "c"


def parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The real and the imaginary part of any tensor."""
    if isinstance(tensor, ComplexTensor):
        return tensor.real, tensor.imaginary
    if is_complex(tensor):
        return Constant(tensor.value.real), Constant(tensor.value.imag)
    return tensor, full(tensor.shape, 0, tensor.dtype)


def from_pairs(pairs: Tensor) -> Tensor:
    return ComplexTensor(pairs[..., 0], pairs[..., 1])


def as_pairs(tensor: Tensor) -> Tensor:
    """A complex tensor as reals with a last axis of 2, and a real one as it is."""
    return stack(parts(tensor), -1) if is_complex(tensor) else tensor


def _cast(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    real, imaginary = parts(x)
    if dtype.kind != "c":
        return real.astype(dtype)
    return ComplexTensor(*[part.astype(np.finfo(dtype).dtype) for part in (real, imaginary)])


def _quotient(numerator: Tensor, denominator: Tensor) -> Tensor:
    (a, b), (c, d) = parts(numerator), parts(denominator)
    square = c * c + d * d
    c, d = c / square, d / square
    return ComplexTensor(a * c + b * d, b * c - a * d)


def _product(
    product: Callable[..., Any], first: Tensor, second: Tensor, added: Tensor | None = None
) -> Tensor:
    (a, b), (c, d) = parts(first), parts(second)
    real, imaginary = ([], []) if added is None else ([part] for part in parts(added))
    return ComplexTensor(
        product(a, c, *real) - product(b, d), product(a, d, *imaginary) + product(b, c)
    )


def _by_part(linear: Callable[..., Any], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    made = [
        linear(*[parts(t)[i] if t is not None and is_complex(t) else t for t in inputs])
        for i in (0, 1)
    ]
    return list(map(ComplexTensor, *[[m] if isinstance(m, Tensor) else m for m in made]))


def lower_standard(lowering: Lowering, node: OnnxNode, *inputs: Any) -> Any:
    """Applies the lowering of a standard operator, whether its tensors are real or complex."""
    op_type = node.op_type
    if op_type in ("Cast", "CastLike"):
        dtype = inputs[1].dtype if inputs[1:] else tensor_dtype_to_np_dtype(node.attrs["to"])
        if dtype.kind == "c" or is_complex(inputs[0]):
            return _cast(inputs[0], dtype)
    if not any(map(is_complex, inputs)) or op_type in _TYPE_BLIND or not onnx.defs.has(op_type):
        return lowering(node, *inputs)
    if op_type == "Div":
        return _quotient(*inputs)
    if op_type in _BILINEAR and len(inputs) > 1:
        if op_type != "Einsum" or len(inputs) == 2:
            return _product(partial(lowering, node), *inputs)
    elif op_type in _LINEAR:
        return _by_part(partial(lowering, node), inputs)
    raise UnsupportedError("no rule for this operator on complex tensors")
