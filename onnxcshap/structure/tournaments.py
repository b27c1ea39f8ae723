"""Finds magnitude pools that are spelled as rounds of "take the larger of these two"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, Reduction, literal, variable
from onnxcshap.graph.primitives import Function, concatenate, rebuild, rewrite, substitute
from onnxcshap.structure.forms import is_function_of, magnitude_behind

Parts = tuple[Node, ...]
Outcomes = tuple[Node, Node]  # a node's formula if a comparison holds, and if it does not

_PARAMS = variable("real", 1), variable("imaginary", 1)


@dataclass(frozen=True)
class _Contender:
    """A complex value in a comparison, and its key as a formula of the parameters."""

    parts: Parts
    key: Node

    @classmethod
    def of(cls, key: Node) -> _Contender | None:
        parts = magnitude_behind(key)
        if not parts or not is_function_of(key, parts):
            return None
        return cls(parts, substitute([key], dict(zip(parts, _PARAMS, strict=True)))[0])

    def key_of(self, parts: Sequence[Node]) -> Node:
        return Function(_PARAMS, (self.key,))(*parts)[0]


class _Tournaments:
    """A choice may be a `Where` or a sum of masked terms, so it is known by its two outcomes."""

    def __init__(self) -> None:
        self.entrants: dict[
            _Contender, list[Parts]
        ] = {}  # behind each winner; ties go to the first
        self.outcomes: dict[Node, tuple[Node, Outcomes]] = {}  # and the comparison that decides
        self.winners: dict[tuple[Node, Outcomes], Node] = {}
        self.best_keys: dict[frozenset[Node], Node] = {}  # of each two keys that were compared

    def _round(self, comparison: Node) -> None:
        low_key, high_key = comparison.args
        low, high = _Contender.of(low_key), _Contender.of(high_key)
        if not low or not high or low.key is not high.key:
            return
        sides = (low, high) if comparison.op == "less" else (high, low)
        entrants = [parts for side in sides for parts in self.entrants.get(side, [side.parts])]
        whole = [concatenate(part) for part in zip(*entrants, strict=True)]
        windows = Reduction("max", Index.counting(whole[0].size), len(entrants))
        winner = tuple(
            Node("select", (low.key_of(whole), part), comparison.size, windows) for part in whole
        )
        self.entrants[_Contender(winner, low.key)] = entrants
        self.outcomes[comparison] = comparison, (literal(1), literal(0))
        for part, chosen, other in zip(winner, high.parts, low.parts, strict=True):
            self.winners[comparison, (chosen, other)] = part
        best = self.winners[comparison, (high_key, low_key)] = low.key_of(winner)
        self.best_keys[frozenset(comparison.args)] = best

    def _decided(self, node: Node) -> Node:
        comparisons = {self.outcomes[arg][0] for arg in node.args if arg in self.outcomes}
        if len(comparisons) != 1:
            return node
        args = [self.outcomes[arg][1] if arg in self.outcomes else (arg, arg) for arg in node.args]
        holds, fails = (rebuild(node, given) for given in zip(*args, strict=True))
        decision = self.outcomes[node] = comparisons.pop(), (holds, fails)
        return self.winners.get(decision, node)

    def change(self, node: Node, args: list[Node]) -> Node:
        node = rebuild(node, args)
        if node.op in ("less", "less_equal"):
            self._round(node)
        if node.op == "max" and frozenset(node.args) in self.best_keys:
            return self.best_keys[frozenset(node.args)]
        return self._decided(node) if node.is_elementwise else node


def find_tournaments(outputs: Sequence[Node]) -> list[Node]:
    """Replaces the winner of the last round by a `select` among the entrants of all rounds."""
    return rewrite(outputs, _Tournaments().change)
