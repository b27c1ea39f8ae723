"""Launches the fused kernels that are compiled for their shapes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from onnxcshap.plumbing.arrays import Array
from onnxcshap.runtime.cuda.launching import Addresses, CompiledKernel, turn_words
from onnxcshap.runtime.cuda.shaped import MOST_THREADS, Shaped, can_be_shaped, count_words
from onnxcshap.runtime.cuda.source import FUSED_THREADS
from onnxcshap.runtime.device import Launch, Operand, Turn
from onnxcshap.runtime.planning.kernels import Kernel
from onnxcshap.runtime.planning.loop_nest import table_of
from onnxcshap.runtime.planning.memory import Counts


@dataclass(frozen=True, eq=False)
class ShapedKernel(CompiledKernel):
    """Each parameter is a word, plus the address of a slot."""

    words: Array
    slots: Array
    moves: bool

    def parameters(self, launch: Launch, turn: int | Turn, addresses: Addresses) -> tuple[Any, ...]:
        return *(self.words + addresses[self.slots]), *(turn_words(turn) if self.moves else ())


class ShapedKernels:
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._printed = WeakKeyDictionary[Kernel, tuple[Shaped, tuple[Any, ...]]]()

    def launch(
        self, kernel: Kernel, dtype: np.dtype[Any], operands: Iterable[Operand], counts: Counts
    ) -> Launch | None:
        own = counts.along(kernel.axes)
        pairs = own.samples * own.references
        if not can_be_shaped(kernel) or pairs * kernel.size > MOST_THREADS:
            return None
        if kernel not in self._printed:
            shaped = Shaped(kernel, dtype)
            tables = tuple(self.cupy.asarray(table_of((digit,))) for digit in shaped.tables)
            self._printed[kernel] = shaped, tables
        shaped, tables = self._printed[kernel]
        at = {access.place: each for access, each in zip(kernel.accesses, operands, strict=True)}
        words = [
            *[(0, word) for word in count_words(shaped.items, own, counts.own_references)],
            *[(at[p].slot, at[p].offset - shaped.slack(p) * dtype.itemsize) for p in shaped.places],
            *[(0, table.data.ptr) for table in tables],
            *[(0, place.buffer.size) for place in shaped.moving],
        ]
        slots, values = np.array(words, np.int64).T
        function = ShapedKernel(shaped.source, FUSED_THREADS, values, slots, bool(shaped.moving))
        return Launch(function, None, pairs, shaped.items, kernel.work * own.total, tables)
