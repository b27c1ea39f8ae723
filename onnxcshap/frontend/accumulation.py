"""Maxima, products and running totals over the axes of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxcshap.frontend.choice import Contest
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, flat_node, from_node
from onnxcshap.frontend.windows import Windows
from onnxcshap.graph.formula import maximum
from onnxcshap.graph.routines import CumulativeSum


def _range_of(tensor: Tensor) -> tuple[float, float]:
    if tensor.dtype.kind in "iu":
        return np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max
    return (False, True) if tensor.dtype == np.bool_ else (-math.inf, math.inf)


def max_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The maximum over these axes, which stay in the result with size 1."""
    if isinstance(x, Constant):
        return Constant(x.value.max(tuple(axes), keepdims=True, initial=_range_of(x)[0]))
    windows = Windows.along(x, axes)
    if windows.count == 2:  # may be a pair axis
        return maximum(windows.member(0), windows.member(1))
    return Contest(windows).maximum()


def min_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    if isinstance(x, Constant):
        return Constant(x.value.min(tuple(axes), keepdims=True, initial=_range_of(x)[1]))
    return -max_over(-x, axes)


def product_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A balanced tree of products, so that the graph grows with the logarithm of the length."""
    if isinstance(x, Constant):
        return Constant(x.digits.prod(tuple(axes), keepdims=True), x.dtype)
    factors = x.view(lambda a: a.ravel()[Windows.along(x, axes).table])
    while half := factors.shape[0] // 2:
        factors = concatenate([factors[:half] * factors[half : 2 * half], factors[2 * half :]], 0)
    return factors[0]


def running_sum(x: Tensor) -> Tensor:
    """The cumulative sum along the last axis."""
    if isinstance(x, Constant):
        return Constant(x.digits.cumsum(-1), x.dtype)
    routine = CumulativeSum(x.size // x.shape[-1], x.shape[-1])
    return from_node(routine(flat_node(x)), x.shape, x.dtype)


def running(join: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Each prefix of the last axis under an associative operation, by doubling the reach."""
    reach = 1
    while reach < x.shape[-1]:
        x = concatenate([x[..., :reach], join(x[..., :-reach], x[..., reach:])], -1)
        reach *= 2
    return x
