"""NaN as a missing value, in the models that give it a meaning."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.tensor import Constant
from onnxcshap.frontend.walker import lower, needed_nodes, tensors_read
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.structure.example import Example

_MOVING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split")
_PICKING = ("Gather", "ArrayFeatureExtractor")
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE


def _is_imputer(node: gs.Node) -> bool:
    return node.op == "Imputer" and math.isnan(node.attrs.get("replaced_value_float", 0))


def _has_trees(model: Model) -> bool:
    """They have a branch for NaN. ONNX Runtime runs them, so it needs no rule."""
    nodes = needed_nodes(model.graph, model.graph.outputs[:1])
    return any(node.op.startswith("TreeEnsemble") for node in nodes)


def takes_missing(model: Model) -> bool:
    return any(map(_is_imputer, model.graph.nodes)) or _has_trees(model)


def _first_uses(model: Model) -> Iterator[tuple[str, list[float]]]:
    """The tensors that hold the inputs' own numbers where these are first computed with, and what
    an imputer puts in there. Any other use puts in NaN."""
    moved = {port.name for port in model.inputs if port.dtype.kind == "f"}
    varying = {port.name for port in model.inputs}
    for node in needed_nodes(model.graph, model.graph.outputs):
        read = [tensor.name for tensor in tensors_read(node)]
        if node.op in ("Shape", "Size") or varying.isdisjoint(read):
            continue
        moves = node.op in (*_MOVING, *_PICKING) or node.attrs.get("to") in _FLOATS
        if (node.op == "Concat" and moved.issuperset(read)) or (
            moves and read[0] in moved and varying.isdisjoint(read[1:])
        ):
            moved.update(tensor.name for tensor in node.outputs)
        else:
            fill = node.attrs["imputed_value_floats"] if _is_imputer(node) else [math.nan]
            yield from ((name, fill) for name in read if name in moved)
        varying.update(tensor.name for tensor in node.outputs)
    yield from ((port.name, [math.nan]) for port in model.outputs if port.name in moved)


def _fills(model: Model, examples: Mapping[str, Example]) -> dict[str, Array]:
    """For each element of each input, the number that the model treats just as NaN; or NaN."""
    shapes = [examples[port.name].onnx_shape for port in model.inputs]
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    numbered = {
        port.name: np.arange(start, end).reshape(shape)
        for port, shape, start, end in zip(model.inputs, shapes, ends, ends[1:], strict=False)
    }
    given = {name: Constant(ids.astype(np.float32)) for name, ids in numbered.items()}
    low, high = np.full(ends[-1], np.inf), np.full(ends[-1], -np.inf)
    for name, fill in _first_uses(model):
        ids = (given[name] if name in given else lower(model, given, [name])[0]).value.astype(int)
        with np.errstate(invalid="ignore"):
            np.minimum.at(low, ids, np.broadcast_to(fill, ids.shape))
            np.maximum.at(high, ids, np.broadcast_to(fill, ids.shape))
    fills = np.where(low == high, low, np.where(low > high, 0, np.nan))  # 0 for what nothing reads
    return {name: fills[ids].reshape(examples[name].shape) for name, ids in numbered.items()}


def imputed(
    model: Model, arrays: Mapping[str, Array], examples: Mapping[str, Example], role: str
) -> dict[str, Array]:
    """With the imputers' numbers for NaN. That leaves every coalition's output as it is."""
    found, fills = dict(arrays), None
    for name, array in arrays.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            fills, array = fills or _fills(model, examples), on_host(array)
            found[name] = np.where(np.isnan(array), fills[name], array).astype(array.dtype)
            if (left := np.argwhere(np.isnan(found[name]))).size and not _has_trees(model):
                raise InputError(
                    f"{name!r} in the {role} has NaN at index {tuple(left[0].tolist())}, "
                    "which the model computes with before any imputer; fill it in"
                )
    return found
