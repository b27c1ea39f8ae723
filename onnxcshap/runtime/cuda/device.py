"""A CUDA GPU as a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.routines import Fourier, Routine
from onnxcshap.runtime.cuda.choices import Choices
from onnxcshap.runtime.cuda.compiling import Kernels
from onnxcshap.runtime.cuda.cublas import Cublas
from onnxcshap.runtime.cuda.forms import best_form
from onnxcshap.runtime.cuda.fused import ShapedKernels
from onnxcshap.runtime.cuda.installation import check_cufft, working_cupy
from onnxcshap.runtime.cuda.launching import CompiledKernel, Launcher
from onnxcshap.runtime.cuda.layers import CompiledLayer
from onnxcshap.runtime.cuda.loops import MOST_UNROLLED, ReplayedLoop
from onnxcshap.runtime.cuda.products import TimedLayer
from onnxcshap.runtime.cuda.source import FUSED_THREADS, cuda_source
from onnxcshap.runtime.cuda.tiles import Card
from onnxcshap.runtime.device import Device, Item, Launch, Operand, Stretch, Turn, Workload
from onnxcshap.runtime.planning.kernels import Code, Kernel
from onnxcshap.runtime.planning.memory import Counts

_FIRST_WITH_TF32 = 80  # compute capability


class Cuda(Device):
    tile_bytes = 2**33
    tile_examples = 1024

    def __init__(self, cupy: Any, number: int, tf32: bool = False) -> None:
        """`tf32` lets float32 layers use the tensor cores, if the GPU has them."""
        self.xp, self.number, self.name = cupy, number, f"cuda:{number}"
        self._gpu = cupy.cuda.Device(number)
        self.tf32 = tf32 and int(self._gpu.compute_capability) >= _FIRST_WITH_TF32
        self.card = Card(self._gpu.attributes["MultiProcessorCount"], self.tf32)
        self.kernels, self._shaped = Kernels(cupy, number), ShapedKernels(cupy)
        self.choices = Choices(self.kernels, self._description())
        self._cublas = Cublas(cupy, number, self.tf32)

    def _description(self) -> str:
        cuda, runtime = self.xp.cuda, self.xp.cuda.runtime
        name = runtime.getDeviceProperties(self.number)["name"].decode()
        with cuda.Device(self.number):
            cublas = cuda.cublas.getVersion(self._gpu.cublas_handle)
        return (
            f"{name}, {self.card}, driver {runtime.driverGetVersion()}, "
            f"NVRTC {cuda.nvrtc.getVersion()}, cuBLAS {cublas}"
        )

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return 1

    def layer_form(self, x: Node, layer: Layer, workload: Workload) -> Node:
        return best_form(x, layer, workload, self, self.card, self.choices)

    def compile(self, code: Code, dtype: np.dtype[Any]) -> CompiledKernel:
        """NVRTC sees it only if it is launched."""
        return CompiledKernel(cuda_source(code, dtype), FUSED_THREADS)

    def shaped(
        self, kernel: Kernel, dtype: np.dtype[Any], operands: Iterable[Operand], counts: Counts
    ) -> Launch | None:
        return self._shaped.launch(kernel, dtype, operands, counts)

    def compile_layer(
        self, layer: Layer, dtype: np.dtype[Any]
    ) -> Callable[[Operand, Operand, int], Launch]:
        return TimedLayer(
            layer, CompiledLayer(layer, dtype, self.card, self.xp), self._cublas, self.choices
        )

    def compile_routine(self, routine: Routine, dtype: np.dtype[Any]) -> None:
        """CuPy runs them all."""
        if isinstance(routine, Fourier):
            check_cufft(self.xp)

    def replayed(
        self, body: Callable[[int | Turn], Iterable[Item]], turns: range
    ) -> Stretch | None:
        is_long = len(list(body(turns.start))) * len(turns) > MOST_UNROLLED
        return ReplayedLoop(self.kernels, body, turns) if is_long else None

    def stretch(self, launches: Sequence[tuple[Launch, int]]) -> Stretch:
        return Launcher(self.kernels, launches)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def free_bytes(self) -> int:
        """Free device memory and the unused blocks of CuPy's pool, within the pool's limit."""
        with self.xp.cuda.Device(self.number):
            pool = self.xp.get_default_memory_pool()
            free, limit = self._gpu.mem_info[0] + pool.free_bytes(), pool.get_limit()
            return int(max(0, min(free, limit - pool.used_bytes())) if limit else free)

    def memory_limit(self) -> int:
        """A quarter to a half of what is free: as a power of two, it seldom changes the tiles."""
        return 1 << (self.free_bytes() // 4).bit_length()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.xp.cuda.Device(self.number), self._on_default_stream(), self._strict_cublas():
            yield

    @contextmanager
    def _on_default_stream(self) -> Iterator[None]:
        """Threads pass working memory on before its kernels end, so all must use one stream."""
        callers, default = self.xp.cuda.get_current_stream(), self.xp.cuda.Stream.null
        if callers.ptr == default.ptr:
            yield
            return
        default.wait_event(callers.record())
        try:
            with default:
                yield
        finally:
            callers.wait_event(default.record())

    @contextmanager
    def _strict_cublas(self) -> Iterator[None]:
        """Other libraries share this thread's handle. CUPY_TF32 does not reach stacked matrices."""
        cublas, handle = self.xp.cuda.cublas, self._gpu.cublas_handle
        mode = cublas.getMathMode(handle)
        cublas.setMathMode(handle, cublas.CUBLAS_DEFAULT_MATH)
        try:
            yield
        finally:
            cublas.setMathMode(handle, mode)


def open_cuda(number: int, tf32: bool = False) -> Cuda:
    return Cuda(working_cupy(number), number, tf32)
