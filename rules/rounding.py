"""Keeps a quantiser's rounding error out of the slopes.

The secant across one level is steep wherever x is close to r, and after a few layers of those
the values are noise. So the slope is that of the step without its rounding, and the error that
this leaves out is shared along the change of a few neighbouring elements, which is seldom small.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from onnxcshap.graph.formula import finite_or_zero, maximum
from onnxcshap.graph.node import ZERO, Node, ancestors, total
from onnxcshap.graph.primitives import Function, rewrite
from onnxcshap.graph.softmax import across_rows
from onnxcshap.multipliers.registry import Site

_NEIGHBOURS = 8  # at most. Tensors lie channels last, so these are mostly at one position.
_FINE = 254  # levels, less one. Between fewer, the rounding is the function and not its noise.


def _fine_rounding(last: Node) -> Node | None:
    """Of a quantiser with many levels that ends in this node. ONNX's round first, as in
    `to_levels`, and QONNX's saturate first."""
    clip = last.args[0] if last.op == "rint" else last
    if clip.op != "min" or clip.args[0].op not in ("where", "max"):
        return None
    (*_, levels, low), high = clip.args[0].args, clip.args[1]
    if not (low.op == high.op == "literal" and high.number - low.number >= _FINE):
        return None
    return next((n for n in (last, levels, *levels.args[:1]) if n.op == "rint"), None)


def without_rounding(body: Function) -> Function | None:
    """None if it has no quantiser."""
    found = set(filter(None, map(_fine_rounding, ancestors(body.outputs))))

    def change(node: Node, args: list[Node]) -> Node:
        return args[0] if node in found else args[0].apply("rint")

    if not found:
        return None
    return Function(body.params, tuple(rewrite(body.outputs, change, only="rint")))


def reads_inputs(site: Site) -> bool:
    """Whether each element is one input feature's. Its error is then its own, and does no harm."""

    def mixes(node: Node) -> bool:
        return bool(node.args) and not (node.is_elementwise or node.op in ("take", "pack"))

    return not any(map(mixes, ancestors(site.dx, mixes)))


def runs_of(site: Site) -> list[Node]:
    each = zip(site.x, site.r, site.dx, strict=True)
    return [ZERO if dx is ZERO else finite_or_zero(x - r) for x, r, dx in each]


def progress(runs: Sequence[Node], differences: Sequence[Node]) -> Node:
    """A linear map of the differences that gives 1 for the runs, unless no neighbour moves."""
    size = max(run.size for run in runs)
    width = max(n for n in range(1, _NEIGHBOURS + 1) if size % n == 0)
    largest = across_rows("max", reduce(maximum, map(abs, runs)), width)
    units = [finite_or_zero(run / largest) for run in runs]  # whose squares cannot underflow
    norm = largest * across_rows("add", total(unit * unit for unit in units), width)
    along = total(finite_or_zero(u / norm) * d for u, d in zip(units, differences, strict=True))
    return across_rows("add", along, width)
