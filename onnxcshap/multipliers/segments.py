"""Trades time for memory: the backward pass runs parts of the forward pass again.

The forward graph is cut into segments where few values cross. A record then holds those values,
and not all that the rules read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.graph.node import Axes, Node, ancestors, variable
from onnxcshap.graph.primitives import substitute
from onnxcshap.multipliers.passes import MultiplierGraph
from onnxcshap.plumbing.arrays import Array

_WORKING_VALUES = 6  # of the largest size, that a pass has in use at once


def _holder(node: Node) -> Node:
    """A view costs nothing to redo."""
    return node.args[0] if node.op == "take" else node


def _last_readers(nodes: Sequence[Node]) -> dict[Node, int]:
    """For each value that takes memory, the place of the last node that needs it."""
    return {_holder(a): i for i, n in enumerate(nodes) for a in n.args if a.axes and n.op != "take"}


def _crossing(nodes: Sequence[Node]) -> Array:
    """How many numbers cross a cut before each node. A loop cannot be parted from its results."""
    changes, place = np.zeros(len(nodes) + 1), {node: i for i, node in enumerate(nodes)}
    for node, last in _last_readers(nodes).items():
        if node.op != "input":
            changes[[place[node] + 1, last + 1]] += np.array([1, -1]) * (node.size or 2.0**40)
    return np.cumsum(changes)[:-1]


def _cuts(saved: Array, crossing: Array, most: float) -> Iterator[int]:
    """Where each segment starts, from the last. None saves much more than `most` numbers."""
    before, end = np.cumsum(saved) - saved, len(saved)
    total = saved.sum()
    while total > most:
        first, last = np.searchsorted(before, [total - most, total - most / 2])
        first = min(first, end - 1)
        end = int(first + crossing[first : max(min(last, end), first + 1)].argmin())
        if (total := before[end]) > 0:
            yield end
    yield 0


def in_segments(graph: MultiplierGraph, room: int) -> MultiplierGraph:
    """The same contributions, with a sample's and a reference's values in about `room` numbers."""
    nodes = [node for node in ancestors(graph.saved.values()) if node.axes]
    room = max(room - _WORKING_VALUES * max((node.size for node in nodes), default=0), room // 2)
    sides, values = 1 + bool(graph.at_r), set(graph.saved.values())
    if sides * sum(node.size for node in graph.saved) <= room:
        return graph
    saved = np.array([node.size * (node in values and node.op != "input") for node in nodes], float)
    crossing, share = _crossing(nodes), room / sides
    most = max(share / 4, math.sqrt(saved.sum() * np.quantile(crossing, 0.1)))
    starts = list(_cuts(saved, crossing, most))
    # The last segments stay in the record, as far as it has room beside one that is redone.
    needs = [saved[s:].sum() + crossing[starts[i:]].sum() for i, s in enumerate(starts)]
    kept = max(1, sum(need <= share - 1.5 * most for need in needs))
    return _redone(graph, nodes, starts[kept - 1 :][::-1]) if kept < len(starts) else graph


def _redone(
    graph: MultiplierGraph, nodes: Sequence[Node], starts: Sequence[int]
) -> MultiplierGraph:
    """All segments but the last are computed again, from what they read of earlier ones."""
    numbers = np.searchsorted(starts, np.arange(len(nodes)), side="right") - 1
    segment = dict(zip(nodes, numbers.tolist(), strict=True))
    output, replaced, aliases = next(iter(graph.saved)), dict[Node, Node](), dict[Node, Node]()
    redone = {
        node: value
        for node, value in graph.saved.items()
        if node is not output
        and value.op != "input"
        and segment.get(value, len(starts)) < len(starts) - 1
    }
    saved = {node: value for node, value in graph.saved.items() if node not in redone}
    key_of = {value: node for node, value in saved.items()}
    sides = [{n: v for n, v in side.items() if n in saved} for side in (graph.at_x, graph.at_r)]
    for number in range(len(starts) - 1):

        def is_given(node: Node, number: int = number) -> bool:
            is_earlier = segment.get(node, number) < number and node.op not in ("take", "scan")
            return is_earlier or node.op == "input"

        for old, new, axes in zip((graph.at_x, graph.at_r), sides, Axes, strict=False):
            own = [node for node in old if node in redone and segment[redone[node]] == number]
            given = {}
            for value in filter(is_given, ancestors([redone[node] for node in own], is_given)):
                saved.setdefault(key := key_of.setdefault(value, value), value)
                new.setdefault(key, variable(f"kept: {value.origin}", value.size, axes))
                # Its own name in each segment, so that no kernel serves two of them.
                given[value] = variable(f"kept: {value.origin}", value.size, axes)
                aliases[given[value]] = new[key]
            again = substitute([redone[node] for node in own], given)
            replaced |= {old[node]: value for node, value in zip(own, again, strict=True)}
    contributions = substitute(graph.contributions, replaced)
    return replace(
        graph,
        saved=saved,
        at_x=sides[0],
        at_r=sides[1],
        contributions=contributions,
        aliases=aliases,
    )
