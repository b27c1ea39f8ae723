"""cuBLAS's matrix products, called directly: CuPy refuses them while a graph is being captured."""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

_DEFAULT_MATH, _TF32_MATH, _NOT_TRANSPOSED = 0, 3, 0
_WORKSPACE_BYTES = 2**25  # what NVIDIA recommends for an H100

_lock = threading.Lock()  # a handle's stream, workspace and mode are set for each call


class Matrices(NamedTuple):
    """A stack of row-major matrices. The distances are in elements."""

    address: int
    by_row: int
    by_matrix: int


def load_library() -> Any:
    """The copy that CuPy uses, found as CuPy finds it."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _checked(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS fails with status {status}")


class Cublas:
    """For the current GPU, whose number is given."""

    def __init__(self, cupy: Any, number: int, tf32: bool) -> None:
        self.cupy, self.number, self._mode = cupy, number, _TF32_MATH if tf32 else _DEFAULT_MATH

    @cached_property
    def _workspace(self) -> Any:
        """With one of its own, cuBLAS allocates nothing in a graph, and repeats its results."""
        return self.cupy.empty(_WORKSPACE_BYTES // 4, np.float32)

    def multiply(
        self,
        dtype: np.dtype[Any],
        sizes: tuple[int, int, int, int],
        matrices: tuple[Matrices, Matrices, Matrices],
        stream: Any,
    ) -> None:
        """Of a stack of (rows, depth) by (depth, columns): the left, the right and the result.

        cuBLAS is column-major, so it is asked for the transposed product.
        """
        (library, handle), (stack, rows, depth, columns) = _opened(self.cupy, self.number), sizes
        product, real = (
            (library.cublasSgemmStridedBatched, c_float)
            if dtype.itemsize == 4
            else (library.cublasDgemmStridedBatched, c_double)
        )
        left, right, result = (
            (c_void_p(each.address), c_int(each.by_row), c_longlong(each.by_matrix))
            for each in matrices
        )
        shape = map(c_int, (_NOT_TRANSPOSED, _NOT_TRANSPOSED, columns, rows, depth))
        one, zero = byref(real(1)), byref(real(0))
        stream = c_void_p((stream or self.cupy.cuda.get_current_stream()).ptr)
        workspace = c_void_p(self._workspace.data.ptr), c_size_t(_WORKSPACE_BYTES)
        with _lock:
            _checked(library.cublasSetStream_v2(handle, stream))  # which forgets the workspace
            _checked(library.cublasSetWorkspace_v2(handle, *workspace))
            _checked(library.cublasSetMathMode(handle, c_int(self._mode)))
            _checked(product(handle, *shape, one, *right, *left, zero, *result, c_int(stack)))


@cache
def _opened(cupy: Any, number: int) -> tuple[Any, c_void_p]:
    """One handle for each GPU. It is never destroyed, since that waits for the device."""
    library, handle = load_library(), c_void_p()
    _checked(library.cublasCreate_v2(byref(handle)))
    return library, handle
