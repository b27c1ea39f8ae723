"""The matrix that some real layers, and the sums after them, apply at one position."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxcshap.graph.evaluate import evaluate_node, one_period
from onnxcshap.graph.index import positions
from onnxcshap.graph.node import Node, NotConstant, ancestors
from onnxcshap.graph.transpose import is_affine
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.ties import MOST_PAIRS, Tie, ties

_VIEWS = ("take", "pack", "neg")
_WEIGHTS_READ = 2**16  # of one layer; past this, only some channels and taps are
_CHANNELS_IN_A_ROW = 3
_MOST_ROWS = 512  # of one value


@dataclass(frozen=True)
class Elements:
    """The rows or the columns of a matrix: each is an element of one of these nodes."""

    nodes: Sequence[Node]
    owners: Array


@dataclass(frozen=True)
class LocalWeights:
    matrix: Array
    wired: Array  # where there is a weight, even one of zero
    results: Elements
    sources: Elements

    @cached_property
    def by_column(self) -> Array:
        return np.ascontiguousarray(self.matrix.T)

    @property
    def transposed(self) -> LocalWeights:
        return LocalWeights(self.matrix.T, self.wired.T, self.sources, self.results)


def _passes_on(node: Node) -> bool:
    return is_affine(node, NotConstant()) and node.op not in ("linear", "reduce", "call", "where")


def _behind_views(node: Node) -> set[Node]:
    nodes = ancestors([node], lambda n: n.op not in _VIEWS)
    return {each for each in nodes if each.axes and each.op not in _VIEWS}


def _marks(layer: Node) -> tuple[Array, Array]:
    """Some outputs at one position, with their partners in any regular packing, and some taps."""
    stencil = layer.layer.stencil
    groups, _, fan_in, fan_out = layer.layer.weights.shape
    fullest = [(w.reads(positions(w.outputs)) >= 0).sum(1).argmax() for w in stencil.windows]
    position, width = int(np.ravel_multi_index(fullest, stencil.output_shape)), groups * fan_out
    taps = np.flatnonzero(stencil.table(np.array([position])) >= 0)[: max(1, 128 // fan_in)]
    channels = np.arange(width)
    if width * len(taps) * fan_in > _WEIGHTS_READ or width > _MOST_ROWS // 2:
        strides = [0, *[s for s in range(1, width) if width % s == 0]]
        channels = np.unique(np.add.outer(strides, np.arange(_CHANNELS_IN_A_ROW)) % width)
    return position * width + channels, taps


class _Expansion:
    """Writes elements out as sums of the sources' elements: (row, element, factor) by node."""

    def __init__(self, taps: Array) -> None:
        self.terms: dict[Node, list[tuple[Array, Array, Array]]] = defaultdict(list)
        self.taps = taps

    def add(self, node: Node, rows: Array, elements: Array, factors: Array) -> None:
        if node.axes:
            rows, elements, factors = (
                a.ravel() for a in np.broadcast_arrays(rows, elements, factors)
            )
            kept = elements >= 0
            self.terms[node].append((rows[kept], elements[kept], factors[kept]))

    def take_terms(self, node: Node) -> list[Array]:
        return [np.concatenate(column) for column in zip(*self.terms.pop(node), strict=True)]

    def expand(self, node: Node) -> None:
        rows, elements, factors = self.take_terms(node)
        first, last = node.args[0], node.args[-1]
        if node.op == "linear":
            groups, _, fan_in, fan_out = node.layer.weights.shape
            position, group, channel = np.unravel_index(
                elements, (node.size // groups // fan_out, groups, fan_out)
            )
            places = node.layer.stencil.table(position)[:, self.taps, None]
            reads = (places * groups + group[:, None, None]) * fan_in + np.arange(fan_in)
            weights = node.layer.weights[group[:, None], self.taps, :, channel[:, None]]
            self.add(first, rows[:, None, None], reads, weights * factors[:, None, None])
        elif node.op == "take":
            self.add(first, rows, node.index.at(elements), factors)
        elif node.op == "pack":
            for piece, index in zip(node.args, node.places, strict=True):
                self.add(piece, rows, index.inverse(node.size).at(elements), factors)
        elif node.op in ("mul", "div"):
            moving, still = (first, last) if first.axes else (last, first)
            scale = one_period(still)[0].take(elements, mode="wrap")
            self.add(moving, rows, elements, factors * (scale if node.op == "mul" else 1 / scale))
        else:
            self.add(last, rows, elements, factors if node.op == "add" else -factors)
            if node.op != "neg":
                self.add(first, rows, elements, factors)


def _after(layers: Collection[Node], users: Mapping[Node, list[Node]]) -> list[Node]:
    found, pending = set(layers), list(layers)
    while pending:
        fresh = {user for user in users[pending.pop()] if _passes_on(user)} - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)


def _before(layers: Collection[Node]) -> set[Node]:
    """The views that the layers read through, and the sum of the parts in Gauss's form."""
    leaves = {leaf for layer in layers for leaf in _behind_views(layer.args[0])}
    sums = {
        leaf
        for leaf in leaves
        if leaf.op in ("add", "sub")
        and all(a.axes and _behind_views(a) <= leaves for a in leaf.args)
    }
    sources = leaves - sums
    return set(ancestors([layer.args[0] for layer in layers], sources.__contains__)) - sources


def _side(nodes: Sequence[Node], counts: Sequence[int]) -> Elements:
    return Elements(nodes, np.repeat(np.arange(len(nodes)), counts))


def local_weights(layers: Sequence[Node], users: Mapping[Node, list[Node]]) -> LocalWeights | None:
    """For layers of one shape and stencil. The results are the values that leave their sums."""
    marked, taps = _marks(layers[0])
    after = _after(layers, users)
    reached: dict[Node, Array] = {}
    for node in after:  # NaN shows where the marked outputs go
        if node in layers:
            reached[node] = np.zeros((1, node.size), np.float32)
            reached[node][0, marked] = np.nan
        else:
            args = [reached.get(arg, np.ones((1, 1), np.float32)) for arg in node.args]
            reached[node] = evaluate_node(node, args, np.float32)
    exits = [n for n in after if not users[n] or any(user not in reached for user in users[n])]
    expansion, counts = _Expansion(taps), list[int]()
    for node in exits:
        elements = np.flatnonzero(np.isnan(reached[node]))[:_MOST_ROWS]
        expansion.add(node, sum(counts) + positions(elements.size), elements, np.ones(1))
        counts.append(elements.size)
    for node in reversed(after):
        if node in expansion.terms and node not in layers:
            expansion.expand(node)
    for node in set(expansion.terms) - set(layers):
        del expansion.terms[node]  # a shortcut, or other layers that join the same sum
    for node in sorted({*layers, *_before(layers)}, key=lambda node: -node.serial):
        if node in expansion.terms:
            expansion.expand(node)
    sources = sorted(expansion.terms, key=lambda node: node.serial)
    matrices, wired = [], []
    for node in sources:
        rows, elements, factors = expansion.take_terms(node)
        distinct, columns = np.unique(elements, return_inverse=True)
        shape, places = (sum(counts), distinct.size), rows * distinct.size + columns
        matrices.append(np.bincount(places, factors, shape[0] * shape[1]).reshape(shape))
        wired.append(np.bincount(places, None, shape[0] * shape[1]).reshape(shape) > 0)
    if not sources or not sum(counts):
        return None
    widths = [matrix.shape[1] for matrix in matrices]
    return LocalWeights(
        np.hstack(matrices), np.hstack(wired), _side(exits, counts), _side(sources, widths)
    )


def _pairings(weights: LocalWeights, row: int) -> Iterator[list[tuple[Array, Array]]]:
    """Ways to part a row's columns into real and imaginary: two values, or else within one."""
    columns = np.flatnonzero(weights.wired[row])
    owners = weights.sources.owners[columns]
    groups = [columns[owners == owner] for owner in np.unique(owners)]
    yield [(a, b) for a, b in itertools.combinations(groups[:8], 2) if a.size == b.size]
    yield [
        (packed[:, 0].ravel(), packed[:, 1].ravel())
        for group in groups[:2]
        for stride in range(group.size // 2, 0, -1)
        if group.size % (2 * stride) == 0
        for packed in [group.reshape(-1, 2, stride)]
    ]


def tie_of(weights: LocalWeights, row: int) -> Tie | None:
    """A complex tie of this row if it has one, and else any."""
    by_column = weights.by_column
    for pairings in _pairings(weights, row):
        found = None
        for pairing in pairings:
            real, imaginary = (by_column[part[:MOST_PAIRS]].T for part in pairing)
            for tie in ties(real, imaginary, row):
                if tie.is_complex:
                    return tie
                found = found or tie
        if found:
            return found
    return None
