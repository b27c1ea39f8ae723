"""A planned graph on a device, ready to run on any number of examples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onnxcshap.graph.index import Index
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Axes, Node
from onnxcshap.runtime.bands import in_bands
from onnxcshap.runtime.device import Device, Launch, Operand, Stretch, StripSizes, Workload
from onnxcshap.runtime.kernels import Kernel
from onnxcshap.runtime.layer_forms import reform_layers
from onnxcshap.runtime.memory import (
    ARENA,
    STRIP,
    STRIP_INPUT,
    STRIP_OUTPUT,
    Buffer,
    Counts,
    Place,
    arena_offsets,
)
from onnxcshap.runtime.plan import Call, Loop, Operation, Strips, plan
from onnxcshap.runtime.scratch import Scratch
from onnxcshap.runtime.stages import in_stages
from onnxcshap.runtime.strips import in_strips

_BINDINGS_KEPT = 12
_WELL_USED = 48  # positions at which one example uses a weight
_FEW_WEIGHTS = 2**14


def _leaves(operations: Sequence[Operation]) -> Iterator[Kernel | Call]:
    for operation in operations:
        if isinstance(operation, Strips):
            yield from (operation.before, operation.call, operation.after)
        else:
            yield from _leaves(operation.body) if isinstance(operation, Loop) else [operation]


class Resources:
    """What an operation needs on the device, whatever the number of examples."""

    def __init__(
        self, device: Device, dtype: np.dtype[Any], operations: Sequence[Operation]
    ) -> None:
        self.device, self.dtype = device, dtype
        self.constants: dict[Buffer, Any] = {}
        self.tables: dict[tuple[Index, int], Any] = {}
        self.functions: dict[Kernel | Call, Any] = {}
        self.launched: set[Call] = set()  # those that have a kernel of their own
        self.heavy: set[Call] = set()  # the layers whose weights need many examples to repay them
        self.weights = self.products = 0
        for operation in _leaves(operations):
            for buffer in operation.buffers:
                if buffer.data is not None and buffer not in self.constants:
                    self.constants[buffer] = device.xp.asarray(buffer.data.astype(dtype))
            self.functions[operation] = self._prepare(operation)

    def _prepare(self, operation: Kernel | Call) -> Any:
        device = self.device
        if isinstance(operation, Kernel):
            for key in filter(None, map(operation.table_of, operation.accesses)):
                if key not in self.tables:
                    self.tables[key] = device.xp.asarray(key[0].every(key[1]))
            return device.compile(operation.code, self.dtype)
        function = operation.handed_over()
        if not isinstance(function, Layer):
            if compiled := device.compile_routine(function, self.dtype):
                self.launched.add(operation)
            return compiled or function.run
        self.weights += function.weights.size
        self.products += function.products
        if function.stencil.outputs < _WELL_USED and function.weights.size > _FEW_WEIGHTS:
            self.heavy.add(operation)
        self.launched.add(operation)
        launch = device.compile_layer(function, self.dtype)
        return lambda operands, counts: launch(operands[0], operands[1], counts.total)


@dataclass(frozen=True)
class _Binder:
    """Turns operations into launches for one set of counts."""

    resources: Resources
    counts: Counts
    offsets: Mapping[Buffer, int]
    stand_ins: Mapping[Buffer, Buffer] = field(default_factory=dict)

    def _operand(self, place: Place) -> Operand:
        buffer, width = (
            self.stand_ins.get(place.buffer, place.buffer),
            self.resources.dtype.itemsize,
        )
        start = self.offsets.get(buffer, 0) * width
        if buffer.data is not None:
            start = self.resources.device.address(self.resources.constants[buffer])
        start, strides = start + place.offset * width, buffer.strides(self.counts)
        return Operand(buffer.slot, start, place.step * width, buffer.size, strides)

    def _kernel(self, kernel: Kernel) -> Launch:
        device, width = self.resources.device, self.resources.dtype.itemsize
        counts = self.counts.along(kernel.axes)
        arguments = [kernel.rows, kernel.length, counts.references, counts.targets]
        for access in kernel.accesses:
            operand, key = self._operand(access.place), kernel.table_of(access)
            arguments += [operand.slot, operand.offset, operand.step]
            arguments += [stride * width for stride in operand.strides]
            arguments += [device.address(self.resources.tables[key]) if key else 0, access.terms]
        units = counts.samples * counts.references * kernel.rows
        on_device = device.xp.asarray(np.array(arguments, np.int64))
        function = self.resources.functions[kernel]
        return Launch(function, on_device, units, kernel.length, kernel.work * counts.total)

    def _library(self, call: Call, turn: int) -> Stretch:
        def view(slots: Sequence[Any], place: Place, size: int) -> Any:
            buffer, shape = place.buffer, self.counts.along(place.buffer.axes)
            array = slots[buffer.slot] if buffer.data is None else self.resources.constants[buffer]
            rows = array[self.offsets.get(buffer, 0) :][: shape.total * buffer.size]
            return rows.reshape(*shape, -1)[..., place.offset + turn * place.step :][..., :size]

        def run(slots: Sequence[Any], shared: bool) -> None:
            args = [view(slots, *pair) for pair in zip(call.places, call.sizes[:-1], strict=False)]
            result = view(slots, call.places[-1], call.sizes[-1])
            with np.errstate(all="ignore"):
                result[...] = self.resources.functions[call](self.resources.device.xp, *args)

        return run

    def _strips(self, chain: Strips) -> Launch:
        resources, width = self.resources, self.resources.dtype.itemsize
        (x, y), examples = chain.call.buffers, self.counts.along(chain.before.axes).total
        stand_ins = {x: Buffer(x.size, 0, STRIP_INPUT), y: Buffer(y.size, 0, STRIP_OUTPUT)}
        binder = _Binder(resources, Counts(examples), self.offsets, stand_ins)
        inputs, outputs = x.size // chain.positions, y.size // chain.positions
        operands = (
            Operand(STRIP, 0, 0, inputs),
            Operand(STRIP, chain.length * inputs * width, 0, outputs),
        )
        layer = resources.functions[chain.call](operands, Counts(chain.length))
        links = binder._kernel(chain.before), layer, binder._kernel(chain.after)
        sizes = StripSizes(examples, chain.positions, chain.length, inputs * width, outputs * width)
        return resources.device.in_strips(links, sizes)

    def _launch(self, operation: Operation) -> Launch | None:
        if isinstance(operation, Strips):
            return self._strips(operation)
        if isinstance(operation, Kernel):
            return self._kernel(operation)
        if isinstance(operation, Call) and operation in self.resources.launched:
            counts = self.counts.along(operation.places[-1].buffer.axes)
            operands = [self._operand(place) for place in operation.places]
            launch: Launch = self.resources.functions[operation](operands, counts)
            return launch
        return None

    def unrolled(
        self, operations: Sequence[Operation], turns: range = range(1)
    ) -> Iterator[tuple[Launch, int] | Stretch]:
        launches = [self._launch(operation) for operation in operations]
        for turn in turns:
            for operation, launch in zip(operations, launches, strict=True):
                if launch is not None:
                    yield launch, turn
                elif isinstance(operation, Loop):
                    yield from self.unrolled(operation.body, operation.turns)
                elif isinstance(operation, Call):
                    yield self._library(operation, turn)


def _bind(
    resources: Resources, operations: Sequence[Operation], counts: Counts
) -> tuple[list[Stretch], int]:
    heavy = {op for op in operations if not resources.heavy.isdisjoint(_leaves([op]))}
    heavy -= {op for op in operations if isinstance(op, Strips)}
    cached = resources.device.cache_bytes // resources.dtype.itemsize
    stages, size = in_stages(operations, heavy, counts, cached)
    stretches: list[Stretch] = []
    items: Iterator[Any] = itertools.chain.from_iterable(
        _Binder(resources, stage.counts, stage.offsets).unrolled(stage.operations)
        for stage in stages
    )
    for is_library, run in itertools.groupby(items, callable):
        members = list(run)
        stretches += members if is_library else [resources.device.stretch(members)]
    return stretches, size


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

        nodes = reform_layers([node for node, _, _ in outputs], form)
        placed = [
            (node, *output[1:]) for node, output in zip(in_bands(nodes), outputs, strict=True)
        ]
        planned = plan(inputs, placed, device.lanes(dtype))
        self.operations = in_strips(planned, device.strip_bytes // dtype.itemsize)
        del nodes, placed  # so that each layer's weights go as soon as the device has its copy
        resources = Resources(device, dtype, self.operations)
        self.weight_bytes = resources.weights * dtype.itemsize
        self.reuse = resources.products / max(resources.weights, 1)  # of a weight, in one example
        self._bound: Callable[[Counts], tuple[list[Stretch], int]]
        self._bound = lru_cache(_BINDINGS_KEPT)(partial(_bind, resources, self.operations))

    def arena_size(self, counts: Counts) -> int:
        return arena_offsets([operation.buffers for operation in self.operations], counts)[1]

    def run(self, counts: Counts, arrays: Sequence[Any], shared: bool) -> None:
        """Runs on flat, contiguous arrays for the open slots. `shared` lets all threads help."""
        stretches, size = self._bound(counts)
        with self.scratch.lend(size) as arena:
            slots = [None] * ARENA + [arena, *arrays]
            for stretch in stretches:
                stretch(slots, shared)
