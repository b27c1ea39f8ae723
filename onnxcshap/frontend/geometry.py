"""The strides, dilations and padding that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.registry import OnnxNode
from onnxcshap.graph.stencil import Stencil, Window
from onnxcshap.plumbing.arrays import Array


def _settings(node: OnnxNode, rank: int, kernel: Sequence[int]) -> tuple[Array, ...]:
    """The strides, dilations, extent of the kernel, and explicit padding before and after."""
    if len(kernel) != rank:
        raise ValueError(f"its kernel has {len(kernel)} axes, and its input {rank} spatial ones")
    strides = np.array(node.get("strides") or [1] * rank)
    dilations = np.array(node.get("dilations") or [1] * rank)
    if min(*strides, *dilations, *kernel) < 1:
        raise ValueError("its kernel, strides and dilations must be positive")
    before, after = np.reshape(node.get("pads") or [0] * 2 * rank, (2, rank))
    return strides, dilations, (np.array(kernel) - 1) * dilations + 1, before, after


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
        shape = np.array(spatial)
        strides, dilations, span, before, after = _settings(node, len(shape), kernel)
        mode = node.get("auto_pad") or "NOTSET"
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

    @classmethod
    def undone_by(cls, node: OnnxNode, spatial: Sequence[int], kernel: Sequence[int]) -> Geometry:
        """The windows that a transposed convolution or an unpooling spreads its input over."""
        outputs, rank = np.array(spatial), len(spatial)
        strides, dilations, span, before, after = _settings(node, rank, kernel)
        whole = (outputs - 1) * strides + span + np.array(node.get("output_padding") or 0)
        shape, mode = whole - before - after, node.get("auto_pad") or "NOTSET"
        if asked := node.get("output_shape"):
            shape = np.array(asked[-rank:])
        elif mode.startswith("SAME"):
            shape = np.minimum(outputs * strides, whole)
        if asked or mode.startswith("SAME"):
            before = (np.maximum(whole - shape, 0) + (mode != "SAME_UPPER")) // 2
            after = whole - shape - before
        if (shape < 1).any():
            raise ValueError("its padding leaves no output")
        return cls(shape, outputs, np.array(kernel), strides, dilations, before, after)

    def table(self) -> Stencil:
        """Which position each tap of each window reads."""
        check_size(self.kernel)
        fields = (self.shape, self.outputs, self.kernel, self.strides, self.dilations, self.before)
        windows = (
            Window(size, outputs, tuple(range(-before, taps * gap - before, gap)), stride)
            for size, outputs, taps, stride, gap, before in np.column_stack(fields).tolist()
        )
        return Stencil(tuple(windows))
