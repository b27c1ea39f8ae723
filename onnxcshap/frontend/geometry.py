"""The strides, dilations and padding that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.frontend.registry import OnnxNode
from onnxcshap.frontend.windows import window_table
from onnxcshap.graph.index import Array


@dataclass(frozen=True)
class Geometry:
    """Each field has an entry for each spatial axis."""

    shape: Array
    outputs: Array
    kernel: Array
    strides: Array
    dilations: Array
    before: Array
    after: Array

    @classmethod
    def of(cls, node: OnnxNode, spatial: Sequence[int], kernel: Sequence[int]) -> Geometry:
        shape, rank = np.array(spatial), len(spatial)
        if len(kernel) != rank:
            raise ValueError(
                f"its kernel has {len(kernel)} axes, and its input {rank} spatial ones"
            )
        strides = np.array(node.get("strides") or [1] * rank)
        dilations = np.array(node.get("dilations") or [1] * rank)
        span = (np.array(kernel) - 1) * dilations + 1
        mode = node.get("auto_pad") or "NOTSET"
        before, after = np.reshape(node.get("pads") or [0] * 2 * rank, (2, rank))
        if mode.startswith("SAME"):
            padding = np.maximum((-(-shape // strides) - 1) * strides + span - shape, 0)
            before = (padding + (mode == "SAME_LOWER")) // 2
            after = padding - before
        room = shape + before + after - span
        outputs = room // strides + 1
        if node.get("ceil_mode", 0):
            outputs = -(-room // strides) + 1
            outputs -= (outputs - 1) * strides >= shape + before  # no window starts in padding
        if (outputs < 1).any():
            raise ValueError(f"an input of size {tuple(spatial)} is smaller than its kernel")
        return cls(shape, outputs, np.array(kernel), strides, dilations, before, after)

    def table(self) -> Array:
        fields = (self.shape, self.outputs, self.kernel, self.strides, self.dilations, self.before)
        return window_table(*[field.tolist() for field in fields])
