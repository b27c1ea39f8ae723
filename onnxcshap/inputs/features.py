"""Features and their groups. A slot is a position among the explained inputs, end to end."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.graph.index import PAD, positions
from onnxcshap.inputs.complex_data import by_feature
from onnxcshap.legend import (
    CHANNEL,
    FREQUENCY,
    HERTZ,
    SECONDS,
    SPATIAL,
    TIME,
    Axes,
    Legend,
    channel_axis,
    named,
    place_of,
    plain_axes,
    shape_of,
    spatial_axes,
)
from onnxcshap.plumbing.arrays import Array
from onnxcshap.quantities import read_quantity
from onnxcshap.structure.network import Network


def extents(shape: Sequence[int], sizes: int | Sequence[int]) -> list[int]:
    """A patch's length along each axis. `sizes` is one number, one per spatial axis, or all."""
    axes = spatial_axes(shape)
    sizes = [sizes] * len(axes) if isinstance(sizes, int) else sizes
    if len(sizes) not in (len(axes), len(shape)):
        raise InputError(
            f"{len(sizes)} sizes do not fit features of shape {tuple(shape)}; give one size, "
            f"or {len(axes)} for the spatial axes, or {len(shape)} for all axes"
        )
    given = dict(zip(axes if len(sizes) < len(shape) else range(len(shape)), sizes, strict=True))
    return [min(given.get(axis, dim), dim) for axis, dim in enumerate(shape)]


def _block(axes: Axes, groups: Any) -> list[int]:
    """The shape of one group, from any form of `groups` but a mask."""
    text = groups if isinstance(groups, str) else "patch:" + ",".join(map(str, np.ravel(groups)))
    size, shape = r"[1-9]\d{0,8}", shape_of(axes)
    if match := re.fullmatch(rf"(?:patch:)?({size}(?:,{size})*)", text):
        sizes = [int(each) for each in match[1].split(",")]
        is_spatial = [axis.name in SPATIAL for axis in axes]
        if len(sizes) in (1, sum(is_spatial)) and sum(is_spatial) > 1:
            own = itertools.cycle(sizes)
            return [min(next(own), n) if s else n for n, s in zip(shape, is_spatial, strict=True)]
        return extents(shape, sizes[0] if len(sizes) == 1 else sizes)
    if not (match := re.fullmatch(rf"(?:channel|band(?::({size}))?)(?::(-?\d))?", text)):
        raise InputError(
            "groups must be 'channel[:AXIS]', 'band[:WIDTH[:AXIS]]', 'patch:SIZE', 'band:500Hz', "
            "'span:100ms', both of those, 'annotations', a patch size "
            f"or a mask of integers, not {groups!r}"
        )
    usual = channel_axis(shape) or 0 if text.startswith("channel") else [*spatial_axes(shape), 0][0]
    known = place_of(axes, CHANNEL if text.startswith("channel") else FREQUENCY)
    axis, block = int(match[2] or (usual if known is None else known)), list(shape)
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"features of shape {tuple(shape)} have no axis {axis} to group along")
    block[axis] = int(match[1] or 1)
    return block


def _tiled(shape: Sequence[int], block: Sequence[int]) -> Array:
    counts = [-(-dim // size) for dim, size in zip(shape, block, strict=True)]
    cells = [np.arange(dim) // size for dim, size in zip(shape, block, strict=True)]
    return np.asarray(positions(*counts)[np.ix_(*cells)])


def needs_units(groups: Any) -> bool:
    return isinstance(groups, str) and bool(re.search(r"span:|(?i:hz)|^annotations$", groups))


def _cells(axes: Axes, item: str) -> Array:
    """The number of the band or span that holds each feature. Their edges are round numbers."""
    word, _, size = item.strip().partition(":")
    name, unit = {"band": (FREQUENCY, HERTZ), "span": (TIME, SECONDS)}.get(word, ("", "?"))
    if not (width := read_quantity(size, unit)) or width < 0:
        raise InputError(f"groups in units are such as 'band:500Hz,span:100ms', not {item!r}")
    if (axis := named(axes, name)) is None or axis.unit != unit:
        raise InputError(
            f"the groups {item!r} need features along {name} in {unit}: give a recording or the "
            "sample rate" + ", and for time samples a domain, such as fft" * (name == FREQUENCY)
        )
    places = (axis.coordinates() - axis.start * (name == FREQUENCY)) / width
    cells = np.floor(places + 1e-9)
    if name == FREQUENCY and not axis.wraps and width > axis.step * (1 + 1e-9):
        # Nyquist's bin may lie on an edge, and would be a band of its own.
        cells = np.minimum(cells, max(np.ceil(places.max() - 1e-9) - 1, 0))
    return np.asarray(cells - cells.min(), int).reshape([-1 if a is axis else 1 for a in axes])


def _annotated(axes: Axes, legend: Legend | None) -> Array:
    """0 outside all annotations, and else the last that holds the feature, from 1.

    One that lies within another starts later, and so keeps its own group. Where all are markers,
    with no length, each lasts until the next.
    """
    if not legend or not legend.annotations or not named(axes, TIME):
        raise InputError(
            "the groups 'annotations' need a recording with some, and a domain with time"
        )
    labels = np.zeros(shape_of(axes), int)
    marks = legend.annotations
    is_divided = all(first == last for first, last in (mark.spans[TIME] for mark in marks))
    for number, mark in enumerate(marks, 1):
        spans = {**mark.spans, TIME: (mark.spans[TIME][0], math.inf)} if is_divided else mark.spans
        inside = [
            axis.within(*spans[axis.name]) if axis.name in spans and axis.unit else True
            for axis in axes
        ]
        labels[np.ix_(*map(np.broadcast_to, inside, shape_of(axes)))] = number
    return labels


def _annotation_names(labels: Array, name: str, legend: Legend) -> tuple[str, ...]:
    """Of the groups that `_annotated` made for one input."""
    texts = [mark.label or f"annotation {i}" for i, mark in enumerate(legend.annotations)]
    texts = ["the rest", *texts]
    return tuple(f"{name} {texts[label]}".lstrip() for label in np.unique(labels))


def _in_units(axes: Axes, groups: Any, legend: Legend | None) -> Array:
    if groups == "annotations":
        return _annotated(axes, legend)
    labels = np.zeros(shape_of(axes), int)
    for cells in (_cells(axes, item) for item in groups.split(",")):
        labels = labels * (cells.max() + 1) + cells
    return labels


def _mask(given: Any, shape: tuple[int, ...]) -> Array:
    mask = np.asarray(given)
    if mask.dtype.kind not in "iub":
        raise InputError(f"a mask of groups must hold integers, not {mask.dtype}")
    try:
        return np.asarray(np.broadcast_to(mask, (1, *shape))[0])
    except ValueError:
        raise InputError(
            f"the mask of groups has shape {mask.shape}, but the features have {shape}; "
            "a complex value is one feature"
        ) from None


class Features:
    """`slots[name]` is (parts, *feature shape). By default, each feature is a group."""

    def __init__(self, network: Network, groups: Any = None) -> None:
        self.network, sizes = network, [node.size for node in network.explained.values()]
        starts = zip(network.explained, itertools.accumulate(sizes, initial=0), strict=False)
        own = {name: start + positions(1, *network.examples[name].shape) for name, start in starts}
        joined = by_feature(own, network.layouts, lambda *parts: np.concatenate(parts))
        self.slots = joined if isinstance(joined, dict) else {"": joined}
        self.shapes = {name: slots.shape[1:] for name, slots in self.slots.items()}
        self.numbers: dict[str, Array] = {}
        self.count = 0
        self.of_slot, self.partner = np.empty((2, sum(sizes)), np.intp)
        for name, slots in self.slots.items():
            self.of_slot[slots] = self.numbers[name] = self.count + positions(*slots.shape[1:])
            self.partner[slots] = slots[::-1] if len(slots) == 2 else PAD
            self.count += math.prod(slots.shape[1:])
        self.group_names: tuple[str, ...] = ()  # if they are annotations
        self.group = np.arange(self.count) if groups is None else self._groups(groups)
        self.groups, self.is_grouped = int(self.group.max()) + 1, groups is not None

    def _groups(self, groups: Any) -> Array:
        labels: list[Array] = []
        if isinstance(groups, str | int | np.integer | tuple):
            legend = self.network.legend
            for name, shape in self.shapes.items():
                axes = legend.features[name] if legend else plain_axes(shape)
                own = _in_units(axes, groups, legend) if needs_units(groups) else None
                own = _tiled(shape, _block(axes, groups)) if own is None else own
                if groups == "annotations" and legend:
                    self.group_names += _annotation_names(own, name, legend)
                labels.append(own + (labels[-1].max() + 1 if labels else 0))
        else:
            masks = dict(groups) if isinstance(groups, Mapping) else {"": groups}
            if len(masks) == len(self.shapes) == 1:
                masks = dict(zip(self.shapes, masks.values(), strict=True))
            if masks.keys() != self.shapes.keys():
                raise InputError(f"give the groups as a mask for each of {list(self.shapes)}")
            labels = [_mask(masks[name], shape) for name, shape in self.shapes.items()]
        return np.unique(np.concatenate(labels, axis=None), return_inverse=True)[1]

    @cached_property
    def group_of_slot(self) -> Array:
        return np.asarray(self.group[self.of_slot])

    def sums(self, by_slot: Array, of_groups: bool = False) -> Array:
        """Adds up the last axis by feature, or by group."""
        owners = self.group_of_slot if of_groups else self.of_slot
        order = np.argsort(owners, kind="stable")
        firsts = np.flatnonzero(np.diff(owners[order], prepend=-1))
        return np.asarray(np.add.reduceat(by_slot[..., order], firsts, axis=-1))

    def shaped(self, by_feature: Array) -> Array | dict[str, Array]:
        """Gives the last axis the features' shape."""
        arrays = {name: by_feature[..., numbers] for name, numbers in self.numbers.items()}
        return arrays.get("", arrays)

    def magnitudes(self, by_slot: Array) -> Array:
        """The magnitude of each slot's feature."""
        return np.asarray(
            np.hypot(by_slot, np.where(self.partner < 0, 0, by_slot[..., self.partner]))
        )
