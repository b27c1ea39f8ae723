"""Finds activations by structure: which one real or complex value each non-linear node is of.

A root is a value at which an activation may begin: anything that is not elementwise, a linear
mix of different values, or a product of different values.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from functools import partial

import numpy as np

from onnxcshap.graph.node import Node, ancestors, consumers, dependents
from onnxcshap.graph.primitives import StepKind, is_step
from onnxcshap.graph.transpose import is_linear_in
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.forms import Meeting, moving_args
from onnxcshap.structure.phase import Orientation, Skeleton

Roots = tuple[Node, ...]

CLEARLY_COMPLEX = 0.8  # of an orientation's score
_LEANING = 0.2
_FAINT = 0.1  # behind attention, whose stand-in weights drown most of a probe


def probe_count(nodes: Sequence[Node]) -> int:
    """Small graphs need many probes for an orientation to be clear, and can afford them."""
    return max(1, min(32, 2**22 // (1 + sum(node.size for node in nodes))))


def _place(node: Node) -> tuple[int, int, int]:
    """Orders values by what comes first: in one tensor, or else in the graph.

    The last entry is the node's own, so that no two tie and leave the order to a set.
    """
    source = node
    while source.is_elementwise and sum(bool(arg.axes) for arg in set(source.args)) == 1:
        source = next(arg for arg in source.args if arg.axes)
    if source.op == "take":
        return source.args[0].serial, int(source.index.at(np.zeros(1, int))[0]), node.serial
    return source.serial, 0, node.serial


def _is_spread(node: Node) -> bool:
    return node.op == "take" and not node.index.injective


def _bent_roots(roots: Mapping[Node, Roots], bent: Container[Node], node: Node) -> Roots:
    return roots[node] if node in bent else ()


class Regions:
    """`roots[node]` for each varying node, and `bent`, the nodes that are not affine in theirs."""

    def __init__(
        self, outputs: Sequence[Node], inputs: Collection[Node], seeds: Mapping[Node, Array] | None
    ) -> None:
        """Without seeds, only the form of the formulas can show a complex value."""
        self.nodes = ancestors(outputs)
        self.varying = dependents(self.nodes, inputs)
        self.users = consumers(self.nodes)
        self.roots: dict[Node, Roots] = {}
        self.bent: set[Node] = set()
        self.mixes: dict[Node, set[Node]] = {}
        self.pairs: dict[frozenset[Node], Roots | None] = {}
        # Not a method: in a cycle, the skeleton's values would wait for the collector.
        self.bent_roots = partial(_bent_roots, self.roots, self.bent)
        self.skeleton = Skeleton(
            seeds or {}, self.varying, self.bent_roots, probe_count(self.nodes), seeds is not None
        )
        for node in self.nodes:
            if node in self.varying:
                self.roots[node] = self._classify(node) if node.is_elementwise else (node,)
                if is_step(node, StepKind.SELECTION) and len(node.args) == 2:
                    self.pairs[frozenset(node.args)] = self._real_first(*node.args)

    def _classify(self, node: Node) -> Roots:
        moving = moving_args(node, self.varying)
        found = {root for arg in moving for root in self.roots[arg]}
        if not is_linear_in(node, self.varying) or not self.bent.isdisjoint(moving):
            roots = tuple(found) if len(found) == 1 else self._as_pair(found)
            if roots:
                self.bent.add(node)
                return roots
        elif len(found) == 1:
            return tuple(found)
        else:
            self.mixes[node] = found
        return (node,)

    def _as_pair(self, found: set[Node]) -> Roots | None:
        # In z · σ(Re z + Im z), the mix is inside the activation, since its own terms meet it.
        while inner := [mix for mix in found if self._mixes_any(mix, found)]:
            latest = max(inner, key=lambda mix: mix.serial)
            found = (found - {latest}) | self.mixes[latest]
        if len(found) != 2:
            return None
        key = frozenset(found)
        if key not in self.pairs:
            a, b = sorted(found, key=_place)
            self.pairs[key] = self._real_first(a, b) if self._are_parts(a, b) else None
        return self.pairs[key]

    def _are_parts(self, a: Node, b: Node) -> bool:
        if _is_spread(a) != _is_spread(b):
            return False
        meeting = Meeting(a, b, self.users, self.varying)
        level = _LEANING if meeting.may_be_complex() else CLEARLY_COMPLEX
        level = _FAINT if meeting.makes_covariance() and level == _LEANING else level
        return meeting.is_complex() or self.orientation(a, b).exceeds(level)

    def _mixes_any(self, mix: Node, others: set[Node], depth: int = 3) -> bool:
        terms = self.mixes.get(mix, set()) if depth else set()
        return any(term in others or self._mixes_any(term, others, depth - 1) for term in terms)

    def orientation(self, a: Node, b: Node) -> Orientation:
        return self.skeleton.orientation(*self.skeleton.answers(a, b))

    def _real_first(self, a: Node, b: Node) -> Roots:
        orientation = self.orientation(a, b)
        if orientation.exceeds(_LEANING):
            return (a, b) if orientation.score > 0 else (b, a)
        meeting = Meeting(a, b, self.users, self.varying)
        real = meeting.real_part_of_angle()
        if real is None and _place(a)[0] == _place(b)[0]:
            real = min(a, b, key=_place)
        # Optimisers reorder a file's nodes, but not the operands of a magnitude or a pool's key.
        real = real or meeting.first_of_magnitude() or a
        return (a, b) if real is a else (b, a)
