"""Merges the real layers that spell one complex layer, with its bias and batch norm, into one."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnxcshap.graph.evaluate import one_period
from onnxcshap.graph.index import Index, positions
from onnxcshap.graph.layer import Layer
from onnxcshap.graph.node import Node, ancestors, consumers, originating_in
from onnxcshap.graph.primitives import inside_scans, linear, pack, rebuild, rewrite, take
from onnxcshap.graph.stencil import Stencil, Window, box, hull
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.spans import length

_NARROW = 8  # a grouped layer with fewer channels in a group runs better as elementwise work


@dataclass(frozen=True)
class _Term:
    """Some of a linear node's channels, each scaled."""

    node: Node
    columns: Array
    scale: Array  # (groups, channels)


@dataclass(frozen=True)
class _ByChannel:
    """A value that is, channel by channel, a sum of terms over one stencil, plus a bias."""

    stencil: Stencil
    places: Index  # the stencil's outputs that it has
    terms: tuple[_Term, ...]
    bias: Array  # (groups, channels)

    def scaled(self, factor: Array | float) -> _ByChannel:
        terms = tuple(replace(term, scale=term.scale * factor) for term in self.terms)
        return replace(self, terms=terms, bias=self.bias * factor)

    @property
    def channels(self) -> Hashable:
        """Equal for values that differ only in their places."""
        terms = [(t.node, t.columns.tobytes(), t.scale.tobytes()) for t in self.terms]
        return frozenset(terms), self.bias.tobytes()

    def per_channel(self, constant: Node) -> Array | None:
        """Its values as (groups, channels), if they are the same at each position."""
        values = one_period(constant)
        if values.size == 1:
            return np.broadcast_to(values.ravel(), self.bias.shape)
        rows = np.resize(values, math.lcm(values.size, self.bias.size)).reshape(
            -1, *self.bias.shape
        )
        return rows[0] if (rows == rows[0]).all() and np.isfinite(rows[0]).all() else None


def _of_layer(node: Node) -> _ByChannel:
    groups, _, _, channels = node.layer.weights.shape
    term = _Term(node, np.arange(channels), np.ones((groups, channels)))
    stencil = node.layer.stencil
    return _ByChannel(
        stencil, Index.counting(stencil.outputs), (term,), np.zeros((groups, channels))
    )


def _of_take(node: Node, whole: _ByChannel) -> _ByChannel | None:
    """The same channels at each of some positions. Positions left out are never computed."""
    groups, channels = whole.bias.shape
    if node.index.padded or not node.index.injective:
        return None
    rows, columns = np.divmod(node.index.at(positions(min(channels + 1, node.size))), channels)
    width = int(np.argmax(rows != rows[0])) or len(rows)
    if node.size % (groups * width):
        return None
    firsts = Index.strided((node.size // (groups * width), groups * width)).through(node.index)
    places = firsts.through(Index.strided((whole.places.size, 1), (groups * channels, 0)))
    chosen = columns[:width]
    in_groups = (places, groups * channels), (Index.counting(groups), channels), (Index(chosen), 1)
    if Index.grid(*in_groups) != node.index:
        return None
    terms = tuple(_Term(t.node, t.columns[chosen], t.scale[:, chosen]) for t in whole.terms)
    return _ByChannel(whole.stencil, places.through(whole.places), terms, whole.bias[:, chosen])


def _of_sum(a: _ByChannel, b: _ByChannel) -> _ByChannel | None:
    same_places = a.stencil == b.stencil and a.places == b.places
    if not same_places or a.bias.shape != b.bias.shape:
        return None
    terms: dict[tuple[Node, bytes], _Term] = {}
    for term in (*a.terms, *b.terms):
        key = term.node, term.columns.tobytes()
        terms[key] = replace(term, scale=term.scale + terms[key].scale) if key in terms else term
    return replace(a, terms=tuple(terms.values()), bias=a.bias + b.bias)


def _affine(node: Node, forms_of: Mapping[Node, _ByChannel]) -> _ByChannel | None:
    if node.op == "linear":
        return _of_layer(node)
    forms = [forms_of.get(arg) for arg in node.args]
    if node.op not in ("take", "neg", "add", "sub", "mul", "div") or not any(forms):
        return None
    first, last = forms[0], forms[-1]
    if first and node.op in ("take", "neg"):
        return _of_take(node, first) if node.op == "take" else first.scaled(-1)
    if first and last and node.op in ("add", "sub"):
        return _of_sum(first, last.scaled(-1) if node.op == "sub" else last)
    form, other = (first, node.args[1]) if first else (last, node.args[0])
    assert form is not None
    number = None if other.axes else form.per_channel(other)
    if number is None or (node.op == "div" and not (first and number.all())):
        return None
    if node.op in ("mul", "div"):
        return form.scaled(number if node.op == "mul" else 1 / number)
    if node.op == "sub":
        form, number = (form, -number) if first else (form.scaled(-1), number)
    return replace(form, bias=form.bias + number)


def _exits(outputs: Sequence[Node]) -> dict[Node, _ByChannel]:
    """The affine values that something else reads. None derives from another: that would double
    the work of the layer behind both."""
    nodes = ancestors(outputs)
    users = consumers(nodes)
    forms: dict[Node, _ByChannel] = {}
    for node in nodes:
        if node.axes and (form := _affine(node, forms)):
            forms[node] = form

    def is_exit(node: Node) -> bool:
        return node in outputs or any(u not in forms or u.op == "linear" for u in users[node])

    while True:
        exits = {node for node in forms if is_exit(node)}
        derived: set[Node] = set()
        for node in forms:
            if node.op != "linear" and any(arg in exits or arg in derived for arg in node.args):
                derived.add(node)
        if not derived:
            return {node: form for node, form in forms.items() if node in exits}
        forms = {node: form for node, form in forms.items() if node not in derived}


@dataclass(frozen=True)
class _Merger:
    """The values that one merged layer will give."""

    exits: dict[Node, _ByChannel]

    @property
    def layers(self) -> list[Node]:
        found = {term.node for form in self.exits.values() for term in form.terms}
        return sorted(found, key=lambda node: node.serial)

    @property
    def fan_in(self) -> dict[Node, int]:
        return {node.args[0]: node.layer.weights.shape[2] for node in self.layers}

    @cached_property
    def forms(self) -> dict[Hashable, _ByChannel]:
        return {form.channels: form for form in self.exits.values()}

    def pays(self) -> bool:
        groups, taps, _, channels = self.layers[0].layer.weights.shape
        columns = sum(form.bias.size for form in self.forms.values())
        before = sum(node.layer.weights.size for node in self.layers)
        narrow = groups > 1 and channels < _NARROW
        return not narrow and taps * sum(self.fan_in.values()) * columns <= before

    def layer(self, stencil: Stencil, dtype: Any) -> Layer:
        forms = list(self.forms.values())
        bias = np.concatenate([form.bias for form in forms], axis=1)
        return Layer(stencil, self._weights(forms, dtype), bias if bias.any() else None)

    def _weights(self, forms: Sequence[_ByChannel], dtype: Any) -> Array:
        first, term = self.layers[0].layer.weights, forms[0].terms[0]
        groups, taps, _, channels = first.shape
        is_all = np.array_equal(term.columns, np.arange(channels)) and (term.scale == 1).all()
        if len(forms) == len(forms[0].terms) == 1 and is_all:  # it only gains a bias
            return first.astype(dtype, copy=False)
        rows = dict(zip(self.fan_in, _spans(list(self.fan_in.values())), strict=True))
        columns = _spans([form.bias.shape[1] for form in forms])
        # Laid out as ONNX stores filters, which makes these copies sequential.
        merged = np.zeros((groups, columns[-1].stop, sum(self.fan_in.values()), taps), dtype)
        for form, span in zip(forms, columns, strict=True):
            for term in form.terms:
                filters = term.node.layer.weights.transpose(0, 3, 2, 1)[:, term.columns]
                filters = filters.astype(dtype, copy=False)
                filters *= term.scale.astype(dtype)[..., None, None]
                merged[:, span, rows[term.node.args[0]]] += filters
        return merged.transpose(0, 3, 2, 1)

    def build(self, sources: Sequence[Node], dtype: Any) -> dict[Node, Node]:
        whole = self.layers[0].layer.stencil
        needed = hull([form.places for form in self.exits.values()], whole.output_shape)
        layer = self.layer(Stencil(tuple(map(Window.part, whole.windows, needed))), dtype)
        computed = box(needed, whole.output_shape).inverse(whole.outputs)
        groups, _, fan_in, fan_out = layer.weights.shape
        rows = layer.stencil.inputs * groups
        places = [
            Index.strided((rows, fan_in), (length(span), 1), start=span.start)
            for span in _spans(list(self.fan_in.values()))
        ]
        merged = linear(pack(list(zip(sources, places, strict=True)), rows * fan_in), layer)
        widths = [form.bias.shape[1] for form in self.forms.values()]
        spans = dict(zip(self.forms, _spans(widths), strict=True))

        def elements(form: _ByChannel) -> Index:
            span = spans[form.channels]
            columns = Index.strided((groups, fan_out), (length(span), 1), start=span.start)
            return Index.grid((form.places.through(computed), groups * fan_out), (columns, 1))

        return {node: take(merged, elements(form)) for node, form in self.exits.items()}


def _spans(widths: Sequence[int]) -> list[slice]:
    return [slice(end - width, end) for width, end in zip(widths, np.cumsum(widths), strict=True)]


def merge_layers(outputs: Sequence[Node], dtype: Any) -> list[Node]:
    outputs = inside_scans(outputs, partial(merge_layers, dtype=dtype))
    groups: dict[object, dict[Node, _ByChannel]] = defaultdict(dict)
    for node, form in _exits(outputs).items():
        sources = frozenset(term.node.args[0] for term in form.terms)
        groups[form.stencil, len(form.bias), sources][node] = form
    mergers = [_Merger(exits) for exits in groups.values()]
    sharing = Counter(node for merger in mergers for node in merger.layers)
    chosen = {
        node: merger
        for merger in mergers
        if all(sharing[layer] == 1 for layer in merger.layers) and merger.pays()
        for node in merger.exits
    }
    new: dict[Node, Node] = {}

    def change(node: Node, args: list[Node]) -> Node:
        if node in chosen and node not in new:
            with originating_in(chosen[node].layers[0].origin):
                new.update(chosen[node].build([new[s] for s in chosen[node].fan_in], dtype))
        return new.setdefault(node, new.get(node) or rebuild(node, args))

    return rewrite(outputs, change)
