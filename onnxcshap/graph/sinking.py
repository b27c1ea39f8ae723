"""Moves elementwise work behind the windows that read it, so that both fuse into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, ancestors, consumers, originating_in
from onnxcshap.graph.primitives import inside_scans, presence, rebuild, rewrite, take

_MAX_COPIES = 4  # of a formula in the generated code


def _is_trivial(node: Node) -> bool:
    """One cheap operation on stored values: redoing it costs less than storing it."""
    stored = [arg for arg in node.args if arg.size]
    return node.op in ("max", "neg") and len(stored) == 1 and not stored[0].is_elementwise


def _sinkable(outputs: Sequence[Node]) -> set[Node]:
    """The elementwise nodes that are read only through a few windows that do not overlap."""
    nodes = ancestors(outputs)
    users, kept = consumers(nodes), set(outputs)
    windows: dict[Node, set[Index]] = {}
    for node in reversed(nodes):
        if (
            node.is_elementwise
            and node not in kept
            and all(u.op == "take" or u in windows for u in users[node])
        ):
            found = {index for user in users[node] for index in windows.get(user) or [user.index]}
            if len(found) <= _MAX_COPIES and sum(index.size for index in found) <= node.size:
                windows[node] = found
    return {*windows, *filter(_is_trivial, nodes)}


def sink_takes(outputs: Sequence[Node]) -> list[Node]:
    outputs = inside_scans(outputs, sink_takes)
    sinkable = _sinkable(outputs)
    new: dict[Node, Node] = {}

    def sunk(node: Node, index: Index) -> Node:
        taken: dict[Node, Node] = {}
        for part in ancestors([node], lambda n: n not in sinkable):
            with originating_in(part.origin):
                taken[part] = (
                    rebuild(part, [taken[arg] for arg in part.args])
                    if part in sinkable
                    else take(new[part], index)
                    if part.size
                    else part
                )
        return where(presence(index), taken[node], 0) if index.padded else taken[node]

    def change(node: Node, args: list[Node]) -> Node:
        sinks = node.op == "take" and node.args[0] in sinkable
        new[node] = sunk(node.args[0], node.index) if sinks else rebuild(node, args)
        return new[node]

    return rewrite(outputs, change)
