"""A planned graph on a device, ready to run on any number of examples."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes, Node
from onnxcshap.runtime.binding import bind
from onnxcshap.runtime.device import Workload
from onnxcshap.runtime.forms.basic import reform_layers
from onnxcshap.runtime.forms.sums import in_rounds
from onnxcshap.runtime.planning.bands import in_bands
from onnxcshap.runtime.planning.memory import (
    ARENA,
    Counts,
    Place,
    arena_offsets,
)
from onnxcshap.runtime.planning.order import just_in_time
from onnxcshap.runtime.planning.plan import plan
from onnxcshap.runtime.planning.strips import in_strips
from onnxcshap.runtime.resources import Resources
from onnxcshap.runtime.scratch import Scratch

_BINDINGS_KEPT = 12


class Program:
    def __init__(
        self,
        inputs: Mapping[Node, Place],
        outputs: Sequence[tuple[Node, Place, int]],
        scratch: Scratch,
        examples: int = 1,
        spare_bytes: int | None = None,
    ) -> None:
        """`examples` and `spare_bytes` are those of a `Workload`."""
        device, dtype, self.scratch = scratch.device, scratch.dtype, scratch
        forwards, backwards = (Workload(dtype, examples, spare) for spare in (None, spare_bytes))

        def form(x: Node, layer: Layer) -> Node:
            """A path method runs the model inside its backward program."""
            return device.layer_form(x, layer, backwards if x.axes & Axes.TARGET else forwards)

        nodes = in_rounds(reform_layers([node for node, _, _ in outputs], form))
        placed = [
            (node, *output[1:]) for node, output in zip(in_bands(nodes), outputs, strict=True)
        ]
        planned = plan(inputs, placed, device.lanes(dtype))
        if any(node.axes & Axes.TARGET for node in nodes):
            planned = just_in_time(planned)
        self.operations = in_strips(planned, device.strip_bytes // dtype.itemsize)
        del nodes, placed  # so that each layer's weights go as soon as the device has its copy
        resources = self._resources = Resources(device, dtype, self.operations)
        self.weight_bytes = resources.weights * dtype.itemsize
        self.held_bytes = resources.own_weights * dtype.itemsize
        self.reuse = resources.products / max(resources.weights, 1)  # of a weight, in one example
        self._seconds = 0.0  # that it has run for
        self._bound = lru_cache(_BINDINGS_KEPT)(partial(bind, resources, self.operations))

    def arena_size(self, counts: Counts) -> int:
        return arena_offsets([operation.buffers for operation in self.operations], counts)[1]

    def optimise(self) -> None:
        """Light kernels start as drafts, until those have cost as long as optimising them takes."""
        if self._resources.seconds_to_optimise:
            self._resources.optimise()
            self._bound.cache_clear()

    def run(self, counts: Counts, arrays: Sequence[Any], shared: bool) -> None:
        """Runs on flat, contiguous arrays for the open slots. `shared` lets all threads help."""
        if self._seconds > self._resources.seconds_to_optimise:
            self.optimise()
        (stretches, size), start = self._bound(counts), time.perf_counter()
        with self.scratch.lend(size) as arena:
            slots = [None] * ARENA + [arena, *arrays]
            for stretch in stretches:
                stretch(slots, shared)
        self._seconds += time.perf_counter() - start
