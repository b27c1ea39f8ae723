"""From a network to the two graphs that an explanation runs: the forward and the backward pass.

The passes, in order:

    structure.network.analyse   lower, find_selections, input_layouts, find_steps
    stabilised                  find_masks, find_solves, find_quotients; where x is compared with r
    merged                      merge_layers; a method may then rewrite the steps
    multipliers                 linearise, in_primitives, transpose
    segments.in_segments        only if one pair's values outgrow the memory limit
    runtime.program.Program     reform_layers, in_rounds, in_bands, plan, just_in_time, in_strips
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxcshap.errors import InputError
from onnxcshap.graph.formula import where
from onnxcshap.graph.node import ZERO, Axes, Node, ancestors, variable
from onnxcshap.graph.primitives import StepKind, inline_steps, is_step, sized, step_of, take
from onnxcshap.graph.sinking import sink_takes
from onnxcshap.graph.transpose import transpose
from onnxcshap.multipliers.linearise import ValueAt, linearise
from onnxcshap.multipliers.registry import Settings
from onnxcshap.structure.masks import find_masks
from onnxcshap.structure.merging import merge_layers
from onnxcshap.structure.network import Network
from onnxcshap.structure.quotients import find_quotients
from onnxcshap.structure.solves import find_solves


def stabilised(network: Network) -> Network:
    inputs = network.explained.values()
    (output,) = find_quotients(find_solves(find_masks([network.output], inputs)), inputs)
    return replace(network, output=output)


def merged(network: Network, dtype: Any) -> Node:
    """The output, with the real layers of each complex one merged."""
    return merge_layers([network.output], dtype)[0]


def in_primitives(outputs: Sequence[Node]) -> list[Node]:
    return sink_takes(inline_steps(outputs))


def output_alone(output: Node) -> dict[Node, Node]:
    """What a forward pass saves if no rule will read it."""
    return {output: in_primitives([output])[0]}


class Saved:
    """Stands for the forward pass's values at the samples, or at the references."""

    def __init__(self, name: str, axes: Axes) -> None:
        self.name, self.axes = name, axes
        self.saved: dict[Node, Node] = {}

    def __call__(self, node: Node) -> Node:
        if not node.axes:
            return node
        if node.op == "take":
            return take(self(node.args[0]), node.index)
        if node.op == "result" and is_step(node.args[0], StepKind.RELU):
            step = node.args[0]  # cheaper to redo than to store
            return step_of(step).body(*map(self, step.args))[0]
        if node not in self.saved:
            self.saved[node] = variable(f"{self.name}: {node.origin}", node.size, self.axes)
        return self.saved[node]


@dataclass(frozen=True)
class MultiplierGraph:
    """The forward pass saves `saved`; the backward pass reads them as `at_x` and `at_r`."""

    saved: Mapping[Node, Node]  # each value, the output first, and the primitives that compute it
    at_x: Mapping[Node, Node]
    at_r: Mapping[Node, Node]
    seed: Node  # a target's weights over the output
    contributions: Sequence[Node]
    aliases: Mapping[Node, Node] = field(default_factory=dict)  # more names for those stand-ins


def _refuse_rounding(tangents: Mapping[Node, Node]) -> None:
    """A gradient that is zero whatever the input would pass for "nothing matters"."""
    for value, tangent in tangents.items():
        step = value.args[0] if value.op == "result" else value
        if tangent is ZERO and step.op == "step":
            raise InputError(
                f"the gradient is zero everywhere, since {step.origin} rounds or compares its "
                "input; use a method that compares with a reference, such as deepcshap"
            )


def multipliers(
    output: Node,
    inputs: Sequence[Node],
    x: ValueAt,
    r: ValueAt,
    settings: Settings,
    may_be_flat: bool = False,
) -> tuple[Node, list[Node]]:
    """A target's weights over the output, and each input's multipliers for that target."""
    differences = {node: variable("difference", node.size) for node in inputs}
    tangents = linearise([output], differences, x, r, settings)
    change = tangents.get(output, ZERO)
    if change is ZERO and settings.method == "gradient" and not may_be_flat:
        _refuse_rounding(tangents)
    seed = variable("target", output.size, Axes.SAMPLE | Axes.TARGET)
    return seed, transpose(in_primitives([change]), [seed], list(differences.values()))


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
    may_be_flat: bool = False,
) -> MultiplierGraph:
    x, r = Saved("x", Axes.SAMPLE), Saved("r", Axes.REFERENCE)
    seed, found = multipliers(output, inputs, x, r, settings, may_be_flat)
    contributions = [
        sized(contribution(multiplier, x(node), r(node)), node.size)
        for node, multiplier in zip(inputs, found, strict=True)
    ]
    used = set(ancestors(contributions))
    at_x, at_r = ({n: v for n, v in side.saved.items() if v in used} for side in (x, r))
    kept = list(dict.fromkeys([output, *at_x, *at_r]))
    saved = dict(zip(kept, in_primitives(kept), strict=True))
    return MultiplierGraph(saved, at_x, at_r, seed, contributions)
