"""Reading an ONNX file, and cutting it at the tensor to explain."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from onnxcshap.errors import InputError, ModelError
from onnxcshap.frontend.channel_blocks import mark_block_size
from onnxcshap.frontend.classifiers import class_names, maps_of, with_scores_first
from onnxcshap.frontend.limits import MAX_NESTING, MAX_NODES, check_size
from onnxcshap.frontend.switches import deciding_names, is_rate, is_scalar
from onnxcshap.frontend.tensor_names import tensor_hint
from onnxcshap.quantities import read_hertz

_OLDEST_OPSET = 7
_SETTLED_OPSET = 21  # later ones add operators and types, and change no meaning

_Made = TypeVar("_Made")

ModelSource = str | os.PathLike[str] | onnx.ModelProto


@dataclass(frozen=True)
class Port:
    """An input or output as the file declares it. A dynamic dimension is its name."""

    name: str
    dims: tuple[int | str, ...] | None
    dtype: np.dtype[Any]
    is_complex: bool = False  # an input of a complex type is taken as reals with a last axis of 2
    is_switch: bool = False  # whether it is one whole or fixed number that sets a branch or size
    frames: Literal["yes", "no", "maybe"] = "no"  # whether a stream has it for each frame


class Latest:
    """What was last made for a few keys. Threads that ask for the same key get the same object."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], _Made], most: int) -> _Made:
        with self._lock:
            made: _Made = self._kept.pop(key) if key in self._kept else make()
            self._kept = dict([*self._kept.items(), (key, made)][-most:])
            return made


@dataclass(frozen=True)
class Model:
    graph: gs.Graph
    opsets: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    is_cut: bool = False  # whether the output is one that the user chose
    declared_outputs: tuple[Port, ...] = ()  # the file's own
    state: Mapping[str, str] | None = None  # of a stream: the output that feeds each such input
    sample_rate: float | None = None  # if the file states one
    source: ModelSource = field(default="", repr=False, compare=False)
    has_maps: bool = False  # whether the file gives some outputs as maps, which here are tensors
    class_names: tuple[str, ...] = ()  # of the first output, if the file states them
    analyses: Latest = field(default_factory=Latest, init=False, repr=False, compare=False)
    batching: Latest = field(default_factory=Latest, init=False, repr=False, compare=False)

    @property
    def name(self) -> str:
        """Of its file, with the folder's where that of the file tells nothing."""
        if isinstance(self.source, onnx.ModelProto):
            return ""
        folder, file = os.path.split(self.source)
        return f"{os.path.basename(folder)}/{file}" if file == "model.onnx" else file


def read_model(source: ModelSource) -> onnx.ModelProto:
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


def _input_port(tensor: gs.Tensor, deciding: set[str]) -> Port:
    port = _port(tensor)
    if port.name in deciding and port.dtype.kind in "biu" and is_scalar(port.dims):
        return replace(port, is_switch=True)
    if port.dtype.kind != "c":
        return port
    dims = None if port.dims is None else (*port.dims, 2)
    return Port(port.name, dims, np.finfo(port.dtype).dtype, is_complex=True)


def with_switches(model: Model, fixed: Collection[str]) -> Model:
    """A floating-point number may choose a branch too, once it is held still."""
    held = [p for p in model.inputs if p.name in fixed and is_scalar(p.dims) and not p.is_switch]
    new = deciding_names(model.graph) & {port.name for port in held} if held else ()
    ports = [replace(port, is_switch=True) if port.name in new else port for port in model.inputs]
    return replace(model, inputs=tuple(ports)) if new else model


class _Survey:
    """Checks a file against the limits before its functions are inlined, which multiplies it."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self.counts: dict[tuple[tuple[str, str, str], int], int] = {}

    def _check_tensor(self, tensor: onnx.TensorProto) -> None:
        check_size(tensor.dims)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ModelError(f"the external weights {tensor.name!r} are not loaded; give the path")

    def node_count(self, graph: onnx.GraphProto | onnx.FunctionProto, depth: int = 0) -> int:
        if depth > MAX_NESTING:
            raise ModelError(f"subgraphs and functions are nested past the limit of {MAX_NESTING}")
        for tensor in getattr(graph, "initializer", ()):
            self._check_tensor(tensor)
        for sparse in getattr(graph, "sparse_initializer", ()):
            raise ModelError(f"the weights {sparse.values.name!r} are sparse; save them dense")
        count = len(graph.node)
        for node in graph.node if count <= MAX_NODES else ():
            if (key := (node.domain, node.op_type, node.overload)) in self.functions:
                if (key, depth) not in self.counts:
                    self.counts[key, depth] = self.node_count(self.functions[key], depth + 1)
                count += self.counts[key, depth]
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    self._check_tensor(attribute.t)
                if attribute.HasField("g"):
                    count += self.node_count(attribute.g, depth + 1)
        if count > MAX_NODES:
            raise ModelError(f"the model is past the limit of {MAX_NODES:,} nodes")
        return count


def inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's converter of opsets fails on untyped functions, so it gets only those that need it."""
    if not proto.functions:
        return proto
    version = next((each.version for each in proto.opset_import if not each.domain), 0)

    def settled(model: onnx.ModelProto) -> list[onnx.OperatorSetIdProto]:
        opsets = (each for function in model.functions for each in function.opset_import)
        return [
            each for each in opsets if not each.domain and _SETTLED_OPSET <= each.version < version
        ]

    if settled(proto):
        proto = copy.deepcopy(proto)  # it may be the caller's
        for each in settled(proto):
            each.version = version
    return onnx.inliner.inline_local_functions(proto, convert_version=True)


def _detach(graph: gs.Graph) -> None:
    """Reads all weights now. Any reference into the file's message would keep a second copy."""
    graph.import_domains = None
    for node in graph.nodes:
        for value in (*node.inputs, *node.attrs.values()):
            if isinstance(value, gs.Constant):
                value.values = value.values
            elif isinstance(value, gs.Graph):
                _detach(value)


def quietly() -> AbstractContextManager[None]:
    """Keeps onnx-graphsurgeon's remarks off standard output."""
    silence: AbstractContextManager[None] = gs.logger.G_LOGGER.suppress()
    return silence


def load_model(source: ModelSource | Model, output: str | None = None) -> Model:
    """The graph in running order. Its outputs are `output` alone, or else the file's."""
    if isinstance(source, Model):
        return source
    proto = read_model(source)
    name = "the model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(
            f"{name} is truncated, or is not an ONNX file: it has no graph or no opset"
        )
    _Survey(proto).node_count(proto.graph)
    has_maps, classes = bool(maps_of(proto)), class_names(proto) if output is None else ()
    proto = with_scores_first(proto)
    try:
        proto = inlined(proto)
        with quietly():
            graph = gs.import_onnx(proto)
            _detach(graph)
    except Exception as error:  # these libraries have no error type of their own in common
        raise ModelError(f"{name} is not a valid ONNX model: {error}") from None
    mark_block_size(graph)
    declared = tuple(map(_port, graph.outputs))
    if output is not None:
        tensors = graph.tensors()
        if output not in tensors:
            outputs = ", ".join(repr(tensor.name) for tensor in graph.outputs)
            hint = tensor_hint(graph, output) or f"; its outputs are {outputs}"
            raise InputError(f"the model has no tensor {output!r}{hint}")
        graph.outputs = [tensors[output]]
    opsets = {
        entry.domain.replace("ai.onnx", "", entry.domain == "ai.onnx"): entry.version
        for entry in proto.opset_import
    }
    if opsets.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        raise ModelError(f"{name} has opset {opsets['']}; convert it to {_OLDEST_OPSET} or later")
    deciding = deciding_names(graph)
    inputs = tuple(_input_port(t, deciding) for t in graph.inputs if isinstance(t, gs.Variable))
    ports = tuple(_port(tensor) for tensor in graph.outputs)
    rate = next(
        (read_hertz(each.value) for each in proto.metadata_props if is_rate(each.key)), None
    )
    source = source if isinstance(source, onnx.ModelProto) else os.path.abspath(name)
    model = Model(graph, opsets, inputs, ports, output is not None, declared, None, rate, source)
    return replace(model, has_maps=has_maps, class_names=classes)
