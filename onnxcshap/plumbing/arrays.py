"""Arrays on the host or on a GPU. Users' arrays come in through DLPack, and go back as CuPy's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcshap.errors import InputError

Array = NDArray[Any]
Arrays = Array | dict[str, Array]  # a dict is by input name

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's kinds of device


def _unmasked(value: Any) -> Array:
    """`np.asarray` alone would drop a mask, and give the numbers that lie under it."""
    array = np.ma.array(value)
    if np.ma.is_masked(array):
        raise InputError("masked values cannot be used; fill them, or leave their samples out")
    return np.asarray(array)


def as_array(value: Any, xp: Any = np) -> Array:
    """An array on a GPU stays there if `xp` is CuPy. Everything else becomes NumPy's."""
    array: Array
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        array = value if type(value) is np.ndarray else _unmasked(value)
    elif value.__dlpack_device__()[0] not in (_CUDA, _CUDA_MANAGED):
        array = np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    elif xp is np:
        array = np.from_dlpack(value, device="cpu")
    else:
        array = xp.asarray(xp.from_dlpack(value))  # which fetches it from another GPU
    return array


def is_resident(array: Any) -> bool:
    """Whether an array that `as_array` gave, or one made from it, is on a GPU."""
    return not isinstance(array, np.ndarray)


def on_host(array: Any) -> Array:
    found: Array = array.get() if is_resident(array) else array
    return found
