"""The rule for a product of two values that both depend on the input."""

from __future__ import annotations

from onnxcshap.graph.formula import finite_or_zero
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import StepKind
from onnxcshap.multipliers.registry import Site, rule


@rule(StepKind.PRODUCT)
def product(site: Site) -> list[Node]:
    """A two-player game: each factor's multiplier is the mean of the other at x and at r."""
    a, b = (finite_or_zero((x + r) * 0.5) for x, r in zip(site.x, site.r, strict=True))
    da, db = site.dx
    return [site.step.body(da, b)[0] + site.step.body(a, db)[0]]
