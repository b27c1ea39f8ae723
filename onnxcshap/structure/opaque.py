"""A model that cannot be lowered, as one operation that ONNX Runtime runs.

That is enough for the methods that only run the model.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import InputError, ModelError
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.session import RuntimeRefusal, Session, Tensors
from onnxcshap.frontend.tensor import Addressed, Tensor, is_integer
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import take
from onnxcshap.graph.routines import Routine
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.structure.example import Example, feed


class RuntimeCall(Routine):
    """Takes each input, and gives the outputs end to end. Examples run one at a time, since
    nothing is known of how the model treats a batch."""

    def __init__(self, model: Model, examples: Mapping[str, Example], names: Sequence[str]) -> None:
        self.examples, self.names = examples, names
        self._session = Session(model.source, model, names, model.is_cut, threads=None)
        rng, probe = np.random.default_rng(0), {}
        for port in model.inputs:
            example, is_whole = examples[port.name], is_integer(port.dtype) or port.dtype == bool
            shape = example.shape
            probe[port.name] = np.full(shape, example.value or 1) if is_whole else rng.random(shape)
        self.shapes = {name: array.shape for name, array in self._outputs(probe).items()}

    def _outputs(self, example: Tensors) -> Tensors:
        found = self._session(feed(self.examples, [example]))
        for name in (name for name in self.names if name not in found):
            raise self._varies(name, "is empty or holds no numbers")
        batch = max(each.batch for each in self.examples.values())
        return {name: a[:1] if a.shape[:1] == (batch,) else a for name, a in found.items()}

    def _varies(self, name: str, fault: str) -> InputError:
        return InputError(
            f"the output {name!r} {fault}; explain a tensor of fixed size before it, such as the "
            "scores before they are filtered (--output-tensor)"
        )

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def _row(self, rows: Sequence[Array]) -> Array:
        try:
            found = self._outputs(dict(zip(self.examples, rows, strict=True)))
        except RuntimeRefusal as error:
            raise ModelError(f"ONNX Runtime cannot run the model on this data: {error}") from None
        for name in (name for name, array in found.items() if array.shape != self.shapes[name]):
            shapes = f"{self.shapes[name]} and {found[name].shape}"
            raise self._varies(name, f"has a shape that depends on the data, such as {shapes}")
        return np.concatenate([array.ravel() for array in found.values()])

    def run(self, xp: Any, *arrays: Any) -> Any:
        batch = np.broadcast_shapes(*[array.shape[:-1] for array in arrays])
        spread = [np.broadcast_to(on_host(a), (*batch, a.shape[-1])) for a in arrays]
        rows = [self._row([array[at] for array in spread]) for at in np.ndindex(batch)]
        return xp.asarray(np.array(rows, arrays[0].dtype).reshape(*batch, -1))


def opaque_outputs(
    model: Model, examples: Mapping[str, Example], nodes: Mapping[str, Node], names: Sequence[str]
) -> dict[str, Tensor]:
    call = RuntimeCall(model, examples, names)
    result, sizes = call(*[nodes[name] for name in examples]), map(math.prod, call.shapes.values())
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return {
        name: Addressed.of(take(result, Index.counting(end - start, start)), shape, np.float32)
        for (name, shape), (start, end) in zip(call.shapes.items(), spans, strict=True)
    }
