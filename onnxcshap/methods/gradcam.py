"""Grad-CAM (Selvaraju et al., 2017), without its last ReLU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.walker import needed_nodes
from onnxcshap.graph.index import Array
from onnxcshap.methods.engine import Engine
from onnxcshap.methods.features import Features, spatial_axes
from onnxcshap.methods.multipliers import MultiplierGraph
from onnxcshap.methods.runner import Advance, Job, References, Shares
from onnxcshap.targets import Targets

_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv", "ConvInteger")


def last_convolutions(model: Model) -> list[str]:
    """The results of those that no other follows. A complex one is up to four."""
    graph = model.graph
    found = [node for node in needed_nodes(graph, graph.outputs) if node.op in _CONVOLUTIONS]
    if not found:
        raise InputError(
            "gradcam needs a convolution, and the model has none before its output; "
            "set the layer to a tensor of channels and positions, or use another method"
        )
    earlier = {id(node) for node in needed_nodes(graph, [node.inputs[0] for node in found])}
    return [node.outputs[0].name for node in found if id(node) not in earlier]


class GradCam(Engine):
    """A layer's values times their channel's mean gradient, part by part: Re(conj(α)·A)."""

    def __init__(self, job: Job, graph: MultiplierGraph) -> None:
        self.channels: list[Array] = []  # slots, as (channels and parts, *positions)
        for name, slots in job.features.slots.items():
            name = name or next(iter(job.network.explained))
            leading = 2 if job.network.examples[name].batch else 3
            if slots.ndim <= leading:
                raise InputError(
                    f"gradcam needs a layer of channels and positions, but {name!r} has "
                    f"features of shape {slots.shape[1:]}"
                )
            self.channels.append(slots.reshape(-1, *slots.shape[leading:]))
        super().__init__(job, graph)

    def _shares(
        self, rows: Sequence[Array], x: Any, known: References, targets: Targets, advance: Advance
    ) -> Shares:
        gradients = super()._shares(rows, x, known, targets, advance).contributions
        for slots in self.channels:
            table = slots.reshape(len(slots), -1)
            gradients[..., table] = gradients[..., table].mean(-1, keepdims=True)
        return Shares(gradients * np.concatenate(rows[: len(self.background)], 1)[:, None])


def _overlaps(cells: int, features: int) -> Array:
    """The share of each cell that each feature covers, when both span the same length."""
    edges = np.arange(features + 1) * cells / features - np.arange(cells)[:, None]
    return np.diff(np.clip(edges, 0, 1), axis=1)


class Overlay:
    """Stretches a layer's map over the first input with as many spatial axes, keeping its sum."""

    def __init__(self, channels: Array, features: Features) -> None:
        grid = channels.shape[1:]
        for slots in features.slots.values():
            shape = slots.shape[1:]
            axes = spatial_axes(shape)
            cells = (
                grid if len(grid) == len(axes) else [n for n in grid if n > 1] or [1] * len(axes)
            )
            if len(cells) == len(axes):
                self.channels, self.slots = channels.reshape(len(channels), *cells), slots
                self.stretches = [_overlaps(n, shape[a]) for n, a in zip(cells, axes, strict=True)]
                self.shape = [1, *[dim if axis in axes else 1 for axis, dim in enumerate(shape)]]
                return
        raise InputError(
            f"gradcam's map of shape {grid} does not lie over features of shape "
            f"{next(iter(features.shapes.values()))}; set the layer to get the map as it is"
        )

    def add(self, totals: Array, contributions: Array) -> None:
        heat = contributions[..., self.channels].sum(2)
        for stretch in self.stretches:
            heat = np.moveaxis(heat, 2, -1) @ stretch
        share = math.prod(self.shape) / self.slots.size
        totals[..., self.slots] += heat.reshape(*heat.shape[:2], *self.shape) * share
