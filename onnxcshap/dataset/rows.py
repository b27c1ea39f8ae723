"""Which explanations a summary averages together: those of one class, or else of one target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from onnxcshap.dataset.store import Store
from onnxcshap.display.labels import printable
from onnxcshap.display.plots.view import Names
from onnxcshap.explanation import Explanation
from onnxcshap.legend import shape_of
from onnxcshap.plumbing.arrays import Array

NONE = -1


class Row(NamedTuple):
    column: int  # among the targets, where the class alone would not tell them apart
    target: int  # the class, if it has one
    subtracted: int

    @property
    def number(self) -> int:
        return self.target if self.target != NONE else -1 - self.column


@dataclass(frozen=True)
class Rows:
    example: Explanation
    kept: Sequence[Row]
    left_out: int
    own_indices: frozenset[int]  # the columns in which samples differ in the output explained
    difference: Mapping[str, int] | None  # from the origin, for a store that has no `subtracted`

    @classmethod
    def of(cls, store: Store, done: Array, example: Explanation, most: int) -> Rows:
        """The commonest."""
        counts, varies = Counter[Row](), np.zeros(example.targets.shape[1], bool)
        for numbers in store.by_chunk(done):
            keys = _keys(example, partial(store.array, samples=numbers))
            varies |= (store.array("targets", numbers) != example.targets).any(0)
            found, times = np.unique(keys.reshape(-1, 3), axis=0, return_counts=True)
            counts.update(dict(zip(map(Row._make, found.tolist()), times.tolist(), strict=True)))
        kept = sorted(sorted(counts, key=lambda row: (-counts[row], row))[:most])
        asked = store.attributes["origin"].get("targets")
        is_old = example.subtracted is None and isinstance(asked, dict)
        own = frozenset(np.flatnonzero(varies).tolist())
        difference = asked.get("Difference") if is_old else None
        return cls(example, kept, len(counts) - len(kept), own, difference)

    @property
    def noun(self) -> str:
        return "class" if any(row.target != NONE for row in self.kept) else "target"

    @property
    def plural(self) -> str:
        return "classes" if self.noun == "class" else "targets"

    @cached_property
    def numbers(self) -> Array:
        """A target that is one output for all samples has that output's flat index."""
        fixed = self.example.targets[0]
        return np.array(
            [fixed[row.column] if self._is_one_output(row) else row.number for row in self.kept]
        )

    def _is_one_output(self, row: Row) -> bool:
        is_shared = row.target == NONE and row.column not in self.own_indices
        return is_shared and bool(self.example.targets[0, row.column] >= 0)

    @cached_property
    def _places(self) -> dict[Row, int]:
        return {row: place for place, row in enumerate(self.kept)}

    def rows_of(self, e: Explanation) -> tuple[list[Row], Array]:
        """The rows that occur, and as (samples, targets) which of them each explanation has."""
        keys = _keys(self.example, partial(getattr, e))
        found, which = np.unique(keys.reshape(-1, 3), axis=0, return_inverse=True)
        return list(map(Row._make, found.tolist())), which.reshape(e.targets.shape)

    def members(self, e: Explanation) -> list[tuple[int, Array]]:
        """The place of each kept row that occurs, and a mask of its explanations."""
        found, which = self.rows_of(e)
        places = self._places
        return [(places[row], which == n) for n, row in enumerate(found) if row in places]

    def number(self, row: Row) -> int:
        return int(self.numbers[self._places[row]]) if row in self._places else row.number

    def name(self, row: Row, class_names: Sequence[str] | None) -> str:
        legend = self.example.legend
        marks = legend.targets if legend else ()
        names = Names(class_names).completed(self.example)
        if self.difference:
            return " minus ".join(names.of_class(self.difference[k]) for k in ("first", "second"))
        if row.target != NONE:
            pair = (row.target, row.subtracted)
            text = " minus ".join(names.of_class(each) for each in pair if each != NONE)
            if marks and row.column != NONE:
                text += f": {printable(marks[row.column].label)}"
            return text
        if row.column in self.own_indices:
            several = self.example.targets.shape[1] > 1
            return "each sample's own output" + (f" ({row.column})" if several else "")
        if marks or self._is_one_output(row):
            return names.of_target(self.example, 0, row.column)
        return f"weights {row.column}"


def _keys(example: Explanation, read: Callable[[str], Array]) -> Array:
    """(samples, targets, the fields of a `Row`), from the arrays of some samples."""
    legend, targets = example.legend, read("targets")
    columns = np.broadcast_to(np.arange(targets.shape[1]), targets.shape)
    none = np.full(targets.shape, NONE)
    second = none if example.subtracted is None else read("subtracted")
    if example.classes is not None:
        are_alike = legend and len({mark.label for mark in legend.targets}) < 2
        return np.stack([none if are_alike else columns, read("classes"), second], -1)
    if legend and not legend.has_classes:
        # A map's channels may as well be colours or coils, unless they have the names of classes.
        place = legend.class_place
        if place is None or not legend.output[place].labels or example.subtracted is not None:
            return np.stack([columns, none, none], -1)
        flat = np.maximum(targets - legend.skipped, 0)
        classes = np.unravel_index(flat, shape_of(legend.output))[place]
        targets = np.where(targets < 0, NONE, classes)
    return np.stack([np.where(targets < 0, columns, NONE), targets, second], -1)
