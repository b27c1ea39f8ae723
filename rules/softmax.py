"""The rule for log-softmax. Softmax is its exponential, which is an activation."""

from __future__ import annotations

from onnxcshap.graph.formula import exp, finite_or_zero, maximum, where
from onnxcshap.graph.node import Node
from onnxcshap.graph.softmax import across_rows
from onnxcshap.multipliers.registry import Site, rule


@rule("log-softmax")
def log_softmax(site: Site) -> list[Node]:
    """Δy = Δx − Σ w·Δx, with w in proportion to the logarithmic mean of the two probabilities.

    This is the rescale rule through exp, sum and log, taken on normalised logits. The weights lie
    in [0, 1] however saturated the softmax is, and a shift of all logits changes nothing.
    """
    (at_x,), (at_r,), (dx,), length = site.fx, site.fr, site.dx, site.step.detail_as(int)
    gap = abs(at_x - at_r)
    mean = finite_or_zero(
        exp(maximum(at_x, at_r)) * where(gap > 0, -(-gap).apply("expm1") / gap, 1)
    )
    return [dx - across_rows("add", mean / across_rows("add", mean, length) * dx, length)]
