"""A network's explained inputs as signals, real or complex, and the transform to their domains."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcshap.frontend.tensor import Addressed, Tensor, flat_node, stack
from onnxcshap.graph.node import Node, variable
from onnxcshap.graph.primitives import pack, sized, substitute
from onnxcshap.legend import shape_of
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.network import Network, Transform


@dataclass(frozen=True)
class Signal:
    """One input, or the two that are a complex one's parts. It has the first one's name."""

    name: str
    key: str  # in results, where a sole signal has none
    layout: Layout | None
    stored: tuple[int, ...]  # the shape of an input

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names if self.layout else (self.name,)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layout.readings(self.stored)[0].shape) if self.layout else self.stored

    def parts(self, nodes: Mapping[str, Node]) -> Tensor:
        """With a last axis of one part, or two."""
        tensors: Any = {n: Addressed.of(nodes[n], self.stored, np.float32) for n in self.names}
        parts: Any = self.layout.parts(tensors) if self.layout else [tensors[self.name]]
        return stack(parts, -1)

    def packed(self, parts: Tensor) -> dict[str, Node]:
        """The reverse of `parts`."""
        nodes = [flat_node(parts[..., i]) for i in range(parts.shape[-1])]
        if len(nodes) == len(self.names):
            return dict(zip(self.names, nodes, strict=True))
        assert self.layout
        places, size = [each.index for each in self.layout.readings(self.stored)], parts.size
        return {self.name: sized(pack(list(zip(nodes, places, strict=True)), size), size)}


def signals_of(network: Network) -> list[Signal]:
    layouts = {layout.names[0]: layout for layout in network.layouts}
    seconds = {name for layout in network.layouts for name in layout.names[1:]}
    names = [name for name in network.explained if name not in (*seconds, *network.carries)]
    return [
        Signal(name, name * (len(names) > 1), layouts.get(name), network.examples[name].shape)
        for name in names
    ]


def in_domain(network: Network, transform: Transform, signals: Sequence[Signal]) -> Network:
    """These signals are computed from their coefficients, which become the explained inputs."""
    assert network.legend and network.wrapping
    examples, explained = dict(network.examples), dict(network.explained)
    stand_ins: dict[Node, Node] = {}
    features, layouts = dict(network.legend.features), list(network.layouts)
    for signal in signals:
        given, was_complex = features[signal.key], signal.layout is not None
        features[signal.key], is_complex = transform.axes(given, was_complex)
        shape = (*shape_of(features[signal.key]), 1 + is_complex)
        explained[signal.name] = node = variable(signal.name, math.prod(shape))
        parts = transform.inverse(Addressed.of(node, shape, np.float32), given, was_complex)
        stand_ins |= {network.explained[n]: made for n, made in signal.packed(parts).items()}
        for name in signal.names[1:]:
            del explained[name], examples[name]
        stored = shape if is_complex else shape[:-1]
        examples[signal.name] = replace(examples[signal.name], shape=stored)
        layouts = [each for each in layouts if each != signal.layout]
        layouts += [Layout("axis", (signal.name,), -1)] * is_complex
    old = network.wrapping
    output, *inputs = substitute([network.output, *old.inputs.values()], stand_ins)
    done = transform, tuple(network.layouts), tuple(signal.name for signal in signals)
    return replace(
        network,
        examples=examples,
        explained=explained,
        layouts=layouts,
        output=output,
        legend=replace(network.legend, features=features),
        wrapping=replace(
            old,
            inputs=dict(zip(old.inputs, inputs, strict=True)),
            transforms=(*old.transforms, done),
        ),
    )
