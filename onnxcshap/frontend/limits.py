"""What is refused as too large, before the memory is taken."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from onnxcshap.errors import ModelError

MAX_NODES = 200_000
MAX_NESTING = 24  # of subgraphs and functions
MAX_TURNS = 2**20  # of a loop
MAX_UNROLLED = 20_000  # nodes that are lowered again for the turns of unrolled loops
MAX_ELEMENTS = 2**28


class TooLongToUnroll(ModelError):
    """A loop is past `MAX_UNROLLED`."""


class OutOfMemory(ModelError):
    """Compiling needs more memory than the process may take."""


def _process_limit() -> str:
    with suppress(ImportError):  # as on Windows
        import resource

        caps = [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        if caps := [cap for cap in caps if cap != resource.RLIM_INFINITY]:
            return f"the process's limit of {min(caps) / 2**30:.3g} GiB (ulimit)"
    return "what the machine has free"


@contextmanager
def within_memory(what: str) -> Iterator[None]:
    """For compiling, whose constants and irregular indexes no option bounds."""
    try:
        yield
    except MemoryError:
        raise OutOfMemory(
            f"out of memory: compiling {what} needs more than {_process_limit()}; "
            "allow the process more, or explain a smaller input"
        ) from None


def check_size(shape: Iterable[int]) -> tuple[int, ...]:
    """The shape, if one tensor may be so large."""
    dims = tuple(int(dim) for dim in shape)
    if math.prod(dims) > MAX_ELEMENTS:
        raise ModelError(f"a tensor of shape {dims} is past the limit of {MAX_ELEMENTS:,} elements")
    return dims
