"""Examples as a network takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.plumbing.arrays import Array, on_host


@dataclass(frozen=True)
class Points:
    """For each input, a flat row for each example."""

    explained: Sequence[Array]
    fixed: Sequence[Array] = ()  # a single row serves all
    numbers: Array | None = None  # of a selection: where each stands among the call's samples

    def __len__(self) -> int:
        return len(self.explained[0])

    def __getitem__(self, chosen: slice | Array) -> Points:
        fixed = [rows[chosen] if len(rows) > 1 else rows for rows in self.fixed]
        return Points([rows[chosen] for rows in self.explained], fixed, self.places[chosen])

    def on_host(self) -> Points:
        return replace(self, explained=list(map(on_host, self.explained)))

    @property
    def places(self) -> Array:
        return np.arange(len(self)) if self.numbers is None else self.numbers

    @property
    def rows(self) -> list[Array]:
        return [*self.explained, *self.fixed]

    @property
    def slots(self) -> Array:
        return np.concatenate(self.explained, 1)
