"""Grad-CAM (Selvaraju et al., 2017), without its last ReLU."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.batch import Advance, Attribution, Batch
from onnxcshap.engine.job import Job
from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.walker import needed_nodes
from onnxcshap.inputs.features import Features
from onnxcshap.legend import spatial_axes
from onnxcshap.multipliers.passes import alone, multiplier_graph
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.inner_layer import at_layer
from onnxcshap.structure.network import Network

_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv", "ConvInteger")


def _channels(network: Network) -> dict[str, Array]:
    """The slots of each tensor of a layer, as (channels and parts, *positions)."""
    found = {}
    for name, slots in Features(network).slots.items():
        name = name or next(iter(network.explained))
        leading = 2 if network.examples[name].batch else 3
        if network.wrapping and network.wrapping.frames:  # which count as positions
            slots = np.moveaxis(slots, 1, min(leading, slots.ndim - 1))
        if slots.ndim <= leading:
            raise InputError(
                f"gradcam needs a layer of channels and positions, but {name!r} has "
                f"features of shape {slots.shape[1:]}"
            )
        found[name] = slots.reshape(-1, *slots.shape[leading:])
    return found


def _at_last_convolutions(model: Model, whole: Network) -> Network:
    """The network from those with positions that no other follows. A complex one is up to four."""
    graph = model.graph
    found = [node for node in needed_nodes(graph, graph.outputs) if node.op in _CONVOLUTIONS]
    while found:
        earlier = {id(node) for node in needed_nodes(graph, [node.inputs[0] for node in found])}
        last = [node.outputs[0].name for node in found if id(node) not in earlier]
        network = at_layer(model, whole, last, is_real=True)
        # A head after a global pool has one position, and so would give a constant map.
        flat = {name for name, slots in _channels(network).items() if slots[0].size == 1}
        if not flat:
            return network
        found = [node for node in found if node.outputs[0].name not in flat]
    raise InputError(
        "gradcam needs a convolution with more than one position, and the model has none before "
        "its output; set the layer to a tensor of channels and positions, or use another method"
    )


class GradCam(Engine):
    """A layer's values times their channel's mean gradient, part by part: Re(conj(α)·A)."""

    takes_own_references = False

    def __init__(self, job: Job) -> None:
        """With no layer named, the map of the last convolution is laid over the input."""
        valued = job
        if not job.options.layer:
            job = replace(job, network=_at_last_convolutions(job.model, job.network))
        self.channels = list(_channels(job.network).values())
        self._overlays = [Overlay(c, valued.features) for c in self.channels if valued is not job]
        inputs = list(job.network.explained.values())
        super().__init__(job, multiplier_graph(job.output, inputs, job.settings, alone))
        self.valued = valued

    def attribute(self, batch: Batch, advance: Advance) -> Attribution:
        gradients = super().attribute(batch, advance).contributions
        for slots in self.channels:
            table = slots.reshape(len(slots), -1)
            gradients[..., table] = gradients[..., table].mean(-1, keepdims=True)
        heat = gradients * batch.samples.slots[:, None]
        if not self._overlays:
            return batch.attribution(heat)
        totals = np.zeros((*heat.shape[:2], len(self.valued.features.of_slot)), heat.dtype)
        for overlay in self._overlays:
            overlay.add(totals, heat)
        return batch.attribution(totals)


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
