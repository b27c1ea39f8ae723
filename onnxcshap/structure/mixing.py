"""Follows the samples of a batch through the primitives, to see where they meet.

Each element gets a mark that says whose data it depends on. No arithmetic is run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnxcshap.graph.gathering import gathered, write
from onnxcshap.graph.index import Index
from onnxcshap.graph.inversion import Inverse
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import Function, Scan, StepKind, is_step, scan_of, step_of
from onnxcshap.graph.routines import CumulativeSum, Embedding, Fourier, MatMul, routine_of
from onnxcshap.graph.sampling import Sampling
from onnxcshap.graph.top import Top
from onnxcshap.plumbing.arrays import Array

FIRST, OTHERS = 1, 2  # the bits of a mark: the first sample, and any of the rest
BOTH = FIRST | OTHERS

_UNMARKED = np.zeros(1, np.uint8)


def _any(marks: Array, axis: int) -> Array:
    return np.asarray(np.bitwise_or.reduce(marks, axis, keepdims=True))


def _spread(marks: Array, *shape: int) -> Array:
    return np.broadcast_to(marks, shape).ravel()


def _read(marks: Array, index: Index) -> Array:
    return np.asarray(gathered(marks[None], index)[0])


def _packed(node: Node, pieces: Sequence[Array]) -> Array:
    packed = np.zeros(node.size, np.uint8)
    for piece, place in zip(pieces, node.places, strict=True):
        write(packed[None], place, piece[None])
    return packed


def _through_layer(node: Node, marks: Array) -> Array:
    stencil, (groups, _, fan_in, fan_out) = node.layer.stencil, node.layer.weights.shape
    each = _spread(marks, node.args[0].size).reshape(*stencil.input_shape, groups, fan_in)
    places, found = _any(each, -1), np.zeros((*stencil.output_shape, groups, 1), np.uint8)
    for outputs, inputs in stencil.slices():
        found[outputs] |= places[inputs]
    return _spread(found, *stencil.output_shape, groups, fan_out)


def _through_routine(node: Node, args: Sequence[Array]) -> Array:
    routine = routine_of(node)
    if isinstance(routine, MatMul):
        stack, rows, inner, columns = routine.stack, routine.rows, routine.inner, routine.columns

        def lines(marks: Array, count: int, lies_across: bool) -> Array:
            shape = (inner, count) if lies_across else (count, inner)
            matrices = _spread(marks, stack * count * inner).reshape(stack, *shape)
            return _any(matrices, 1 if lies_across else 2)

        left = lines(args[0], rows, routine.left_transposed).reshape(stack, rows, 1)
        right = lines(args[1], columns, not routine.right_transposed).reshape(stack, 1, columns)
        return np.ravel(left | right)
    if isinstance(routine, Fourier | CumulativeSum):
        each = _spread(args[0], node.size).reshape(routine.rows, -1)
        return _spread(_any(each, 1), *each.shape)
    if isinstance(routine, Embedding):
        return _spread(args[0][:, None] | _any(args[1], 0), routine.tokens, routine.width)
    return _any(np.concatenate(args), 0)


def _by_row(node: Node, args: Sequence[Array]) -> list[Array]:
    """A step whose results may each depend on a whole row of its first argument."""
    step = step_of(node)
    assert isinstance(step.detail, Sampling | Top | Inverse)
    rows = step.detail.rows
    table = _any(_spread(args[0], step.body.params[0].size).reshape(rows, -1), 1)
    if len(args) == 1:
        return [_spread(table, rows, size // rows) for size in step.sizes]
    sampling = step.detail_as(Sampling)
    at = _spread(reduce(np.bitwise_or, args[1:]), rows * sampling.points).reshape(rows, -1)
    # One table for the whole batch is taken to be read by each sample in its own part.
    marks = np.where((table == BOTH) & (at > 0), at, table | at)
    return [_spread(marks[..., None], rows, sampling.points, sampling.width)]


def _call(function: Function, args: Sequence[Array]) -> list[Array]:
    return follow(function.outputs, dict(zip(function.params, args, strict=True)))[0]


def _through_scan(scan: Scan, args: Sequence[Array]) -> list[Array]:
    sizes = [param.size for param in scan.body.params]
    carries = list(args[: scan.carries])
    sequences = [
        _spread(marks, scan.length * size).reshape(scan.length, size)
        for marks, size in zip(args[scan.carries :], sizes[scan.carries :], strict=True)
    ]
    stacks = [np.zeros((scan.length, size), np.uint8) for size in scan.row_sizes]
    turns: dict[bytes, list[Array]] = {}  # the marks soon repeat, however long the loop is
    for t in scan.order:
        given = carries + [sequence[t] for sequence in sequences]
        if (key := b"".join(marks.tobytes() for marks in given)) not in turns:
            turns[key] = _call(scan.body, given)
        carries = turns[key][: scan.carries]
        for stack, row in zip(stacks, turns[key][scan.carries :], strict=True):
            stack[t] = row
    return carries + [stack.ravel() for stack in stacks]


def _marks(node: Node, args: Sequence[Any]) -> Any:
    """A vector, or one mark for all elements; for a step or a scan, a list of them."""
    if node.is_elementwise:
        return reduce(np.bitwise_or, args)
    match node.op:
        case "take":
            return _read(args[0], node.index)
        case "pack":
            return _packed(node, args)
        case "reduce" | "select":
            # Dynamic quantisation takes one scale for a batch, which changes only the rounding.
            if node.reduction.combine == "max" and "DynamicQuantize" in node.origin:
                return _UNMARKED
            members = _read(reduce(np.bitwise_or, args), node.reduction.index)
            return _any(members.reshape(-1, node.size), 0)[0]
        case "linear":
            return _through_layer(node, args[0])
        case "call":
            return _through_routine(node, args)
        case "step" if is_step(node, StepKind.SAMPLING, StepKind.TOP, StepKind.INVERSE):
            return _by_row(node, args)
        case "step":
            return _call(step_of(node).body, args)
        case "scan":
            return _through_scan(scan_of(node), args)
        case "result":
            return args[0][node.position]
    return _UNMARKED


def follow(
    outputs: Sequence[Node], inputs: Mapping[Node, Array]
) -> tuple[list[Array], Node | None]:
    """The outputs' marks, and the first node in which samples meet."""
    marks: dict[Node, Any] = dict(inputs)
    mixer = None
    for node in ancestors(outputs, lambda node: not node.axes):
        if node in marks:
            continue
        marks[node] = _marks(node, [marks[arg] for arg in node.args]) if node.axes else _UNMARKED
        if mixer is None and node.size and marks[node].max() == BOTH:
            mixer = node.args[0] if node.op == "result" else node
    return [marks[output] for output in outputs], mixer
