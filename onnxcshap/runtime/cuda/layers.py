"""A layer on the GPU: its weights and tables, and the launch for any number of examples."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from onnxcshap.graph.index import PAD
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.stencil import Stencil
from onnxcshap.runtime.cuda.launching import CompiledKernel
from onnxcshap.runtime.cuda.layer_source import Arguments, layer_source
from onnxcshap.runtime.cuda.source import VECTOR_BYTES
from onnxcshap.runtime.cuda.tiles import DEPTH, QUAD, Card, MatrixSizes, Tile
from onnxcshap.runtime.device import Launch, Operand

_PARTS = 64  # the bits of a mask
_BUNDLE_ROWS = 4096  # enough that few blocks have rows of two patterns


class RowOrder:
    """An order of the rows in which a block can skip what is padding for all of its own.

    The sum is cut into parts of `part_steps` steps. A position's pattern is the mask of the parts
    in which it reads anything, and positions are ranked by pattern. Examples go in bundles: all of
    a bundle's examples at the first rank, then all at the second, and so on.
    """

    def __init__(self, stencil: Stencil, fan_in: int) -> None:
        tap_steps = 1 if fan_in % DEPTH else fan_in // DEPTH
        steps = -(-stencil.taps * fan_in // DEPTH)
        self.part_steps = -(-steps // (_PARTS * tap_steps)) * tap_steps
        terms = self.part_steps * DEPTH
        self.depth = -(-steps // self.part_steps) * terms
        masks = np.zeros(stencil.outputs, np.uint64)
        for tap, reads in enumerate(stencil.table().T):
            first, last = tap * fan_in // terms, ((tap + 1) * fan_in - 1) // terms
            masks[reads >= 0] |= np.uint64((2 << last) - (1 << first))
        self.positions = np.argsort(masks, kind="stable")
        self.live_parts, self.pattern_of = np.unique(masks[self.positions], return_inverse=True)
        self.bundle = -(-_BUNDLE_ROWS // stencil.outputs) if len(self.live_parts) > 1 else 1


class Tables(NamedTuple):
    weights: Any  # (groups, depth, width), padded with zeros
    bias: Any  # (groups, width)
    reads: Any  # (taps, ranks): where a position starts in an example's input, or PAD
    writes: Any  # (ranks,): and in its output
    pattern_of: Any  # (ranks,)
    live_parts: Any  # (patterns,)


class CompiledLayer:
    def __init__(self, layer: Layer, dtype: np.dtype[Any], card: Card, cupy: Any) -> None:
        self.dtype, self.card, self.cupy = dtype, card, cupy
        self.product = MatrixSizes.of(layer.stencil, layer.weights.shape, 1)
        self.products = layer.products
        groups, taps, fan_in, fan_out = layer.weights.shape
        order, width = RowOrder(layer.stencil, fan_in), -(-fan_out // QUAD) * QUAD
        weights = np.zeros((groups, order.depth, width), dtype)
        weights[:, : taps * fan_in, :fan_out] = layer.weights.reshape(groups, -1, fan_out)
        bias = np.zeros((groups, width), dtype)
        bias[:, :fan_out] = 0 if layer.bias is None else layer.bias
        reads = layer.stencil.table(order.positions).T
        tables = Tables(
            weights,
            bias,
            np.where(reads < 0, PAD, reads * (groups * fan_in)).astype(np.int32, "C"),
            (order.positions * (groups * fan_out)).astype(np.int32),
            order.pattern_of.astype(np.int32),
            order.live_parts,
        )
        self.tables = Tables(*map(cupy.asarray, tables))
        self.constants = {name: table.data.ptr for name, table in self.tables._asdict().items()} | {
            "bundle": order.bundle,
            "groups": groups,
            "outputs": layer.stencil.outputs,
            "taps": taps,
            "fan_in": fan_in,
            "fan_out": fan_out,
            "depth": order.depth,
            "width": width,
            "part_steps": order.part_steps,
            "patterns": len(order.live_parts),
        }

    def _is_aligned(self, operand: Operand, channels: int) -> bool:
        """A slot holds whole rows of an allocation, so it is aligned if its stride is."""
        distances = operand.offset, operand.step, operand.stride * self.dtype.itemsize
        return channels % QUAD == 0 and not any(size % VECTOR_BYTES for size in distances)

    def sizes(self, x: Operand, examples: int) -> MatrixSizes:
        aligned = self._is_aligned(x, self.constants["fan_in"])
        return self.product._replace(rows=examples * self.product.rows, aligned=aligned)

    def __call__(self, x: Operand, y: Operand, examples: int, tile: Tile | None = None) -> Launch:
        product = self.sizes(x, examples)
        tile = tile or self.card.tile(product, self.dtype)
        places = [
            size for each in (x, y) for size in (each.slot, each.offset, each.step, each.stride)
        ]
        varying = *places, self._is_aligned(y, product.columns), examples
        arguments = np.array(Arguments(*varying, **self.constants), np.int64)
        return Launch(
            CompiledKernel(layer_source(tile, self.dtype, product.aligned), tile.threads),
            self.cupy.asarray(arguments),
            product.blocks(tile),
            tile.threads,
            self.products * examples,
            self.tables,
        )
