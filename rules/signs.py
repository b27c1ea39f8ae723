"""Sorts the terms of an affine map by their signs, for the rules that treat the two apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxcshap.graph.formula import where
from onnxcshap.graph.node import ZERO, Node, ancestors
from onnxcshap.graph.primitives import constant, linear, rebuild
from onnxcshap.multipliers.affine import Affine


class Terms(NamedTuple):
    positive: Node
    negative: Node
    bias: Node


def _through_layer(node: Node, terms: Terms) -> Terms:
    layer, (up, down) = node.layer, node.layer.by_sign
    bias = ZERO if layer.bias is None else constant(np.resize(layer.bias, layer.size))
    return Terms(
        linear(terms.positive, up) + linear(terms.negative, down),
        linear(terms.positive, down) + linear(terms.negative, up),
        bias,
    )


def _through(node: Node, args: Sequence[Terms], moves: Sequence[bool]) -> Terms:
    if node.op == "linear":
        return _through_layer(node, args[0])
    if node.op in ("mul", "div"):
        (positive, negative, bias), factor = args[not moves[0]], args[moves[0]].bias
        kept = where(factor > 0, positive, negative), where(factor > 0, negative, positive), bias
        return Terms(*[term.apply(node.op, factor) for term in kept])
    if node.op in ("neg", "sub"):
        args = [*args[:-1], Terms(args[-1].negative, args[-1].positive, args[-1].bias)]
    if node.op == "where":
        args = [Terms(*[args[0].bias] * 3), *args[1:]]
    return Terms(*[rebuild(node, same) for same in zip(*args, strict=True)])


def signed_terms(
    affine: Affine,
    held: Sequence[Node],
    signs: Sequence[Node],
    values: Sequence[Node],
    never_negative: Sequence[bool] = (),
) -> list[Terms]:
    """Each map of `values`, split by the sign that its terms have when it is given `signs`.

    A term of 0 counts half for each side. The arguments that do not move are taken from `held`.
    """
    terms_of: dict[Node, Terms] = {}
    for i, param in enumerate(affine.maps.params):
        if i >= affine.moving:
            terms_of[param] = Terms(ZERO, ZERO, held[i])
        elif never_negative and never_negative[i]:
            terms_of[param] = Terms(values[i], ZERO, ZERO)
        else:
            share = where(signs[i] > 0, 1, where(signs[i] < 0, 0, 0.5))
            terms_of[param] = Terms(share * values[i], (1 - share) * values[i], ZERO)
    moving = set(affine.maps.params[: affine.moving])
    for node in ancestors(affine.maps.outputs):
        if node.op == "literal":
            terms_of[node] = Terms(ZERO, ZERO, node)
        elif node not in terms_of:
            moves = [arg in moving for arg in node.args]
            terms_of[node] = _through(node, [terms_of[arg] for arg in node.args], moves)
            moving.add(node)
    return [terms_of[output] for output in affine.maps.outputs]
