"""One example of a model's input, without its batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.frontend.model import Port
from onnxcshap.frontend.session import Tensors
from onnxcshap.frontend.tensor import Addressed, Tensor, full
from onnxcshap.graph.node import Node


@dataclass(frozen=True)
class Example:
    """The shape of one example of an input, less its leading batch axis if it has one."""

    shape: tuple[int, ...]
    batch: int = 0  # the batch size that the model is fixed at; 1 if dynamic; 0 for no such axis
    # The ONNX axis along which the model takes more samples. Unless it leads, it is 1 in `shape`.
    axis: int | None = None
    frames: int | None = None  # of a stream, each of which has the shape
    value: float | None = None  # of a switch

    def tensor(self, node: Node, port: Port) -> Tensor:
        if self.value is None:
            return Addressed.of(node, self.onnx_shape, port.dtype)
        return full(self.onnx_shape, self.value, port.dtype)

    @property
    def onnx_shape(self) -> tuple[int, ...]:
        return (1, *self.shape) if self.batch else self.shape


def feed(examples: Mapping[str, Example], batch: Sequence[Tensors]) -> Tensors:
    """The ONNX inputs for these samples. One sample fills a batch of fixed size with copies."""
    count = max(len(batch), *[example.batch for example in examples.values()])
    inputs = {}
    for name, example in examples.items():
        each = [batch[i % len(batch)][name].reshape(example.onnx_shape) for i in range(count)]
        inputs[name] = each[0] if example.axis is None else np.concatenate(each, example.axis)
    return inputs
