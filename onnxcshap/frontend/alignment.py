"""Elementwise operations on addressed tensors.

An operation on packed real and imaginary parts becomes one node for each part, and each node
takes the order in which its first operand lies in memory. So the nodes of one activation line up
element for element, whatever views stand between them in the file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxcshap.graph.digits import Digit, length_of
from onnxcshap.graph.formula import Op
from onnxcshap.graph.index import Index
from onnxcshap.graph.index_sets import Difference, scattered
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import take
from onnxcshap.graph.restriction import restricted
from onnxcshap.plumbing.arrays import Array

# For each source, the element of it at each position of a tensor, or padding where another's is.
Addresses = Mapping[Node, Index]

_Operand = tuple[Node, Index]
_Group = tuple[Index, list[_Operand]]  # positions, and each operand's elements there


def _operand_node(node: Node, elements: Index) -> Node:
    if node.op == "literal":
        return node
    is_share = node.size / 4 <= elements.size < node.size and elements.injective
    return restricted(node, elements) if is_share else take(node, elements)


def _at(chosen: Index, group: _Group) -> _Group:
    return chosen.through(group[0]), [(node, chosen.through(ids)) for node, ids in group[1]]


def _by_source(operands: Sequence[Addresses], group: _Group) -> Iterator[_Group]:
    """Groups the positions by which source each operand has there."""
    if not operands:
        yield group
    for node, whole in operands[0].items() if operands else ():
        if not (ids := group[0].through(whole)).is_empty:
            longer = group[0], [*group[1], (node, ids)]
            yield from _by_source(
                operands[1:], _at(ids.present(), longer) if ids.padded else longer
            )


def _halves(before: Sequence[Digit], side: Array, after: Sequence[Digit]) -> list[Index]:
    """The positions on each side, where that depends on the digits between these others."""
    inner = length_of(after)
    outer = Digit(length_of(before), side.size * inner)
    return [Index.of(0, [outer, np.flatnonzero(s) * inner, Digit(inner, 1)]) for s in (side, ~side)]


def _first_and_second(ids: Index) -> list[Index] | None:
    """Where each element first appears, and where again, if each appears twice."""
    for i, digit in enumerate(ids.digits if not ids.injective else ()):
        if digit.table or (digit.repeats and digit.length == 2):
            before, after = ids.digits[:i], ids.digits[i + 1 :]
            _, firsts, counts = np.unique(digit.offsets, return_index=True, return_counts=True)
            if (counts == 2).all() and Index.of(ids.start, [*before, *after]).injective:
                return _halves(before, np.isin(np.arange(digit.length), firsts), after)
    return None


def _is_mask(node: Node) -> bool:
    """Whether a constant keeps one part of a pair, as (1, 0) does."""
    return node.op == "constant" and node.size == 2 and 0 in node.stored.array


def _masked(ids: Index) -> list[Index] | None:
    """Where a mask has each of its two elements."""
    for i, digit in enumerate(ids.digits if ids.size > 2 else ()):
        if not digit.repeats:
            return _halves(ids.digits[:i], ids.start + digit.offsets == 0, ids.digits[i + 1 :])
    return None


def _swapped(ids: Index) -> list[Index] | None:
    """The two sides, if each element changes places with another."""
    if not ids.at(np.zeros(1, int))[0] or not ids.through(ids).is_identity(ids.size):
        return None
    before, (there, here), after = Difference.of([ids, Index.counting(ids.size)])
    return _halves(before, here < there, after) if (here != there).all() else None


def _arranged(group: _Group) -> Iterator[_Group]:
    """Puts the positions in memory order, and parts the two sides of a pair axis."""
    moving = [(node, ids) for node, ids in group[1] if node.axes]
    found = [_first_and_second(ids) for _, ids in moving]  # one value, spread over both parts
    found += [_masked(ids) for node, ids in group[1] if _is_mask(node)]
    once = next(((node, ids) for node, ids in moving if ids.injective), None)
    if once and not any(found):
        if len(once[1].digits) > 1 or once[1].run == 1:
            entries = once[1].inverse(once[0].size)
            group = _at(entries.present().through(entries), group)
        whole = [ids for node, ids in group[1] if node.axes and node.size == ids.size]
        found = [_swapped(ids) for ids in whole if not ids.is_identity(ids.size)]
    if halves := next(filter(None, reversed(found)), None):
        for half in halves:
            yield from _arranged(_at(half, group))
    else:
        yield group


def aligned_operation(op: Op, operands: Sequence[Addresses], size: int) -> Addresses:
    """The result of an operation on tensors of one shape."""
    pieces = defaultdict(list)
    for group in _by_source(operands, (Index.counting(size), [])):
        for places, arranged in _arranged(group):
            node = Node.elementwise(op, [_operand_node(*operand) for operand in arranged])
            pieces[node].append((places, Index.strided((places.size, bool(node.size)))))
    return {node: scattered(own, size) for node, own in pieces.items()}
