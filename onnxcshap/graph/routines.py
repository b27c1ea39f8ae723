"""Operations that an array library runs better than a generated kernel.

`xp` is NumPy or CuPy. Arrays have any batch axes, which broadcast, and then one flat axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from onnxcshap.graph.node import ZERO, Node
from onnxcshap.plumbing.arrays import Array


def unflatten(array: Any, *shape: int) -> Any:
    return array.reshape(*array.shape[:-1], *shape)


def flatten(array: Any, axes: int) -> Any:
    return array.reshape(*array.shape[:-axes], -1)


class Routine:
    """An operation on whole arrays."""

    linear = False  # in each argument, the others held still
    indices: ClassVar[tuple[int, ...]] = ()  # but for these arguments, which say where it reads

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def work(self) -> int:
        """Roughly, the arithmetic operations of one example."""
        return self.size

    @property
    def workspace(self) -> int:
        """The numbers that a kernel for it may use as it likes, for each example."""
        return 0

    def run(self, xp: Any, *arrays: Any) -> Any:
        raise NotImplementedError

    def transpose(self, cotangent: Node, args: Sequence[Node], which: int) -> Node:
        """The cotangent of argument `which`."""
        raise NotImplementedError

    def vanishes(self, args: Sequence[Node]) -> bool:
        return self.linear and any(a is ZERO for i, a in enumerate(args) if i not in self.indices)

    def is_linear_in(self, moves: Sequence[bool]) -> bool:
        return self.linear and sum(moves) == 1 and not any(moves[i] for i in self.indices)

    def __call__(self, *args: Node) -> Node:
        return ZERO if self.vanishes(args) else Node("call", args, self.size, self)


def routine_of(node: Node) -> Routine:
    return node.attr_as(Routine)


@dataclass(frozen=True)
class MatMul(Routine):
    """A stack of (rows × inner) times (inner × columns) products; either may lie transposed."""

    stack: int
    rows: int
    inner: int
    columns: int
    left_transposed: bool = False
    right_transposed: bool = False
    linear = True

    @property
    def size(self) -> int:
        return self.stack * self.rows * self.columns

    def _matrices(self, array: Any, rows: int, columns: int, transposed: bool) -> Any:
        if transposed:
            return unflatten(array, self.stack, columns, rows).swapaxes(-1, -2)
        return unflatten(array, self.stack, rows, columns)

    def run(self, xp: Any, *arrays: Any) -> Any:
        left = self._matrices(arrays[0], self.rows, self.inner, self.left_transposed)
        right = self._matrices(arrays[1], self.inner, self.columns, self.right_transposed)
        return flatten(xp.matmul(left, right), 3)

    def transpose(self, cotangent: Node, args: Sequence[Node], which: int) -> Node:
        left, right = args
        stack, m, k, n = self.stack, self.rows, self.inner, self.columns
        if which == 0 and self.left_transposed:
            return MatMul(stack, k, n, m, self.right_transposed, True)(right, cotangent)
        if which == 0:
            return MatMul(stack, m, n, k, False, not self.right_transposed)(cotangent, right)
        if self.right_transposed:
            return MatMul(stack, n, m, k, True, self.left_transposed)(cotangent, left)
        return MatMul(stack, k, m, n, not self.left_transposed, False)(left, cotangent)


@dataclass(frozen=True)
class _AlongRows(Routine):
    """A linear map of each row, whose transpose is the same map in the other direction."""

    rows: int
    length: int
    backwards: bool = False
    linear = True

    def transpose(self, cotangent: Node, args: Sequence[Node], which: int) -> Node:
        return replace(self, backwards=not self.backwards)(cotangent)


class Fourier(_AlongRows):
    """The unnormalised FFT of rows of interleaved complex values."""

    @property
    def size(self) -> int:
        return self.rows * self.length * 2

    def run(self, xp: Any, *arrays: Any) -> Any:
        pairs = xp.ascontiguousarray(arrays[0])
        signal = unflatten(pairs.view(np.result_type(pairs.dtype, np.complex64)), -1, self.length)
        spectrum = xp.fft.ifft(signal, norm="forward") if self.backwards else xp.fft.fft(signal)
        return flatten(xp.ascontiguousarray(spectrum), 2).view(pairs.dtype)


class CumulativeSum(_AlongRows):
    @property
    def size(self) -> int:
        return self.rows * self.length

    def run(self, xp: Any, *arrays: Any) -> Any:
        direction = slice(None, None, -1 if self.backwards else 1)
        rows = unflatten(arrays[0], self.rows, self.length)
        return flatten(xp.cumsum(rows[..., direction], axis=-1)[..., direction], 2)


@dataclass(frozen=True)
class Embedding(Routine):
    """The rows of a table (the second argument) that tokens name; NaN for a token outside it."""

    tokens: int
    width: int

    @property
    def size(self) -> int:
        return self.tokens * self.width

    def run(self, xp: Any, *arrays: Any) -> Any:
        tokens, table = arrays[0], arrays[1].reshape(-1, self.width)
        in_table = (tokens >= -len(table)) & (tokens < len(table))
        rows: Array = table[xp.where(in_table, tokens, 0).astype(np.int64)]
        return flatten(xp.where(in_table[..., None], rows, np.nan), 2)
