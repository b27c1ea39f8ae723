"""Arrays that start on a cache line."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcshap.plumbing.arrays import Array

_LINE = 64


def aligned_zeros(shape: Sequence[int], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _LINE, np.uint8)
    return np.reshape(raw[-raw.ctypes.data % _LINE :][:size].view(dtype), shape)
