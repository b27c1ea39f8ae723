"""Selection by a key: max pooling, and the indices with which exports gather the winners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, concatenate, folded, located
from onnxcshap.frontend.windows import Windows, sum_over
from onnxcshap.graph.formula import Op, where
from onnxcshap.graph.index import PAD, Index, inverse, positions
from onnxcshap.graph.node import Node, Reduction
from onnxcshap.graph.primitives import pack
from onnxcshap.graph.restriction import restricted
from onnxcshap.plumbing.arrays import Array

_MAX_PARTS = 2


def _formula_at(tensor: Tensor, elements: Array) -> Node:
    """These elements as a formula, not a view, so that a key can be traced to its two parts."""
    pieces = tensor.view(lambda a: a.ravel()[elements]).addressed().pieces()
    return pack([(restricted(node, Index(ids)), at) for node, at, ids in pieces], elements.size)


class Contest:
    """In each window the greatest key wins, and of equal keys the first."""

    def __init__(self, windows: Windows) -> None:
        if isinstance(keys := windows.tensor, Addressed):  # a product with 0 may be a constant
            windows = Windows(folded(keys), windows.table)
        self.windows = windows
        self.members = windows.ordered()

    @cached_property
    def _seats(self) -> tuple[Node, Array]:
        """The key on the elements that take part, and each member's place in it."""
        node, ids = located(self.windows.tensor)
        table = np.where(self.members < 0, PAD, ids.ravel()[self.members])
        element_at = np.full(node.size + 1, PAD, np.int32)  # the extra entry is for padding
        element_at[table] = self.members
        seated = element_at >= 0
        key = _formula_at(self.windows.tensor, element_at[seated])
        return key, np.where(table < 0, PAD, np.cumsum(seated, dtype=np.int32)[table] - 1)

    @cached_property
    def _selection(self) -> Reduction:
        seats = self._seats[1]
        return Reduction("max", Index(seats), len(seats))

    def _select(self, values: Node, dtype: Any) -> Tensor:
        key, seats = self._seats
        return Addressed.of(
            Node("select", (key, values), seats.shape[1], self._selection), seats.shape[1:], dtype
        )

    def maximum(self) -> Tensor:
        windows = self.windows
        if isinstance(windows.tensor, Constant):
            numbers = windows.tensor.value.ravel()
            return Constant(
                np.where(windows.table < 0, numbers.min(), numbers[windows.table]).max(0)
            )
        if len(self.members) == 1:
            return windows.member(0)
        return windows.unordered(self._select(self._seats[0], windows.tensor.dtype))

    def indices(self, options: Array) -> Tensor:
        """The integer that `options`, shaped like the windows' table, gives each winner."""
        windows = self.windows
        if len(options) == 1:
            return Constant(options[0].astype(np.int64))
        if isinstance(windows.tensor, Constant):
            keys = np.where(windows.table < 0, -np.inf, windows.tensor.value.ravel()[windows.table])
            return Constant(
                np.take_along_axis(options, keys.argmax(0)[None], 0)[0].astype(np.int64)
            )
        rows = windows.unordered(Constant(positions(self.members.shape[1]))).value
        return Choice(self, np.moveaxis(options, 0, -1).astype(np.int64), rows)

    @cached_property
    def winner(self) -> Tensor:
        """Each window's winning member as a number, for uses that are not a plain gather."""
        keys = self.windows.tensor.view(lambda a: a.ravel()[self.members])
        best = self._select(self._seats[0], keys.dtype)
        count = len(self.members)
        rank = Constant(np.where(self.members < 0, -count, -positions(count, 1)).astype(float))
        ranks = where(keys.equals(best), rank, -count)
        return -Contest(Windows.along(ranks, [0])).maximum()[0]

    def gather(self, data: Tensor, elements: Array) -> Tensor | None:
        """The winners among `elements`, (members, windows) flat positions in the data.

        None unless each key goes with one element, as in a pool.
        """
        key, seats = self._seats
        element_at = np.zeros(key.size + 1, np.int32)
        element_at[seats] = elements
        if (element_at[seats] != elements)[seats >= 0].any():
            return None
        return self._select(_formula_at(data, element_at[:-1]), data.dtype)


@dataclass(eq=False)
class Choice(Tensor):
    """Numbers that depend on the data only through who wins a contest."""

    contest: Contest
    options: Array  # (*shape, members): the value if that member wins
    windows: Array  # which window decides each element

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.windows.shape, self.options.dtype

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        rows = np.asarray(rearrange(positions(*self.shape)))
        check_size([rows.size, self.options.shape[-1]])
        options = self.options.reshape(self.size, -1)
        return Choice(self.contest, options[rows], self.windows.ravel()[rows])

    def retyped(self, dtype: Any) -> Tensor:
        if np.dtype(dtype).kind != "i" and not self.is_mask:
            return super().retyped(dtype)
        return Choice(self.contest, self.options.astype(dtype, copy=False), self.windows)

    @cached_property
    def is_mask(self) -> bool:
        return bool(((self.options == 0) | (self.options == 1)).all())

    def _masking(self, op: Op, operands: Sequence[Tensor | float]) -> Tensor | None:
        """The operation, if it keeps some data where this mask is 1 and gives 0 elsewhere."""
        data = [operand for operand in operands if isinstance(operand, Addressed)]
        last = operands[-1]
        zeroes = isinstance(last, Constant) and not last.value.any()
        masks = op == "mul" or (op == "where" and operands[0] is self and zeroes)
        return Masked(self, data[0], op, operands) if masks and data and self.is_mask else None

    def special_elementwise(self, op: Op, operands: Sequence[Tensor | float]) -> Tensor | None:
        def options(operand: Tensor | float) -> Tensor | float | None:
            if isinstance(operand, Choice):
                same = operand.contest is self.contest and np.array_equal(
                    operand.windows, self.windows
                )
                return Constant(operand.options) if same else None
            if isinstance(operand, Tensor):
                return operand[..., None] if isinstance(operand, Constant) else None
            return operand

        spread = [options(operand) for operand in operands]
        if any(operand is None for operand in spread):
            return self._masking(op, operands)
        result = Tensor.elementwise(op, [a for a in spread if a is not None]).value
        return Choice(self.contest, result, np.broadcast_to(self.windows, result.shape[:-1]))

    def is_winner(self) -> Tensor:
        """(*shape, members): whether that member wins."""
        winners = self.contest.winner.view(lambda a: a[self.windows])
        return winners[..., None].equals(Constant(np.arange(self.options.shape[-1], dtype=float)))

    def addressed(self) -> Addressed:
        chosen = where(self.is_winner(), Constant(self.options.astype(float)), 0)
        return sum_over(chosen, [-1])[..., 0].retyped(self.dtype).addressed()

    def gather(self, data: Tensor) -> Tensor:
        """The elements of the data at these flat positions."""
        count = self.contest.members.shape[1]
        # What padding would give is never read.
        elements = np.clip(self.options, 0, data.size - 1).astype(np.int32)
        windows = self.windows.ravel()
        if (np.bincount(windows, minlength=count) == windows.size / count).all():
            # Each window may gather several times: once for each part, say.
            rounds = np.argsort(windows, kind="stable").reshape(count, -1).T
            rows = elements.reshape(windows.size, -1)
            picks = [self.contest.gather(data, rows[places].T) for places in rounds[:_MAX_PARTS]]
            if len(rounds) <= _MAX_PARTS and all(pick is not None for pick in picks):
                joined = concatenate([pick for pick in picks if pick is not None], 0)
                return joined.view(lambda a: a[inverse(rounds)].reshape(self.shape))
        candidates = data.view(lambda a: a.ravel()[elements])
        return sum_over(where(self.is_winner(), candidates, 0), [-1])[..., 0]


@dataclass(eq=False)
class Masked(Tensor):
    """Data under a mask that a contest decides. Summing a one-hot mask's product is a gather."""

    mask: Choice
    data: Tensor
    op: Op
    operands: Sequence[Tensor | float]

    def __post_init__(self) -> None:
        shapes = [operand.shape for operand in self.operands if isinstance(operand, Tensor)]
        self.shape, self.dtype = np.broadcast_shapes(*shapes), self.data.dtype

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        return self.addressed().view(rearrange)

    def addressed(self) -> Addressed:
        plain = [a.addressed() if isinstance(a, Choice) else a for a in self.operands]
        result: Tensor = Tensor.elementwise(self.op, plain)
        return result.retyped(self.dtype).addressed()

    def special_sum(self, axes: Sequence[int]) -> Tensor | None:
        terms = Windows.along(self, axes).table  # (terms, *result shape)
        rows = np.broadcast_to(positions(*self.mask.shape), self.shape).ravel()[terms]
        windows = self.mask.windows.ravel()[rows]
        if (windows != windows[0]).any():
            return None
        check_size([rows.size, self.mask.options.shape[-1]])
        kept = (self.mask.options != 0).reshape(self.mask.size, -1)[rows]
        if (kept.sum(0) != 1).any():
            return None
        places = np.take_along_axis(terms[..., None], kept.argmax(0)[None], 0)[0]
        return Choice(self.mask.contest, places, windows[0]).gather(
            self.data.broadcast_to(self.shape)
        )
