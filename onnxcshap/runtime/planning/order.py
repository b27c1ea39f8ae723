"""Delays the work that no target enters until the backward pass needs it.

Forward values that are computed again would otherwise all be in memory from the start.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from onnxcshap.graph.node import Axes
from onnxcshap.runtime.planning.kernels import Kernel
from onnxcshap.runtime.planning.memory import Buffer
from onnxcshap.runtime.planning.plan import Call, Loop, Operation


def _written(operation: Operation) -> list[Buffer]:
    if isinstance(operation, Kernel):
        return [operation.buffers[store.access] for store in operation.code.stores]
    if isinstance(operation, Loop):
        return [buffer for inner in operation.body for buffer in _written(inner)]
    return (operation if isinstance(operation, Call) else operation.call).buffers[-1:]


def just_in_time(operations: Sequence[Operation]) -> list[Operation]:
    writers: dict[Buffer, list[int]] = defaultdict(list)
    waiting: dict[int, set[int]] = {}  # and those that each waits for
    order: list[int] = []
    for number, operation in enumerate(operations):
        earlier = {i for buffer in set(operation.buffers) for i in writers[buffer] if i in waiting}
        written = set(_written(operation))
        if not any(buffer.axes & Axes.TARGET for buffer in written):
            waiting[number] = earlier
            for buffer in written:
                writers[buffer].append(number)
            continue
        needed, pending = [], list(earlier)
        while pending:
            if (other := pending.pop()) in waiting:
                needed.append(other)
                pending += waiting.pop(other)
        order += [*sorted(needed), number]
    return [operations[number] for number in [*order, *waiting]]
