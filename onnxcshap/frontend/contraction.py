"""Matrix products and convolutions, as layers where one factor is constant."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.tensor import Constant, Tensor, flat_node, from_node
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.index import positions
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.primitives import linear
from onnxcshap.graph.routines import MatMul
from onnxcshap.graph.stencil import Stencil, Window
from onnxcshap.plumbing.arrays import Array


def real_numbers(tensor: Tensor) -> Array:
    """A constant's numbers as float32 where that is exact, and else as float64."""
    numbers = tensor.digits if isinstance(tensor, Constant) else tensor.value
    exact = numbers.dtype.itemsize <= 2 or numbers.dtype == np.float32
    return numbers.astype(np.float32 if exact else np.float64, copy=False)


def apply_layer(x: Tensor, stencil: Stencil, weights: Array) -> Tensor:
    """From x as (positions, groups · fan-in) to (positions, groups · fan-out)."""
    shape = check_size([stencil.outputs, weights.shape[0] * weights.shape[3]])
    return from_node(linear(flat_node(x), Layer(stencil, weights)), shape, x.dtype)


def _times_constant(x: Tensor, matrices: Tensor) -> Tensor:
    """x (..., inner) times matrices (..., inner, columns), whose other axes broadcast."""
    grouped = [axis for axis, dim in enumerate(matrices.shape[:-2]) if dim > 1]
    on_pairs = x.size > 2 and matrices.shape[-1] <= 2
    if x.shape[-1] == 2 and (grouped or on_pairs):  # may be a pair axis, so it stays elementwise
        return x[..., :1] * matrices[..., 0, :] + x[..., 1:] * matrices[..., 1, :]
    x = x.broadcast_to([*np.broadcast_shapes(x.shape[:-1], matrices.shape[:-2]), x.shape[-1]])
    if (
        x.size == x.shape[-1]
        and (np.diff(ids := x.addressed().numbered(positions(x.size))) < 0).any()
    ):
        # After a flatten, it is cheaper to reorder the weights once than the values every time.
        in_memory = np.argsort(ids)
        x, matrices = x.take(in_memory, -1), matrices.take(in_memory, -2)
    rows = [axis for axis in x.addressed().memory_order() if axis not in (*grouped, x.ndim - 1)]
    order = [*rows, *grouped, x.ndim - 1]
    stencil = Stencil.pointwise(math.prod(x.shape[axis] for axis in rows))
    weights = real_numbers(matrices).reshape(-1, 1, *matrices.shape[-2:])
    y = apply_layer(x.transpose(*order), stencil, weights)
    return y.reshape(*[x.shape[axis] for axis in order[:-1]], -1).transpose(*np.argsort(order))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul."""
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = check_size([*stack, a.shape[-2], b.shape[-1]])
    if a.size == 0 or b.size == 0:
        return Constant(np.zeros(shape, a.dtype))
    if isinstance(a, Constant) and isinstance(b, Constant):
        wide = float if a.dtype == np.float32 else a.dtype
        return Constant(a.digits.astype(wide) @ b.digits.astype(wide), a.dtype)
    a, b = (t.reshape(*[1] * (len(shape) - t.ndim), *t.shape) for t in (a, b))
    if isinstance(b, Constant):
        return _times_constant(a, b[..., None, :, :])
    if isinstance(a, Constant):
        product = _times_constant(b.moveaxis(-1, -2), a.moveaxis(-1, -2)[..., None, :, :])
        return product.moveaxis(-1, -2)
    if a.shape[-1] <= 2:  # may be a pair axis
        return sum_over(a[..., None] * b[..., None, :, :], [-2])[..., 0, :]
    factors = [flat_node(t.broadcast_to([*stack, *t.shape[-2:]])) for t in (a, b)]
    routine = MatMul(math.prod(stack), a.shape[-2], a.shape[-1], b.shape[-1])
    return from_node(routine(*factors), shape, a.dtype)


def convolve(x: Tensor, stencil: Stencil, weights: Tensor) -> Tensor:
    """x (N, C, ...) through a stencil and weights (groups, taps, in, out)."""
    batch, (groups, taps, fan_in, _) = x.shape[0], weights.shape
    if x.shape[1] != groups * fan_in:
        raise ValueError(f"the weights take {groups * fan_in} channels, not {x.shape[1]}")
    rows, whole = x.moveaxis(1, -1), Stencil((Window(batch, batch), *stencil.windows))
    if isinstance(weights, Constant):
        y = apply_layer(rows, whole, real_numbers(weights))
    else:
        check_size([whole.outputs, taps, x.shape[1]])
        reads = whole.table()
        patches = rows.reshape(-1, groups, fan_in).take(reads, 0)
        patches = (patches * Constant(reads[..., None, None] >= 0)).moveaxis(2, 0)
        filters = weights.reshape(groups, taps * fan_in, -1)
        y = matmul(patches.reshape(groups, len(reads), -1), filters).moveaxis(0, 1)
    return y.reshape(*whole.output_shape, -1).moveaxis(-1, 1)
