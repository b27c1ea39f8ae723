"""The CPU as a device. A whole stretch of kernels runs in one native call, outside the GIL."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node
from onnxcshap.graph.ranking import Ranked
from onnxcshap.graph.routines import MatMul, Routine
from onnxcshap.runtime.cpu.compiler import host_compiler
from onnxcshap.runtime.cpu.forms import best_form
from onnxcshap.runtime.cpu.fused import fused_source
from onnxcshap.runtime.cpu.helpers import ask_helper
from onnxcshap.runtime.cpu.layers import CompiledLayer
from onnxcshap.runtime.cpu.loops import loop_launch
from onnxcshap.runtime.cpu.memory import aligned_zeros
from onnxcshap.runtime.cpu.products import CompiledProduct
from onnxcshap.runtime.cpu.ranking import LONGEST, CompiledRanking
from onnxcshap.runtime.cpu.strips import STRIP_BYTES, own_memory, strip_launch
from onnxcshap.runtime.device import Device, Launch, Stretch, StripSizes, T, U, Workload
from onnxcshap.runtime.planning.kernels import Code
from onnxcshap.runtime.planning.memory import STRIP, STRIP_OUTPUT

_WORK_OF_A_PIECE = 2**20  # enough that claiming it costs little
_WORK_TO_WAKE_FOR = 2**24
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"

# Every thread walks the list of launches. It claims pieces of one until none is left, and then
# waits for the pieces that others still hold. A thread that wakes late just finds less to do.
# Only the release and the acquire on `finished` order one launch's writes before the next one's
# reads. x86 would do without them, but ARM would not.
_WALK_LAUNCHES = """
declare i32 @YIELD()
declare i64 @llvm.umin.i64(i64, i64)
%Launch = type { ptr, ptr, i64, i64, i64 }  ; function, arguments, turn, units, units in a piece
define void @kernel(ptr %launches, i64 %count, ptr %slots, ptr %counters) nounwind {
entry:
  br label %launch
launch:
  %i = phi i64 [0, %entry], [%following, %next]
  %row = getelementptr %Launch, ptr %launches, i64 %i
  %fields = load %Launch, ptr %row
  %function = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  %turn = extractvalue %Launch %fields, 2
  %units = extractvalue %Launch %fields, 3
  %piece = extractvalue %Launch %fields, 4
  %claimed = getelementptr [2 x i64], ptr %counters, i64 %i, i64 0
  %finished = getelementptr [2 x i64], ptr %counters, i64 %i, i64 1
  %alone = icmp eq ptr %counters, null
  br i1 %alone, label %whole, label %claim
whole:
  call void %function(ptr %arguments, ptr %slots, i64 %turn, i64 0, i64 %units)
  br label %next
claim:
  %begin = atomicrmw add ptr %claimed, i64 %piece monotonic
  %some = icmp ult i64 %begin, %units
  br i1 %some, label %work, label %wait
work:
  %full = add i64 %begin, %piece
  %end = call i64 @llvm.umin.i64(i64 %full, i64 %units)
  call void %function(ptr %arguments, ptr %slots, i64 %turn, i64 %begin, i64 %end)
  atomicrmw add ptr %finished, i64 %piece release
  br label %claim
wait:
  %done = load atomic i64, ptr %finished acquire, align 8
  %pending = icmp ult i64 %done, %units
  br i1 %pending, label %rest, label %next
rest:
  call i32 @YIELD()
  br label %wait
next:
  %following = add i64 %i, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %launch, label %return
return:
  ret void
}
""".replace("YIELD", _YIELD)
_Slots = ctypes.c_int64 * (STRIP_OUTPUT + 1)
_Walk = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Cpu(Device):
    name = "cpu"
    xp = np
    tile_bytes = 2**21
    cache_bytes = 2**23
    strip_bytes = STRIP_BYTES
    tile_examples = 16

    def __init__(self, threads: int | None) -> None:
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self.threads = threads or (len(usable) if usable else os.cpu_count() or 1)
        self.compiler = host_compiler()
        self._walk = _Walk(self.compiler.address(_WALK_LAUNCHES))

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return self.compiler.processor.registers(dtype).lanes

    def layer_form(self, x: Node, layer: Layer, workload: Workload) -> Node:
        return best_form(x, layer, workload, self.compiler.processor.registers(workload.dtype))

    def compile(self, code: Code, dtype: np.dtype[Any]) -> int:
        return self.compiler.address(fused_source(code, dtype, self.lanes(dtype)), is_formula=True)

    def draft(self, codes: Sequence[Code], dtype: np.dtype[Any]) -> dict[Code, Any]:
        drafts = self.compiler.drafts([fused_source(c, dtype, self.lanes(dtype)) for c in codes])
        return {code: address for code, address in zip(codes, drafts, strict=True) if address}

    def compile_layer(self, layer: Layer, dtype: np.dtype[Any]) -> CompiledLayer:
        return CompiledLayer(layer, dtype, self.compiler, self)

    def compile_routine(
        self, routine: Routine, dtype: np.dtype[Any]
    ) -> CompiledProduct | CompiledRanking | None:
        if isinstance(routine, MatMul):
            return CompiledProduct(routine, dtype, self.compiler)
        if isinstance(routine, Ranked) and routine.length <= LONGEST:
            return CompiledRanking(routine, dtype, self.compiler)
        return None

    def in_strips(self, links: Sequence[Launch], sizes: StripSizes) -> Launch:
        return strip_launch(links, sizes, self.compiler)

    def _piece(self, launch: Launch) -> int:
        pieces = max(1, min(launch.work // _WORK_OF_A_PIECE, 16 * self.threads))
        return -(-launch.units // pieces)

    def repeated(self, launches: Sequence[Launch], turns: range) -> Launch | None:
        if not launches or any(self._piece(launch) < launch.units for launch in launches):
            return None  # threads can share its turns
        return loop_launch(launches, turns, self.compiler)

    def stretch(self, launches: Sequence[tuple[Launch, int]]) -> Stretch:
        rows = [
            (k.function, k.arguments.ctypes.data, turn, k.units, self._piece(k))
            for k, turn in launches
        ]
        table = (ctypes.c_int64 * (5 * len(rows)))(*itertools.chain.from_iterable(rows))
        divisible = sum(k.work for k, _ in launches if self._piece(k) < k.units)
        worth_sharing = self.threads > 1 and divisible > _WORK_TO_WAKE_FOR

        def run(slots: Sequence[Any], shared: bool) -> None:
            addresses = [0 if a is None else self.address(a) for a in slots]
            counters = (
                (ctypes.c_int64 * (2 * len(launches)))() if shared and worth_sharing else None
            )

            def walk() -> None:
                own = _Slots(*addresses)
                own[STRIP] = own_memory.address
                self._walk(table, len(launches), own, counters)

            for _ in range(self.threads - 1 if counters else 0):
                ask_helper(self.threads - 1, walk)
            walk()

        return run

    def empty(self, size: int, dtype: Any) -> Any:
        return aligned_zeros([size], dtype)

    def address(self, array: Any) -> int:
        if array.flags.writeable and array.size:  # several times as quick as `array.ctypes`
            return ctypes.addressof(ctypes.c_char.from_buffer(array))
        return int(array.ctypes.data)

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        waiting = list(enumerate(items))[::-1]
        results: dict[int, U] = {}

        def work() -> None:
            try:
                while waiting:
                    for i, item in _popped(waiting):
                        results[i] = function(item)
            finally:
                waiting.clear()  # after an error, the other threads stop too

        count = min(self.threads, len(waiting)) - 1
        futures = [ask_helper(self.threads - 1, work) for _ in range(count)]
        try:
            work()
        finally:
            for future in futures:
                if not future.cancel():
                    future.result()
        return [results[i] for i in range(len(results))]


def _popped(items: list[T]) -> list[T]:
    """The last item, unless another thread has just taken it."""
    try:
        return [items.pop()]
    except IndexError:
        return []
