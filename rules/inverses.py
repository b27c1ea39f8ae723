"""The rules for the matrix inverse Y = A⁻¹, and for products with it."""

from __future__ import annotations

from onnxcshap.graph.formula import where
from onnxcshap.graph.index import Index
from onnxcshap.graph.inversion import Inverse
from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import StepKind, reduce, take
from onnxcshap.graph.routines import MatMul
from onnxcshap.graph.softmax import across_rows
from onnxcshap.multipliers.registry import Site, rule
from onnxcshap.structure.solves import Solve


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


@rule(StepKind.SOLVE)
def solve(site: Site) -> list[Node]:
    """The rule of a gain, for y = Y·c: the mean Y leans to the strong end, and c to the faint."""
    found, body = site.step.detail_as(Solve), site.step.body
    product, size = body.outputs[0].attr, site.x[found.factor].size
    count = product.stack if isinstance(product, MatMul) else size  # of separate products

    def gain(whole: Node) -> Node:
        (sizes,) = found.view(across_rows("add", abs(whole), found.inverse.order**2))
        return reduce(
            "add", abs(sizes), Index.transposing((count, size // count), [1, 0]), size // count
        )

    at_x, at_r = gain(site.x[2]), gain(site.r[2])
    weights = [where(at_x + at_r > 0, end / (at_x + at_r), 0.5) for end in (at_r, at_x)]
    means = []
    for i, (x, r) in enumerate(zip(site.x[:2], site.r, strict=False)):
        spread = Index.strided((count, 1), (x.size // count, 0))
        of_x, of_r = (take(w, spread) for w in (weights if i == found.factor else weights[::-1]))
        means.append(of_x * x + of_r * r)
    return [body(site.dx[0], means[1], ZERO)[0] + body(means[0], site.dx[1], ZERO)[0]]


@rule(StepKind.INVERSE, method="gradient")
def inverse_gradient(site: Site) -> list[Node]:
    """dY = −Y·dA·Y."""
    times, (y,) = site.step.detail_as(Inverse).product, site.fx
    return [-times(times(y, site.dx[0]), y)]


@rule(StepKind.INVERSE, method="lrp")
def inverse_relevance(site: Site) -> list[Node]:
    """Y = Y·A·Y, taken as a linear map of A, which passes on all of Y."""
    return [-inverse_gradient(site)[0]]
