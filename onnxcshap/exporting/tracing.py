"""Arrays of static shape that write ONNX nodes, behind the part of NumPy that routines use.

A routine is written against `xp`, which is NumPy or CuPy. With a `Tracer` in their place, running
it prints it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partialmethod
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx.helper import np_dtype_to_tensor_dtype

from onnxcshap.exporting.builder import Builder

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_MAX_ORDER = 256  # of a matrix to invert


class Traced:
    __array_ufunc__ = None  # makes NumPy defer to the reflected operators

    def __init__(self, xp: Tracer, tensor: gs.Variable, shape: Sequence[int], dtype: Any) -> None:
        self.xp, self.tensor, self.dtype = xp, tensor, np.dtype(dtype)
        self.shape = tuple(int(dim) for dim in shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def then(
        self,
        op: str,
        *others: Traced | Sequence[int],
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        **attributes: Any,
    ) -> Traced:
        """The result of a node with this as its first input; by default, of this shape and type."""
        inputs = [x.tensor if isinstance(x, Traced) else x for x in (self, *others)]
        made = self.xp.builder.node(op, *inputs, **attributes)
        return Traced(self.xp, made, self.shape if shape is None else shape, dtype or self.dtype)

    def astype(self, dtype: Any) -> Traced:
        if self.dtype == dtype:
            return self
        return self.then("Cast", dtype=dtype, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *dims: Any) -> Traced:
        shape = np.broadcast_to(0, self.shape).reshape(*dims).shape
        return self if shape == self.shape else self.then("Reshape", shape, shape=shape)

    def transpose(self, *order: int) -> Traced:
        shape = [self.shape[axis] for axis in order]
        moved = [axis for axis in order if self.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        return self.then("Transpose", shape=shape, perm=[int(axis) for axis in order])

    def swapaxes(self, first: int, second: int) -> Traced:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def take(self, indices: Traced, axis: int, **attributes: Any) -> Traced:
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.then("Gather", indices, shape=shape, axis=axis, **attributes)

    def __getitem__(self, key: Any) -> Traced:
        if isinstance(key, Traced):
            return self.take(key, 0)
        keys = [k for k in (key if isinstance(key, tuple) else (key,)) if k is not None]
        if Ellipsis in keys:
            at = keys.index(Ellipsis)
            keys[at : at + 1] = [slice(None)] * (self.ndim + 1 - len(keys))
        cut = self
        for axis, k in enumerate(keys):
            whole = range(self.shape[axis])
            kept = whole[k] if isinstance(k, slice) else range(whole[k], whole[k] + 1)
            if kept != whole:
                end = kept.stop if kept.stop >= 0 else -len(whole) - 1
                shape = (*cut.shape[:axis], len(kept), *cut.shape[axis + 1 :])
                cut = cut.then("Slice", [kept.start], [end], [axis], [kept.step], shape=shape)
        return cut.reshape(np.broadcast_to(0, self.shape)[key].shape)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Only `array[..., i] = value`."""
        rest, column = key
        if rest is not Ellipsis:
            raise TypeError("only one position of the last axis can be assigned")
        new = self.xp.broadcast_to(self.xp.asarray(value, self.dtype), self.shape[:-1])[..., None]
        column %= self.shape[-1]
        pieces = [self[..., :column], new, self[..., column + 1 :]]
        self.tensor = self.xp.concatenate([p for p in pieces if p.shape[-1]], -1).tensor

    def _binary(self, op: str, other: Any) -> Traced:
        return self.xp.binary(op, self, other)

    def _reflected(self, op: str, other: Any) -> Traced:
        return self.xp.binary(op, other, self)

    __add__ = __radd__ = partialmethod(_binary, "Add")
    __mul__ = __rmul__ = partialmethod(_binary, "Mul")
    __sub__, __rsub__ = partialmethod(_binary, "Sub"), partialmethod(_reflected, "Sub")
    __truediv__, __rtruediv__ = partialmethod(_binary, "Div"), partialmethod(_reflected, "Div")
    __lt__, __le__ = partialmethod(_binary, "Less"), partialmethod(_binary, "LessOrEqual")
    __gt__, __ge__ = partialmethod(_binary, "Greater"), partialmethod(_binary, "GreaterOrEqual")
    __and__, __or__ = partialmethod(_binary, "And"), partialmethod(_binary, "Or")

    def __eq__(self, other: object) -> Traced:  # type: ignore[override]
        return self._binary("Equal", other)

    def __neg__(self) -> Traced:
        return self.then("Neg")

    def __invert__(self) -> Traced:
        return self.then("Not")


class Tracer:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.linalg = builder, self

    def asarray(self, value: Any, dtype: Any = None) -> Traced:
        if isinstance(value, Traced):
            return value.astype(dtype or value.dtype)
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        return Traced(self, self.builder.constant(array), array.shape, array.dtype)

    def _promoted(self, *values: Any) -> list[Traced]:
        dtype = np.result_type(*[getattr(value, "dtype", value) for value in values])
        return [self.asarray(value, dtype) for value in values]

    def binary(self, op: str, first: Any, second: Any) -> Traced:
        a, b = self._promoted(first, second)
        shape = np.broadcast_shapes(a.shape, b.shape)
        return a.then(op, b, shape=shape, dtype=np.bool_ if op in _COMPARISONS else None)

    minimum, maximum = partialmethod(binary, "Min"), partialmethod(binary, "Max")

    def where(self, condition: Traced, chosen: Any, otherwise: Any) -> Traced:
        a, b = self._promoted(chosen, otherwise)
        shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
        return condition.astype(np.bool_).then("Where", a, b, shape=shape, dtype=a.dtype)

    def exp(self, array: Traced) -> Traced:
        return array.astype(np.result_type(array.dtype, 1.0)).then("Exp")

    def log(self, array: Traced) -> Traced:
        return array.astype(np.result_type(array.dtype, 1.0)).then("Log")

    def arange(self, count: int) -> Traced:
        return self.asarray(np.arange(count, dtype=np.int64))

    def zeros(self, shape: Sequence[int], dtype: Any = np.float64) -> Traced:
        return self.broadcast_to(self.asarray(0, dtype), shape)

    def zeros_like(self, array: Traced) -> Traced:
        return self.zeros(array.shape, array.dtype)

    def broadcast_to(self, array: Traced, shape: Sequence[int]) -> Traced:
        if math.prod(shape) == math.prod(array.shape):
            return array.reshape(shape)
        return array.then("Expand", shape, shape=shape)

    def broadcast_arrays(self, *arrays: Traced) -> list[Traced]:
        shape = np.broadcast_shapes(*[array.shape for array in arrays])
        return [self.broadcast_to(array, shape) for array in arrays]

    def concatenate(self, arrays: Sequence[Traced], axis: int) -> Traced:
        first, *rest = self._promoted(*arrays)
        shape = list(first.shape)
        shape[axis] = sum(array.shape[axis] for array in arrays)
        return first.then("Concat", *rest, shape=shape, axis=axis) if rest else first

    def stack(self, arrays: Sequence[Traced], axis: int) -> Traced:
        shape = np.expand_dims(np.broadcast_to(0, arrays[0].shape), axis).shape
        return self.concatenate([array.reshape(shape) for array in arrays], axis)

    def matmul(self, left: Traced, right: Traced) -> Traced:
        stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return left.then("MatMul", right, shape=(*stack, left.shape[-2], right.shape[-1]))

    def cumsum(self, array: Traced, axis: int = 0) -> Traced:
        return array.then("CumSum", self.asarray(axis, np.int64))

    def take_along_axis(self, array: Traced, indices: Traced, axis: int) -> Traced:
        return array.then("GatherElements", indices, shape=indices.shape, axis=axis)

    def argsort(self, array: Traced, axis: int, kind: str = "stable") -> Traced:
        """Always stable: TopK breaks ties by position."""
        outputs = self.builder.variable(), self.builder.variable()
        self.builder.add("TopK", [array.tensor, [array.shape[axis]]], outputs, axis=axis, largest=0)
        return Traced(self, outputs[1], array.shape, np.int64)

    def bincount(self, places: Traced, weights: Traced, length: int) -> Traced:
        zeros = self.zeros([length], weights.dtype)
        return zeros.then("ScatterElements", places, weights, reduction="add")

    def inv(self, matrices: Traced) -> Traced:
        """Gauss–Jordan elimination with partial pivoting, since ONNX has no inverse."""
        order = matrices.shape[-1]
        if order > _MAX_ORDER:
            raise TypeError(f"it is written out for up to {_MAX_ORDER} rows, and not {order}")
        identity = self.broadcast_to(self.asarray(np.eye(order), matrices.dtype), matrices.shape)
        rows, numbers = self.concatenate([matrices, identity], -1), self.arange(order)[:, None]
        for k in range(order):  # each turn drops the column that it has cleared
            sizes = self.where(numbers >= k, rows[..., :1].then("Abs"), -1.0)
            one = (*sizes.shape[:-2], 1, 1)
            best = sizes.astype(np.float32).then("ArgMax", shape=one, dtype=np.int64, axis=-2)
            own = rows[..., k : k + 1, :]
            pivot = self.take_along_axis(rows, self.broadcast_to(best, own.shape), -2)
            rows, pivot = self.where(numbers == best, own, rows), pivot[..., 1:] / pivot[..., :1]
            rows = self.where(numbers == k, pivot, rows[..., 1:] - rows[..., :1] * pivot)
        return rows
