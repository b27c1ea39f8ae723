"""Branches and loops whose course is known before the model runs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np

from onnxcshap.errors import ModelError, UnsupportedError
from onnxcshap.frontend.limits import MAX_TURNS, TooLongToUnroll
from onnxcshap.frontend.loops import LoopBuilder, PerTurn, scan
from onnxcshap.frontend.registry import OnnxNode, Subgraph, op
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, stack

_ENDLESS = 2**31 - 1  # from here on, a number of turns stands for "until the condition fails"

_Turn = tuple[Sequence[Tensor], Sequence[Tensor]]


def _holds(condition: Tensor) -> bool:
    if not isinstance(condition, Constant | PerTurn):
        raise UnsupportedError("its condition depends on the data")
    return bool(condition.value.item())


@op("If")
def if_(node: OnnxNode, condition: Tensor) -> list[Tensor]:
    """The condition may depend on an input of one number, if that is whole or named in `fixed`.
    Each value compiles its own graph."""
    branch: Subgraph = node.attrs["then_branch" if _holds(condition) else "else_branch"]
    return branch()


def _scan(node: OnnxNode, inputs: Sequence[Tensor]) -> list[Tensor]:
    count = len(inputs) - node.attrs["num_scan_inputs"]

    def body(carries: Sequence[Tensor], rows: Sequence[Tensor]) -> _Turn:
        values = node.attrs["body"](*carries, *rows)
        return values[:count], values[count:]

    def settings(name: str) -> Sequence[int] | itertools.repeat[int]:
        return node.get(name) or itertools.repeat(0)

    directions = settings("scan_input_directions" if node.opset > 8 else "directions")
    sequences = [
        tensor.moveaxis(axis, 0)[:: -1 if reverse else 1]
        for tensor, axis, reverse in zip(
            inputs[count:], settings("scan_input_axes"), directions, strict=False
        )
    ]
    last, stacked = scan(body, inputs[:count], sequences)
    placings = zip(
        stacked, settings("scan_output_axes"), settings("scan_output_directions"), strict=False
    )
    return last + [t[:: -1 if reverse else 1].moveaxis(0, axis) for t, axis, reverse in placings]


@op("Scan")
def scan_(node: OnnxNode, *inputs: Tensor) -> list[Tensor]:
    if node.opset > 8:
        return _scan(node, inputs)
    lengths, *batched = inputs
    if lengths is not None:
        raise UnsupportedError("no rule for sequence_lens")
    each = [_scan(node, [t[i] for t in batched]) for i in range(batched[0].shape[0])]
    return [stack(values, 0) for values in zip(*each, strict=True)]


def _is_same(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, Addressed) and isinstance(b, Addressed):
        return (a.shape, a.addresses) == (b.shape, b.addresses)
    return isinstance(a, Constant) and isinstance(b, Constant) and np.array_equal(a.value, b.value)


def _by_turn(tensor: Tensor, length: int) -> np.ndarray | None:
    if isinstance(tensor, Constant):
        return np.broadcast_to(tensor.value, (length, *tensor.shape))
    return tensor.values if isinstance(tensor, PerTurn) else None


def _as_scan(body: Subgraph, length: int, initial: Sequence[Tensor]) -> list[Tensor] | None:
    """One turn shows which carries stay as they are, and which count; the traced body proves it."""
    loop, count = LoopBuilder(length), len(initial)
    after_one = body(Constant(np.int64(0)), Constant(True), *initial)[1 : 1 + count]
    given: list[Tensor] = []
    counters = {}
    for i, (start, second) in enumerate(zip(initial, after_one, strict=True)):
        are_constant = isinstance(start, Constant) and isinstance(second, Constant)
        if _is_same(start, second) and not (are_constant and start.dtype.kind == "f"):
            given.append(start)
        elif are_constant and start.dtype.kind in "iu" and start.shape == second.shape:
            steps = np.multiply.outer(np.arange(length + 1), second.value - start.value)
            counters[i] = (start.value + steps).astype(start.dtype)
            given.append(PerTurn(loop, counters[i][:-1]))
        else:
            given.append(loop.carry(start))
    going_on, *values = body(PerTurn(loop, np.arange(length)), Constant(True), *given)
    conditions = _by_turn(going_on, length)
    if conditions is None or not conditions[:-1].all():
        return None
    last = dict(enumerate(initial))
    for i in range(count):
        if i in counters:
            if not np.array_equal(_by_turn(values[i], length), counters[i][1:]):  # type: ignore[arg-type]
                return None
            last[i] = Constant(counters[i][-1])
        elif given[i] is initial[i] and not _is_same(values[i], initial[i]):
            return None
    carried = [i for i in range(count) if i not in counters and given[i] is not initial[i]]
    finals, stacked = loop.finish([values[i] for i in carried], values[count:])
    return [*(last | dict(zip(carried, finals, strict=True))).values(), *stacked]


@op("Loop")
def loop_(
    node: OnnxNode, trips: Tensor | None, condition: Tensor | None, *carries: Tensor
) -> list[Tensor]:
    """The number of turns must not depend on the data. A loop whose turns differ is unrolled."""
    body: Subgraph = node.attrs["body"]
    if trips is not None and not isinstance(trips, Constant | PerTurn):
        raise UnsupportedError("its number of turns depends on the data")
    length = MAX_TURNS + 1 if trips is None else int(trips.value.item())
    going_on = condition is None or _holds(condition)
    if going_on and 1 < length <= MAX_TURNS:
        with contextlib.suppress(UnsupportedError, ModelError):  # unrolling tells the cause
            if results := _as_scan(body, length, carries):
                return results
    turns: list[Sequence[Tensor]] = []
    while going_on and len(turns) < length:
        try:
            test, *values = body(Constant(np.int64(len(turns))), Constant(True), *carries)
        except TooLongToUnroll:
            if trips is not None and MAX_TURNS < length < _ENDLESS:
                raise ModelError(
                    f"its {length:,} turns are past the limit of {MAX_TURNS:,} for a loop"
                ) from None
            raise
        going_on = condition is None or _holds(test)
        carries = tuple(values[: len(carries)])
        turns.append(values[len(carries) :])
    return [*carries, *[stack(rows, 0) for rows in zip(*turns, strict=True)]]
