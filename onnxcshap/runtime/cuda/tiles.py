"""The shapes in which blocks of threads cover a matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxcshap.graph.stencil import Stencil

QUAD = 4  # numbers in one vector load
DEPTH = 16  # terms of the sum in one step

# Estimates for one multiprocessor of an H100, for each clock cycle.
_PRODUCTS = {4: 128, 8: 64}  # by the size of a number
_TENSOR_PRODUCTS = 512
_CACHED_BYTES = 32
_STEP_LATENCY = 600  # cycles
_IDLE_STEPS = 2  # of a block, before its first products and after its last


class Tile(NamedTuple):
    """A block's part of the result. Each thread holds `row_quads` by `column_quads` of it."""

    rows: int
    columns: int
    row_quads: int
    column_quads: int
    tensor_cores: bool = False

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.row_quads * self.column_quads * QUAD**2 or 1)


# One result for each thread, whatever its row: for a layer too small to fill the GPU with tiles.
THIN = Tile(1, 64, 0, 0)
_SMALL = (Tile(64, 64, 2, 1), Tile(16, 64, 1, 1), Tile(64, 16, 1, 1))
# These have registers only for float32 that is loaded as vectors.
_LARGE = (Tile(128, 128, 2, 2), Tile(128, 64, 2, 2), Tile(128, 32, 2, 1))
_TENSOR = (Tile(128, 128, 2, 2, True), Tile(128, 64, 2, 2, True), Tile(64, 64, 2, 2, True))
_TENSOR_COLUMNS = 32  # fewer would leave most of a tile empty


class MatrixSizes(NamedTuple):
    """`groups` products of a (rows, depth) and a (depth, columns) matrix."""

    groups: int
    rows: int
    depth: float  # the mean over the rows, without padding
    columns: int
    aligned: bool  # whether the rows can be loaded as vectors

    @classmethod
    def of(cls, stencil: Stencil, shape: Sequence[int], examples: int) -> MatrixSizes:
        """Of a layer whose weights have this shape."""
        groups, *_, fan_in, fan_out = shape
        depth = stencil.reads * fan_in / stencil.outputs
        return cls(groups, examples * stencil.outputs, depth, fan_out, fan_in % QUAD == 0)

    def blocks(self, tile: Tile) -> int:
        if tile == THIN:
            return -(-self.groups * self.rows * self.columns // tile.threads)
        return self.groups * -(-self.rows // tile.rows) * -(-self.columns // tile.columns)


@dataclass(frozen=True)
class Card:
    """What the choice of a tile needs to know of the GPU."""

    multiprocessors: int
    tf32: bool

    def tiles(self, product: MatrixSizes, dtype: np.dtype[Any]) -> tuple[Tile, ...]:
        """They all give the same result to the last bit, so the number of rows cannot change it."""
        if dtype.itemsize > 4 or not product.aligned:
            return _SMALL
        return _TENSOR if self.tf32 and product.columns >= _TENSOR_COLUMNS else _LARGE + _SMALL

    def tile(self, product: MatrixSizes, dtype: np.dtype[Any]) -> Tile:
        """By an estimate, since timing would have to compile them all, and for each count."""

        def cycles(tile: Tile) -> float:
            rate = _TENSOR_PRODUCTS if tile.tensor_cores else _PRODUCTS[dtype.itemsize]
            loading = (tile.rows + tile.columns) * dtype.itemsize / _CACHED_BYTES
            step = DEPTH * (tile.rows * tile.columns / rate + loading)
            turns = -(-product.blocks(tile) // self.multiprocessors)
            steps = -(-product.depth // DEPTH) + _IDLE_STEPS
            return float(steps * (turns * step + _STEP_LATENCY))

        return min(self.tiles(product, dtype), key=lambda tile: (cycles(tile), tile))
