"""Runs our lowering of a model for any of its tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxcshap.frontend.complex_tensor import as_pairs, from_pairs
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.session import Tensors
from onnxcshap.frontend.tensor import Tensor, flat_node
from onnxcshap.frontend.walker import lower
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.graph.node import Node, ancestors, variable
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.example import Example
from onnxcshap.structure.selections import find_selections

_NUMBERS_TOGETHER = 2**18  # in one tensor of a block of samples


class Lowered:
    """Our forward pass, in NumPy."""

    def __init__(self, model: Model, examples: Mapping[str, Example], names: Sequence[str]) -> None:
        self.inputs = {name: variable(name, math.prod(e.shape)) for name, e in examples.items()}
        given: dict[str, Tensor] = {}
        batch = max(example.batch for example in examples.values())
        for port in model.inputs:
            example = examples[port.name]
            tensor = example.tensor(self.inputs[port.name], port)
            if batch > 1 and example.axis is not None:
                tensor = tensor.view(partial(np.repeat, repeats=batch, axis=example.axis))
            given[port.name] = from_pairs(tensor) if port.is_complex else tensor
        tensors = model.graph.tensors()
        graph = gs.Graph(model.graph.nodes, model.graph.inputs, [tensors[name] for name in names])
        made = lower(dataclasses.replace(model, graph=graph), given, names)
        kept = {
            name: as_pairs(tensor)
            for name, tensor in zip(names, made, strict=True)
            if hasattr(tensor, "shape") and tensor.size
        }
        self.shapes = {name: tensor.shape for name, tensor in kept.items()}
        self.outputs = find_selections([flat_node(tensor) for tensor in kept.values()])

    def __call__(self, sample: Tensors, dtype: type = np.float32) -> Tensors:
        return self._together([sample], dtype)[0]

    def each(self, samples: Sequence[Tensors], dtype: type = np.float32) -> list[Tensors]:
        """Small samples go together, which spreads the cost of walking the graph."""
        widest = max([1, *[node.size for node in ancestors(self.outputs)]])
        count = max(1, _NUMBERS_TOGETHER // widest)
        blocks = (samples[start : start + count] for start in range(0, len(samples), count))
        return [tensors for block in blocks for tensors in self._together(block, dtype)]

    def _together(self, samples: Sequence[Tensors], dtype: type) -> list[Tensors]:
        given: dict[Node, Array] = {
            node: np.stack([sample[name].ravel() for sample in samples]).astype(dtype)
            for name, node in self.inputs.items()
        }
        values = evaluate(self.outputs, given, dtype)
        rows = {
            name: np.broadcast_to(value, (len(samples), math.prod(shape))).reshape(-1, *shape)
            for (name, shape), value in zip(self.shapes.items(), values, strict=True)
        }
        return [{name: each[i, ...] for name, each in rows.items()} for i in range(len(samples))]
