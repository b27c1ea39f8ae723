"""Where work runs, in which number type, and in how many bytes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxcshap.errors import DeviceError, InputError, choice
from onnxcshap.runtime.device import Device


@dataclass(frozen=True)
class Machine:
    device: Device
    dtype: np.dtype[Any]
    memory_limit: int

    @property
    def uses_tf32(self) -> bool:
        return self.device.tf32 and self.dtype == np.float32


def open_device(name: str, threads: int | None, tf32: bool = False) -> Device:
    """The device of this name. "auto" is CUDA if it works, and else the CPU."""
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InputError(f"unknown device {name!r}; use 'auto', 'cpu', 'cuda' or 'cuda:N'")
    if name != "cpu":
        from onnxcshap.runtime.cuda.device import open_cuda

        try:
            return open_cuda(int(name.partition(":")[2] or 0), tf32)
        except DeviceError:
            if name != "auto":
                raise
    from onnxcshap.runtime.cpu.device import Cpu

    return Cpu(threads)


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


def spare_for(
    device: str, dtype: Any, memory_limit: int | None, threads: int | None
) -> Callable[[], Machine] | None:
    """Opens what takes over from a faulty GPU, unless that GPU was asked for by name."""
    return partial(open_machine, "cpu", dtype, memory_limit, threads) if device == "auto" else None
