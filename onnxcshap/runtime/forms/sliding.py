"""Recognises, in a stencil's table, a window that slides one position at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.index import PAD
from onnxcshap.graph.layer import Stencil
from onnxcshap.plumbing.arrays import Array

_WIDEST = 7


@dataclass(frozen=True)
class Sliding:
    """A window that slides over planes of input positions. The other taps only choose the plane.

    With a window of one row, each line of an image is a plane.
    """

    window: tuple[int, int]
    planes: Array  # (planes, height, width): input positions, or padding
    sources: Array  # (output planes, other taps): a plane, or padding
    flipped: bool  # whether the taps come in reverse order, as in a transposed layer

    @property
    def shape(self) -> tuple[int, int]:
        """Of an output plane."""
        _, height, width = self.planes.shape
        return height + 1 - self.window[0], width + 1 - self.window[1]


def _run(table: Array, axis: int) -> int:
    """How many leading entries each equal the previous one, shifted by one along `axis`."""
    moved = np.moveaxis(table, axis, -1)
    slides = (moved[1:, ..., :-1] == moved[:-1, ..., 1:]).reshape(len(table) - 1, -1).all(1)
    return int(np.argmin(np.append(slides, False))) + 1


def _sliding(table: Array, window: tuple[int, int], flipped: bool) -> Sliding | None:
    if len(table) < 2 or table.shape[1] % (window[0] * window[1]):
        return None
    table = table.reshape(len(table), -1, *window)
    if _run(table[:2], -1) == 1 or len(table) % (width := _run(table, -1)):
        return None
    table = table.reshape(-1, width, *table.shape[1:])
    height = _run(table, -2) if min(window[0], len(table)) > 1 else 1
    if len(table) % height:
        return None
    table = np.moveaxis(table.reshape(-1, height, *table.shape[1:]), 3, 1)
    read = np.empty((*table.shape[:2], height + window[0] - 1, width + window[1] - 1), np.int32)
    for i, j in np.ndindex(window):
        read[..., i : i + height, j : j + width] = table[..., i, j]
    each = read.reshape(-1, *read.shape[2:])
    flat = each.reshape(len(each), -1)
    names = flat.max(1).astype(np.int64) * flat.shape[1] + flat.argmax(1)
    names, first, source = np.unique(names, return_index=True, return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(read, window, (2, 3))
    if names[-1] < 0 or (windows != table).any() or (each[first][source] != each).any():
        return None
    numbers = np.where(names < 0, PAD, np.cumsum(names >= 0) - 1).astype(np.int32)
    sources = numbers[source].reshape(read.shape[:2])
    return Sliding(window, each[first[names >= 0]], sources, flipped)


def slidings(stencil: Stencil) -> Iterator[Sliding]:
    """The widest window of one row, and the square one, where the stencil has them."""
    table = stencil.table
    for width in range(min(_WIDEST, stencil.taps), 1, -1):
        for flipped in (False, True):
            ordered = table[:, :: -1 if flipped else 1]
            if along_rows := _sliding(ordered, (1, width), flipped):
                yield from filter(None, [along_rows, _sliding(ordered, (width, width), flipped)])
                return
