"""Rewrites a graph so that all that is not linear is a step, with the name of its rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from onnxcshap.graph.node import Node, ancestors, consumers, originating_in
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    is_step,
    rebuild,
    results,
    scan_of,
    step_of,
)
from onnxcshap.graph.routines import Embedding, routine_of
from onnxcshap.graph.transpose import is_affine, is_linear_in
from onnxcshap.structure.forms import moving_args
from onnxcshap.structure.regions import Regions, Roots
from onnxcshap.structure.selections import Selection


class _Rewriter:
    def __init__(self, regions: Regions, outputs: Sequence[Node]) -> None:
        self.regions, self.varying = regions, regions.varying
        self.new: dict[Node, Node] = {}
        self.values: dict[Node, list[Node]] = {}  # of each rewritten step or scan
        self.exits: dict[Roots, list[Node]] = defaultdict(list)
        self.needed = set(outputs)
        for node in reversed(regions.nodes):
            if node in self.needed and self._leaves_activation(node):
                self.exits[regions.roots[node]].insert(0, node)
                self.needed.update(self._activation_inputs([node], regions.roots[node]))
            elif node in self.needed:
                self.needed.update(node.args)

    def _leaves_activation(self, node: Node) -> bool:
        """Linear operations after an activation stay outside it, where layers can absorb them."""
        if node not in self.regions.bent:
            return False
        moving = moving_args(node, self.varying)
        joins = len(moving) > 1 and len({self.regions.roots[arg] for arg in moving}) == 1
        return joins or not is_linear_in(node, self.varying)

    def _formula(self, exits: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
        return ancestors(exits, lambda node: node in roots or node not in self.varying)

    def _activation_inputs(self, exits: Sequence[Node], roots: Roots) -> list[Node]:
        held = [n for n in self._formula(exits, roots) if n not in self.varying and n.size]
        return [*roots, *held]

    def _latest_roots(self, exits: Sequence[Node], roots: Roots) -> Roots:
        """An activation begins at its first non-linear node, after any scale and shift."""
        users = consumers(node for node in self._formula(exits, roots) if node not in roots)
        latest = []
        for root in roots:
            while (
                len(users[root]) == 1
                and self.regions.roots[users[root][0]] == self.regions.roots[root]
                and users[root][0] not in self.regions.bent
            ):
                root = users[root][0]
            latest.append(root)
        return tuple(latest)

    def rewritten(self, node: Node) -> Node:
        """The new node, for one that is a linear formula of nodes already rewritten."""
        for part in ancestors([node], self.new.__contains__):
            if part not in self.new:
                with originating_in(part.origin):
                    self.new[part] = rebuild(part, [self.new[arg] for arg in part.args])
        return self.new[node]

    def _activation(self, roots: Roots) -> None:
        exits = self.exits[roots]
        inputs = self._activation_inputs(exits, self._latest_roots(exits, roots))
        body = Function.between(inputs, exits)
        last = body.outputs[0]
        is_relu = len(exits) == 1 and last.op == "max" and last.args[0] is body.params[0]
        rule = StepKind.RELU if is_relu and last.args[1].is_literal(0) else StepKind.ACTIVATION
        first = next(node for node in self._formula(exits, roots) if node in self.regions.bent)
        args = [self.rewritten(node) for node in inputs]
        with originating_in(first.origin):
            step = Step(rule, body, tuple(node.size for node in exits), len(roots))
            self.new.update(zip(exits, step(*args), strict=True))

    def _selection(self, node: Node, args: list[Node]) -> list[Node]:
        in_order = self.regions.pairs.get(frozenset(node.args)) in (None, node.args)
        if in_order or not is_step(node, StepKind.SELECTION):
            return results(rebuild(node, args))
        selection = step_of(node).detail_as(Selection)
        key = Function(selection.key.params[::-1], selection.key.outputs)
        return replace(selection, key=key)(*args[::-1])[::-1]

    def _scan(self, node: Node, args: list[Node]) -> list[Node]:
        """The scan, with steps in its body."""
        scan = scan_of(node)
        params, carries = scan.body.params, scan.body.params[: scan.carries]
        moving = [p for p, arg in zip(params, node.args, strict=True) if arg in self.varying]
        outputs = find_steps(Regions(scan.body.outputs, {*carries, *moving}, {}), scan.body.outputs)
        return scan.with_histories(outputs)(*args)

    def _game(self, node: Node, args: list[Node]) -> Node:
        """An operation that is not linear in the different values that it takes."""
        if node.is_elementwise:
            inputs = self._activation_inputs([node], tuple(moving_args(node, self.varying)))
            body, args = Function.between(inputs, [node]), [self.new[arg] for arg in inputs]
            rule = StepKind.PRODUCT if node.op == "mul" else StepKind.TWO_PLAYER
        else:
            body = Function.traced(
                lambda *params: [routine_of(node)(*params)], [a.size for a in args]
            )
            rule = StepKind.LOOKUP if isinstance(node.attr, Embedding) else StepKind.PRODUCT
        return Step(rule, body, (node.size,))(*args)[0]

    def visit(self, node: Node) -> None:
        if self._leaves_activation(node):
            self._activation(self.regions.roots[node])
            return
        if node.op == "result" and node.args[0] in self.values:
            self.new[node] = self.values[node.args[0]][node.position]
            return
        args = [self.new[arg] for arg in node.args]
        is_game = (node.is_elementwise or node.op == "call") and not is_affine(node, self.varying)
        if node in self.varying and node.op in ("step", "scan"):
            self.values[node] = (self._scan if node.op == "scan" else self._selection)(node, args)
        elif node in self.varying and is_game:
            self.new[node] = self._game(node, args)
        else:
            self.new[node] = rebuild(node, args)


def find_steps(regions: Regions, outputs: Sequence[Node]) -> list[Node]:
    rewriter = _Rewriter(regions, outputs)
    for node in regions.nodes:
        if node in rewriter.needed and node not in rewriter.new:
            with originating_in(node.origin):
                rewriter.visit(node)
    return [rewriter.new[output] for output in outputs]
