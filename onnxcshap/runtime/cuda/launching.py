"""Runs a stretch of launches, as one CUDA graph once it has been seen to repeat."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcshap.runtime.cuda.compiling import Kernels
from onnxcshap.runtime.device import Launch, Turn
from onnxcshap.runtime.planning.memory import SLOTS

_FEWEST_CAPTURED = 3  # launches; a graph of fewer saves nothing
_ADDRESSES_KEPT = 16

Addresses = NDArray[np.int64]  # of each slot


def turn_words(turn: int | Turn) -> tuple[np.int64, np.int64]:
    """The turn, or else the address of the counter that holds it."""
    number, counter = (0, turn.address) if isinstance(turn, Turn) else (turn, 0)
    return np.int64(number), np.int64(counter)


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    """With the parameters of `kernel_head`."""

    source: str
    threads: int  # of a block

    def parameters(self, launch: Launch, turn: int | Turn, addresses: Addresses) -> tuple[Any, ...]:
        count = np.int64(launch.units * launch.unit_size)
        return launch.arguments, *turn_words(turn), count, *addresses[1:]


class Launcher:
    """A graph holds the slots' addresses, so each set of them has its own.

    A launch's function is a kernel, or else a call of cuBLAS that takes the addresses and a stream.
    """

    def __init__(self, kernels: Kernels, launches: Sequence[tuple[Launch, int | Turn]]) -> None:
        self.kernels, self.launches = kernels, launches
        functions = [launch.function for launch, _ in launches]
        self.sources = {each.source for each in functions if isinstance(each, CompiledKernel)}
        self._graphs: dict[tuple[int, ...], Any] = {}  # None after one use; the latest comes last
        self._lock = threading.Lock()  # CUDA does not let two threads use one graph

    def __call__(self, slots: Sequence[Any], shared: bool) -> None:
        addresses = (0, *[array.data.ptr for array in slots[1:]], *[0] * (SLOTS - len(slots)))
        with self._lock:
            if not self._graphs:
                self.kernels.compile(self.sources)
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
        slots = np.array(addresses, np.int64)
        for launch, turn in self.launches:
            if not isinstance(function := launch.function, CompiledKernel):
                function(slots, stream)
                continue
            blocks = -(-launch.units * launch.unit_size // function.threads)
            parameters = function.parameters(launch, turn, slots)
            self.kernels[function.source]((blocks,), (function.threads,), parameters, stream=stream)

    def _captured(self, addresses: Sequence[int]) -> Any:
        """The first use loaded all code. No other thread's work can reach this stream."""
        stream = self.kernels.cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            self._launch_each(addresses, stream)
        finally:
            graph = stream.end_capture()
        return graph
