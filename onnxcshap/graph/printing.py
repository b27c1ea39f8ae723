"""A graph as text, a line for each node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from onnxcshap.graph.node import Axes, Node, Variable, ancestors
from onnxcshap.graph.primitives import scan_of


@cache
def _axis_names(axes: int) -> list[str]:
    return [str(axis.name).lower() for axis in Axes if axis & axes]


def _detail(node: Node) -> str:
    if node.op == "input":
        return ascii(node.attr_as(Variable).name)
    if node.op == "reduce":
        return f"{node.reduction.combine} of {node.reduction.rows} rows"
    return "" if node.op in ("constant", "pack") or node.attr is None else repr(node.attr)


def _lines(outputs: Mapping[str, Node], indent: str) -> Iterator[str]:
    names: dict[Node, str] = {}
    for number, node in enumerate(ancestors(outputs.values())):
        if node.op == "literal":
            names[node] = f"{node.number:g}"
            continue
        names[node] = f"%{number}"
        shape = [*_axis_names(node.axes), str(node.size)]
        operands = ", ".join(filter(None, [*[names[arg] for arg in node.args], _detail(node)]))
        source = f"  # {ascii(node.origin)[1:-1]}" if node.origin else ""
        yield f"{indent}{names[node]}[{', '.join(shape)}] = {node.op}({operands}){source}"
        if node.op == "scan":
            body = {f"result {i}": output for i, output in enumerate(scan_of(node).body.outputs)}
            yield from _lines(body, indent + "    ")
    for name, node in outputs.items():
        yield f"{indent}return {name!a} = {names[node]}"


def format_graph(outputs: Mapping[str, Node]) -> str:
    return "\n".join(_lines(outputs, ""))
