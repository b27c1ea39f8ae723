"""A scene as the patches of a grid, which are cut when they are read."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxcshap.inputs.formats.grid import Grid
from onnxcshap.inputs.formats.stored import Rows, Stored, as_key
from onnxcshap.plumbing.arrays import Array

_BAND_BYTES = 2**24


def patches(scene: Stored, grid: Grid, first: Rows) -> Rows:
    """`first` is the first patch alone, as the model takes it."""
    like, spacing = first[0], grid.spacing

    line = scene.shape[1] * scene.shape[2] * like.itemsize  # bytes
    together = max(1, (_BAND_BYTES // line - grid.height) // spacing)

    @lru_cache(1)
    def band(number: int) -> Array:
        """For several rows of patches, since each read of a file takes milliseconds."""
        top = number * together * spacing
        return scene.read((slice(top, top + (together - 1) * spacing + grid.height),))

    def of_row(row: int, columns: Array) -> Array:
        left, right = int(columns[0]) * spacing, int(columns[-1]) * spacing + grid.width
        strip = band(row // together)[row % together * spacing :][: grid.height, left:right]
        windows = sliding_window_view(strip, grid.width, 1)[:, ::spacing]
        ordered = windows.transpose((1, 2, 0, 3) if grid.channels_first else (1, 0, 3, 2))
        return np.asarray(ordered[as_key(columns - columns[0])])

    def fetch(indices: Array) -> Array:
        rows, columns = np.divmod(indices, grid.columns)
        numbers, cuts = np.unique(rows, return_index=True)
        runs = list(map(of_row, numbers.tolist(), np.split(columns, cuts[1:])))
        found = np.empty((len(indices), *runs[0].shape[1:]), like.dtype)
        return np.concatenate(runs, out=found).reshape(-1, *like.shape)

    @lru_cache(1)
    def holes(number: int) -> Array:
        """For each patch of a band, whether it has a NaN."""
        found = np.isnan(band(number)).any(2)
        for axis, side in enumerate((grid.height, grid.width)):
            windows = sliding_window_view(found, side, axis)
            found = (windows[::spacing] if axis == 0 else windows[:, ::spacing]).any(2)
        return np.asarray(found)

    def gaps(indices: Array) -> Array:
        rows, columns = np.divmod(indices, grid.columns)
        found = np.zeros(len(indices), bool)
        for number in np.unique(rows // together).tolist():
            own = rows // together == number
            found[own] = holes(number)[rows[own] % together, columns[own]]
        return found

    def lines(indices: Array) -> Array:
        return scene.read((as_key(indices),))

    count, source = grid.rows * grid.columns, Rows(scene.shape[0], lines)
    return replace(
        first, count=count, fetch=fetch, name=grid.name, grid=grid, source=source, gaps=gaps
    )
