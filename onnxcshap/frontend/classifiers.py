"""Classifiers as skl2onnx writes them: a label, and then a map from labels to probabilities."""

from __future__ import annotations

import copy

import onnx

MACHINE_LEARNING = "ai.onnx.ml"

_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_LABELS = onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.STRING


def maps_of(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [n for n in proto.graph.node if (n.domain, n.op_type) == (MACHINE_LEARNING, "ZipMap")]


def with_scores_first(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model with each map as the tensor of its values. A leading label, which only jumps,
    goes last, or away if it is a string. Other models are returned as they are."""
    maps, outputs = [node.output[0] for node in maps_of(proto)], proto.graph.output
    types = [_FLOATS[0] if o.name in maps else o.type.tensor_type.elem_type for o in outputs]
    has_label = (
        len(types) > 1
        and types[0] in _LABELS
        and types[1] in _FLOATS
        and (bool(maps) or "label" in outputs[0].name.lower())
    )
    if not maps and not has_label:
        return proto
    changed = copy.deepcopy(proto)
    for node in maps_of(changed):
        node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
    for output in (*changed.graph.output, *changed.graph.value_info):
        if output.name in maps:
            output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, _FLOATS[0], None))
    if has_label:
        del changed.graph.output[0]
        changed.graph.output.extend(outputs[: types[0] != onnx.TensorProto.STRING])
    return changed


def class_names(proto: onnx.ModelProto) -> tuple[str, ...]:
    """The keys of the first map, if they are strings."""
    attributes = [each for node in maps_of(proto)[:1] for each in node.attribute]
    return tuple(name.decode(errors="replace") for each in attributes for name in each.strings)
