"""Rules for dividing by a value σ that may be faint at either end.

The product rule would take the mean of 1/σ, which is huge wherever the reference is faint. These
weigh each end by its σ. They keep the sum, tend to the gradient, and stay bounded as either σ
goes to 0.
"""

from __future__ import annotations

import operator
from dataclasses import replace

from onnxcshap.graph.formula import finite_or_zero, maximum, sign, sqrt, where
from onnxcshap.graph.node import Node, total
from onnxcshap.graph.primitives import StepKind
from onnxcshap.multipliers.registry import Site, rule
from onnxcshap.structure.quotients import Division

from .gradients import jacobian
from .winners import share_along


def _weights(site: Site, at_x: Node, at_r: Node) -> list[Node]:
    """Each end's weight, divided by its σ.

    The weights go as σ, which is exact for one norm of many inputs. Against a faint reference that
    doubles the gain at each norm in a row, so there they go as σ².
    """
    largest = maximum(abs(at_x), abs(at_r))
    x, r = at_x / largest, at_r / largest
    u, v = (sign(x), sign(r)) if site.step.detail_as(Division).is_alone else (x, r)
    return [finite_or_zero(end / (largest * (u * x + v * r))) for end in (u, v)]


@rule(StepKind.QUOTIENT)
def quotient(site: Site) -> list[Node]:
    """Δy = (Δc − mean(y)·Δσ) / mean(σ) for y = c/σ. Among other norms, the means are weighted."""
    (_, at_x), (_, at_r), (dc, d_sigma) = site.x, site.r, site.dx
    x, r = _weights(site, at_x, at_r)
    y_x, y_r = finite_or_zero(site.fx[0]), finite_or_zero(site.fr[0])
    return [(x + r) * dc - (r * y_x + x * y_r) * d_sigma]


@rule(StepKind.GAIN)
def gain(site: Site) -> list[Node]:
    """The same for y = c·g: the mean gain leans to the strong end, and the mean c to the faint."""
    (c_x, g_x, *of_x), (c_r, g_r, *of_r) = (map(finite_or_zero, end) for end in (site.x, site.r))
    # A gain of 0 stands for a σ of 0, which the model does not divide by.
    at_x, at_r = [*of_x, *of_r] or [finite_or_zero(1 / g) for g in (g_x, g_r)]
    x, r = _weights(site, at_x, at_r)
    x, r = (where(x.equals(0) & r.equals(0), 0.5, share) for share in (x * at_x, r * at_r))
    return [(x * g_x + r * g_r) * site.dx[0] + (r * c_x + x * c_r) * site.dx[1]]


@rule(StepKind.PHASOR)
def phasor(site: Site) -> list[Node]:
    """The derivatives at x and r, weighed by |z|; what they miss is shared out along Δz."""
    ends = [replace(site, x=side) for side in (site.x, site.r)]
    sizes = [sqrt(total(part * part for part in end.x[:2])) for end in ends]
    weights = [finite_or_zero(size / total(sizes)) for size in sizes]
    runs = [site.x[i] - site.r[i] for i in (0, 1)]
    changes = []
    for y_x, y_r, *rows in zip(site.fx, site.fr, *map(jacobian, ends), strict=True):
        slopes = [total(w * row[i] for w, row in zip(weights, rows, strict=True)) for i in (0, 1)]
        missed = y_x - y_r - total(map(operator.mul, slopes, runs))
        is_noise = abs(missed) <= (abs(y_x) + abs(y_r)) * (4 * site.settings.epsilon)
        missed = where(is_noise, 0, finite_or_zero(missed))
        shares = zip(slopes, share_along(runs), site.dx, strict=False)
        changes.append(total((slope + missed * share) * dx for slope, share, dx in shares))
    return changes
