"""A CUDA GPU as a device. CuPy compiles the kernels, and keeps them in its own cache on disk."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnxcshap.errors import DeviceError
from onnxcshap.graph.index import Array
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.runtime.cuda.source import OPTIONS, cuda_source
from onnxcshap.runtime.device import Device, Launch, Stretch, Workload
from onnxcshap.runtime.kernels import Code
from onnxcshap.runtime.layer_forms import as_elementwise, as_patches, as_scatter, is_depthwise
from onnxcshap.runtime.memory import SLOTS

_BLOCK = 128


class Cuda(Device):
    tile_bytes = 2**31

    def __init__(self, cupy: Any, number: int) -> None:
        self.xp, self.number, self.name = cupy, number, f"cuda:{number}"

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return 1

    def layer_form(self, x: Node, layer: Layer, workload: Workload) -> Node:
        """cuBLAS multiplies; a kernel gathers before it or after it, whichever moves less."""
        if is_depthwise(layer):
            return as_elementwise(x, layer)
        _, taps, fan_in, fan_out = layer.weights.shape
        scatters = taps > 1 and layer.stencil.inputs * fan_out < layer.stencil.outputs * fan_in
        return as_scatter(x, layer) if scatters else as_patches(x, layer)

    def compile(self, code: Code, dtype: np.dtype[Any]) -> Any:
        return self.xp.RawKernel(cuda_source(code, dtype), "fused", options=OPTIONS)

    def stretch(self, launches: Sequence[tuple[Launch, int]]) -> Stretch:
        def run(slots: Sequence[Any], shared: bool) -> None:
            addresses = [np.int64(self.address(array)) for array in slots[1:]]
            addresses += [np.int64(0)] * (SLOTS - len(slots))
            for launch, turn in launches:
                count = launch.units * launch.unit_size
                arguments = (launch.arguments, np.int64(turn), np.int64(count), *addresses)
                launch.function((-(-count // _BLOCK),), (_BLOCK,), arguments)

        return run

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def to_host(self, array: Any) -> Array:
        return np.asarray(self.xp.asnumpy(array))

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.xp.cuda.Device(self.number):
            yield


def open_cuda(number: int) -> Cuda:
    """The GPU, once it has compiled a kernel and multiplied matrices."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # CuPy warns of what the error below reports
            import cupy
    except ImportError as error:
        cause = error.__cause__ or error  # CuPy wraps it in a page of general advice
        raise DeviceError(f"CUDA needs CuPy, from the extra 'gpu': {cause}") from None
    try:
        with cupy.cuda.Device(number):
            square = cupy.ones((2, 2), np.float32)
            cupy.asnumpy(square @ square + square)
    except Exception as error:  # each missing piece of CUDA raises an error of its own kind
        raise DeviceError(f"cuda:{number} cannot be used: {error}") from None
    return Cuda(cupy, number)
