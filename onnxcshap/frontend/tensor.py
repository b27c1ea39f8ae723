"""ONNX tensors while the graph is walked.

A tensor that depends on the input is an array of addresses: for each element, which element of
which node it is. Views, concatenations and scatters only rearrange addresses, so however an
exporter packs real and imaginary parts, the nodes behind them are the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.alignment import aligned_operation
from onnxcshap.frontend.limits import check_size
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import MEANINGS, TRUTH_VALUED, Formula, Op, rounded
from onnxcshap.graph.index import positions
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import constant, pack, sized, take
from onnxcshap.plumbing.arrays import Array

_MAX_PIECES = 8  # a tensor from more nodes than this is copied into one


def is_integer(dtype: np.dtype[Any]) -> bool:
    return "int" in dtype.name


class Tensor(Formula):
    """A value in the ONNX graph. It reads like a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> Array:
        """The numbers, for an operand that must be known before the model runs."""
        raise UnsupportedError("a shape, a parameter or the control flow depends on the data")

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        """Applies any NumPy function that only moves, drops or repeats elements."""
        raise NotImplementedError

    def addressed(self) -> Addressed:
        raise NotImplementedError

    def retyped(self, dtype: Any) -> Tensor:
        """The same numbers under another type, which must be able to hold them."""
        tensor = self.addressed()
        return Addressed(tensor.sources, tensor.ids, dtype)

    def astype(self, dtype: Any) -> Tensor:
        dtype, tensor = np.dtype(dtype), self
        if dtype == self.dtype:
            return self
        if dtype == np.bool_:
            return ~self.equals(0)
        if is_integer(dtype) and not is_integer(self.dtype) and self.dtype != np.bool_:
            tensor = self.apply("trunc")
        elif not is_integer(dtype) and dtype.itemsize < 4 and self.dtype != np.bool_:
            narrow = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
            tensor = rounded(
                self.retyped(np.float32), narrow.nmant + 1, narrow.minexp, narrow.maxexp - 1
            )
        return tensor.retyped(dtype)

    def reshape(self, *shape: int) -> Tensor:
        return self.view(lambda a: a.reshape(shape))

    def transpose(self, *axes: int) -> Tensor:
        return self.view(lambda a: a.transpose(axes))

    def moveaxis(self, source: int, destination: int) -> Tensor:
        return self.view(lambda a: np.moveaxis(a, source, destination))

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        dims = check_size(shape)
        return self if dims == self.shape else self.view(lambda a: np.broadcast_to(a, dims))

    def __getitem__(self, key: Any) -> Tensor:
        return self.view(lambda a: a[key])

    @classmethod
    def elementwise(cls, op: Op, operands: Sequence[Tensor | float]) -> Any:
        tensors = [a for a in operands if isinstance(a, Tensor)]
        shape = check_size(np.broadcast_shapes(*[tensor.shape for tensor in tensors]))
        dtype = _result_type(op, operands)
        if math.prod(shape) == 0:
            return Constant(np.zeros(shape, dtype))
        if all(isinstance(tensor, Constant) for tensor in tensors):
            return _fold(op, operands, dtype)
        for tensor in tensors:
            result = tensor.special_elementwise(op, operands)
            if result is not None:
                return result
        spread = [
            (a if isinstance(a, Tensor) else Constant(np.float64(a))).addressed() for a in operands
        ]
        return Addressed(*aligned_operation(op, [(a.sources, a.ids) for a in spread], shape), dtype)

    def special_elementwise(self, op: Op, operands: Sequence[Tensor | float]) -> Tensor | None:
        """Lets a kind of tensor take over an operation that it is part of."""
        return None

    def special_sum(self, axes: Sequence[int]) -> Tensor | None:
        """Lets a kind of tensor take over its sum over these axes."""
        return None


def _result_type(op: Op, operands: Sequence[Tensor | float]) -> np.dtype[Any]:
    if op in TRUTH_VALUED:
        return np.dtype(bool)
    numbers = operands[1:] if op == "where" else operands
    typed = [a.dtype for a in numbers if isinstance(a, Tensor)]
    return next((t for t in typed if t != np.bool_), typed[0] if typed else np.dtype(np.float64))


def _fold(op: Op, operands: Sequence[Any], dtype: np.dtype[Any]) -> Constant:
    """Smooth float32 arithmetic keeps its digits for float64 runs. What jumps, as the rounding of
    a size does, sees the numbers that the model sees."""
    widens = dtype == np.float32 and op not in ("floor", "ceil", "trunc", "rint", "fmod")
    numbers = [
        a if not isinstance(a, Constant) else a.digits.astype(float) if widens else a.value
        for a in operands
    ]
    with np.errstate(all="ignore"):
        result = np.asarray(MEANINGS[op](*numbers))
    return Constant(result, dtype) if widens else Constant(result.astype(dtype, copy=False))


def _converted(numbers: Array, dtype: np.dtype[Any]) -> Array:
    """ONNX leaves an infinity's integer undefined. The nearest one keeps the meaning of a slice's
    "to the end", which overflows when a model's casts are narrowed to float16."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = numbers.astype(dtype)
    if dtype.kind in "iu" and "float" in numbers.dtype.name:
        bounds = np.iinfo(dtype)
        result[numbers == np.inf], result[numbers == -np.inf] = bounds.max, bounds.min
    return result


class Constant(Tensor):
    """A tensor that is known before the model runs. `digits` may be more precise than its type."""

    def __init__(self, value: Any, dtype: Any = None) -> None:
        self.digits: Array = np.asarray(value)
        self.shape, self.dtype = self.digits.shape, np.dtype(dtype or self.digits.dtype)

    @property
    def value(self) -> Array:
        with np.errstate(over="ignore"):
            return self.digits.astype(self.dtype, copy=False)

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        return Constant(rearrange(self.digits), self.dtype)

    def retyped(self, dtype: Any) -> Tensor:
        if self.dtype == np.float32 and np.dtype(dtype) in (np.float32, np.float64):
            return Constant(self.digits, dtype)
        return Constant(_converted(self.value, np.dtype(dtype)))

    astype = retyped

    def addressed(self) -> Addressed:
        stored = self.digits[tuple(slice(None if step else 1) for step in self.digits.strides)]
        ids = np.broadcast_to(positions(*stored.shape), self.shape)
        return Addressed([constant(stored)], ids, self.dtype)


class Addressed(Tensor):
    """Elements of nodes. `ids` counts through the sources, end to end; a literal counts as one."""

    def __init__(self, sources: Sequence[Node], ids: Array, dtype: Any) -> None:
        self.sources, self.ids = tuple(sources), np.asarray(ids)
        if len(self.sources) == 1 and self.sources[0].op == "literal":
            self.ids = np.broadcast_to(np.int32(0), self.ids.shape)
        self.shape, self.dtype = check_size(self.ids.shape), np.dtype(dtype)

    @classmethod
    def of(cls, node: Node, shape: Sequence[int], dtype: Any) -> Addressed:
        """A node's elements, in row-major order."""
        return cls([node], positions(*check_size(shape)), dtype)

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0] + [max(source.size, 1) for source in self.sources])

    def pieces(self) -> Iterator[tuple[Node, Array, Array]]:
        """Each source, the flat positions that it fills, and the elements that it puts there."""
        flat = self.ids.ravel()
        if len(self.sources) == 1:
            yield self.sources[0], positions(flat.size), flat
            return
        for source, start, places in zip(
            self.sources, self.starts, self._places(flat), strict=False
        ):
            if places.size:
                yield source, places, flat[places] - np.int32(start)

    def _places(self, flat: Array) -> Iterable[Array]:
        """Where each source's elements are. A few sources take a pass each, and many one sort."""
        if len(self.sources) <= _MAX_PIECES:
            spans = itertools.pairwise(self.starts.tolist())
            return (np.flatnonzero((flat >= start) & (flat < end)) for start, end in spans)
        owners = np.searchsorted(self.starts, flat, side="right") - 1
        order = np.argsort(owners.astype(np.min_scalar_type(len(self.sources))), kind="stable")
        return np.split(order, np.cumsum(np.bincount(owners, minlength=len(self.sources)))[:-1])

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        return _tidied(Addressed(self.sources, rearrange(self.ids), self.dtype), self.size)

    def addressed(self) -> Addressed:
        return self

    def memory_order(self) -> list[int]:
        """The axes from slowest to fastest, as the elements lie in their nodes."""
        middle = [(dim - 1) // 2 for dim in self.shape]

        def stride(axis: int) -> float:
            line: Any = (*middle[:axis], slice(None), *middle[axis + 1 :])
            steps = np.abs(np.diff(self.ids[line]))
            return float(steps[steps > 0].min()) if steps.any() else math.inf

        return sorted(range(self.ndim), key=lambda axis: -stride(axis))


def _tidied(tensor: Addressed, former_size: int) -> Tensor:
    """Forgets the sources that a view left out; what then depends on no input is a constant."""
    if tensor.size == 0:
        return Constant(np.zeros(tensor.shape, tensor.dtype))
    if len(tensor.sources) > 1 and tensor.size < former_size:
        ids, sources, start = np.empty(tensor.size, np.int32), [], 0
        for source, places, elements in tensor.pieces():
            ids[places] = elements + start
            sources.append(source)
            start += max(source.size, 1)
        tensor = Addressed(sources, ids.reshape(tensor.shape), tensor.dtype)
    return folded(tensor)


def folded(tensor: Addressed) -> Tensor:
    """The tensor, as a constant if it depends on no input."""
    if any(source.axes for source in tensor.sources):
        return tensor
    numbers = np.concatenate([value[0] for value in evaluate(tensor.sources, {})])
    result = Constant(numbers[tensor.ids], tensor.dtype)
    return result if tensor.dtype == np.float32 else Constant(result.value)


def combine(rearrange: Callable[..., Array], *tensors: Tensor) -> Tensor:
    """Applies any NumPy function that only moves the elements of several arrays into one."""
    constants = [tensor.digits for tensor in tensors if isinstance(tensor, Constant)]
    if len(constants) == len(tensors):
        return Constant(rearrange(*constants), tensors[0].dtype)
    starts: dict[Node, int] = {}
    arrays, end = [], 0
    for tensor in tensors:
        if tensor.size == 0:
            arrays.append(np.zeros(tensor.shape, np.int32))
            continue
        own = tensor.addressed()
        for source in own.sources:
            if source not in starts:
                starts[source], end = end, end + max(source.size, 1)
        shifts = (np.array([starts[s] for s in own.sources]) - own.starts[:-1]).astype(np.int32)
        if (shifts == shifts[0]).all():
            arrays.append(own.ids + shifts[0])
        else:
            arrays.append(own.ids + shifts[np.searchsorted(own.starts, own.ids, side="right") - 1])
    dtype = next(t.dtype for t in tensors if not isinstance(t, Constant))
    joined = _tidied(
        Addressed(list(starts), rearrange(*arrays), dtype), sum(a.size for a in arrays)
    )
    if isinstance(joined, Addressed) and len(joined.sources) > _MAX_PIECES:
        return Addressed(*_single_source(joined), dtype)
    return joined


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    check_size([sum(tensor.size for tensor in tensors)])
    return combine(lambda *arrays: np.concatenate(arrays, axis), *tensors)


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    check_size([sum(tensor.size for tensor in tensors)])
    return combine(lambda *arrays: np.stack(np.broadcast_arrays(*arrays), axis), *tensors)


def full(shape: Sequence[int], number: Any, dtype: Any) -> Constant:
    return Constant(np.broadcast_to(np.asarray(number, dtype), check_size(shape)))


def flat_node(tensor: Tensor) -> Node:
    """A node with the tensor's elements in row-major order."""
    own = tensor.addressed()
    if len(own.sources) == 1:
        return sized(take(own.sources[0], own.ids), tensor.size)
    placed = [(take(source, elements), places) for source, places, elements in own.pieces()]
    return sized(pack(placed, tensor.size), tensor.size)


def _single_source(tensor: Addressed) -> tuple[list[Node], Array]:
    order = tensor.memory_order()
    ids = positions(*[tensor.shape[axis] for axis in order]).transpose(np.argsort(order))
    return [flat_node(tensor.transpose(*order))], ids


def located(tensor: Tensor) -> tuple[Node, Array]:
    """One node that holds the tensor, and the position in it of each element."""
    own = tensor.addressed()
    whole = len(own.sources) == 1 and own.sources[0].size
    sources, ids = (own.sources, own.ids) if whole else _single_source(own)
    return sources[0], ids


def from_node(node: Node, shape: Sequence[int], dtype: Any) -> Tensor:
    return folded(Addressed.of(node, shape, dtype))
