"""The model's own outputs, which the exported file returns beside the contributions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxcshap.errors import ModelError
from onnxcshap.frontend.complex_tensor import as_pairs
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.tensor import Tensor, flat_node
from onnxcshap.graph.index import positions
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import inline_steps, take
from onnxcshap.structure.network import Network, lower_example
from onnxcshap.structure.selections import find_selections


@dataclass(frozen=True)
class Output:
    node: Node
    shape: tuple[int, ...]  # for one sample, less a leading batch axis

    @classmethod
    def of(cls, node: Node, shape: Sequence[int], network: Network) -> Output:
        batched = any(example.batch for example in network.examples.values())
        return cls(node, tuple(shape[1:] if batched and shape[:1] == (1,) else shape))


def explained_outputs(network: Network, output: Node, name: str) -> dict[str, Output]:
    """The explained tensor, or its two parts, as the model lays them out."""
    layout, shape = network.output_layout, network.output_shape
    if layout is None:
        return {name: Output.of(output, shape, network)}
    real = positions(*shape)
    tables = layout.packed(real + 1j * (real + math.prod(shape)))
    return {n: Output.of(take(output, t.astype(int)), t.shape, network) for n, t in tables.items()}


def other_outputs(model: Model, network: Network, names: Sequence[str]) -> dict[str, Output]:
    """Those of these outputs that are tensors which the primitives can compute."""

    def lowered(wanted: Sequence[str]) -> dict[str, Tensor]:
        with contextlib.suppress(ModelError):
            return lower_example(model, network.examples, network.inputs, wanted) if wanted else {}
        return {}

    found = lowered(names) or {n: t for name in names for n, t in lowered([name]).items()}
    tensors = {name: as_pairs(t) for name, t in found.items() if t.size and t.dtype.kind != "O"}
    nodes = inline_steps(find_selections([flat_node(tensor) for tensor in tensors.values()]))
    return {
        name: Output.of(node, tensor.shape, network)
        for (name, tensor), node in zip(tensors.items(), nodes, strict=True)
    }
