"""Runs a stretch of launches, as one CUDA graph once it has been seen to repeat."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.runtime.device import Launch
from onnxcshap.runtime.planning.memory import SLOTS

_FEWEST_CAPTURED = 3  # launches; a graph of fewer saves nothing
_ADDRESSES_KEPT = 16


class CompiledKernel(NamedTuple):
    kernel: Any  # a RawKernel
    threads: int  # of a block


class Launcher:
    """A graph holds the slots' addresses, so each set of them has its own."""

    def __init__(self, cupy: Any, launches: Sequence[tuple[Launch, int]]) -> None:
        self.cupy, self.launches = cupy, launches
        self._graphs: dict[tuple[int, ...], Any] = {}  # None after one use; the latest comes last
        self._lock = threading.Lock()  # CUDA does not let two threads use one graph

    def __call__(self, slots: Sequence[Any], shared: bool) -> None:
        addresses = (*[array.data.ptr for array in slots[1:]], *[0] * (SLOTS - len(slots)))
        with self._lock:
            repeats, graph = addresses in self._graphs, self._graphs.pop(addresses, None)
            if repeats and graph is None and len(self.launches) >= _FEWEST_CAPTURED:
                # Another thread spoils a capture by waiting for the device. Nothing has run then.
                with suppress(RuntimeError):
                    graph = self._captured(addresses)
            if graph is None:
                self._launch_each(addresses)
            else:
                graph.launch()
            self._graphs[addresses] = graph
            if len(self._graphs) > _ADDRESSES_KEPT:
                del self._graphs[next(iter(self._graphs))]

    def _launch_each(self, addresses: Sequence[int], stream: Any = None) -> None:
        slots = [np.int64(address) for address in addresses]
        for launch, turn in self.launches:
            (kernel, threads), count = launch.function, launch.units * launch.unit_size
            arguments = (launch.arguments, np.int64(turn), np.int64(count), *slots)
            kernel((-(-count // threads),), (threads,), arguments, stream=stream)

    def _captured(self, addresses: Sequence[int]) -> Any:
        """The first use compiled the kernels. No other thread's work can reach this stream."""
        stream = self.cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            self._launch_each(addresses, stream)
        finally:
            graph = stream.end_capture()
        return graph
