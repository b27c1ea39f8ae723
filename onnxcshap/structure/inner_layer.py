"""The transform to an inner layer: the model is cut there, and its second half is explained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_graphsurgeon as gs

from onnxcshap.errors import InputError
from onnxcshap.frontend.complex_tensor import as_pairs, is_complex
from onnxcshap.frontend.model import Model, Port, quietly
from onnxcshap.frontend.tensor import flat_node
from onnxcshap.frontend.tensor_names import tensor_hint
from onnxcshap.graph.node import ancestors, dependents
from onnxcshap.graph.primitives import substitute
from onnxcshap.structure.example import Example
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.measures import measured
from onnxcshap.structure.network import Entry, Network, analyse, lower_example
from onnxcshap.structure.selections import find_selections
from onnxcshap.structure.stream import stacked, streamed, with_axis_first


def check_layer(model: Model, names: Sequence[str]) -> None:
    made = {tensor.name for node in model.graph.nodes for tensor in node.outputs}
    if not 1 <= len(set(names)) == len(names) <= 2:
        raise InputError("a layer is one tensor's name, or two: its real and its imaginary part")
    for name in names:
        if name not in made:
            raise InputError(
                f"the layer {name!r} is not a tensor that a node of the model makes"
                + tensor_hint(model.graph, name)
            )


def _copy(model: Model) -> tuple[gs.Graph, dict[str, gs.Tensor]]:
    with quietly():
        graph = model.graph.copy()
    return graph, graph.tensors()


def _second_half(model: Model, ports: Sequence[Port]) -> Model:
    graph, tensors = _copy(model)
    for port in ports:
        outputs = tensors[port.name].inputs[0].outputs
        place = [tensor.name for tensor in outputs].index(port.name)
        outputs[place] = gs.Variable(f"{port.name}, before the cut")
    return replace(model, graph=graph, inputs=(*ports, *model.inputs))


def at_layer(model: Model, whole: Network, names: Sequence[str], is_real: bool = False) -> Network:
    """The network from the layer on. An input that bypasses the layer is fixed.

    Unless `is_real`, two names are a complex layer's parts.
    """
    if (wrapping := whole.wrapping) is None:
        return _cut(model, whole, names, is_real)
    if any(region.measure == "gain" for region in wrapping.measures):
        raise InputError("a gain is over the input, so it has no values at a layer; use energy")
    network = _cut(model, wrapping.base, names, is_real)
    assert network.entry
    values, inputs = list(network.entry.values.values()), wrapping.inputs
    if frames := wrapping.frames:
        values = stacked(wrapping.base, inputs, len(frames), values)
        given = {name: Example((), frames=len(frames)) for name in names}
        network = with_axis_first(network, wrapping.first_axis)
        network = streamed(network, {**wrapping.examples, **given}, len(frames))
    else:
        values = substitute(values, {old: inputs[n] for n, old in wrapping.base.inputs.items()})
    entered = dict(zip(names, values, strict=True)) | {name: inputs[name] for name in network.fixed}
    network = replace(network, entry=Entry(whole, entered), wrapping=wrapping)
    if wrapping.measures:
        network = measured(replace(network, legend=whole.legend), wrapping.measures)
    return replace(network, legend=None)


def _cut(model: Model, whole: Network, names: Sequence[str], is_real: bool) -> Network:
    graph, by_name = _copy(model)
    graph.outputs = [by_name[name] for name in names]
    tensors = lower_example(replace(model, graph=graph), whole.examples, whole.inputs, names)
    batch = max(example.batch for example in whole.examples.values())
    examples, ports, nodes = {}, [], []
    for name, tensor in tensors.items():
        pairs = as_pairs(tensor)
        nodes.append(flat_node(pairs))
        if nodes[-1] not in dependents(ancestors(nodes[-1:]), whole.explained.values()):
            raise InputError(f"the layer {name!r} does not depend on an explained input")
        has_batch = pairs.ndim > 1 and pairs.shape[0] == 1
        examples[name] = (
            Example(pairs.shape[1:], max(batch, 1), 0) if has_batch else Example(pairs.shape)
        )
        ports.append(Port(name, pairs.shape, pairs.dtype, is_complex(tensor)))
    hints = [Layout("inputs", tuple(names))] * (len(names) == 2 and not is_real)
    if hints and len({example.shape for example in examples.values()}) > 1:
        raise InputError(f"{names[0]!r} and {names[1]!r} differ in shape, so are not two parts")
    rest, layout = _second_half(model, ports), "real" if is_real else None
    examples |= whole.examples
    output_layout = str(whole.output_layout or "real")  # so that a target means the same in both
    network = analyse(rest, examples, list(whole.inputs), layout, hints, output_layout)
    used = set(ancestors([network.output, *network.carries.values()]))
    if used.isdisjoint(network.inputs[name] for name in names):
        raise InputError(f"the output does not depend on the layer {names[0]!r}")
    fixed = {name: node for name, node in network.fixed.items() if node in used}
    entry = Entry(whole, dict(zip(tensors, find_selections(nodes), strict=True)))
    return replace(network, fixed=fixed, entry=entry)
