"""Builds the two graphs that an explanation runs: the forward pass and the multiplier graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxcshap.graph.formula import where
from onnxcshap.graph.node import ZERO, Axes, Node, ancestors, variable
from onnxcshap.graph.primitives import inline_steps, sized, take
from onnxcshap.graph.sinking import sink_takes
from onnxcshap.graph.transpose import transpose
from onnxcshap.methods.linearise import Lookup, linearise
from onnxcshap.methods.registry import Settings


class Side:
    """Stands for the forward pass's values at the samples, or at the references."""

    def __init__(self, name: str, axes: Axes) -> None:
        self.name, self.axes = name, axes
        self.saved: dict[Node, Node] = {}

    def __call__(self, node: Node) -> Node:
        if not node.axes:
            return node
        if node.op == "take":
            return take(self(node.args[0]), node.attr)
        if node.op == "result" and getattr(node.args[0].attr, "rule", None) == "relu":
            step = node.args[0]  # cheaper to redo than to store
            return step.attr.body(*map(self, step.args))[0]  # type: ignore[no-any-return]
        if node not in self.saved:
            self.saved[node] = variable(f"{self.name}: {node.origin}", node.size, self.axes)
        return self.saved[node]


@dataclass(frozen=True)
class MultiplierGraph:
    """The forward pass saves `saved`; the backward pass reads them as `at_x` and `at_r`."""

    saved: Mapping[
        Node, Node
    ]  # each forward node, the output first, and the primitives that compute it
    at_x: Mapping[Node, Node]
    at_r: Mapping[Node, Node]
    seed: Node  # a target's weights over the output
    contributions: Sequence[Node]


def multipliers(
    output: Node, inputs: Sequence[Node], x: Lookup, r: Lookup, settings: Settings
) -> tuple[Node, list[Node]]:
    """A target's weights over the output, and each input's multipliers for that target."""
    differences = {node: variable("difference", node.size) for node in inputs}
    change = linearise([output], differences, x, r, settings).get(output, ZERO)
    seed = variable("target", output.size, Axes.SAMPLE | Axes.TARGET)
    return seed, transpose(sink_takes(inline_steps([change])), [seed], list(differences.values()))


def times_difference(multiplier: Node, x: Node, r: Node) -> Node:
    return where(x.equals(r), 0, multiplier * (x - r))


def times_input(multiplier: Node, x: Node, r: Node) -> Node:
    return where(x.equals(0), 0, multiplier * x)


def alone(multiplier: Node, x: Node, r: Node) -> Node:
    return multiplier


def multiplier_graph(
    output: Node,
    inputs: Sequence[Node],
    settings: Settings,
    contribution: Callable[[Node, Node, Node], Node] = times_difference,
) -> MultiplierGraph:
    x, r = Side("x", Axes.SAMPLE), Side("r", Axes.REFERENCE)
    seed, found = multipliers(output, inputs, x, r, settings)
    contributions = [
        sized(contribution(multiplier, x(node), r(node)), node.size)
        for node, multiplier in zip(inputs, found, strict=True)
    ]
    used = set(ancestors(contributions))
    at_x, at_r = ({n: v for n, v in side.saved.items() if v in used} for side in (x, r))
    kept = list(dict.fromkeys([output, *at_x, *at_r]))
    saved = dict(zip(kept, sink_takes(inline_steps(kept)), strict=True))
    return MultiplierGraph(saved, at_x, at_r, seed, contributions)
