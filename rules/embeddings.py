"""The rule for an embedding: a constant table that input tokens read."""

from __future__ import annotations

from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import StepKind, take
from onnxcshap.multipliers.registry import Site, rule


@rule(StepKind.LOOKUP)
def lookup(site: Site) -> list[Node]:
    """The secant (E[x] − E[r]) / (x − r), so a token's value is the sum over its embedding."""
    (at_x,), (at_r,), dx = site.fx, site.fr, site.dx[0]
    token = Index.strided((dx.size, 1), (at_x.size // dx.size, 0))
    run = take(site.x[0] - site.r[0], token)
    return [where(run.equals(0), 0, (at_x - at_r) / run) * take(dx, token)]
