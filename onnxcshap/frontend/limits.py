"""What is refused as too large, before the memory is taken."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnxcshap.errors import ModelError

MAX_NODES = 200_000
MAX_NESTING = 24  # of subgraphs and functions
MAX_TURNS = 2**20  # of a loop
MAX_UNROLLED = 20_000  # nodes that are lowered again for the turns of unrolled loops
MAX_ELEMENTS = 2**28


def check_size(shape: Iterable[int]) -> tuple[int, ...]:
    """The shape, if one tensor may be so large."""
    dims = tuple(int(dim) for dim in shape)
    if math.prod(dims) > MAX_ELEMENTS:
        raise ModelError(f"a tensor of shape {dims} is past the limit of {MAX_ELEMENTS:,} elements")
    return dims
