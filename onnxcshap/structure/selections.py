"""Turns all that one key selects into one step, whose players are the complex values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.evaluate import evaluate_node
from onnxcshap.graph.formula import where
from onnxcshap.graph.index import PAD, Index, positions
from onnxcshap.graph.node import Node, ancestors, originating_in, variable
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    constant,
    inside_scans,
    pack,
    reduce,
    substitute,
    take,
)
from onnxcshap.graph.restriction import restricted
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.forms import is_function_of, magnitude_behind
from onnxcshap.structure.tournaments import find_tournaments

UNROLLED_PLAYERS = 9  # up to 3×3, a window's code is always written out player by player
_MAX_UNROLLED_TERMS = 1250  # 5×5 for real values, and 4×4 for complex ones
_MANY_WINDOWS = 256


@dataclass(frozen=True, eq=False)
class Selection:
    """In each window, the parts at the position with the greatest key; of equal keys, the first."""

    table: Array  # (players, windows): positions, or padding
    key: Function  # of the parts
    by_magnitude: bool = False

    @property
    def is_unrolled(self) -> bool:
        """Whether the rule is written out player by player. That runs far faster than sorting,
        but its code grows with the square of the players, which only many windows repay."""
        players, windows = self.table.shape
        affordable = players**2 * (1 + len(self.key.params)) <= _MAX_UNROLLED_TERMS
        return bool(players <= UNROLLED_PLAYERS or (affordable and windows >= _MANY_WINDOWS))

    def key_of(self, parts: Sequence[Node], table: Array) -> Node:
        """The key of parts taken through this table. Padding never wins."""
        return where(constant(table >= 0), self.key(*parts)[0], -math.inf)

    def _winners(self, *parts: Node) -> list[Node]:
        players, windows = self.table.shape
        if players > UNROLLED_PLAYERS:
            candidates = [take(part, self.table) for part in parts]
            keys, rows = self.key_of(candidates, self.table), positions(players, windows)
            window, earliness = rows % windows, constant(-(rows // windows))
            tied = keys.equals(take(reduce("max", keys, rows), window))
            first = reduce("max", where(tied, earliness, -players), rows)
            wins = earliness.equals(take(first, window))
            return [reduce("add", where(wins, part, 0), rows) for part in candidates]
        best = [take(part, self.table[0]) for part in parts]
        best_key = self.key_of(best, self.table[0])
        for row in self.table[1:]:
            rival = [take(part, row) for part in parts]
            rival_key = self.key_of(rival, row)
            wins = rival_key > best_key
            best = [where(wins, new, old) for new, old in zip(rival, best, strict=True)]
            best_key = where(wins, rival_key, best_key)
        return best

    def __call__(self, *parts: Node) -> list[Node]:
        body = Function.traced(self._winners, [max(part.size for part in parts)] * len(parts))
        return Step(StepKind.SELECTION, body, (self.table.shape[1],) * len(parts), self)(*parts)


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
        element_at = np.full(value.size, PAD, np.int32)
        element_at[filled.dense()] = positions(filled.size)
        if (elements := element_at[place.dense()]).min() >= 0:
            return restricted(piece, Index(elements))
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
        table = np.reshape(windows.index.dense(), (windows.rows, -1))
        by_magnitude = set(parts) == set(magnitude_behind(key) or ())
        with originating_in(selects[0].origin):
            winners = Selection(table, Function.between(parts, [key]), by_magnitude)(*parts)
            selected = substitute(values, dict(zip(parts, winners, strict=True)))
        outputs = substitute(outputs, dict(zip(group, selected, strict=True)))
        if by_magnitude and not set(parts) <= set(values):
            outputs = substitute(outputs, _rebuilt_parts(outputs, winners))
    return outputs
