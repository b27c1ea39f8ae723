"""Two ways to run a model for its tensors: our lowering, and ONNX Runtime."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import math
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from onnxcshap.frontend.complex_tensor import as_pairs, from_pairs
from onnxcshap.frontend.model import Model, ModelSource
from onnxcshap.frontend.tensor import Tensor, flat_node
from onnxcshap.frontend.walker import lower
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.node import Node, ancestors, variable
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.network import Example
from onnxcshap.structure.selections import find_selections
from onnxcshap.validation.findings import CannotRun

Tensors = dict[str, Array]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_NUMBERS_TOGETHER = 2**18  # in one tensor of a block of samples
_LOAD = f"import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1], providers=[{CPU!r}])"


class RuntimeRefusal(Exception):
    """ONNX Runtime cannot load or run the model."""


def feed(examples: Mapping[str, Example], batch: Sequence[Tensors]) -> Tensors:
    """The ONNX inputs for these samples. One sample fills a batch of fixed size with copies."""
    count = max(len(batch), *[example.batch for example in examples.values()])
    inputs = {}
    for name, example in examples.items():
        each = [batch[i % len(batch)][name].reshape(example.onnx_shape) for i in range(count)]
        inputs[name] = each[0] if example.axis is None else np.concatenate(each, example.axis)
    return inputs


class Lowered:
    """Our forward pass, in NumPy."""

    def __init__(self, model: Model, examples: Mapping[str, Example], names: Sequence[str]) -> None:
        self.inputs = {name: variable(name, math.prod(e.shape)) for name, e in examples.items()}
        given: dict[str, Tensor] = {}
        batch = max(example.batch for example in examples.values())
        for port in model.inputs:
            example = examples[port.name]
            tensor = example.tensor(self.inputs[port.name], port)
            if batch > 1 and example.axis is not None:
                tensor = tensor.view(partial(np.repeat, repeats=batch, axis=example.axis))
            given[port.name] = from_pairs(tensor) if port.is_complex else tensor
        tensors = model.graph.tensors()
        graph = gs.Graph(model.graph.nodes, model.graph.inputs, [tensors[name] for name in names])
        made = lower(dataclasses.replace(model, graph=graph), given, names)
        kept = {
            name: as_pairs(tensor)
            for name, tensor in zip(names, made, strict=True)
            if hasattr(tensor, "shape") and tensor.size
        }
        self.shapes = {name: tensor.shape for name, tensor in kept.items()}
        self.outputs = find_selections([flat_node(tensor) for tensor in kept.values()])

    def __call__(self, sample: Tensors, dtype: type = np.float32) -> Tensors:
        return self._together([sample], dtype)[0]

    def each(self, samples: Sequence[Tensors], dtype: type = np.float32) -> list[Tensors]:
        """Small samples go together, which spreads the cost of walking the graph."""
        widest = max([1, *[node.size for node in ancestors(self.outputs)]])
        count = max(1, _NUMBERS_TOGETHER // widest)
        blocks = (samples[start : start + count] for start in range(0, len(samples), count))
        return [tensors for block in blocks for tensors in self._together(block, dtype)]

    def _together(self, samples: Sequence[Tensors], dtype: type) -> list[Tensors]:
        given: dict[Node, Array] = {
            node: np.stack([sample[name].ravel() for sample in samples]).astype(dtype)
            for name, node in self.inputs.items()
        }
        values = evaluate(self.outputs, given, dtype)
        rows = {
            name: np.broadcast_to(value, (len(samples), math.prod(shape))).reshape(-1, *shape)
            for (name, shape), value in zip(self.shapes.items(), values, strict=True)
        }
        return [{name: each[i, ...] for name, each in rows.items()} for i in range(len(samples))]


def onnx_runtime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError:
        raise CannotRun(
            "ONNX Runtime is not installed",
            "pip install 'onnxcshap[cpu]', or 'onnxcshap[gpu]' for CUDA",
        ) from None


def _with_outputs(source: ModelSource, names: Sequence[str]) -> bytes:
    proto = copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else onnx.load(source)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
    own = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in own)
    if proto.ByteSize() >= 2**31:
        raise CannotRun("ONNX Runtime cannot show the inner tensors of a model above 2 GB")
    return bytes(proto.SerializeToString())


def _check_survives_loading(path: str) -> None:
    """Its optimiser crashes on some files, such as a float16 STFT, and would take us with it."""
    trial = subprocess.run([sys.executable, "-P", "-c", _LOAD, path], capture_output=True)
    if trial.returncode < 0:
        raise RuntimeRefusal(f"it crashes on loading it ({signal.strsignal(-trial.returncode)})")


class Session:
    """The model in ONNX Runtime. The file's own outputs are run as in production, optimised."""

    def __init__(
        self,
        source: ModelSource,
        model: Model,
        names: Sequence[str],
        inner: bool,
        threads: int | None,
        provider: str = CPU,
        is_optimised: bool = True,
    ) -> None:
        runtime = onnx_runtime()
        self.names, self.ports = list(names), model.inputs
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads or 0
        # Spinning threads would take the cores from the checks that follow.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        content: str | bytes
        if inner or not is_optimised:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if inner:
            content = _with_outputs(source, names)
        elif isinstance(source, onnx.ModelProto):
            content = source.SerializeToString()
        else:
            content = os.fspath(source)
            if is_optimised:
                _check_survives_loading(content)
        # TF32 is its default on CUDA, and is as coarse as float16.
        providers = [(CUDA, {"use_tf32": "0"}), CPU] if provider == CUDA else [CPU]
        try:
            self.session = runtime.InferenceSession(content, options, providers, enable_fallback=0)
        except Exception as error:  # its errors have no base class of their own
            raise RuntimeRefusal(" ".join(str(error).split())) from None

    def __call__(self, inputs: Tensors) -> Tensors:
        with np.errstate(over="ignore"):
            typed = {p.name: np.array(inputs[p.name], p.dtype, order="C") for p in self.ports}
        try:
            values = self.session.run(self.names, typed)
        except Exception as error:
            raise RuntimeRefusal(" ".join(str(error).split())) from None
        return {
            name: value
            for name, value in zip(self.names, values, strict=True)
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size
        }
