"""Working memory that is lent out and taken back, so that steady work allocates nothing."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from onnxcshap.runtime.device import Device


class Scratch:
    """Serves one purpose, so that a small need never holds a large block."""

    def __init__(self, device: Device, dtype: np.dtype[Any]) -> None:
        self.device, self.dtype = device, dtype
        self._free: list[Any] = []
        self._lock = threading.Lock()

    def lend(self, size: int) -> _Loan:
        with self._lock:
            self._free.sort(key=len)
            fitting = next((i for i, block in enumerate(self._free) if len(block) >= size), -1)
            block = self._free.pop(fitting) if self._free else None
        if block is None or len(block) < size:
            del block  # first, so that both are never held
            block = self.device.empty(max(size, 1), self.dtype)
        return _Loan(self, block, size)

    def take_back(self, block: Any) -> None:
        with self._lock:
            self._free.append(block)

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(block.nbytes for block in self._free)

    def release(self) -> None:
        with self._lock:
            self._free.clear()


class _Loan:
    """After an error the block is not lent again, since a thread may still be writing to it."""

    def __init__(self, scratch: Scratch, block: Any, size: int) -> None:
        self._scratch, self._block, self._size = scratch, block, size

    def __enter__(self) -> Any:
        return self._block[: self._size]

    def __exit__(self, error: object, *details: object) -> None:
        if error is None:
            self._scratch.take_back(self._block)
