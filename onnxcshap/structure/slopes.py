"""The linear stand-in for an activation, found from its values at a few points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from onnxcshap.graph.evaluate import evaluate_node, one_period
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import constant
from onnxcshap.plumbing.arrays import Array

_SAMPLINGS_KEPT = 32  # the nodes of a few activations may take turns in the graph's order
_REAL_POINTS = np.array([[-9, -1, 9, 1]], np.float32).T
_COMPLEX_POINTS = np.array([[1, 0.25], [1.01, 0.25], [1, 0.26], [-0.25, 1], [-1, -0.25]])


def _alike(periods: Sequence[Array]) -> list[Array]:
    """Periods, repeated until they are of one length or of length 1."""
    length = math.lcm(*[period.shape[1] for period in periods])
    return [p if p.shape[1] in (1, length) else np.tile(p, length // p.shape[1]) for p in periods]


class _Sampling:
    """Elementwise formulas at some points, as (points, one period of their constants).

    Each node is worked out once, so a long formula costs no more than its length.
    """

    def __init__(self, roots: tuple[Node, ...], magnitude: int) -> None:
        points = magnitude * (_REAL_POINTS if len(roots) == 1 else _COMPLEX_POINTS)
        self.dtype = points.dtype
        self.values: dict[Node, Array] = {
            root: column[:, None] for root, column in zip(roots, points.T, strict=True)
        }

    def __call__(self, formula: Node) -> Array:
        values = self.values
        for node in ancestors([formula], lambda n: n in values or not n.is_elementwise):
            if node in values:
                continue
            if node.is_elementwise:
                args = _alike([values[arg] for arg in node.args])
                values[node] = evaluate_node(node, args, self.dtype)
            else:  # a fixed input stands at 1
                values[node] = np.ones((1, 1)) if node.axes else one_period(node, self.dtype)
        return values[formula]


class Slopes:
    """How a formula passes on each root: for each, a constant of one period of the elements.

    One of a real value rises or falls with it. One of a complex value is linearised near the
    positive real axis, at the first magnitude where it is alive, unless it is blind to phase.
    """

    def __init__(self) -> None:
        self._sampling = lru_cache(_SAMPLINGS_KEPT)(_Sampling)
        self._found: dict[tuple[Node, tuple[Node, ...]], list[Node]] = {}

    def __call__(self, formula: Node, roots: tuple[Node, ...]) -> list[Node]:
        if (formula, roots) not in self._found:
            with np.errstate(all="ignore"):
                self._found[formula, roots] = list(map(constant, self._numbers(formula, roots)))
        return self._found[formula, roots]

    def _numbers(self, formula: Node, roots: tuple[Node, ...]) -> Array:
        if len(roots) == 1:
            values = self._sampling(roots, 1)(formula)
            rises = np.sign(np.nan_to_num(values[2:] - values[:2]))
            return np.asarray(np.sign(rises.sum(0, keepdims=True)))
        slopes = np.zeros((2, 1))
        for magnitude in (2, 20, 200):
            values = self._sampling(roots, magnitude)(formula)
            blind = np.isclose(values[3:], values[0], 1e-9, 0).all(0)
            found = np.where(blind, 0, np.nan_to_num(values[1:3] - values[0]) / (0.01 * magnitude))
            slopes = np.where(slopes.any(0), slopes, found)
            if slopes.any(0).all():
                break
        return slopes
