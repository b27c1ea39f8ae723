"""Helps a user who has named a tensor that the model lacks, or who may want another."""

from __future__ import annotations

import difflib
import re

import onnx_graphsurgeon as gs

SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")


def tensor_hint(graph: gs.Graph, name: str) -> str:
    """The end of an error message: what may have been meant by `name`."""
    results = [(node, t.name) for node in graph.nodes for t in node.outputs if t.name]
    # `inspect` shows the names of nodes, so those are what users have at hand.
    if made := [repr(result) for node, result in results if node.name == name]:
        return f"; that is a node, which makes {' and '.join(made)}"
    if "logit" in name.lower():
        ends = {output.name for output in graph.outputs}
        for node, result in reversed(results):
            if result not in ends or not node.inputs:
                continue
            if node.op in SQUASHING:
                return f"; the logits before its {node.op} are {node.inputs[0].name!r}"
            if node.op in ("Identity", "Cast"):
                ends.add(node.inputs[0].name)
    similar = [result for _, result in results if name.lower() in result.lower()]
    similar = similar[:3] or difflib.get_close_matches(name, [result for _, result in results])
    return f"; similar names are {', '.join(map(repr, similar))}" if similar else ""


def scores_behind(tensor: gs.Tensor) -> str | None:
    """If the tensor holds the indices of winning classes, the name of their scores."""
    while tensor.inputs and (node := tensor.inputs[0]).inputs:
        if node.op in ("ArgMax", "ArgMin"):
            return str(node.inputs[0].name)
        if node.op not in ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze"):
            break
        tensor = node.inputs[0]
    return None


def words_of(name: str) -> list[str]:
    """In lower case: `convCache_3` has "conv", "cache" and "3"."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
