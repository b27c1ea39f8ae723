"""The patches that a classifier is slid over, row by row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.georeference import Georeference
from onnxcshap.plumbing.arrays import Array


@dataclass(frozen=True)
class Grid:
    rows: int
    columns: int
    height: int  # of a patch
    width: int
    spacing: int
    top: int  # the first patch's corner, in the whole scene
    left: int
    channels_first: bool
    channel_names: tuple[str, ...]
    georeference: Georeference | None  # of a map with a pixel for each patch
    scene_shape: Sequence[int] = ()  # the rows and columns of the whole scene, before any crop

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Grid:
        place = stored["georeference"] and Georeference(**stored["georeference"])
        return replace(
            cls(**stored), channel_names=tuple(stored["channel_names"]), georeference=place
        )

    def centres(self) -> tuple[Array, Array]:
        """The scene's row for each row of patches, and its column for each column."""
        return (
            self.top + self.height // 2 + self.spacing * np.arange(self.rows),
            self.left + self.width // 2 + self.spacing * np.arange(self.columns),
        )

    def labels_of(self, labels: Array) -> Array:
        """Each patch's own, from a map of the whole scene. It is negative if it has none."""
        if labels.shape != (shape := tuple(self.scene_shape)):
            raise InputError(f"the labels have shape {labels.shape}, and the whole scene {shape}")
        return np.ravel(as_labels(labels)[np.ix_(*self.centres())])

    def under_first(self, plane: Array) -> Array:
        """The first patch of a map of the whole scene."""
        return plane[self.top : self.top + self.height, self.left : self.left + self.width]

    def name(self, number: int) -> str:
        """As `at=` takes it."""
        row, column = (self.spacing * each for each in divmod(number, self.columns))
        return f"{self.top + self.height // 2 + row}x{self.left + self.width // 2 + column}"


def as_labels(values: Array) -> Array:
    """With −1 where there is none. A map has 255 there, by custom, if it has nothing higher."""
    is_known = ~np.isnan(values)
    if values.dtype.kind == "c" or (values[is_known] % 1).any():
        raise InputError("labels must be whole numbers")
    if values.ndim > 1 and (top := values.max(where=is_known, initial=0)) in (255, 65535):
        is_known &= values != top
    return np.where(is_known, values, np.int64(-1)).astype(np.int64)
