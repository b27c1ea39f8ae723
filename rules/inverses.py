"""The rules for the matrix inverse Y = A⁻¹."""

from __future__ import annotations

from onnxcshap.graph.formula import where
from onnxcshap.graph.inversion import Inverse
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import StepKind
from onnxcshap.graph.softmax import across_rows
from onnxcshap.multipliers.registry import Site, rule


@rule(StepKind.INVERSE)
def inverse(site: Site) -> list[Node]:
    """ΔY = −P·ΔA·Q, in both orders, with the smaller of (Yₓ, Yᵣ) and (mean(A)⁻¹, mean(Y)).

    Both pairs are exact. The first is huge where both ends are nearly singular, and the second
    where their mean is, which for covariances is never worse than the better end.
    """
    matrices, (y_x,), (y_r,) = site.step.detail_as(Inverse), site.fx, site.fr
    times, entries = matrices.product, matrices.order**2

    def size(of: Node) -> Node:
        return across_rows("add", abs(of), entries)

    of_mean, mean = matrices((site.x[0] + site.r[0]) * 0.5), (y_x + y_r) * 0.5
    by_means = size(of_mean) / size(y_x) < size(y_r) / size(mean)
    p, q = where(by_means, of_mean, y_x), where(by_means, mean, y_r)
    return [(times(times(p, site.dx[0]), q) + times(times(q, site.dx[0]), p)) * -0.5]


@rule(StepKind.INVERSE, method="gradient")
def inverse_gradient(site: Site) -> list[Node]:
    """dY = −Y·dA·Y."""
    times, (y,) = site.step.detail_as(Inverse).product, site.fx
    return [-times(times(y, site.dx[0]), y)]


@rule(StepKind.INVERSE, method="lrp")
def inverse_relevance(site: Site) -> list[Node]:
    """Y = Y·A·Y, taken as a linear map of A, which passes on all of Y."""
    return [-inverse_gradient(site)[0]]
