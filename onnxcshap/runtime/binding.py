"""Turns a plan into launches for one set of counts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxcshap.runtime.device import Item, Launch, Operand, Stretch, StripSizes, Turn
from onnxcshap.runtime.planning.kernels import Kernel
from onnxcshap.runtime.planning.loop_nest import LEVELS
from onnxcshap.runtime.planning.memory import (
    STRIP,
    STRIP_INPUT,
    STRIP_OUTPUT,
    Buffer,
    Counts,
    Place,
)
from onnxcshap.runtime.planning.plan import Call, Loop, Operation, Strips
from onnxcshap.runtime.planning.stages import in_stages
from onnxcshap.runtime.resources import Resources


def _as_one_launch(bound: list[Item] | Launch | None) -> Launch | None:
    if not isinstance(bound, list):
        return bound
    return bound[0][0] if len(bound) == 1 and not callable(bound[0]) else None


@dataclass(frozen=True)
class _Binder:
    resources: Resources
    counts: Counts
    offsets: Mapping[Buffer, int]
    stand_ins: Mapping[Buffer, Buffer] = field(default_factory=dict)

    def _operand(self, place: Place) -> Operand:
        buffer = self.stand_ins.get(place.buffer, place.buffer)
        width = self.resources.dtype.itemsize
        start = self.offsets.get(buffer, 0) * width
        if buffer.data is not None:
            start = self.resources.device.address(self.resources.constants[buffer])
        start, strides = start + place.offset * width, buffer.strides(self.counts)
        return Operand(buffer.slot, start, place.step * width, buffer.size, strides)

    def _kernel(self, kernel: Kernel) -> Launch:
        device, width = self.resources.device, self.resources.dtype.itemsize
        operands = (self._operand(access.place) for access in kernel.accesses)
        if shaped := device.shaped(kernel, self.resources.dtype, operands, self.counts):
            return shaped
        counts = self.counts.along(kernel.axes)
        arguments = [*kernel.nest, counts.references, counts.targets]
        for access, index, legs in zip(kernel.accesses, kernel.indexes, kernel.legs, strict=True):
            operand, start, by_level = self._operand(access.place), index.start, [0] * len(LEVELS)
            for leg, digits in legs:
                if leg.mode == "table":
                    start += sum(digit.bounds[0] for digit in digits)
                    by_level[leg.levels[-1]] = device.address(self.resources.tables[digits])
                elif digits:
                    by_level[leg.levels[-1]] = digits[0].stride
            arguments += [operand.slot, operand.offset + start * width, operand.step]
            arguments += [*[stride * width for stride in operand.strides], access.terms, *by_level]
        units = counts.samples * counts.references * kernel.rows
        on_device = device.xp.asarray(np.array(arguments, np.int64))
        function = self.resources.functions[kernel]
        return Launch(function, on_device, units, kernel.nest.length, kernel.work * counts.total)

    def _library(self, call: Call, turn: int | Turn) -> Stretch:
        def view(slots: Sequence[Any], place: Place, size: int) -> Any:
            buffer, counts = place.buffer, self.counts.along(place.buffer.axes)
            array = slots[buffer.slot] if buffer.data is None else self.resources.constants[buffer]
            rows = array[self.offsets.get(buffer, 0) :][: counts.total * buffer.size]
            return rows.reshape(*counts.shape, -1)[..., place.offset + int(turn) * place.step :][
                ..., :size
            ]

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

    def unrolled(self, operations: Sequence[Operation], turns: range = range(1)) -> Iterator[Item]:
        """An inner loop reads nothing that moves with the outer one's turn."""
        bound = [
            list(self.unrolled(each.body, each.turns))
            if isinstance(each, Loop)
            else self._launch(each)
            for each in operations
        ]
        launches = list(filter(None, map(_as_one_launch, bound))) if len(turns) > 1 else []
        if len(launches) == len(bound) and (
            whole := self.resources.device.repeated(launches, turns)
        ):
            yield whole, 0
            return

        def body(turn: int | Turn) -> Iterator[Item]:
            for operation, launch in zip(operations, bound, strict=True):
                if isinstance(launch, list):
                    yield from launch
                elif launch is not None:
                    yield launch, turn
                elif isinstance(operation, Call):
                    yield self._library(operation, turn)

        if len(turns) > 1 and (loop := self.resources.device.replayed(body, turns)):
            yield loop
            return
        for turn in turns:
            yield from body(turn)


def bind(
    resources: Resources, operations: Sequence[Operation], counts: Counts
) -> tuple[list[Stretch], int]:
    """The stretches to run in order, and the size of their arena."""
    heavy = set(filter(resources.is_heavy, operations))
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
