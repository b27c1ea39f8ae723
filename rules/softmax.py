"""The rules for softmax. Without a varying mask it is log-softmax, then exp as an activation."""

from __future__ import annotations

from onnxcshap.graph.formula import exp, finite_or_zero, log, maximum, minimum, where
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import StepKind
from onnxcshap.graph.softmax import across_rows
from onnxcshap.multipliers.registry import Site, rule
from onnxcshap.structure.masks import SoftmaxRows

_WIDEST_GAP = 1e20  # so that the mean stays a normal float32 number


def _logarithmic_mean(at_x: Node, at_r: Node) -> Node:
    """(p − q) / (log p − log q), from the logarithms."""
    gap = minimum(abs(at_x - at_r), _WIDEST_GAP)
    return finite_or_zero(
        exp(maximum(at_x, at_r)) * where(gap > 0, -(-gap).apply("expm1") / gap, 1)
    )


@rule(StepKind.LOG_SOFTMAX)
def log_softmax(site: Site) -> list[Node]:
    """Δy = Δx − Σ w·Δx, with w in proportion to the logarithmic mean of the two probabilities.

    This is the rescale rule through exp, sum and log, taken on normalised logits. The weights lie
    in [0, 1] however saturated the softmax is, and a shift of all logits changes nothing.
    """
    (at_x,), (at_r,), (dx,), length = site.fx, site.fr, site.dx, site.step.detail_as(int)
    mean = _logarithmic_mean(at_x, at_r)
    return [dx - across_rows("add", mean / across_rows("add", mean, length) * dx, length)]


@rule(StepKind.MASKED_SOFTMAX)
def masked_softmax(site: Site) -> list[Node]:
    """An entry that is masked at one end only owes its whole change to its mask.

    The others follow their logits as in the plain rule, and make up for what the row gains.
    """
    sums, (d_logits, d_closed, *_) = site.step.detail_as(SoftmaxRows).sums, site.dx
    logs = [side[2] - log(sums(exp(side[2]))) for side in (site.x, site.r)]
    flips = site.x[1] - site.r[1]
    rise = finite_or_zero(site.fx[0]) - finite_or_zero(site.fr[0])
    mean = where(flips.equals(0), _logarithmic_mean(*logs), 0)
    own = where(mean > 0, mean * d_logits, 0) + where(flips.equals(0), 0, rise / flips) * d_closed
    return [own - finite_or_zero(mean / sums(mean)) * sums(own)]
