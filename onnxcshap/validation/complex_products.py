"""Finds products of two complex values, spelled in real products, and reads their signs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.evaluate import one_period
from onnxcshap.graph.node import Node, ancestors, consumers
from onnxcshap.graph.routines import MatMul
from onnxcshap.structure.ties import Tie

_SUMS = ("add", "sub", "neg")
_MOST_TERMS = 16

_Form = dict[tuple[Hashable, Hashable], float]  # the coefficient of each product of two factors


@dataclass(frozen=True)
class Product:
    sums: Sequence[Node]
    tie: Tie
    is_rotation: bool  # whether one factor is a constant, or a cosine and a sine


def _is_product(node: Node) -> bool:
    return bool(node.axes) and (node.op == "mul" or isinstance(node.attr, MatMul))


def _signed_args(node: Node) -> list[tuple[Node, float]]:
    signs = {"add": [1.0, 1.0], "sub": [1.0, -1.0], "neg": [-1.0]}[node.op]
    return list(zip(node.args, signs, strict=True))


def _factor(node: Node, factors: Collection[Node]) -> list[tuple[Hashable, float]]:
    """A factor as signed terms. Gauss's form multiplies sums of factors that it also uses alone."""
    if not node.axes:
        values = one_period(node)
        sign = float(np.sign(values.flat[np.argmax(values != 0)]))
        return [((values * sign + 0).tobytes(), sign)]
    if node.op == "take":
        return [((term, node.attr), sign) for term, sign in _factor(node.args[0], factors)]
    if node.op == "neg" or (node.op in _SUMS and all(arg in factors for arg in node.args)):
        return [(t, s * sign) for arg, sign in _signed_args(node) for t, s in _factor(arg, factors)]
    return [(node, 1.0)]


def _is_turn(term: Hashable) -> bool:
    while isinstance(term, tuple):  # a view
        term = term[0]
    return isinstance(term, bytes) or (isinstance(term, Node) and term.op in ("sin", "cos"))


def _forms(nodes: Sequence[Node]) -> dict[Node, _Form]:
    """Each sum of products."""
    factors = {arg for node in nodes if _is_product(node) for arg in node.args}
    users = consumers(nodes)
    forms: dict[Node, _Form] = {}
    for node in nodes:
        form: _Form = defaultdict(float)
        if _is_product(node) and any(user.op in _SUMS for user in users[node]):
            for (a, s), (b, t) in itertools.product(*[_factor(arg, factors) for arg in node.args]):
                form[(a, b) if node.op != "mul" or hash(a) < hash(b) else (b, a)] += s * t
        elif node.op in _SUMS:
            for arg, sign in _signed_args(node):
                for term, weight in forms.get(arg, {}).items():
                    form[term] += sign * weight
        if 0 < len(form) <= _MOST_TERMS:
            forms[node] = {term: weight for term, weight in form.items() if weight}
    return {node: form for node, form in forms.items() if len(form) > 1}


def _sums_behind(sums: Sequence[Node], forms: Collection[Node]) -> list[Node]:
    return [node for node in ancestors(sums, lambda node: node not in forms) if node in forms]


def _coefficients(
    form: _Form, left: Sequence[Hashable], right: Sequence[Hashable]
) -> list[list[float]]:
    return [[form.get((a, b), 0) + form.get((b, a), 0) for b in right] for a in left]


def find_products(outputs: Sequence[Node]) -> Iterator[Product]:
    """Each two sums of which one has a·c and b·d, and the other a·d and b·c."""
    nodes = ancestors(outputs)
    sums, users = _forms(nodes), consumers(nodes)
    # In Gauss's form, only the whole sum is a part of the product.
    forms = {n: form for n, form in sums.items() if not {u.op for u in users[n]} <= set(_SUMS)}
    holders: dict[frozenset[Hashable], set[Node]] = defaultdict(set)
    for node, form in forms.items():
        for term in form:
            holders[frozenset(term)].add(node)
    seen = set()
    for node, form in forms.items():
        for (a, c), second in itertools.combinations(form, 2):
            for b, d in (second, second[::-1]):
                crossed = holders[frozenset((a, d))] & holders[frozenset((b, c))] - {node}
                key = frozenset((a, b, c, d))
                if len(key) < 4 or not crossed or key in seen:
                    continue
                other = min(crossed, key=lambda each: each.serial)
                both = np.array([_coefficients(forms[n], (a, b), (c, d)) for n in (node, other)])
                if np.linalg.det(both).all():
                    seen.add(key)
                    p, q = both[:, 0], both[:, 1]
                    p, q = (p, q) if np.linalg.det(p) else (q, p)
                    tie = Tie((0, 1), q @ np.linalg.pinv(p))
                    is_rotation = sum(map(_is_turn, key)) >= 2
                    yield Product(_sums_behind([node, other], sums), tie, is_rotation)
