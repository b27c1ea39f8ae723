"""Collects ONNX nodes, subgraphs and constants, under names that no tensor of the user's has."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxcshap.plumbing.arrays import Array

_HASHED = 1021


class _Contents:
    """An array as a key. It is hashed by a few entries, and compared bit by bit, with no copy."""

    def __init__(self, array: Array) -> None:
        self._form, self._bits = (array.dtype, array.shape), array.view(f"u{array.itemsize}")

    def __hash__(self) -> int:
        return hash((self._form, self._bits.flat[:: 1 + self._bits.size // _HASHED].tobytes()))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Contents)
            and self._form == other._form
            and np.array_equal(self._bits, other._bits)
        )


class Builder:
    """Equal nodes and equal constants are made once. All constants belong to the main graph."""

    def __init__(self, taken: Collection[str]) -> None:
        self._prefix = "v"
        while any(name.startswith(self._prefix) for name in taken):
            self._prefix += "_"
        self._serials = itertools.count()
        self._constants: dict[Hashable, gs.Variable] = {}
        self._made: ChainMap[Hashable, gs.Variable] = ChainMap()
        self._graphs = [gs.Graph(name="explainer")]
        self._arrays: dict[str, Array] = {}

    @property
    def graph(self) -> gs.Graph:
        """The graph that new nodes go into."""
        return self._graphs[-1]

    @property
    def arrays(self) -> dict[str, Array]:
        """The constants that are read. They are not in the graph: a protobuf may not hold them."""
        return {v.name: self._arrays[v.name] for v in self._constants.values() if v.outputs}

    def variable(self, dtype: Any = None, shape: Sequence[int] | None = None) -> gs.Variable:
        return gs.Variable(f"{self._prefix}{next(self._serials)}", dtype, shape)

    def constant(self, array: Array) -> gs.Variable:
        key = _Contents(array)
        if key not in self._constants:
            self._constants[key] = variable = self.variable()
            self._arrays[variable.name] = array
        return self._constants[key]

    def matrix(self, array: Array) -> gs.Variable:
        """A constant that is stored once if the backward pass wants its transpose."""
        stored = self._constants.get(_Contents(array.T))
        if stored is None:
            return self.constant(array)
        transposed = self.variable()
        self._graphs[0].nodes.append(gs.Node("Transpose", inputs=[stored], outputs=[transposed]))
        return transposed

    def add(
        self,
        op: str,
        inputs: Sequence[gs.Variable | Sequence[int]],
        outputs: Sequence[gs.Variable],
        label: str = "",
        **attributes: Any,
    ) -> None:
        """A list among the inputs is an int64 constant. A runtime's errors show the label."""
        tensors = [
            x if isinstance(x, gs.Variable) else self.constant(np.array(x, np.int64))
            for x in inputs
        ]
        self.graph.nodes.append(gs.Node(op, label, attributes, tensors, list(outputs)))

    def node(self, op: str, *inputs: gs.Variable | Sequence[int], **attributes: Any) -> gs.Variable:
        names = [x.name if isinstance(x, gs.Variable) else tuple(x) for x in inputs]
        key = op, *names, repr(attributes)
        if key not in self._made:
            self._made[key] = self.variable()
            self.add(op, inputs, [self._made[key]], **attributes)
        return self._made[key]

    @contextmanager
    def subgraph(self) -> Iterator[gs.Graph]:
        """Nodes made inside go into a new graph, which sees all that is around it."""
        self._graphs.append(gs.Graph(name=self.variable().name))
        self._made = self._made.new_child()
        yield self.graph
        self._made = self._made.parents
        self._graphs.pop()
