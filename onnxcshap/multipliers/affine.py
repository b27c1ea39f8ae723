"""Makes steps of the affine parts of a graph, for methods whose rules weigh a layer's terms.

A layer is a convolution or a matrix product with the scales, shifts, sums and views that follow
it, or else such a run of operations alone. So batch norms fold in, and a shortcut is a term.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from onnxcshap.graph.node import Node, ancestors, originating_in
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    is_step,
    rebuild,
    rewrite,
    step_of,
    substitute,
    with_body,
)
from onnxcshap.graph.transpose import LINEAR_MAPS, VIEWS
from onnxcshap.options import Options


@dataclass(frozen=True)
class Affine:
    """The detail of such a step. The first `moving` parameters of `maps` carry differences."""

    maps: Function
    moving: int
    has_weights: bool
    never_negative: Sequence[bool]
    options: Options = field(default_factory=Options)
    feeds: Step | None = None  # the activation whose arguments the maps give


def _never_negative(node: Node) -> bool:
    if node.op in VIEWS:
        return all(map(_never_negative, node.args))
    step = node.args[0] if node.op == "result" else node
    if is_step(step, StepKind.SELECTION):
        return _never_negative(step.args[node.position])
    return is_step(step, StepKind.RELU)


class _Finder:
    def __init__(self, inputs: Collection[Node]) -> None:
        self._moves = dict.fromkeys(inputs, True)

    def moves(self, node: Node) -> bool:
        for part in ancestors([node], self._moves.__contains__):
            if part not in self._moves:
                self._moves[part] = any(self._moves[arg] for arg in part.args)
        return self._moves[node]

    def is_affine(self, node: Node) -> bool:
        """Outside the steps, all elementwise work is."""
        return (node.is_elementwise or node.op in LINEAR_MAPS) and self.moves(node)

    def layers(self, outputs: Sequence[Node]) -> list[Node]:
        """The convolutions and matrix products that the outputs are sums of."""
        run = ancestors(outputs, lambda node: node.op == "linear" or not self.is_affine(node))
        return [node for node in run if node.op == "linear" and self.moves(node)]

    def affine(self, outputs: Sequence[Node]) -> tuple[Affine, list[Node]]:
        """The outputs as an affine function of their layer's inputs, and those inputs."""
        starts = {layer.args[0] for layer in self.layers(outputs)}

        def is_leaf(node: Node) -> bool:
            return node in starts or not self.is_affine(node)

        leaves = [node for node in ancestors(outputs, is_leaf) if is_leaf(node) and node.size]
        leaves.sort(key=lambda node: not self.moves(node))
        maps = Function.traced(
            lambda *params: substitute(outputs, dict(zip(leaves, params, strict=True))),
            [leaf.size for leaf in leaves],
        )
        moving = [leaf for leaf in leaves if self.moves(leaf)]
        return Affine(maps, len(moving), bool(starts), list(map(_never_negative, moving))), leaves


def layers_as_steps(
    outputs: Sequence[Node], inputs: Collection[Node], rule: StepKind, options: Options
) -> list[Node]:
    """The graph, with each layer as a step of this rule."""
    finder, steps = _Finder(inputs), dict[Node, Node]()

    def closed(node: Node) -> Node:
        if not finder.is_affine(node):
            return node
        if node.op in VIEWS:
            return rebuild(node, list(map(closed, node.args)))
        if node not in steps:
            affine, leaves = finder.affine([node])
            step = Step(rule, affine.maps, (node.size,), replace(affine, options=options))
            with originating_in(node.origin):
                (steps[node],) = step(*leaves)
        return steps[node]

    def change(node: Node, args: list[Node]) -> Node:
        if node.op in ("linear", "call", "step", "scan") or (
            node.op == "reduce" and finder.layers(args)
        ):
            args = list(map(closed, args))
        if node.op == "scan":
            return with_body(
                node, args, finder.moves, partial(layers_as_steps, rule=rule, options=options)
            )
        return rebuild(node, args)

    return list(map(closed, rewrite(outputs, change)))


def activations_with_their_terms(outputs: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """The graph, with each activation also given the inputs of the layer before it."""
    finder = _Finder(inputs)

    def change(node: Node, args: list[Node]) -> Node:
        if node.op == "scan":
            return with_body(node, args, finder.moves, activations_with_their_terms)
        if not is_step(node, StepKind.RELU, StepKind.ACTIVATION):
            return rebuild(node, args)
        behind = ancestors(args, lambda part: part.op not in VIEWS)
        if all(part.op in VIEWS or not finder.is_affine(part) for part in behind):
            return rebuild(node, args)
        (affine, leaves), activation = finder.affine(args), step_of(node)
        body = Function((*activation.body.params, *affine.maps.params), activation.body.outputs)
        step = Step(
            StepKind.REVEAL_CANCEL, body, activation.sizes, replace(affine, feeds=activation)
        )
        return Node("step", [*args, *leaves], 0, step)

    return rewrite(outputs, change)
