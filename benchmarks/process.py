"""This process's memory, on Linux. Imports no PyTorch, so that it can watch a process without."""

import ctypes
import gc
import platform
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
STATUS = Path("/proc/self/status")


def keep_freed_memory() -> None:
    """The peers free their activations after each call, and by default fault them in again.

    In a virtual machine that can take longer than their arithmetic, and would flatter us.
    """
    if GLIBC:
        GLIBC.mallopt(M_TRIM_THRESHOLD, -1)
        GLIBC.mallopt(M_MMAP_MAX, 0)


def release_freed_memory() -> None:
    gc.collect()
    if GLIBC:
        GLIBC.malloc_trim(0)


def status_bytes(field: str) -> int:
    return 1024 * int(STATUS.read_text().split(f"{field}:")[1].split()[0])


def restart_peak() -> int:
    """Returns the resident bytes. Freed memory goes first, since its reuse would hide growth."""
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


@contextmanager
def memory_cap(more_bytes: int) -> Iterator[None]:
    """Makes allocations past the cap raise, before the machine runs out."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if STATUS.exists() and before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + more_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def afresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
