"""Selection by a key: max pooling, and the indices with which exports gather the winners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.rearranging import Reading
from onnxcshap.frontend.sampling import greatest
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, concatenate, folded, located
from onnxcshap.frontend.windows import Windows, sum_over
from onnxcshap.graph.digits import written_out
from onnxcshap.graph.formula import Op, where
from onnxcshap.graph.index import Index, positions
from onnxcshap.graph.index_sets import added, are_equal, support
from onnxcshap.graph.node import Node, Reduction
from onnxcshap.graph.primitives import pack, presence, take
from onnxcshap.graph.restriction import restricted
from onnxcshap.plumbing.arrays import Array

_MAX_PARTS = 2


def _formula_at(tensor: Tensor, elements: Index) -> Node:
    """These elements as a formula, not a view, so that a key can be traced to its two parts."""
    pieces = tensor.view(Reading(elements, [elements.size])).addressed().pieces()
    return pack([(restricted(node, ids), at) for node, at, ids in pieces], elements.size)


class Contest:
    """In each window the greatest key wins, and of equal keys the first."""

    def __init__(self, windows: Windows) -> None:
        if isinstance(keys := windows.tensor, Addressed):  # a product with 0 may be a constant
            windows = replace(windows, tensor=folded(keys))
        self.windows = windows

    @cached_property
    def _seats(self) -> tuple[Node, Index]:
        """The key on the elements that take part, and each member's place in it."""
        node, ids = located(self.windows.tensor)
        members = self.windows.members.through(ids)
        seated = support(members, node.size).present()
        key = _formula_at(self.windows.tensor, seated.through(ids.inverse(node.size)))
        return key, members.through(seated.inverse(node.size))

    def _select(self, values: Node, dtype: Any) -> Tensor:
        (key, seats), windows = self._seats, self.windows
        node = Node("select", (key, values), windows.size, Reduction("max", seats, windows.count))
        return Addressed.of(node, [windows.size], dtype)

    def maximum(self) -> Tensor:
        windows = self.windows
        if isinstance(windows.tensor, Constant):
            numbers, table = windows.tensor.value.ravel(), windows.table
            return Constant(np.where(table < 0, numbers.min(), numbers[table]).max(0))
        if windows.count == 1:
            return windows.member(0)
        return windows.unordered(self._select(self._seats[0], windows.tensor.dtype))

    def indices(self, by_member: Array, by_window: Index) -> Tensor:
        """For each window, its own integer plus its winner's."""
        windows = self.windows
        if windows.count > 1 and not isinstance(windows.tensor, Constant):
            return Offsets(self, by_member, by_window, windows.numbers, windows.shape)
        if windows.count > 1:
            table = windows.table
            keys = np.where(table < 0, -np.inf, windows.tensor.value.ravel()[table])
            by_member = by_member[keys.argmax(0).ravel()]
        starts = written_out(by_window.digits, by_window.start)
        return Constant((starts + by_member).reshape(windows.shape))

    @cached_property
    def winner(self) -> Tensor:
        """Each window's winning member as a number, for uses that are not a plain gather."""
        windows = self.windows
        seats = Index.transposing([windows.count, windows.size], [1, 0]).through(windows.members)
        node, ids = located(windows.tensor)
        keys = where(presence(seats), take(node, seats.through(ids)), -np.inf)
        rows = Addressed.of(keys, [windows.size, windows.count], np.float64)
        return greatest(rows, 1)[1][:, 0].retyped(np.float64)

    def without_padding(self, by_seat: Index) -> Index:
        """An index over (members, windows), with padding where the windows have it."""
        return added(by_seat, self.windows.members.scaled(0))

    def gather(self, data: Tensor, elements: Index) -> Tensor | None:
        """The winners among `elements`, (members, windows) flat positions in the data.

        None unless each key goes with one element, as in a pool.
        """
        key, seats = self._seats
        element_at = seats.inverse(key.size).through(elements)
        if not are_equal(seats.through(element_at), elements):
            return None
        return self._select(_formula_at(data, element_at), data.dtype)


class Choice(Tensor):
    """Numbers that depend on the data only through who wins a contest."""

    options: Array  # (*shape, members): the value if that member wins
    windows: Array  # which window decides each element

    def __init__(self, contest: Contest, options: Array, windows: Array) -> None:
        self.contest, self.options, self.windows = contest, options, windows
        self.shape, self.dtype = windows.shape, options.dtype

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        rows = np.asarray(rearrange(positions(*self.shape)))
        check_size([rows.size, self.options.shape[-1]])
        options = self.options.reshape(self.size, -1)
        return Choice(self.contest, options[rows], self.windows.ravel()[rows])

    def retyped(self, dtype: Any) -> Tensor:
        if dtype == self.dtype:
            return self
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

    def is_within(self, length: int) -> bool:
        """Whether it is known at little cost to be an index below this length, and not negative."""
        return False

    def _rounds(self, size: int) -> tuple[Index, list[Index]] | None:
        """Each window may gather several times: once for each part, say. Gives the elements as
        (rounds, windows), and each round's options as (members, windows), all below `size`."""
        windows, count = self.windows.ravel(), self.contest.windows.size
        if (np.bincount(windows, minlength=count) != windows.size / count).any():
            return None
        rounds = np.argsort(windows, kind="stable").reshape(count, -1).T
        rows = np.clip(self.options, 0, size - 1).reshape(windows.size, -1)
        options = (Index(rows[places].T) for places in rounds[: _MAX_PARTS + 1])
        return Index(rounds), list(map(self.contest.without_padding, options))

    def gather(self, data: Tensor) -> Tensor:
        """The elements of the data at these flat positions."""
        if (found := self._rounds(data.size)) and len(found[1]) <= _MAX_PARTS:
            picks = [self.contest.gather(data, options) for options in found[1]]
            if all(pick is not None for pick in picks):
                picked = concatenate([pick for pick in picks if pick is not None], 0)
                return picked.view(Reading(found[0].inverse(self.size), self.shape))
        # What padding would give is never read.
        candidates = data.view(lambda a: a.ravel()[np.clip(self.options, 0, data.size - 1)])
        return sum_over(where(self.is_winner(), candidates, 0), [-1])[..., 0]


class Offsets(Choice):
    """Integers that are a member's own plus an element's, as a pool's indices are.

    They stay so through what exporters do before the gather, and need not be written out.
    """

    def __init__(
        self, contest: Contest, by_member: Array, own: Index, rows: Index, shape: Sequence[int]
    ) -> None:
        """`rows` is `windows` as an index."""
        self.contest, self.by_member, self.own, self.rows = contest, by_member, own, rows
        self.shape, self.dtype = tuple(shape), np.dtype(np.int64)

    @cached_property
    def options(self) -> Array:  # type: ignore[override]
        check_size([self.size, len(self.by_member)])
        own = written_out(self.own.digits, self.own.start)
        return np.asarray(own.reshape(*self.shape, 1) + self.by_member)

    @cached_property
    def windows(self) -> Array:  # type: ignore[override]
        return self.rows.dense().reshape(self.shape)

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        reading = Reading.of(rearrange, self.shape)
        if 0 in reading.shape:
            return Constant(np.zeros(reading.shape, self.dtype))
        own, rows = (reading.index.through(index) for index in (self.own, self.rows))
        return Offsets(self.contest, self.by_member, own, rows, reading.shape)

    def special_elementwise(self, op: Op, operands: Sequence[Tensor | float]) -> Tensor | None:
        other = operands[-1] if operands[0] is self else operands[0]
        other = Constant(other) if isinstance(other, int) else other
        if not isinstance(other, Constant) or other.dtype != self.dtype:
            return super().special_elementwise(op, operands)
        if op == "mul" and not other.ndim and (factor := int(other.value)) > 0:
            own = self.own.scaled(factor)
            return Offsets(self.contest, self.by_member * factor, own, self.rows, self.shape)
        if op != "add" and (op != "sub" or operands[0] is not self):
            return super().special_elementwise(op, operands)
        shape, terms = np.broadcast_shapes(self.shape, other.shape), other.value
        spread = Index.spreading(self.shape, shape)
        shifts = Index.of(0, [(terms if op == "add" else -terms).ravel()])
        own = added(spread.through(self.own), Index.spreading(terms.shape, shape).through(shifts))
        return Offsets(self.contest, self.by_member, own, spread.through(self.rows), shape)

    @cached_property
    def _regular_rounds(self) -> tuple[Index, list[Index]] | None:
        once, count = self.rows.without_repeats()[0], self.contest.windows.size
        if once.size != count or not once.injective or self.size > _MAX_PARTS * count:
            return None
        rounds = Index.counting(self.size // count)
        order = Index.grid((rounds, count), (once.inverse(count), 1))
        order, options = order.through(self.rows.repeats_first()), []
        for first in range(0, self.size, count):
            own = Index.counting(count, first).through(order).through(self.own)
            whole = Index.of(own.start, [self.by_member, *own.digits])
            options.append(self.contest.without_padding(whole))
        return order, options

    def is_within(self, length: int) -> bool:
        found = self._regular_rounds
        return found is not None and all(0 <= o.bounds[0] <= o.bounds[1] < length for o in found[1])

    def _rounds(self, size: int) -> tuple[Index, list[Index]] | None:
        return self._regular_rounds if self.is_within(size) else super()._rounds(size)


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
