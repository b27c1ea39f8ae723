"""A plan's compiled functions, tables and weights on a device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from onnxcshap.graph.digits import Digits
from onnxcshap.graph.layer import Layer
from onnxcshap.runtime.device import Device
from onnxcshap.runtime.planning.kernels import Code, Kernel
from onnxcshap.runtime.planning.loop_nest import table_of
from onnxcshap.runtime.planning.memory import (
    Buffer,
)
from onnxcshap.runtime.planning.plan import Call, Loop, Operation, Strips

_WELL_USED = 48  # positions at which one example uses a weight
_FEW_WEIGHTS = 2**14
_KERNEL, _INSTRUCTION, _NOTICEABLE = 6e-3, 1e-4, 0.15  # seconds of compiling
_LIGHT = 2**15  # operations in one example, for each instruction

# A backward pass that runs part of the model again shares the forward pass's weights.
_compiled: WeakKeyDictionary[Layer, WeakValueDictionary[object, Any]] = WeakKeyDictionary()


def _leaves(operations: Sequence[Operation], turns: int = 1) -> Iterator[tuple[Kernel | Call, int]]:
    """With the number of times that each runs."""
    for operation in operations:
        if isinstance(operation, Strips):
            yield from _leaves([operation.before, operation.call, operation.after], turns)
        elif isinstance(operation, Loop):
            yield from _leaves(operation.body, turns * len(operation.turns))
        else:
            yield operation, turns


def _seconds_to_compile(codes: Iterable[Code]) -> float:
    return sum(_KERNEL + _INSTRUCTION * len(code.instructions) for code in codes)


def _light_codes(operations: Sequence[Operation]) -> list[Code]:
    """The kernels that do little work, if optimising them would keep the user waiting."""
    work = Counter[Code]()
    for operation, turns in _leaves(operations):
        if isinstance(operation, Kernel):
            work[operation.code] += turns * operation.work
    light = [code for code in work if work[code] < _LIGHT * len(code.instructions)]
    return light if _seconds_to_compile(light) > _NOTICEABLE else []


class Resources:
    """What an operation needs on the device, whatever the number of examples."""

    def __init__(
        self, device: Device, dtype: np.dtype[Any], operations: Sequence[Operation]
    ) -> None:
        self.device, self.dtype = device, dtype
        self.constants: dict[Buffer, Any] = {}
        self.tables: dict[Digits, Any] = {}
        self.functions: dict[Kernel | Call, Any] = {}
        self.launched: set[Call] = set()  # those that have a kernel of their own
        self._heavy: set[Call] = set()
        self.weights = self.products = 0
        self.own_weights = 0  # that it does not share with an earlier program
        self._drafts = device.draft(_light_codes(operations), dtype)
        self.seconds_to_optimise = _seconds_to_compile(self._drafts)
        for operation, _ in _leaves(operations):
            for buffer in operation.buffers:
                if buffer.data is not None and buffer not in self.constants:
                    self.constants[buffer] = device.xp.asarray(buffer.data.astype(dtype))
            self.functions[operation] = self._prepare(operation)

    def optimise(self) -> None:
        """Replaces the drafts."""
        for operation in self.functions:
            if isinstance(operation, Kernel) and operation.code in self._drafts:
                self.functions[operation] = self.device.compile(operation.code, self.dtype)
        self._drafts, self.seconds_to_optimise = {}, 0

    def is_heavy(self, operation: Operation) -> bool:
        """Whether it has weights that only many examples at once repay reading."""
        in_strips = isinstance(operation, Strips)
        return not in_strips and not self._heavy.isdisjoint(dict(_leaves([operation])))

    def _prepare(self, operation: Kernel | Call) -> Any:
        device = self.device
        if isinstance(operation, Kernel):
            for digits in operation.tables - self.tables.keys():
                self.tables[digits] = device.xp.asarray(table_of(digits))
            return self._drafts.get(operation.code) or device.compile(operation.code, self.dtype)
        function = operation.handed_over()
        if not isinstance(function, Layer):
            if compiled := device.compile_routine(function, self.dtype):
                self.launched.add(operation)
            return compiled or function.run
        self.weights += function.weights.size
        self.products += function.products
        if function.stencil.outputs < _WELL_USED and function.weights.size > _FEW_WEIGHTS:
            self._heavy.add(operation)
        self.launched.add(operation)
        copies = _compiled.setdefault(function, WeakValueDictionary())
        if (launch := copies.get((device, self.dtype))) is None:
            launch = copies[device, self.dtype] = device.compile_layer(function, self.dtype)
            self.own_weights += function.weights.size
        return lambda operands, counts: launch(operands[0], operands[1], counts.total)
