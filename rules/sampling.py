"""The rules for reading a table at coordinates that depend on the input."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcshap.graph.formula import finite_or_zero, sign, where
from onnxcshap.graph.node import ZERO, Node, total
from onnxcshap.graph.primitives import StepKind
from onnxcshap.graph.sampling import Sampling
from onnxcshap.multipliers.registry import Site, legs, rule


def _secant(site: Site, table: Node, axis: int, start: Sequence[Node], end: Sequence[Node]) -> Node:
    """As for an activation, the derivative stands in where it accounts for the rise."""
    sampling = site.step.detail_as(Sampling)
    run, last = sampling.pick.spread(end[axis] - start[axis]), sampling.pick.spread(end[axis])
    rise = sampling.read(table, end) - sampling.read(table, start)
    derivative = sampling.read(table, end, axis)
    if derivative is ZERO:
        return finite_or_zero(rise / run)
    sizes = total(map(abs, sampling.terms(table, end))) + abs(derivative * last)
    agrees = abs(derivative * run - rise) <= sizes * (8 * site.settings.epsilon)
    return finite_or_zero(where(agrees, derivative, rise / run))


def _of_indices(site: Site) -> Node:
    """The distance between two indices means nothing. If the table's share and the coordinates'
    cancelled in it, the next reader would scale both up. So each gets a share of the net change."""
    sampling, (x, *at_x), (r, *at_r) = site.step.detail_as(Sampling), site.x, site.r
    spread = sampling.pick.spread
    moves = [(sampling.read(x - r, at), sampling.read(site.dx[0], at)) for at in (at_x, at_r)]
    moves += [(spread(a - b), spread(d)) for a, b, d in zip(at_x, at_r, site.dx[1:], strict=True)]
    moves = [(run, d) for run, d in moves if d is not ZERO]
    share = finite_or_zero((site.fx[0] - site.fr[0]) / total(abs(sign(run)) for run, _ in moves))
    return total(finite_or_zero(share / run) * d for run, d in moves)


@rule(StepKind.SAMPLING)
def sampled(site: Site) -> list[Node]:
    """A two-player game of the table and the coordinates, which move one at a time, both ways."""
    sampling, (d_table, *d_at) = site.step.detail_as(Sampling), site.dx
    moving = [axis for axis, difference in enumerate(d_at) if difference is not ZERO]
    if not moving:
        return [sampling.read(d_table, site.x[1:])]
    if sampling.holds_indices:
        return [_of_indices(site)]
    change = total(sampling.read(d_table, side[1:]) for side in (site.x, site.r)) * 0.5
    table = site.x[0] if d_table is ZERO else (site.x[0] + site.r[0]) * 0.5
    orders = [moving, moving[::-1]] if len(moving) > 1 else [moving]
    slopes = dict.fromkeys(moving, ZERO)
    for order in orders:
        for axis, start, end in legs(site.x[1:], site.r[1:], order):
            slopes[axis] += _secant(site, table, axis, start, end) / len(orders)
    return [change + total(slopes[axis] * sampling.pick.spread(d_at[axis]) for axis in moving)]


@rule(StepKind.SAMPLING, method="gradient")
def sampled_gradient(site: Site) -> list[Node]:
    """The table's differences, sampled, and the slope of the interpolation along each axis."""
    sampling, (table, *at), (d_table, *d_at) = site.step.detail_as(Sampling), site.x, site.dx
    moves = [sampling.read(table, at, i) * sampling.pick.spread(d) for i, d in enumerate(d_at)]
    return [sampling.read(d_table, at) + total(moves)]


@rule(StepKind.SAMPLING, method="lrp")
def sampled_relevance(site: Site) -> list[Node]:
    """All goes to the entries that are read, and nothing to the coordinates."""
    return [site.step.detail_as(Sampling).read(site.dx[0], site.x[1:])]
