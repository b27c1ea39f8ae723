"""ONNX tensors while the graph is walked.

A tensor that depends on the input is a set of addresses: for each element, which element of
which node it is. Views, concatenations and scatters only rearrange addresses, so however an
exporter packs real and imaginary parts, the nodes behind them are the same.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.alignment import Addresses, aligned_operation
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.rearranging import Reading
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import MEANINGS, TRUTH_VALUED, Formula, Op, rounded
from onnxcshap.graph.index import PAD, Index, positions, strides_of
from onnxcshap.graph.index_sets import scattered
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import constant, pack, sized, take
from onnxcshap.plumbing.arrays import Array

_MAX_PIECES = 8  # a tensor from more nodes than this is copied into one
_NEARBY = np.arange(-16, 17)  # the places along an axis that show its stride
_NONE = Index.counting(0)


def is_integer(dtype: np.dtype[Any]) -> bool:
    return "int" in dtype.name


class Tensor(Formula):
    """A value in the ONNX graph. It reads like a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __bool__(self) -> bool:
        """`if bias` asks whether there is one. `if x > 0` must not pass for that."""
        if self.dtype != np.bool_:
            return True
        if isinstance(self, Constant):
            return bool(self.value)
        raise TypeError("Python's if, max and min cannot see the data; use where, maximum, minimum")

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
        return Addressed(tensor.addresses, tensor.shape, dtype)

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

    def take(self, indices: Array, axis: int) -> Tensor:
        """As NumPy's, at a cost that follows the indices and not the tensor."""
        axis = range(self.ndim)[axis]
        length, inner = self.shape[axis], math.prod(self.shape[axis + 1 :])
        shape = check_size([*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :]])
        if indices.size and not -length <= indices.min() <= indices.max() < length:
            raise IndexError(f"an index is outside an axis of length {length}")
        if isinstance(self, Constant) or not math.prod(shape):
            return self.view(lambda a: a.take(indices, axis))
        outer = Index.counting(math.prod(self.shape[:axis])), length * inner
        index = Index.grid(outer, (Index(indices % length), inner), (Index.counting(inner), 1))
        return self.view(Reading(index, shape))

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
            (a if isinstance(a, Tensor) else Constant(np.float64(a))).addressed().spread_to(shape)
            for a in operands
        ]
        return Addressed(aligned_operation(op, spread, math.prod(shape)), shape, dtype)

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
        ids = Index.spreading(stored.shape, self.shape)
        return Addressed({constant(stored): ids}, self.shape, self.dtype)


class Addressed(Tensor):
    """Elements of nodes."""

    def __init__(self, addresses: Addresses, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = check_size(shape), np.dtype(dtype)
        self.addresses = {
            node: ids if node.size else ids.scaled(0)
            for node, ids in addresses.items()
            if not ids.is_empty
        }

    @classmethod
    def of(cls, node: Node, shape: Sequence[int], dtype: Any) -> Addressed:
        """A node's elements, in row-major order."""
        return cls({node: Index.counting(math.prod(check_size(shape)))}, shape, dtype)

    @property
    def sources(self) -> list[Node]:
        return list(self.addresses)

    def pieces(self) -> Iterator[tuple[Node, Index, Index]]:
        """Each source, the flat positions that it fills, and the elements that it puts there."""
        for source, ids in self.addresses.items():
            places = ids.present()
            yield source, places, places.through(ids)

    def spread_to(self, shape: tuple[int, ...]) -> Addresses:
        if shape == self.shape:
            return self.addresses
        index = Index.spreading(self.shape, shape)
        return {node: index.through(ids) for node, ids in self.addresses.items()}

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        reading = Reading.of(rearrange, self.shape)
        if 0 in reading.shape:
            return Constant(np.zeros(reading.shape, self.dtype))
        moved = {node: reading.index.through(ids) for node, ids in self.addresses.items()}
        return folded(Addressed(moved, reading.shape, self.dtype))

    def addressed(self) -> Addressed:
        return self

    def numbered(self, places: Array) -> Array:
        """The elements at these flat positions, counted through the sources end to end."""
        numbers, start = np.full(places.shape, PAD), 0
        for source, ids in self.addresses.items():
            own = ids.at(places)
            numbers, start = np.where(own < 0, numbers, own + start), start + max(source.size, 1)
        return numbers

    def memory_order(self) -> list[int]:
        """The axes from slowest to fastest, as the elements lie in their nodes."""
        dims, strides = (
            np.array(a, np.int64)[:, None] for a in (self.shape, strides_of(self.shape))
        )
        middle = (dims - 1) // 2
        lines = np.clip(middle + _NEARBY, 0, dims - 1) - middle
        steps = abs(np.diff(self.numbered((middle * strides).sum() + lines * strides)))
        return list(np.argsort(-np.where(steps > 0, steps, np.inf).min(1), kind="stable").tolist())


def folded(tensor: Addressed) -> Tensor:
    """The tensor, as a constant if it depends on no input."""
    if any(source.axes for source in tensor.sources):
        return tensor
    numbers = evaluate([flat_node(tensor)], {})[0]
    result = Constant(numbers.reshape(tensor.shape), tensor.dtype)
    return result if tensor.dtype == np.float32 else Constant(result.value)


def _assembled(placed: Sequence[tuple[Tensor, Index, Index]], shape: Sequence[int]) -> Tensor:
    """From tensors, where each goes, and which of its elements."""
    dtype = next(t.dtype for t, _, _ in placed if not isinstance(t, Constant))
    pieces, size = defaultdict(list), math.prod(shape)
    if not size:
        return Constant(np.zeros(shape, dtype))
    for tensor, places, elements in placed:
        for source, whole in tensor.addressed().addresses.items() if places.size else ():
            if not (ids := elements.through(whole)).is_empty:
                own = ids.present()
                pieces[source].append((own.through(places), own.through(ids)))
    if len(pieces) <= _MAX_PIECES:
        return folded(
            Addressed({n: scattered(own, size) for n, own in pieces.items()}, shape, dtype)
        )
    lead = max((tensor for tensor, _, _ in placed), key=lambda tensor: tensor.size)
    order = lead.addressed().memory_order() if lead.ndim == len(shape) else range(len(shape))
    ids = Index.transposing(shape, order).inverse(size)
    nodes = [(take(n, e), places.through(ids)) for n, own in pieces.items() for places, e in own]
    return folded(Addressed({sized(pack(nodes, size), size): ids}, shape, dtype))


def combine(rearrange: Callable[..., Array], *tensors: Tensor) -> Tensor:
    """Applies any NumPy function that only moves the elements of several arrays into one."""
    constants = [tensor.digits for tensor in tensors if isinstance(tensor, Constant)]
    if len(constants) == len(tensors):
        return Constant(rearrange(*constants), tensors[0].dtype)
    starts = np.cumsum([0, *[tensor.size for tensor in tensors]]).tolist()
    table = rearrange(*[positions(*t.shape) + s for t, s in zip(tensors, starts, strict=False)])
    placed, flat = [], table.ravel()
    for tensor, start in zip(tensors, starts, strict=False):
        places = np.flatnonzero((flat >= start) & (flat < start + tensor.size))
        at, elements = map(Index, (places, flat[places] - start)) if places.size else [_NONE] * 2
        placed.append((tensor, at, elements))
    return _assembled(placed, table.shape)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    check_size([sum(tensor.size for tensor in tensors)])
    constants = [tensor.digits for tensor in tensors if isinstance(tensor, Constant)]
    if len(constants) == len(tensors):
        return Constant(np.concatenate(constants, axis), tensors[0].dtype)
    axis = range(tensors[0].ndim)[axis]
    before, after = tensors[0].shape[:axis], tensors[0].shape[axis + 1 :]
    if any(t.shape != (*before, t.shape[axis], *after) for t in tensors):
        raise ValueError(f"cannot join the shapes {[t.shape for t in tensors]} along axis {axis}")
    inner, length, start = math.prod(after), sum(t.shape[axis] for t in tensors), 0
    placed, rows = [], (math.prod(before), length * inner)
    for tensor in tensors:
        width = tensor.shape[axis] * inner
        places, start = Index.strided(rows, (width, 1), start=start), start + width
        placed.append((tensor, places, Index.counting(tensor.size)))
    return _assembled(placed, (*before, length, *after))


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    shape = np.broadcast_shapes(*{tensor.shape for tensor in tensors})
    spread = [tensor.broadcast_to(shape) for tensor in tensors]
    return concatenate([each.view(lambda a: np.expand_dims(a, axis)) for each in spread], axis)


def full(shape: Sequence[int], number: Any, dtype: Any) -> Constant:
    return Constant(np.broadcast_to(np.asarray(number, dtype), check_size(shape)))


def flat_node(tensor: Tensor) -> Node:
    """A node with the tensor's elements in row-major order."""
    placed = [(take(node, ids), places) for node, places, ids in tensor.addressed().pieces()]
    return sized(placed[0][0] if len(placed) == 1 else pack(placed, tensor.size), tensor.size)


def located(tensor: Tensor) -> tuple[Node, Index]:
    """One node that holds the tensor, and the position in it of each element."""
    own = tensor.addressed()
    if len(own.sources) == 1 and own.sources[0].size:
        return next(iter(own.addresses.items()))
    order = own.memory_order()
    return flat_node(own.transpose(*order)), Index.transposing(own.shape, order).inverse(own.size)


def from_node(node: Node, shape: Sequence[int], dtype: Any) -> Tensor:
    return folded(Addressed.of(node, shape, dtype))
