"""The matrix inverse, as a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import Function, Step, StepKind
from onnxcshap.graph.routines import MatMul, Routine, flatten, unflatten


@dataclass(frozen=True)
class Inverse(Routine):
    """Of a stack of square matrices, in float64. That of a singular one is not finite."""

    rows: int  # of the stack
    order: int

    @property
    def size(self) -> int:
        return self.rows * self.order**2

    @property
    def product(self) -> MatMul:
        return MatMul(self.rows, self.order, self.order, self.order)

    def run(self, xp: Any, *arrays: Any) -> Any:
        matrices = unflatten(arrays[0], self.rows, self.order, self.order).astype(np.float64)
        try:
            inverses = xp.linalg.inv(matrices)
        except np.linalg.LinAlgError:  # NumPy gives up on the whole stack
            is_singular = xp.linalg.slogdet(matrices)[0] == 0
            inverses = xp.linalg.inv(xp.where(is_singular[..., None, None], np.nan, matrices))
        return flatten(inverses, 3).astype(arrays[0].dtype)

    def step(self, matrices: Node) -> Node:
        body = Function.traced(lambda a: [self(a)], [self.size])
        return Step(StepKind.INVERSE, body, (self.size,), self)(matrices)[0]
