"""Matrix products and convolutions, as layers where one factor is constant."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.tensor import Constant, Tensor, flat_node, from_node
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.layer import Layer, Stencil
from onnxcshap.graph.primitives import linear
from onnxcshap.graph.routines import MatMul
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
    if x.size == x.shape[-1] and (np.diff(ids := x.addressed().ids.ravel()) < 0).any():
        # After a flatten, it is cheaper to reorder the weights once than the values every time.
        in_memory = np.argsort(ids)
        x, matrices = x[..., in_memory], matrices[..., in_memory, :]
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


def convolve(x: Tensor, table: Array, weights: Tensor) -> Tensor:
    """x (N, C, ...) through a table (taps, *outputs) and weights (groups, taps, in, out)."""
    batch, area = x.shape[0], math.prod(x.shape[2:])
    groups, taps, fan_in, _ = weights.shape
    if x.shape[1] != groups * fan_in:
        raise ValueError(f"the weights take {groups * fan_in} channels, not {x.shape[1]}")
    reads = table.reshape(taps, -1).T
    if batch != 1:
        reads = np.where(reads < 0, reads, reads + area * np.arange(batch)[:, None, None])
        reads = reads.reshape(-1, taps)
    rows = x.moveaxis(1, -1)
    if isinstance(weights, Constant):
        y = apply_layer(rows, Stencil.of(reads, batch * area), real_numbers(weights))
    else:
        check_size([reads.size, x.shape[1]])
        patches = rows.reshape(-1, groups, fan_in)[reads] * Constant(reads[..., None, None] >= 0)
        patches = patches.moveaxis(2, 0).reshape(groups, len(reads), -1)
        y = matmul(patches, weights.reshape(groups, taps * fan_in, -1)).moveaxis(0, 1)
    return y.reshape(batch, *table.shape[1:], -1).moveaxis(-1, 1)
