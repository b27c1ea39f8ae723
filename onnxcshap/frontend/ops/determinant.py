"""Determinants."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.frontend.windows import sum_over

_MAX_ORDER = 12  # the work doubles with each row


@op("Det")
def determinant(node: OnnxNode, x: Tensor) -> Tensor:
    """Expansion by minors, which never divides; up to 12×12 where it depends on the input."""
    order = x.shape[-1]
    if x.shape[-2:] != (order, order):
        raise ValueError(f"a tensor of shape {x.shape} does not hold square matrices")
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
