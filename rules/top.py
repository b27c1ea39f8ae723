"""The rules for the k greatest keys of a row, and for their places.

A rank gets another holder only if some keys pass others. For each j, some have entered the first j
ranks on the way from r to x, and as many have left them. What the former gained on the latter is
the margin of j. It is a running sum over the ranks, so the cost follows k.
"""

from __future__ import annotations

from onnxcshap.graph.formula import finite_or_zero, maximum, minimum, where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import ZERO, Node, total
from onnxcshap.graph.primitives import StepKind, sized, take
from onnxcshap.graph.routines import CumulativeSum, MatMul
from onnxcshap.graph.top import Top
from onnxcshap.multipliers.registry import Site, rule

from .rank_slopes import MOST_PLAYERS, RankSlopes
from .winners import share_along

_FEWEST_PLAYERS = 64
_PLAYERS_FOR_A_RANK = 3
_MASKED = 1000  # times the size of the ranked keys, below them
_MOST_SLOPES = 2**20


def _before(top: Top, by_rank: Node) -> Node:
    """The value at the rank above, and 0 at the first."""
    ranks = Index.counting(top.count - 1, 1).inverse(top.count) if top.count > 1 else None
    rows = Index.counting(top.rows), top.count
    return take(by_rank, Index.grid(rows, (ranks, 1))) if ranks else ZERO


def _unmasked(site: Site, top: Top) -> list[Node]:
    """x, r and their differences, with keys that a mask has sent far down raised to the lowest
    ranked one. Coalitions with too few open keys would otherwise give values of the mask's size."""
    first = Index.strided((top.rows, top.count), (top.length, 0))
    high = take(maximum(site.fx[0], site.fr[0]), first)
    low = take(minimum(site.fx[0], site.fr[0]), first.shifted(top.count - 1))
    (at_x,), (at_r,), floor = site.x, site.r, low - _MASKED * (high - low + abs(low))
    x, r = (where(keys < floor, low, keys) for keys in (at_x, at_r))
    kept = where(minimum(at_x, at_r) < floor, finite_or_zero((x - r) / (at_x - at_r)), 1)
    return [x, r, kept * site.dx[0]]


def _shapley_values(site: Site, top: Top) -> Node | None:
    """The change of the ranked keys, unless that costs too much. In a long row, the players are
    the keys that rank best at either end: the others seldom matter in any coalition."""
    rows, length = top.rows, top.length
    players = min(length, max(_FEWEST_PLAYERS, _PLAYERS_FOR_A_RANK * top.count))
    slopes = RankSlopes(rows, players, top.count)
    if players > MOST_PLAYERS or slopes.size > _MOST_SLOPES:
        return None
    x, r, dx = _unmasked(site, top)
    if players < length:
        order, best = Top(rows, length, length), Top(rows, length, players)
        places = best(-minimum(*[order(-order(end[0])) for end in (site.x, site.r)]))
        x, r, dx = (best.pick.read(keys, places) for keys in (x, r, dx))
    return MatMul(rows, top.count, players, 1)(slopes(x, r), dx)


@rule(StepKind.TOP)
def top_k(site: Site) -> list[Node]:
    """The values get Shapley values. A place owes its jump to the keys that passed each other."""
    top, (x,), (r,), (dx,) = site.step.detail_as(Top), site.x, site.r, site.dx

    def at_holders(keys: Node) -> list[Node]:
        """The margins, and the keys of each rank's holder at x and at r."""
        new, old = (top.pick.read(keys, side[1]) for side in (site.fx, site.fr))
        running = CumulativeSum(top.rows, top.count)
        return [running(sized(new - old, top.size)) if top.count > 1 else new - old, new, old]

    run, *runs = at_holders(finite_or_zero(x - r))
    change, *changes = at_holders(dx)
    if (values := _shapley_values(site, top)) is None:
        # Each rank follows its two holders, and the margins give the rest. Those that enter were
        # behind at r and are ahead at x, so this slope is at most ½ either way.
        slope = minimum(maximum(finite_or_zero(at_holders(x + r)[0] / run), -1), 1) * 0.5
        values = total(changes) * 0.5 + slope * change - _before(top, slope * change)

    # A place jumps however little the margin changes. Where that is little beside what the two
    # holders' keys do, they share the jump instead, so that the multipliers stay bounded.
    runs = [run + _before(top, run), *runs]
    changes = [change + _before(top, change), *changes]
    progress = total(share * d for share, d in zip(share_along(runs), changes, strict=True))
    return [values, (site.fx[1] - site.fr[1]) * progress]


@rule(StepKind.TOP, method="gradient")
def top_k_gradient(site: Site) -> list[Node]:
    """Each rank passes on its holder. A place has no derivative."""
    return [site.step.detail_as(Top).pick.read(site.dx[0], site.fx[1]), ZERO]
