"""Where work runs, in which number type, and in how many bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxcshap.bound_model import choice
from onnxcshap.errors import InputError
from onnxcshap.runtime.device import Device, open_device


@dataclass(frozen=True)
class Machine:
    device: Device
    dtype: np.dtype[Any]
    memory_limit: int

    @property
    def uses_tf32(self) -> bool:
        return self.device.tf32 and self.dtype == np.float32


def open_machine(
    device: str, dtype: Any, memory_limit: int | None, threads: int | None, tf32: bool = False
) -> Machine:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    name = choice("dtype", name, ["float32", "float64"])
    if memory_limit is not None and not (
        isinstance(memory_limit, Real) and 1 <= float(memory_limit) < math.inf
    ):
        raise InputError(f"the memory limit must be a number of bytes, not {memory_limit!r}")
    if threads is not None and not (isinstance(threads, Integral) and threads > 0):
        raise InputError(f"the number of threads must be a positive integer, not {threads!r}")
    if not isinstance(tf32, bool | np.bool_):
        raise InputError(f"tf32 must be True or False, not {tf32!r}")
    opened = open_device(device, threads, bool(tf32))
    return Machine(opened, np.dtype(name), int(memory_limit or opened.memory_limit()))
