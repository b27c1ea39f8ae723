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
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.network import Network

_FEW_CHANNELS = 4


def channel_axis(shape: Sequence[int]) -> int | None:
    """A guess from the shape. A single plane or series has no such axis."""
    if len(shape) == 2:
        return int(np.argmin(shape)) if min(shape) <= _FEW_CHANNELS < max(shape) / 2 else None
    if len(shape) < 2:
        return None
    is_last = min(shape[:2]) > _FEW_CHANNELS and (
        shape[-1] <= _FEW_CHANNELS or shape[0] == shape[1] != shape[-1]
    )
    return len(shape) - 1 if is_last else 0


def spatial_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if dim > 1 and axis != channel_axis(shape)]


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


def _block(shape: Sequence[int], groups: Any) -> list[int]:
    """The shape of one group, from any form of `groups` but a mask."""
    text = groups if isinstance(groups, str) else "patch:" + ",".join(map(str, np.ravel(groups)))
    size = r"[1-9]\d{0,8}"
    if match := re.fullmatch(rf"(?:patch:)?({size}(?:,{size})*)", text):
        sizes = [int(each) for each in match[1].split(",")]
        return extents(shape, sizes[0] if len(sizes) == 1 else sizes)
    if not (match := re.fullmatch(rf"(?:channel|band(?::({size}))?)(?::(-?\d))?", text)):
        raise InputError(
            "groups must be 'channel[:AXIS]', 'band[:WIDTH[:AXIS]]', 'patch:SIZE', a patch size "
            f"or a mask of integers, not {groups!r}"
        )
    usual = channel_axis(shape) or 0 if text.startswith("channel") else [*spatial_axes(shape), 0][0]
    axis, block = int(match[2] or usual), list(shape)
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"features of shape {tuple(shape)} have no axis {axis} to group along")
    block[axis] = int(match[1] or 1)
    return block


def _tiled(shape: Sequence[int], block: Sequence[int]) -> Array:
    counts = [-(-dim // size) for dim, size in zip(shape, block, strict=True)]
    cells = [np.arange(dim) // size for dim, size in zip(shape, block, strict=True)]
    return np.asarray(positions(*counts)[np.ix_(*cells)])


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
        self.group = np.arange(self.count) if groups is None else self._groups(groups)
        self.groups, self.is_grouped = int(self.group.max()) + 1, groups is not None

    def _groups(self, groups: Any) -> Array:
        labels: list[Array] = []
        if isinstance(groups, str | int | np.integer | tuple):
            for shape in self.shapes.values():
                first = labels[-1].max() + 1 if labels else 0
                labels.append(first + _tiled(shape, _block(shape, groups)))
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
