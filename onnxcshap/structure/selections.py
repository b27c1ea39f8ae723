"""Turns all that one key selects into one step, whose players are the complex values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxcshap.graph.evaluate import evaluate_node
from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Combine, Node, ancestors, originating_in, variable
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    constant,
    inside_scans,
    pack,
    presence,
    reduce,
    substitute,
    take,
)
from onnxcshap.graph.restriction import restricted
from onnxcshap.structure.forms import is_function_of, magnitude_behind
from onnxcshap.structure.tournaments import find_tournaments

UNROLLED_PLAYERS = 9  # up to 3×3, a window's code is always written out player by player
_MAX_UNROLLED_TERMS = 1250  # 5×5 for real values, and 4×4 for complex ones
_MANY_WINDOWS = 256


@dataclass(frozen=True, eq=False)
class Selection:
    """In each window, the parts at the position with the greatest key; of equal keys, the first."""

    members: Index  # (players, windows): positions, or padding
    players: int
    key: Function  # of the parts
    by_magnitude: bool = False

    @property
    def windows(self) -> int:
        return self.members.size // self.players

    @cached_property
    def rows(self) -> list[Index]:
        """Each player's positions."""
        starts = range(0, self.members.size, self.windows)
        return [Index.counting(self.windows, start).through(self.members) for start in starts]

    @property
    def is_unrolled(self) -> bool:
        """Whether the rule is written out player by player. That runs far faster than sorting,
        but its code grows with the square of the players, which only many windows repay."""
        affordable = self.players**2 * (1 + len(self.key.params)) <= _MAX_UNROLLED_TERMS
        return self.players <= UNROLLED_PLAYERS or (affordable and self.windows >= _MANY_WINDOWS)

    def key_of(self, parts: Sequence[Node], index: Index) -> Node:
        """The key of parts taken through this index. Padding never wins."""
        return where(presence(index), self.key(*parts)[0], -math.inf)

    def across(self, combine: Combine, by_member: Node) -> Node:
        """Each window's sum or maximum of a value for each member."""
        return reduce(combine, by_member, Index.counting(self.members.size), self.players)

    def greatest(self, by_member: Node) -> Node:
        """Each window's maximum, for each of its members."""
        return take(self.across("max", by_member), Index.repeating(self.windows, self.members.size))

    @property
    def earliness(self) -> Node:
        """Minus each member's player."""
        by_player = Index.strided((self.players, 1), (self.windows, 0))
        return take(constant(-np.arange(self.players)), by_player)

    def _winners(self, *parts: Node) -> list[Node]:
        if self.players > UNROLLED_PLAYERS:
            candidates = [take(part, self.members) for part in parts]
            keys = self.key_of(candidates, self.members)
            first = self.greatest(
                where(keys.equals(self.greatest(keys)), self.earliness, -self.players)
            )
            wins = self.earliness.equals(first)
            return [self.across("add", where(wins, part, 0)) for part in candidates]
        best = [take(part, self.rows[0]) for part in parts]
        best_key = self.key_of(best, self.rows[0])
        for row in self.rows[1:]:
            rival = [take(part, row) for part in parts]
            rival_key = self.key_of(rival, row)
            wins = rival_key > best_key
            best = [where(wins, new, old) for new, old in zip(rival, best, strict=True)]
            best_key = where(wins, rival_key, best_key)
        return best

    def __call__(self, *parts: Node) -> list[Node]:
        body = Function.traced(self._winners, [max(part.size for part in parts)] * len(parts))
        return Step(StepKind.SELECTION, body, (self.windows,) * len(parts), self)(*parts)


def _over_whole(key: Node, values: Sequence[Node]) -> list[Node] | None:
    """The key and values as formulas of one complex tensor, where that is a concatenation and
    each of its pieces has had its magnitude taken apart."""
    params = variable("real", 1), variable("imaginary", 1)
    pairs, formulas = [], set()
    for piece, place in zip(key.args, key.places, strict=True):
        pair = magnitude_behind(piece)
        shares = [piece, *[_share(value, place) for value in values]]
        if not pair or not all(is_function_of(share, pair) for share in shares):
            return None
        pairs.append(pair)
        formulas.add(tuple(substitute(shares, dict(zip(pair, params, strict=True)))))
    parts = [
        pack(list(zip(part, key.places, strict=True)), key.size)
        for part in zip(*pairs, strict=True)
    ]
    return Function(params, formulas.pop())(*parts) if len(formulas) == 1 else None


def _share(value: Node, place: Index) -> Node:
    """value[place], with its formula in view even if it is a part of one piece of a pack."""
    for piece, filled in zip(value.args, value.places, strict=True) if value.op == "pack" else ():
        if not (elements := place.through(filled.inverse(value.size))).padded:
            return restricted(piece, elements)
    return restricted(value, place)


def _parts(key: Node, values: Sequence[Node]) -> Sequence[Node]:
    """The values that the key and all that it selects are formulas of."""
    others = [value for value in values if not is_function_of(value, [key])]
    pair = magnitude_behind(key)
    if others and pair and all(is_function_of(node, pair) for node in (key, *values)):
        return pair
    return others if others and is_function_of(key, others) else [key, *others]


def _rebuilt_parts(outputs: Sequence[Node], parts: Sequence[Node]) -> dict[Node, Node]:
    """The nodes that only give a part back, as |z|·cos(arg z) does, and that part."""
    points = np.random.default_rng(0).standard_normal((2, 64, 1)) * np.logspace(-3, 6, 64)[:, None]
    values = dict(zip(parts, points, strict=True))
    found = {}
    for node in ancestors(outputs):
        if node.op == "literal" or (node.is_elementwise and set(node.args) <= values.keys()):
            with np.errstate(all="ignore"):
                values[node] = evaluate_node(node, [values[arg] for arg in node.args])
            for part in parts:  # to within a float32 π
                if (abs(values[node] - values[part]) <= 3e-7 * np.hypot(*points)).all():
                    found[node] = part
    return found


def find_selections(outputs: Sequence[Node]) -> list[Node]:
    """Replaces each `select` node by a step's result.

    Selection commutes with elementwise formulas, so a pool that gathers the angle and rebuilds
    the value from it becomes the same step as one that gathers the parts.
    """
    outputs = find_tournaments(inside_scans(outputs, find_selections))
    while selects := [node for node in ancestors(outputs) if node.op == "select"]:
        key: Node = selects[0].args[0]
        windows = selects[0].reduction
        group = [node for node in selects if node.args[0] is key and node.attr == windows]
        values = [node.args[1] for node in group]
        if key.op == "pack" and set(values) != {key}:
            key, *values = _over_whole(key, values) or [key, *values]
        parts = _parts(key, values)
        by_magnitude = set(parts) == set(magnitude_behind(key) or ())
        with originating_in(selects[0].origin):
            pool = Selection(
                windows.index, windows.rows, Function.between(parts, [key]), by_magnitude
            )
            winners = pool(*parts)
            selected = substitute(values, dict(zip(parts, winners, strict=True)))
        outputs = substitute(outputs, dict(zip(group, selected, strict=True)))
        if by_magnitude and not set(parts) <= set(values):
            outputs = substitute(outputs, _rebuilt_parts(outputs, winners))
    return outputs
