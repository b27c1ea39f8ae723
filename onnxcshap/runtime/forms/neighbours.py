"""A layer of few channels, with neighbouring outputs side by side as one position of more."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.index import PAD, inverse, positions
from onnxcshap.graph.layer import Layer, Stencil
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import take
from onnxcshap.plumbing.arrays import Array
from onnxcshap.runtime.forms.basic import spread

_SQUARES_TRIED = 32  # enough that some lie away from the borders


@dataclass(frozen=True)
class SideBySide:
    layer: Layer  # the joined layer; its last position may have unused channels
    places: Array  # where each original output lies among the joined outputs
    channels: int  # of the original

    def result(self, wider: Node) -> Node:
        return take(wider, spread(self.places, self.channels, positions(self.channels)))


def _side_by_side(layer: Layer, places: Array, count: int) -> SideBySide | None:
    """Joins `count` neighbouring outputs into one position. None if that needs too many taps."""
    _, taps, fan_in, fan_out = layer.weights.shape
    table, inputs = layer.stencil.table, layer.stencil.inputs
    output, tap = np.nonzero(table >= 0)
    block, neighbour = np.divmod(places[output].astype(np.int64), count)
    reads, which = np.unique(block * inputs + table[output, tap], return_inverse=True)
    ways = np.full((reads.size, count), taps, np.int32)  # the tap past the last has no weight
    ways[which, neighbour] = tap
    codes = ways @ np.random.default_rng(0).integers(2**48, size=count)
    _, first, new_tap = np.unique(codes, return_index=True, return_inverse=True)
    if first.size > 4 * (taps + count) or (ways != ways[first][new_tap]).any():
        return None
    new_table = np.full((-(-places.size // count), first.size), PAD, np.int32)
    block, position = np.divmod(reads, inputs)
    new_table[block, new_tap] = position
    order = np.argsort(new_table[(new_table >= 0).sum(1).argmax()])  # in reading order
    weights = np.pad(layer.weights[0], ((0, 1), (0, 0), (0, 0)))[ways[first[order]]].swapaxes(1, 2)
    wider = Layer(
        Stencil.of(new_table[:, order], inputs),
        weights.reshape(1, first.size, fan_in, -1),
        None if layer.bias is None else np.tile(layer.bias, count),
    )
    return SideBySide(wider, places, fan_out)


def in_rows(layer: Layer, count: int) -> SideBySide | None:
    return _side_by_side(layer, positions(layer.stencil.outputs), count)


def in_squares(layer: Layer) -> SideBySide | None:
    """Outputs 2×2 at a time, which turns the transpose of stride 2 into a plain convolution.

    The image's width is the one at which squares read the fewest inputs.
    """
    outputs, table = layer.stencil.outputs, layer.stencil.table

    def squares(width: int) -> Array:
        return positions(outputs // width // 2, 2, width // 2, 2).swapaxes(1, 2)

    def inputs_read(width: int) -> int:
        every = squares(width).reshape(-1, 4)
        some = every[np.random.default_rng(0).integers(len(every), size=_SQUARES_TRIED)]
        return max(np.unique(reads[reads >= 0]).size for reads in table[some])

    widths = np.arange(4, outputs // 4 + 1, 2)
    fitting = widths[outputs % (2 * widths) == 0].tolist()
    if not fitting:
        return None
    return _side_by_side(layer, inverse(squares(min(fitting, key=inputs_read))), 4)
