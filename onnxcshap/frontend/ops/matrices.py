"""Determinants and inverses."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.complex_tensor import ComplexTensor, is_complex, parts
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import MICROSOFT
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, flat_node, from_node
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.inversion import Inverse

_MAX_ORDER = 12  # the work doubles with each row


def _order(x: Tensor) -> int:
    if x.shape[-2:] != (x.shape[-1],) * 2:
        raise ValueError(f"a tensor of shape {x.shape} does not hold square matrices")
    return x.shape[-1]


@op("Inverse", domain=MICROSOFT)
@op("Inverse", domain="ai.onnx.contrib")
@op("Inverse", "MatrixInverse")
@op("MatrixInverse", domain="ai.onnx.converters.tensorflow")
def inverse(node: OnnxNode, x: Tensor) -> Tensor:
    """Of real or complex matrices. PyTorch's exporter writes it only for
    `torch.onnx.ops.symbolic("com.microsoft::Inverse", [a], dtype=a.dtype, shape=a.shape)`."""
    order, is_adjoint = _order(x), node.get("adjoint", 0)
    if is_complex(x):
        real, imaginary = parts(x)
        rows = [concatenate(row, -1) for row in ([real, -imaginary], [imaginary, real])]
        columns = inverse(node, concatenate(rows, -2))[..., :order]
        return ComplexTensor(columns[..., :order, :], columns[..., order:, :])
    matrices = flat_node(x.moveaxis(-1, -2) if is_adjoint else x)
    return from_node(Inverse(x.size // order**2, order).step(matrices), x.shape, x.dtype)


@op("ATen", domain="org.pytorch.aten")
def aten(node: OnnxNode, x: Tensor, *others: Tensor | None) -> Tensor:
    """Only PyTorch's fallback for `inverse` and `linalg_inv`."""
    if (name := node.get("operator", "")).removeprefix("aten::") not in ("inverse", "linalg_inv"):
        raise UnsupportedError(f"no rule for PyTorch's operator {name!r}")
    return inverse(node, x)


@op("Det")
def determinant(node: OnnxNode, x: Tensor) -> Tensor:
    """Expansion by minors, which never divides; up to 12×12 where it depends on the input."""
    order = _order(x)
    if isinstance(x, Constant):
        return Constant(np.linalg.det(x.value.astype(np.float64))).retyped(x.dtype)
    if order > _MAX_ORDER:
        raise UnsupportedError(
            f"its matrices are {order}×{order}; the limit is {_MAX_ORDER}×{_MAX_ORDER}"
        )
    # The determinant of the rows so far, for each choice of as many columns.
    minors = x[..., 0, :]
    for row in range(1, order):
        place = {columns: i for i, columns in enumerate(combinations(range(order), row))}
        choices = list(combinations(range(order), row + 1))
        check_size([*x.shape[:-2], len(choices), row + 1])
        others = [[place[c[:k] + c[k + 1 :]] for k in range(row + 1)] for c in choices]
        terms = x[..., row, np.array(choices)] * minors[..., np.array(others)]
        added, subtracted = terms[..., row::-2], terms[..., row - 1 :: -2]
        minors = (sum_over(added, [-1]) - sum_over(subtracted, [-1]))[..., 0]
    return minors[..., 0]
