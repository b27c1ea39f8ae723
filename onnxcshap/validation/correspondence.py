"""Which number of one export is which of another, when their names and layouts differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.frontend.session import Tensors
from onnxcshap.graph.index import positions
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.layout import Layout, Shapes, possible_layouts

_MOST_CHOICES = 48


def flat(tensors: Mapping[str, Array], names: Sequence[str]) -> Array:
    return np.concatenate([np.ravel(tensors[name]) for name in names])


@dataclass(frozen=True)
class Correspondence:
    """`places` says where each of the other's numbers is among ours, both taken end to end."""

    ours: Shapes
    theirs: Shapes
    places: Array

    def __call__(self, tensors: Tensors) -> Tensors:
        return _cut(flat(tensors, list(self.ours))[self.places], self.theirs)


def _cut(values: Array, shapes: Shapes) -> Tensors:
    pieces = np.split(values, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    return {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}


def _size(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def numbered(shapes: Shapes) -> Tensors:
    """Each number's place, with the tensors taken end to end."""
    return _cut(positions(_size(shapes)), shapes)


def _features(shapes: Shapes, layouts: Sequence[Layout]) -> list[Array]:
    """The places of each complex or real tensor's numbers, with the parts on a first axis."""
    places = numbered(shapes)
    paired = {name for layout in layouts for name in layout.names}
    found = [np.stack(layout.parts(places)) for layout in layouts]
    found += [array[None] for name, array in places.items() if name not in paired]
    return [array.reshape(len(array), *[n for n in array.shape[1:] if n > 1]) for array in found]


def _arrangements(ours: Array, theirs: Array) -> list[Array]:
    """Our places in their shape, for each order of the axes that gives it; else as they lie."""
    if (len(ours), ours.size) != (len(theirs), theirs.size):
        return []
    turned = (ours.transpose(0, *axes) for axes in itertools.permutations(range(1, ours.ndim)))
    return [a for a in turned if a.shape == theirs.shape] or [ours.reshape(theirs.shape)]


def _matched(ours: Sequence[Array], theirs: Sequence[Array]) -> Iterator[list[Array]]:
    if not theirs:
        yield []
    for i, candidate in enumerate(ours if theirs else ()):
        for first in _arrangements(candidate, theirs[0]):
            yield from (
                [first, *rest] for rest in _matched([*ours[:i], *ours[i + 1 :]], theirs[1:])
            )


def correspondences(
    ours: Shapes, our_layouts: Sequence[Layout], theirs: Shapes, their_layouts: Sequence[Layout]
) -> list[Correspondence]:
    """Every one that the shapes allow, the likeliest first. A fault may have hidden a layout."""
    if _size(ours) != _size(theirs):
        return []

    def readings(shapes: Shapes, layouts: Sequence[Layout]) -> list[Sequence[Layout]]:
        return [layouts] if layouts else [[], *[[layout] for layout in possible_layouts(shapes)]]

    def tables() -> Iterator[Array]:
        if ours == theirs and not (our_layouts and their_layouts):
            yield flat(numbered(ours), list(theirs))
        for own, other in itertools.product(
            readings(ours, our_layouts), readings(theirs, their_layouts)
        ):
            wanted = _features(theirs, other)
            for arranged in _matched(_features(ours, own), wanted):
                places = np.empty(_size(theirs), np.int32)
                for source, destination in zip(arranged, wanted, strict=True):
                    places[destination] = source
                yield places

    distinct = {table.tobytes(): table for table in itertools.islice(tables(), _MOST_CHOICES)}
    return [Correspondence(ours, theirs, table) for table in distinct.values()]
