"""Cuts a graph down to what some elements of its outputs depend on: their receptive field."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from onnxcshap.graph.index import Index
from onnxcshap.graph.index_sets import enclosing, support
from onnxcshap.graph.node import ZERO, Node, ancestors, originating_in, variable
from onnxcshap.graph.primitives import (
    StepKind,
    is_step,
    linear,
    pack,
    rebuild,
    reduce,
    results,
    sized,
    step_of,
    take,
)
from onnxcshap.graph.restriction import restricted
from onnxcshap.graph.routines import CumulativeSum, Fourier
from onnxcshap.graph.softmax import log_softmax_step
from onnxcshap.graph.stencil import Stencil, Window, box, hull
from onnxcshap.structure.selections import Selection

Part = tuple[Node, Index]  # some elements of a node

_SKETCH_POSITIONS = 2**9  # that a layer of a sketch reads
_SKETCH_TERMS = 4
_LONG_SUM = 2**12


def _is_elementwise_step(node: Node) -> bool:
    if node.op != "step" or is_step(node, StepKind.MASKED_SOFTMAX, StepKind.SELECTION):
        return False
    body = step_of(node).body
    inside = ancestors(body.outputs)
    return all(param.size == 1 for param in body.params) and all(
        each.is_elementwise or each.op in ("input", "literal") for each in inside
    )


def _columns(index: Index, rows: int, elements: Index, chosen: range) -> Index:
    """Of an index of so many rows: these elements of the chosen rows."""
    size = index.size // rows
    return Index.grid((box([chosen], [rows]), size), (elements, 1)).through(index)


def _middle(span: range, most: int) -> range:
    return span[max(0, (len(span) - most) // 2) :][:most]


def _whole_rows(elements: Index, size: int, width: int) -> Index:
    """The rows of this width that have any of the elements."""
    return support(elements.through(Index.strided((size // width, 1), (width, 0))), size // width)


class Crop:
    """`outputs` are the wanted parts, as a graph of the new `inputs`.

    A sketch also leaves out the far reaches of layers and of sums over positions. Its values are
    then not the graph's, but its cost does not grow with the image.
    """

    def __init__(
        self, wanted: Sequence[Part], known: Container[Node] = (), is_sketch: bool = False
    ) -> None:
        """The `known` nodes count as inputs."""
        self.is_sketch = is_sketch
        self._wanted: dict[Node, list[Index]] = defaultdict(list)
        self._kept: dict[Node, Index] = {}
        self._stencils: dict[Node, Stencil] = {}
        self._reads: dict[Node, list[Index | None]] = {}  # of each argument; None for all of it
        self._new: dict[Node, Node] = {}
        self._values: dict[Node, list[Node]] = {}  # of each step and scan
        self.inputs: dict[Node, Part] = {}  # for each old one: the new one, and its elements
        for node, elements in wanted:
            self._want(node, elements)
        nodes = ancestors([node for node, _ in wanted], lambda n: n in known or not n.axes)
        leaves = {node for node in nodes if node in known or node.op == "input"}
        for node in reversed(nodes):
            if node in self._wanted and node.axes:
                self._plan(node, node in leaves)
        for node in nodes:
            if node in self._kept:
                with originating_in(node.origin):
                    self._build(node, node in leaves)
        self.outputs = [sized(self._part(*part), part[1].size) for part in wanted]

    def _want(self, node: Node, elements: Index | None) -> None:
        if node.axes and not (elements and elements.is_empty):
            size = _size(node)
            self._wanted[node].append(support(elements or Index.counting(size), size))

    def _plan(self, node: Node, is_leaf: bool) -> None:
        kept = enclosing(list(dict.fromkeys(self._wanted.pop(node)))).present()
        if is_leaf:
            self._kept[node] = kept
            return
        self._kept[node], self._reads[node] = self._needs(node, kept)
        for arg, elements in zip(node.args, self._reads[node], strict=True):
            self._want(arg, elements)

    def _needs(self, node: Node, kept: Index) -> tuple[Index, list[Index | None]]:
        """The elements to compute, and what those read of each argument."""
        if node.is_elementwise or _is_elementwise_step(node):
            return kept, [kept] * len(node.args)
        if node.op == "result" and _is_cropped(node.args[0]):
            return kept, [kept]
        if node.op == "take":
            return kept, [kept.through(node.index)]
        if node.op == "pack":
            return kept, [kept.through(place.inverse(node.size)) for place in node.places]
        if node.op == "reduce":
            index, rows = node.reduction.index, node.reduction.rows
            return kept, [_columns(index, rows, kept, self._terms(node))]
        if is_step(node, StepKind.SELECTION):
            pool = step_of(node).detail_as(Selection)
            return kept, [_columns(pool.members, pool.players, kept, range(pool.players))] * len(
                node.args
            )
        if node.op == "linear":
            return self._layer_needs(node, kept)
        if width := _row_width(node):
            kept = _whole_rows(kept, _size(node), width).present().widened(width)
            return kept, [kept]
        return Index.counting(_size(node)), [None] * len(node.args)

    def _terms(self, node: Node) -> range:
        """A short sum along memory may be over both parts of a complex value, so stays whole."""
        index, rows = node.reduction.index, node.reduction.rows
        is_long = rows > _LONG_SUM or (rows > 4 * _SKETCH_TERMS and 1 < index.run <= node.size)
        return _middle(range(rows), _SKETCH_TERMS) if self.is_sketch and is_long else range(rows)

    def _layer_needs(self, node: Node, kept: Index) -> tuple[Index, list[Index | None]]:
        stencil, (groups, _, fan_in, fan_out) = node.layer.stencil, node.layer.weights.shape
        outputs = inputs = _whole_rows(kept, node.size, groups * fan_out).present()
        if stencil.is_pointwise:
            new = stencil if outputs.size == stencil.outputs else Stencil.pointwise(outputs.size)
        else:
            spans = hull([outputs], stencil.output_shape)
            long_axes = max(1, sum(window.outputs > 8 for window in stencil.windows))
            if self.is_sketch:
                spans = [_middle(s, round(_SKETCH_POSITIONS ** (1 / long_axes))) for s in spans]
            read = [window.needed() for window in map(Window.part, stencil.windows, spans)]
            new = Stencil(tuple(map(Window.part, stencil.windows, spans, read)))
            outputs, inputs = box(spans, stencil.output_shape), box(read, stencil.input_shape)
        self._stencils[node] = new
        return outputs.widened(groups * fan_out), [inputs.widened(groups * fan_in)]

    def _located(self, node: Node, elements: Index) -> tuple[Node, Index]:
        """A new node that holds these elements, and where."""
        if node not in self._kept:
            return (ZERO if node.axes else node), elements
        return self._new[node], elements.through(self._kept[node].inverse(node.size))

    def _part(self, node: Node, elements: Index | None) -> Node:
        if not node.size:
            return node
        elements = elements or Index.counting(node.size)
        if not node.axes and not elements.padded:
            return restricted(node, elements)
        return take(*self._located(node, elements))

    def _build(self, node: Node, is_leaf: bool) -> None:
        kept = self._kept[node]
        if is_leaf:
            self._new[node] = variable(node.origin, kept.size)
            self.inputs[node] = self._new[node], kept
        elif node.op == "result":
            source, self._new[node] = node.args[0], self._values[node.args[0]][node.position]
            self._kept[node] = (
                self._kept[source] if _is_cropped(source) else Index.counting(node.size)
            )
        elif node.op in ("step", "scan"):
            self._values[node] = self._results(node, kept)
        else:
            self._new[node] = self._value(node, kept)

    def _args(self, node: Node) -> list[Node]:
        return list(map(self._part, node.args, self._reads[node]))

    def _results(self, node: Node, kept: Index) -> list[Node]:
        if is_step(node, StepKind.SELECTION):
            pool, members = step_of(node).detail_as(Selection), self._reads[node][0]
            assert members is not None
            size = max(arg.size for arg in node.args)
            used = support(members, size).present()
            parts = [sized(self._part(arg, used), used.size) for arg in node.args]
            return replace(pool, members=members.through(used.inverse(size)))(*parts)
        args = self._args(node)
        if is_step(node, StepKind.LOG_SOFTMAX):
            return [log_softmax_step(sized(args[0], kept.size), _row_width(node))]
        if _is_elementwise_step(node):
            return replace(step_of(node), sizes=(kept.size,) * len(step_of(node).sizes))(*args)
        return results(rebuild(node, args))

    def _value(self, node: Node, kept: Index) -> Node:
        reads = [elements or kept for elements in self._reads[node]]
        if node.op == "pack":
            pieces = [(a, e, e.present()) for a, e in zip(node.args, reads, strict=True) if e.count]
            return pack([(self._part(a, at.through(e)), at) for a, e, at in pieces], kept.size)
        if node.op == "reduce":
            source, index = self._located(node.args[0], reads[0])
            return reduce(node.reduction.combine, source, index, index.size // kept.size)
        if node.op == "take":
            return self._part(node.args[0], reads[0])
        args = self._args(node)
        if node.op == "linear":
            layer = node.layer
            same = self._stencils[node] == layer.stencil
            return linear(args[0], layer if same else replace(layer, stencil=self._stencils[node]))
        if isinstance(routine := node.attr, Fourier | CumulativeSum):
            return replace(routine, rows=kept.size // _row_width(node))(sized(args[0], kept.size))
        return rebuild(node, args)


def _row_width(node: Node) -> int:
    """Of the rows that the node works on one by one, or 0."""
    if is_step(node, StepKind.LOG_SOFTMAX):
        return step_of(node).detail_as(int)
    return node.size // node.attr.rows if isinstance(node.attr, Fourier | CumulativeSum) else 0


def _is_cropped(node: Node) -> bool:
    """Whether all results of a step or scan are computed at the same elements, and no others."""
    return is_step(node, StepKind.SELECTION, StepKind.LOG_SOFTMAX) or _is_elementwise_step(node)


def _size(node: Node) -> int:
    """A step that is not cropped, or a scan, counts as one element."""
    return node.size or (step_of(node).sizes[0] if _is_cropped(node) else 1)
