"""Reading an ONNX file, and cutting it at the tensor to explain."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from onnxcshap.errors import InputError, ModelError
from onnxcshap.frontend.limits import MAX_NODES

ModelSource = str | os.PathLike[str] | onnx.ModelProto


@dataclass(frozen=True)
class Port:
    """An input or output as the file declares it. A dynamic dimension is its name."""

    name: str
    dims: tuple[int | str, ...] | None
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Model:
    graph: gs.Graph
    opsets: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def _read(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"the model must be a path or an onnx.ModelProto, not {type(source).__name__}"
        )
    try:
        return onnx.load(source, format="protobuf")
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror}") from None
    except DecodeError:
        raise ModelError(f"{source} is truncated, or is not an ONNX file") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"cannot load the external weights of {source}: {error}") from None


def _port(tensor: gs.Tensor) -> Port:
    dims = None
    if tensor.shape is not None:
        dims = tuple(d if isinstance(d, int) and d > 0 else str(d or "?") for d in tensor.shape)
    dtype = tensor.dtype or np.float32
    if isinstance(dtype, int):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    return Port(tensor.name, dims, np.dtype(dtype))


def load_model(source: ModelSource, output: str | None = None) -> Model:
    """The graph in running order. Its outputs are `output` alone, or else the file's."""
    proto = _read(source)
    name = "the model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(
            f"{name} is truncated, or is not an ONNX file: it has no graph or no opset"
        )
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    if len(proto.graph.node) > MAX_NODES:
        raise ModelError(f"{name} has {len(proto.graph.node):,} nodes; the limit is {MAX_NODES:,}")
    graph = gs.import_onnx(proto)
    if output is not None:
        tensors = graph.tensors()
        if output not in tensors:
            outputs = ", ".join(repr(tensor.name) for tensor in graph.outputs)
            raise InputError(f"the model has no tensor {output!r}; its outputs are {outputs}")
        graph.outputs = [tensors[output]]
    opsets = {
        entry.domain.replace("ai.onnx", "", entry.domain == "ai.onnx"): entry.version
        for entry in proto.opset_import
    }
    inputs = tuple(_port(tensor) for tensor in graph.inputs if isinstance(tensor, gs.Variable))
    return Model(graph, opsets, inputs, tuple(_port(tensor) for tensor in graph.outputs))
