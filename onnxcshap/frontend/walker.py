"""Walks the ONNX graph, lowering each node that the outputs need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from onnxcshap.errors import ModelError, UnsupportedError
from onnxcshap.frontend.complex_tensor import lower_standard
from onnxcshap.frontend.folding import can_fold, fold
from onnxcshap.frontend.limits import MAX_UNROLLED, OutOfMemory, TooLongToUnroll, within_memory
from onnxcshap.frontend.loops import lower_each_turn
from onnxcshap.frontend.model import Model, quietly
from onnxcshap.frontend.registry import LOWERINGS, OnnxNode, Subgraph
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.graph.node import originating_in
from onnxcshap.plumbing.plugins import load_plugins


@dataclass(frozen=True)
class Refusal:
    node: str
    reason: str


class UnsupportedNodes(UnsupportedError):
    """Every node that has no rule, in one error."""

    def __init__(self, refusals: Sequence[Refusal], advice: Sequence[str] = ()) -> None:
        self.refusals, self.advice = tuple(dict.fromkeys(refusals)), tuple(advice)
        listed = "".join(f"\n  {refusal.node}: {refusal.reason}" for refusal in self.refusals)
        count, listed = len(self.refusals), "\n".join([listed, *advice])
        super().__init__(f"{count} node{'s' * (count > 1)} cannot be explained:{listed}")

    def __reduce__(self) -> tuple[Any, ...]:
        """An exception is otherwise rebuilt from its message."""
        return type(self), (self.refusals, self.advice), self.__dict__


def _domain(node: gs.Node) -> str:
    return "" if node.domain in (None, "ai.onnx") else str(node.domain)


def label(node: gs.Node) -> str:
    """How messages name a node: by its name, or else by what it makes."""
    op_type = ".".join(filter(None, [_domain(node), node.op]))
    return f"{op_type} {node.name or next((t.name for t in node.outputs if t.name), '')!r}"


def is_custom(node: gs.Node) -> bool:
    """Whether its operator is neither ONNX's nor ONNX Runtime's."""
    domain = _domain(node)
    return not (domain.startswith("com.microsoft") or onnx.defs.has(node.op, domain))


def foreign_operators(graph: gs.Graph) -> list[str]:
    """QONNX's and those of plug-ins, which are meant for another runtime than ONNX Runtime.
    The other custom operators that have a rule are left by a conversion that failed."""
    load_plugins()
    found = []
    for node in graph.nodes:
        if (lowering := LOWERINGS.get((_domain(node), node.op))) and is_custom(node):
            home = lowering.__module__
            found += [node.op] * (home.endswith(".qonnx") or not home.startswith("onnxcshap."))
        for inner in node.attrs.values():
            found += foreign_operators(inner) if isinstance(inner, gs.Graph) else []
    return list(dict.fromkeys(found))


def tensors_read(node: gs.Node) -> Iterator[gs.Tensor]:
    """The node's inputs, and what its subgraphs take from outside."""
    yield from (tensor for tensor in node.inputs if tensor.name)
    for graph in node.attrs.values():
        if isinstance(graph, gs.Graph):
            yield from _captures(graph)


def _captures(graph: gs.Graph) -> list[gs.Tensor]:
    own = {t.name for t in graph.inputs} | {t.name for node in graph.nodes for t in node.outputs}
    read = [*[tensor for node in graph.nodes for tensor in tensors_read(node)], *graph.outputs]
    return [t for t in read if t.name not in own and not isinstance(t, gs.Constant)]


def needed_nodes(graph: gs.Graph, outputs: Sequence[gs.Tensor]) -> list[gs.Node]:
    """The nodes behind these outputs, in the file's order where that is a running order."""
    makers = {t.name: i for i, node in enumerate(graph.nodes) for t in node.outputs if t.name}
    needs: dict[int, list[int]] = {}
    pending = [makers[t.name] for t in outputs if t.name in makers]
    while pending:
        if (i := pending.pop()) not in needs:
            needs[i] = [makers[t.name] for t in tensors_read(graph.nodes[i]) if t.name in makers]
            pending += needs[i]
    order = sorted(needs)
    if any(need >= i for i in needs for need in needs[i]):
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise ModelError(
                f"the graph has a cycle at {label(graph.nodes[error.args[1][0]])}"
            ) from None
    return [graph.nodes[i] for i in order]


def nodes_on_data(model: Model) -> Iterator[gs.Node]:
    """The nodes behind the first output that read the inputs' values, and not just their shapes."""
    varying = {port.name for port in model.inputs}
    for node in needed_nodes(model.graph, model.graph.outputs[:1]):
        if node.op not in ("Shape", "Size") and any(t.name in varying for t in tensors_read(node)):
            varying.update(tensor.name for tensor in node.outputs)
            yield node


class _Walk:
    """One graph's walk. A tensor behind a refused node has the value None."""

    def __init__(
        self, opsets: Mapping[str, int], given: Mapping[str, Tensor], runs: Counter[int]
    ) -> None:
        self.opsets, self.runs = opsets, runs
        self.values: dict[str, Tensor | None] = dict(given)
        self.refusals: list[Refusal] = []

    def run(self, graph: gs.Graph, outputs: Sequence[gs.Tensor]) -> list[Tensor]:
        nodes = needed_nodes(graph, outputs)
        self.runs[id(graph)] += len(nodes) + 1
        if self.runs[id(graph)] > MAX_UNROLLED + 2 * len(nodes):
            raise TooLongToUnroll(f"a loop unrolls past the limit of {MAX_UNROLLED:,} nodes")
        readers = Counter(
            t.name for t in [*outputs, *[t for node in nodes for t in tensors_read(node)]]
        )
        for node in nodes:
            made = self._visit(node, tuple(readers[t.name] > 0 for t in node.outputs))
            for i, tensor in enumerate(node.outputs):
                if made and readers[tensor.name] and (i >= len(made) or made[i] is None):
                    self.refusals.append(Refusal(label(node), f"no rule for its output {i}"))
                self.values[tensor.name] = made[i] if i < len(made) else None
            for tensor in tensors_read(node):  # constants may be large, so each goes when it can
                readers[tensor.name] -= 1
                if not readers[tensor.name]:
                    self.values.pop(tensor.name, None)
        if self.refusals:
            raise UnsupportedNodes(self.refusals)
        return [value for tensor in outputs if (value := self._value(tensor)) is not None]

    def _value(self, tensor: gs.Tensor) -> Tensor | None:
        if isinstance(tensor, gs.Constant) and tensor.name not in self.values:
            self.values[tensor.name] = Constant(tensor.values)
        if tensor.name not in self.values:
            raise ModelError(f"nothing in the model makes the tensor {tensor.name!r}")
        return self.values[tensor.name]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, gs.Constant):
            return Constant(value.values)
        if not isinstance(value, gs.Graph):
            return value

        def run(inputs: Sequence[Tensor], outer: Mapping[str, Tensor]) -> list[Tensor]:
            given = {t.name: tensor for t, tensor in zip(value.inputs, inputs, strict=True)}
            return _Walk(self.opsets, {**outer, **given}, self.runs).run(value, value.outputs)

        captured = {t.name: v for t in _captures(value) if (v := self._value(t)) is not None}
        return Subgraph(captured, run)

    def _visit(self, node: gs.Node, wanted: tuple[bool, ...]) -> Sequence[Tensor | None]:
        domain = _domain(node)
        lowering, misfits = LOWERINGS.get((domain, node.op)), list[object]()
        try:
            read = [self._value(tensor) for tensor in tensors_read(node)]
            if lowering is None and not can_fold(domain, node.op, read):
                raise UnsupportedError("no rule for this operator")
            if any(value is None for value in read):
                return []
            attrs = {name: self._attribute(value) for name, value in node.attrs.items()}
            inputs = [self._value(tensor) if tensor.name else None for tensor in node.inputs]
            misfits = [*attrs.values(), *[each for each in inputs if not isinstance(each, Tensor)]]
            described = OnnxNode(node.op, self.opsets.get(domain, 1), attrs, wanted)
            with originating_in(name := label(node)), within_memory(name):
                lower_node = partial(lowering or fold, described)
                if not domain:
                    lower_node = partial(lower_standard, lowering or fold, described)
                hoisted = lower_each_turn(lower_node, inputs)
                made = lower_node(*inputs) if hoisted is None else hoisted
            if not isinstance(made, Tensor | Sequence):
                raise TypeError(f"its lowering returns {type(made).__name__}, and not a Tensor")
            return [made] if isinstance(made, Tensor) else made
        except UnsupportedNodes as error:
            self.refusals += error.refusals
        except UnsupportedError as error:
            self.refusals.append(Refusal(label(node), str(error)))
        except OutOfMemory:
            raise
        except AttributeError as error:
            if not any(error.obj is given for given in misfits):
                raise  # our own fault, or a plug-in's
            cause = "is missing" if error.obj is None else "is of the wrong kind"
            raise ModelError(f"{label(node)} cannot run: an input or attribute {cause}") from error
        except (ValueError, IndexError, KeyError, TypeError, ArithmeticError) as error:
            raise ModelError(f"{label(node)} cannot run: {error}") from error
        return []


def lower(model: Model, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> list[Tensor]:
    """The named outputs of the model, as tensors over the primitives."""
    load_plugins()
    by_name = {tensor.name: tensor for tensor in model.graph.outputs}
    if not by_name.keys() >= set(outputs):  # as a stream's state is, beside an inner tensor
        by_name |= {tensor.name: tensor for node in model.graph.nodes for tensor in node.outputs}
    with quietly():
        return _Walk(model.opsets, inputs, Counter()).run(
            model.graph, [by_name[n] for n in outputs]
        )
