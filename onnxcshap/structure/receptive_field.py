"""The transform to a receptive field: the part of a network that some of its outputs depend on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxcshap.graph.index import Index
from onnxcshap.graph.index_sets import joined
from onnxcshap.graph.node import Node, variable
from onnxcshap.graph.primitives import sized, substitute, take
from onnxcshap.graph.stencil import box, hull
from onnxcshap.structure.cropping import Crop
from onnxcshap.structure.network import Entry, Network


def _spans(network: Network, name: str, read: Mapping[Node, Index]) -> list[range]:
    """A box of the input that has all that is read, and both parts of each complex value in it."""
    shape = network.examples[name].onnx_shape
    layout = next((each for each in network.layouts if name in each.names), None)
    nodes = [network.explained[each] for each in (layout.names if layout else [name])]
    spans = hull([read[node] for node in nodes if node in read] or [Index.counting(1)], shape)
    if layout and layout.kind == "interleaved":
        own = spans[layout.axis]
        spans[layout.axis] = range(own[0] // 2 * 2, own[-1] // 2 * 2 + 2)
    elif layout and layout.kind != "inputs":
        spans[layout.axis] = range(shape[layout.axis])
    return spans


def in_receptive_field(network: Network, outputs: Index) -> Network:
    """The network of these outputs alone. Its explained inputs are boxes of the given one's."""
    count = math.prod(network.output_shape)
    parts = [outputs.shifted(part * count) for part in range(1 + network.is_complex)]
    crop = Crop([(network.output, joined(parts))])
    read = {old: elements for old, (_, elements) in crop.inputs.items()}
    examples, explained, values = dict(network.examples), {}, {}
    stand_ins = {new: take(old, elements) for old, (new, elements) in crop.inputs.items()}
    for name, old in network.explained.items():
        example, spans = examples[name], _spans(network, name, read)
        elements, shape = box(spans, example.onnx_shape), tuple(map(len, spans))
        examples[name] = replace(example, shape=shape[bool(example.batch) :])
        explained[name], values[name] = variable(name, elements.size), take(old, elements)
        if old in read:
            within = read[old].through(elements.inverse(old.size))
            stand_ins[crop.inputs[old][0]] = take(explained[name], within)
    output = sized(substitute(crop.outputs, stand_ins)[0], len(parts) * outputs.size)
    return replace(
        network,
        examples=examples,
        explained=explained,
        output=output,
        output_shape=(outputs.size,),
        entry=Entry(network, values),
    )


def slots_of(field: Network) -> Sequence[Index]:
    """Where the explained inputs of a receptive field lie in those of the whole network."""
    assert field.entry is not None
    values = field.entry.values.values()
    return [node.index if node.op == "take" else Index.counting(node.size) for node in values]
