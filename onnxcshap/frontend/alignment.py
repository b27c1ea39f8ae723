"""Elementwise operations on addressed tensors.

An operation on packed real and imaginary parts becomes one node for each part, and each node
takes the order in which its first operand lies in memory. So the nodes of one activation line up
element for element, whatever views stand between them in the file.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.formula import Op
from onnxcshap.graph.index import Index, inverse, positions, same_table
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import constant, take
from onnxcshap.graph.restriction import restricted
from onnxcshap.plumbing.arrays import Array

_Operand = tuple[Node, Array]  # a node, and the element of it at each position


def _operand_node(node: Node, elements: Array) -> Node:
    if node.op == "literal":
        return node
    index = Index(elements)
    is_share = node.size / 4 <= index.size < node.size and index.injective
    return restricted(node, index) if is_share else take(node, index)


def _by_source(
    operands: Sequence[tuple[Sequence[Node], Array]], count: int
) -> Iterator[tuple[Array, list[_Operand]]]:
    """Groups the positions by which source each operand has there."""
    kinds, starts, owners = np.zeros(1, np.int64), [], []
    for sources, ids in operands:
        starts.append(np.cumsum([0] + [max(source.size, 1) for source in sources]))
        owner = np.searchsorted(starts[-1], ids, side="right") - 1 if len(sources) > 1 else None
        owners.append(owner)
        if owner is not None:
            kinds = kinds * len(sources) + owner
    if all(owner is None for owner in owners):
        yield positions(count), [(sources[0], ids) for sources, ids in operands]
        return
    for kind in np.flatnonzero(np.bincount(kinds)):
        places = np.flatnonzero(kinds == kind)
        group = []
        for (sources, ids), start, owner in zip(operands, starts, owners, strict=True):
            which = 0 if owner is None else owner[places[0]]
            group.append((sources[which], ids[places] - np.int32(start[which])))
        yield places, group


def _first_of_two(elements: Array) -> Array:
    """Where each element first appears, if each appears twice."""
    first = np.empty(elements.max() + 1, np.int32)
    first[elements[::-1]] = positions(elements.size)[::-1]
    return np.asarray(first[elements] == positions(elements.size))


def _is_mask(node: Node) -> bool:
    """Whether a constant keeps one part of a pair, as (1, 0) does."""
    return node.op == "constant" and node.size == 2 and 0 in node.stored.array


def _arranged(places: Array, group: Sequence[_Operand]) -> Iterator[tuple[Array, list[_Operand]]]:
    """Puts the positions in memory order, and parts the two sides of a pair axis."""
    moving = [(node, ids, np.bincount(ids)) for node, ids in group if node.axes]
    once = [(node, ids, counts) for node, ids, counts in moving if counts.max() == 1]
    side = None
    for _, ids, counts in moving:
        if counts.max() == 2 and not (counts == 1).any():  # spread over both parts
            side = _first_of_two(ids)
    for node, ids in group:
        if _is_mask(node) and ids.size > 2 and ids.min() < ids.max():
            side = ids == 0
    if side is None and once:
        node, ids, counts = once[0]
        order = inverse(ids if node.size == ids.size else (np.cumsum(counts) - 1)[ids])
        places, group = places[order], [(node, ids[order]) for node, ids in group]
        here = positions(places.size)
        for node, ids in group:
            whole = node.axes and node.size == ids.size
            if whole and (ids != here).all() and (ids[ids] == here).all():  # the parts swapped
                side = here < ids
    if side is None:
        yield places, list(group)
        return
    for half in (side, ~side):
        yield from _arranged(places[half], [(node, ids[half]) for node, ids in group])


def _already_aligned(
    op: Op, operands: Sequence[tuple[Sequence[Node], Array]], shape: tuple[int, ...]
) -> tuple[list[Node], Array] | None:
    """The common case, at a fraction of the cost: whole nodes that lie alike, and constants."""
    if any(len(sources) > 1 or _is_mask(sources[0]) for sources, _ in operands):
        return None
    single = [(sources[0], ids) for sources, ids in operands]
    lead = next((ids for node, ids in single if node.axes), None)
    if lead is None or lead.shape != shape:
        return None
    order = np.argsort(lead.strides, kind="stable")[::-1]
    alike = all(
        node.size == lead.size and same_table(ids, lead) for node, ids in single if node.axes
    )
    if not alike or not Index(lead.transpose(order)).is_identity(lead.size):
        return None

    def spread(node: Node, ids: Array) -> Node:
        numbers = node.stored.array if node.op == "constant" else evaluate([node], {})[0][0]
        return constant(np.broadcast_to(numbers[ids], shape).transpose(order))

    args = [spread(node, ids) if node.size and not node.axes else node for node, ids in single]
    return [Node.elementwise(op, args)], lead


def aligned_operation(
    op: Op, operands: Sequence[tuple[Sequence[Node], Array]], shape: tuple[int, ...]
) -> tuple[list[Node], Array]:
    """The sources and addresses of an operation's result."""
    if found := _already_aligned(op, operands, shape):
        return found
    count = int(np.prod(shape))
    flat = [(sources, np.broadcast_to(ids, shape).reshape(count)) for sources, ids in operands]
    starts: dict[Node, int] = {}
    result, end = np.empty(count, np.int32), 0
    for group in _by_source(flat, count):
        for places, arranged in _arranged(*group):
            node = Node.elementwise(op, [_operand_node(*operand) for operand in arranged])
            if node not in starts:
                starts[node], end = end, end + max(node.size, 1)
            result[places] = starts[node] + (positions(node.size) if node.size else 0)
    return list(starts), result.reshape(shape)
