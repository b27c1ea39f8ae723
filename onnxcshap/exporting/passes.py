"""Joins the forward passes and the multiplier graph into one graph, in the form that is printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxcshap.exporting.blending import blend
from onnxcshap.exporting.outputs import Output, explained_outputs, other_outputs
from onnxcshap.exporting.printer import FLOAT, layer_form
from onnxcshap.exporting.tabulation import tabulate
from onnxcshap.frontend.model import Model
from onnxcshap.graph.node import Axes, Node, variable
from onnxcshap.graph.primitives import sized, substitute
from onnxcshap.multipliers.passes import merged, multiplier_graph
from onnxcshap.multipliers.registry import Settings
from onnxcshap.runtime.forms.basic import reform_layers
from onnxcshap.structure.network import Network


@dataclass(frozen=True)
class Passes:
    """All that the file computes, from the network's inputs, the references and the seeds."""

    references: Sequence[Node]  # one for each explained input
    seeds: Sequence[Node]  # weights over the output: for a complex target, one for each part
    explained: Node
    outputs: Mapping[str, Output]
    contributions: Sequence[Node]  # of one reference: for each seed, each explained input's


def join_passes(model: Model, name: str, network: Network, settings: Settings) -> Passes:
    """`name` is the explained tensor, and `model` has the outputs to return."""
    inputs = list(network.explained.values())
    output = merged(network, FLOAT)
    graph = multiplier_graph(output, inputs, settings)
    references = [variable("reference", node.size, Axes.REFERENCE) for node in inputs]
    at_r = substitute(
        [graph.saved[node] for node in graph.at_r], dict(zip(inputs, references, strict=True))
    )
    saved = {stand_in: graph.saved[node] for node, stand_in in graph.at_x.items()}
    saved |= dict(zip(graph.at_r.values(), at_r, strict=True))
    seeds = [variable("target", output.size) for _ in range(2 if network.output_layout else 1)]
    contributions = [
        node
        for seed in seeds
        for node in substitute(graph.contributions, saved | {graph.seed: seed})
    ]
    explained = sized(graph.saved[output], output.size)
    outputs = explained_outputs(network, explained, name)
    names = [port.name for port in model.outputs]
    outputs |= other_outputs(model, network, [name for name in names if name not in outputs])
    outputs = {name: outputs[name] for name in (*names, *outputs) if name in outputs}

    nodes = [explained, *[each.node for each in outputs.values()], *contributions]
    explained, *nodes = blend(tabulate(reform_layers(nodes, layer_form)), {*inputs, *references})
    outputs = {n: replace(outputs[n], node=node) for n, node in zip(outputs, nodes, strict=False)}
    return Passes(references, seeds, explained, outputs, nodes[len(outputs) :])
