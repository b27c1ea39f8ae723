"""A long loop, whose body is captured once and replayed for each turn."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from onnxcshap.runtime.cuda.compiling import Kernels
from onnxcshap.runtime.cuda.launching import Addresses, CompiledKernel, Launcher
from onnxcshap.runtime.cuda.source import NAME
from onnxcshap.runtime.device import Item, Launch, Stretch, Turn

MOST_UNROLLED = 512  # launches of all turns. So few join the graph of the work around them.
_ADVANCE = (
    f'extern "C" __global__ void {NAME}(long long* counter, long long step) {{ *counter += step; }}'
)


class _Advance(CompiledKernel):
    def parameters(self, launch: Launch, turn: int | Turn, addresses: Addresses) -> tuple[Any, ...]:
        return launch.arguments, np.int64(int(turn))


class ReplayedLoop:
    """A graph's parameters are fixed, so its kernels read the turn from a counter on the device."""

    def __init__(self, kernels: Kernels, body: Callable[[Turn], Iterable[Item]], turns: range):
        self.kernels, self.turns = kernels, turns
        self._counter = kernels.cupy.zeros(1, np.int64)
        self._turn = Turn(self._counter.data.ptr)
        advance = Launch(_Advance(_ADVANCE, 1), self._counter, 1, 1, 0), turns.step
        self.stretches: list[Stretch] = []
        items: list[Any] = [advance, *body(self._turn)]
        for is_call, run in itertools.groupby(items, callable):
            members = list(run)
            self.stretches += members if is_call else [Launcher(kernels, members)]
        self._lock = threading.Lock()  # there is one counter

    def __call__(self, slots: Sequence[Any], shared: bool) -> None:
        launchers = [each for each in self.stretches if isinstance(each, Launcher)]
        self.kernels.compile(source for each in launchers for source in each.sources)
        with self._lock:
            self._counter.fill(self.turns.start - self.turns.step)
            for number in self.turns:
                self._turn.number = number
                for stretch in self.stretches:
                    stretch(slots, shared)
