"""Chooses what multiplies a layer's matrices: tiles, a thread for each result, or cuBLAS.

The first two give the same bits. cuBLAS orders its sums as the shape suggests. So it is kept from
the forward pass, where equal patches must tie, and each sample gets a call of its own, whose shape
no other sample changes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from onnxcshap.graph.layer import Layer
from onnxcshap.runtime.cuda.choices import Choices, Trial
from onnxcshap.runtime.cuda.cublas import Cublas, Matrices
from onnxcshap.runtime.cuda.launching import Addresses
from onnxcshap.runtime.cuda.layers import CompiledLayer
from onnxcshap.runtime.cuda.source import VECTOR_BYTES
from onnxcshap.runtime.cuda.tiles import THIN
from onnxcshap.runtime.device import Launch, Operand

FEWEST_ROWS, FEWEST_PRODUCTS = 32, 2**22  # of a sample, that can repay a call of cuBLAS

_Way = Callable[[Operand, Operand, int], Launch]


class TimedLayer:
    def __init__(self, layer: Layer, own: CompiledLayer, cublas: Cublas, choices: Choices) -> None:
        self.own, self.cublas, self.choices = own, cublas, choices
        self.groups, _, self.fan_in, self.fan_out = layer.weights.shape
        self.stencil, self._name = layer.stencil, f"{layer}, {layer.stencil}, {own.dtype}"
        self._is_product = layer.stencil.is_pointwise and layer.bias is None

    def _trial(self, way: _Way, examples: int, is_aligned: bool) -> Trial:
        """One sample with so many references."""
        own, stencil = self.own, self.stencil
        sizes = [
            self.groups * stencil.inputs * self.fan_in,
            self.groups * stencil.outputs * self.fan_out,
        ]
        x, y = (
            Operand(
                slot, own.dtype.itemsize * (not is_aligned), 0, size, (examples * size, size, size)
            )
            for slot, size in enumerate(sizes, 1)
        )
        arrays = [own.cupy.zeros(examples * size + 1, own.dtype) for size in sizes]
        return Trial([(way(x, y, examples), 0)], [None, *arrays])

    def _fastest(self, ways: dict[str, _Way], x: Operand, examples: int) -> _Way:
        aligned = self.own.sizes(x, examples).aligned
        trials = {name: partial(self._trial, way, examples, aligned) for name, way in ways.items()}
        return ways[self.choices.fastest(f"{examples} × {self._name}, {aligned}", trials)]

    def _by_kernel(self, x: Operand, y: Operand, examples: int) -> Launch:
        own, product = self.own, self.own.sizes(x, examples)
        tile = own.card.tile(product, own.dtype)
        if tile.tensor_cores or product.blocks(tile) >= own.card.multiprocessors:
            return own(x, y, examples)
        ways: dict[str, _Way] = {"tiles": own, "thin": partial(own, tile=THIN)}
        about = 1 << examples.bit_length() - 1  # so that few counts are timed
        return self._fastest(ways, x, about)(x, y, examples)

    def _by_cublas(self, x: Operand, y: Operand, examples: int) -> Launch:
        own, each, positions = self.own, y.strides[0] // y.stride, self.stencil.outputs
        width, depth = own.constants["width"], own.constants["depth"]
        weights = Matrices(own.constants["weights"], width, depth * width)
        sizes = self.groups, each * positions, self.fan_in, self.fan_out

        def rows(slots: Addresses, at: Operand, sample: int, channels: int) -> Matrices:
            start = int(slots[at.slot]) + at.offset + sample * at.strides[0] * own.dtype.itemsize
            return Matrices(start, at.stride // positions, channels)

        def multiply(slots: Addresses, stream: Any) -> None:
            for i in range(examples // each):
                matrices = rows(slots, x, i, self.fan_in), weights, rows(slots, y, i, self.fan_out)
                self.cublas.multiply(own.dtype, sizes, matrices, stream)

        return Launch(multiply, None, examples // each, 1, own.products * examples, own.tables)

    def _suits_cublas(self, operand: Operand, channels: int) -> bool:
        """Of a backward pass, with evenly spaced rows that lie alike for each sample and turn."""
        positions = self.stencil.outputs
        is_even = positions == 1 or operand.stride == positions * self.groups * channels
        is_alike = operand.strides[0] * self.own.dtype.itemsize % VECTOR_BYTES == 0
        return all(operand.strides) and is_even and is_alike and not operand.step

    def __call__(self, x: Operand, y: Operand, examples: int) -> Launch:
        each = y.strides[0] // y.stride  # a sample's examples
        if (
            self._is_product
            and self._suits_cublas(x, self.fan_in)
            and self._suits_cublas(y, self.fan_out)
            and each * self.stencil.outputs >= FEWEST_ROWS
            and each * self.own.products >= FEWEST_PRODUCTS
        ):
            ways: dict[str, _Way] = {"kernel": self._by_kernel, "cuBLAS": self._by_cublas}
            return self._fastest(ways, x, each)(x, y, examples)
        return self._by_kernel(x, y, examples)
