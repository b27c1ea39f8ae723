"""A model that cannot be lowered, as one operation that ONNX Runtime runs.

That is enough for the methods that only run the model.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import InputError, ModelError, UnsupportedError
from onnxcshap.frontend.classifiers import MACHINE_LEARNING
from onnxcshap.frontend.model import Model
from onnxcshap.frontend.ops.refusals import RANDOM
from onnxcshap.frontend.session import RuntimeRefusal, Session, Tensors
from onnxcshap.frontend.tensor import Addressed, Tensor, is_integer
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import take
from onnxcshap.graph.routines import Routine
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.structure.example import Example, feed

_OPERATIONS_A_SECOND = 1e9
_RUNS_REPEATED = 4  # which cover the references, the samples and the first mixes
_ROUNDING = 1e-3  # of the largest output; threads may add in any order
_BY_ROW = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Sigmoid")


def _keeps_rows_apart(model: Model, examples: Mapping[str, Example]) -> bool:
    """Tree ensembles and the like do so by definition, and are far faster on many rows at once."""
    shapes = [port.dims or () for port in model.inputs]
    return (
        all(len(dims) == 2 and isinstance(dims[0], str) for dims in shapes)
        and all(example.axis == 0 for example in examples.values())
        and all(
            node.domain == MACHINE_LEARNING
            or node.op in _BY_ROW
            or (node.op == "Concat" and node.attrs.get("axis") == 1)
            for node in model.graph.nodes
        )
    )


class RuntimeCall(Routine):
    """Takes each input, and gives the outputs end to end. Examples run one at a time, unless it is
    known how the model treats a batch."""

    def __init__(
        self,
        model: Model,
        examples: Mapping[str, Example],
        names: Sequence[str],
        advice: Sequence[str],
    ) -> None:
        self.examples, self.names, self.advice = examples, names, advice
        self._session = Session(model.source, model, names, model.is_cut, threads=None)
        self._is_by_row, self._runs = _keeps_rows_apart(model, examples), itertools.count()
        rng, probe = np.random.default_rng(0), {}
        for port in model.inputs:
            example, is_whole = examples[port.name], is_integer(port.dtype) or port.dtype == bool
            guess = 1 if is_whole else rng.random(example.shape)
            probe[port.name] = np.full(
                example.shape, guess if example.value is None else example.value
            )
        start = time.perf_counter()
        try:
            self.shapes = {name: array.shape for name, array in self._outputs(probe).items()}
        except RuntimeRefusal as error:
            raise RuntimeRefusal(f"A trial on random data fails: {error}") from None
        self._seconds = time.perf_counter() - start

    def _outputs(self, example: Tensors) -> Tensors:
        found = self._session(feed(self.examples, [example]))
        for name in (name for name in self.names if name not in found):
            raise self._refusal(f"the output {name!r} is empty for some data, or holds no numbers")
        batch = max(each.batch for each in self.examples.values())
        return {name: a[:1] if a.shape[:1] == (batch,) else a for name, a in found.items()}

    def _refusal(self, fault: str) -> InputError:
        cure = "explain a tensor of fixed size before it (--output-tensor)"
        return InputError(". ".join([f"{fault}; {cure}", *self.advice]))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def work(self) -> int:
        return int(self._seconds * _OPERATIONS_A_SECOND)

    def _row(self, rows: Sequence[Array]) -> Array:
        found = self._outputs(dict(zip(self.examples, rows, strict=True)))
        for name in (name for name, array in found.items() if array.shape != self.shapes[name]):
            raise self._refusal(
                f"the output {name!r} has a shape that depends on the data, such as "
                f"{self.shapes[name]} and {found[name].shape}"
            )
        return np.concatenate([array.ravel() for array in found.values()])

    def _rows(self, tables: Sequence[Array]) -> Array:
        count = len(tables[0])
        if self._is_by_row:
            found = self._session(dict(zip(self.examples, tables, strict=True)))
            if sum(array.size for array in found.values()) == count * self.size:
                return np.hstack([array.reshape(count, -1) for array in found.values()])
        return np.array([self._row(rows) for rows in zip(*tables, strict=True)])

    def _check_repeats(self, rows: Sequence[Array], first: Array) -> None:
        first, second = (np.nan_to_num(a.astype(float)) for a in (first, self._row(rows)))
        if not np.allclose(first, second, 0, _ROUNDING * abs(first).max()):
            lines = [f"two runs of the model on the same data differ: {RANDOM}", *self.advice]
            raise UnsupportedError("\n".join(lines))

    def run(self, xp: Any, *arrays: Any) -> Any:
        batch = np.broadcast_shapes(*[array.shape[:-1] for array in arrays])
        spread = [np.broadcast_to(on_host(a), (*batch, a.shape[-1])) for a in arrays]
        tables = [array.reshape(-1, array.shape[-1]) for array in spread]
        try:
            found = self._rows(tables)
            if next(self._runs) < _RUNS_REPEATED:
                self._check_repeats([table[-1] for table in tables], found[-1])
        except RuntimeRefusal as error:
            raise ModelError(f"ONNX Runtime cannot run the model on this data: {error}") from None
        return xp.asarray(found.astype(arrays[0].dtype).reshape(*batch, -1))


def opaque_outputs(
    model: Model,
    examples: Mapping[str, Example],
    nodes: Mapping[str, Node],
    names: Sequence[str],
    advice: Sequence[str],
) -> dict[str, Tensor]:
    call = RuntimeCall(model, examples, names, advice)
    result, sizes = call(*[nodes[name] for name in examples]), map(math.prod, call.shapes.values())
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return {
        name: Addressed.of(take(result, Index.counting(end - start, start)), shape, np.float32)
        for (name, shape), (start, end) in zip(call.shapes.items(), spans, strict=True)
    }
