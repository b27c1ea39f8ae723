"""Finds CuPy and a working GPU, or says in one line what is missing and what to do."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from onnxcshap.errors import DeviceError

_WHEELS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def _reported(problem: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each missing piece of CUDA raises an error of its own kind
        cause = error.__cause__ or error  # CuPy wraps some in a page of general advice
        raise DeviceError(f"{problem} ({_first_line(cause)}); {cure}") from None


def _refuse_several_wheels() -> None:
    from importlib.metadata import distributions  # slow to import, and CuPy imports it anyway

    installed = [name for name in _WHEELS if any(distributions(name=name))]
    if len(installed) > 1:
        raise DeviceError(
            f"CUDA needs one CuPy, and {' and '.join(installed)} overwrite each other; "
            f"run 'pip uninstall {' '.join(installed)}', then install the one for your CUDA"
        )


def _imported() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # CuPy warns of what the errors here report
            import cupy
            from cupy import RawKernel  # noqa: F401  (any folder named cupy can be imported)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise DeviceError("CUDA needs CuPy; run: pip install 'onnxcshap[gpu]'") from None
        _refuse_several_wheels()
        with _reported("CUDA needs CuPy, which fails to load", "install the one for your CUDA"):
            raise
    _refuse_several_wheels()
    return cupy


def _major(runtime: Any) -> int:
    """The CUDA that this CuPy is for."""
    return int(runtime.runtimeGetVersion()) // 1000


def _check_driver(runtime: Any) -> None:
    with _reported("CUDA's driver or runtime fails", "check nvidia-smi"):
        driver = runtime.driverGetVersion()
        major = driver and _major(runtime)
    if not driver:
        raise DeviceError(
            "CUDA finds no NVIDIA driver; install one, or start the container with its GPUs"
        )
    if driver // 1000 < major:
        raise DeviceError(
            f"the NVIDIA driver is too old: it runs CUDA up to {driver // 1000}."
            f"{driver % 1000 // 10}, and this CuPy is for CUDA {major}; "
            f"update the driver, or install cupy-cuda{driver // 1000}x instead"
        )


def _check_number(runtime: Any, number: int) -> None:
    with _reported("CUDA finds no GPU", "check nvidia-smi and CUDA_VISIBLE_DEVICES"):
        count = runtime.getDeviceCount()
    if number >= count:
        found = ", ".join(f"cuda:{i}" for i in range(count)) or "no GPU"
        raise DeviceError(f"there is no cuda:{number}; CUDA finds {found}")


def _needing(cupy: Any, part: str) -> AbstractContextManager[None]:
    major = _major(cupy.cuda.runtime)
    cure = f"install the CUDA {major} toolkit, or run: pip install 'cupy-cuda{major}x[ctk]'"
    return _reported(f"CUDA's {part} is missing or fails", cure)


def working_cupy(number: int) -> Any:
    """CuPy, once it has compiled a kernel and multiplied matrices on this GPU."""
    cupy = _imported()
    runtime = cupy.cuda.runtime
    _check_driver(runtime)
    _check_number(runtime, number)
    busy = _reported(f"cuda:{number} cannot be used", "check with nvidia-smi that it is free")
    with busy, cupy.cuda.Device(number):
        square = cupy.asarray(np.ones((1, 2, 2), np.float32))
    with cupy.cuda.Device(number):
        with _needing(cupy, "compiler NVRTC"):
            square = cupy.add(square, square)
        with _needing(cupy, "library cuBLAS"):
            cupy.asnumpy(cupy.matmul(square, square))
    return cupy


def check_cufft(cupy: Any) -> None:
    with _needing(cupy, "library cuFFT, which the model's FFT needs,"):
        cupy.cuda.cufft.getVersion()
