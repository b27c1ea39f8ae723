"""Examples as a network takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.plumbing.arrays import Array


@dataclass(frozen=True)
class Points:
    """For each input, a flat row for each example."""

    explained: Sequence[Array]
    fixed: Sequence[Array] = ()  # a single row serves all

    def __len__(self) -> int:
        return len(self.explained[0])

    def __getitem__(self, chosen: slice | Array) -> Points:
        fixed = [rows[chosen] if len(rows) > 1 else rows for rows in self.fixed]
        return Points([rows[chosen] for rows in self.explained], fixed)

    @property
    def rows(self) -> list[Array]:
        return [*self.explained, *self.fixed]

    @property
    def slots(self) -> Array:
        return np.concatenate(self.explained, 1)
