"""The model in ONNX Runtime."""

from __future__ import annotations

import copy
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxcshap.frontend.classifiers import with_scores_first
from onnxcshap.frontend.model import Model, ModelSource, inlined
from onnxcshap.plumbing.arrays import Array

Tensors = dict[str, Array]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_LOAD = f"import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1], providers=[{CPU!r}])"


class CannotRun(Exception):
    """Something that a check needs is not there."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class RuntimeRefusal(Exception):
    """ONNX Runtime cannot load or run the model."""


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
    proto = inlined(with_scores_first(proto))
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
    if trial.returncode >= 0xC0000000:  # how Windows reports a crash
        raise RuntimeRefusal(f"it crashes on loading it (status 0x{trial.returncode:X})")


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
        if inner or model.has_maps:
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
