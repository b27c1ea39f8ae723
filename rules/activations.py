"""Rules for elementwise functions of one real or complex value, or of two real ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxcshap.graph.derivative import derivatives
from onnxcshap.graph.formula import finite_or_zero, maximum, where
from onnxcshap.graph.node import ZERO, Node, total
from onnxcshap.graph.primitives import Function, StepKind
from onnxcshap.multipliers.registry import Site, legs, rule

from .rounding import progress, reads_inputs, runs_of, without_rounding


@rule(StepKind.RELU)
def relu(site: Site) -> list[Node]:
    """The rescale rule, (relu x − relu r) / (x − r), in a form without cancellation."""
    (x,), (r,), (dx,) = site.x, site.r, site.dx
    rise = maximum(x, 0) + maximum(r, 0)
    return [where(rise > 0, rise / (abs(x) + abs(r)), 0) * dx]


def secants(
    site: Site,
    part: int,
    start: Sequence[Node],
    end: Sequence[Node],
    ends: Sequence[Sequence[Node]],
) -> list[Node]:
    """Each result's slope along one leg.

    A difference quotient is noise where the difference is tiny. So the derivative halfway stands
    in wherever it accounts for the rise as well as rounding lets anyone tell, and only there:
    across a kink or a jump the quotient stays, however short the leg.
    """
    body, moving = site.step.body, site.orders()[0]
    run = end[part] - start[part]
    middle = [*start[:part], start[part] + run * 0.5, *start[part + 1 :]]
    gradient = {
        i: Function(body.params, tuple(derivatives(body.outputs, body.params[i])))(*middle)
        for i in moving
    }
    slopes = []
    for k, (first, last) in enumerate(zip(*ends, strict=True)):
        sensitivity = total(finite_or_zero(abs(gradient[i][k] * middle[i])) for i in moving)
        rounding = (abs(first) + abs(last) + 2 * sensitivity) * (2 * site.settings.epsilon)
        derivative, rise = gradient[part][k], last - first
        agrees = abs(derivative * run - rise) <= rounding
        slopes.append(finite_or_zero(where(agrees, derivative, rise / run)))
    return slopes


def values_on_the_way(site: Site) -> Callable[[Sequence[Node]], list[Node]]:
    """The step as a function of any point between r and x."""
    g = site.step.body
    at_x, at_r = g(*site.x), g(*site.r)

    def values(point: Sequence[Node]) -> list[Node]:
        if list(point) in (list(site.x), list(site.r)):
            return g(*point)
        # The model never visits a mixed point, so it need not be finite there.
        halfway = zip(g(*point), at_x, at_r, strict=True)
        return [where(value.is_finite(), value, (a + b) * 0.5) for value, a, b in halfway]

    return values


def _along(site: Site, orders: Sequence[Sequence[int]]) -> list[Node]:
    values = values_on_the_way(site)
    slopes = [[ZERO] * len(site.dx) for _ in site.fx]
    for order in orders:
        for part, start, end in legs(site.x, site.r, order):
            along_leg = secants(site, part, start, end, (values(start), values(end)))
            for row, slope in zip(slopes, along_leg, strict=True):
                row[part] += slope / len(orders)
    return [total(slope * dx for slope, dx in zip(row, site.dx, strict=True)) for row in slopes]


@rule(StepKind.ACTIVATION)
def activation(site: Site) -> list[Node]:
    """Equation 15: with z = Re x + i·Im r, the parts give g(z) − g(r) and g(x) − g(z)."""
    body, orders = site.step.body, site.orders()
    if (smooth := without_rounding(body)) is None or reads_inputs(site):
        return _along(site, orders)
    unrounded, runs = replace(site, step=replace(site.step, body=smooth)), runs_of(site)
    explained = _along(replace(unrounded, dx=runs), orders)
    errors = [a - b - c for a, b, c in zip(body(*site.x), body(*site.r), explained, strict=True)]
    shared = progress(runs, site.dx)
    return [d + error * shared for d, error in zip(_along(unrounded, orders), errors, strict=True)]


@rule(StepKind.TWO_PLAYER)
def two_player(site: Site) -> list[Node]:
    """The Shapley values of two unrelated arguments: the mean over both orders."""
    return _along(site, site.orders(symmetric=True))
