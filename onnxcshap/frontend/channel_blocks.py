"""The layout in blocks of channels that ONNX Runtime's highest optimisation level writes.

The block size is that of the machine that saved the file, and the file does not state it.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from onnxcshap.plumbing.arrays import Array

NCHWC = "com.microsoft.nchwc"
_BLOCK_SIZES = (8, 16)


def plain_filters(stored: Array, block: int) -> Array:
    """Filters as (out, in, ...). Inputs are in blocks only where they fill one."""
    outputs, inputs, *_ = stored.shape
    input_block = block if inputs >= block else 1
    blocks = stored.reshape(outputs // block, inputs // input_block, -1, input_block, block)
    return blocks.transpose(0, 4, 1, 3, 2).reshape(stored.shape)


def _fits(stored: Array, block: int) -> bool:
    outputs, inputs, *_ = stored.shape
    return bool(outputs % block == 0 and (inputs < block or inputs % block == 0))


def _zeros_are_padding(stored: Array, block: int) -> bool:
    """Whether the zeros are just the channels that would fill up the last blocks."""
    filters = plain_filters(stored, block)
    used = filters[: np.count_nonzero(filters[:, 0, 0, 0]), : np.count_nonzero(filters[0, :, 0, 0])]
    padding = np.subtract(filters.shape, used.shape).max()
    return bool(padding < block and used.all() and np.count_nonzero(filters) == used.size)


def mark_block_size(graph: gs.Graph) -> None:
    """Gives each blocked node the attribute `block`, if the filters leave only one size."""
    nodes = [node for node in graph.nodes if node.domain == NCHWC]
    weights = [tensor for node in nodes if node.op == "Conv" for tensor in node.inputs[1:2]]
    filters = [t.values for t in weights if isinstance(t, gs.Constant) and len(t.shape) == 4]
    sizes = {block for block in _BLOCK_SIZES if all(_fits(f, block) for f in filters)}
    for stored in filters:
        sizes = {block for block in sizes if _zeros_are_padding(stored, block)} or sizes
    if len(sizes) == 1:
        for node in nodes:
            node.attrs["block"] = min(sizes)
