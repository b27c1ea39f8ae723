"""A plan's compiled functions, tables and weights on a device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxcshap.graph.digits import Digits
from onnxcshap.graph.layer import Layer
from onnxcshap.runtime.device import Device
from onnxcshap.runtime.planning.kernels import Kernel
from onnxcshap.runtime.planning.loop_nest import table_of
from onnxcshap.runtime.planning.memory import (
    Buffer,
)
from onnxcshap.runtime.planning.plan import Call, Loop, Operation, Strips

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
        self.tables: dict[Digits, Any] = {}
        self.functions: dict[Kernel | Call, Any] = {}
        self.launched: set[Call] = set()  # those that have a kernel of their own
        self._heavy: set[Call] = set()
        self.weights = self.products = 0
        for operation in _leaves(operations):
            for buffer in operation.buffers:
                if buffer.data is not None and buffer not in self.constants:
                    self.constants[buffer] = device.xp.asarray(buffer.data.astype(dtype))
            self.functions[operation] = self._prepare(operation)

    def is_heavy(self, operation: Operation) -> bool:
        """Whether it has weights that only many examples at once repay reading."""
        in_strips = isinstance(operation, Strips)
        return not in_strips and not self._heavy.isdisjoint(_leaves([operation]))

    def _prepare(self, operation: Kernel | Call) -> Any:
        device = self.device
        if isinstance(operation, Kernel):
            for digits in operation.tables - self.tables.keys():
                self.tables[digits] = device.xp.asarray(table_of(digits))
            return device.compile(operation.code, self.dtype)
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
        launch = device.compile_layer(function, self.dtype)
        return lambda operands, counts: launch(operands[0], operands[1], counts.total)
