"""The rules for the k greatest keys of a row, and for their places.

A rank gets another holder only if some keys pass others. For each j, some have entered the first j
ranks on the way from r to x, and as many have left them. What the former gained on the latter is
the margin of j. It is a running sum over the ranks, so the cost follows k.
"""

from __future__ import annotations

from onnxcshap.graph.formula import finite_or_zero, maximum, minimum
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import ZERO, Node, total
from onnxcshap.graph.primitives import StepKind, sized, take
from onnxcshap.graph.routines import CumulativeSum
from onnxcshap.graph.top import Top
from onnxcshap.multipliers.registry import Site, rule

from .winners import share_along

_TRUST = 4  # of the margin, against the keys' own moves


def _before(top: Top, by_rank: Node) -> Node:
    """The value at the rank above, and 0 at the first."""
    ranks = Index.counting(top.count - 1, 1).inverse(top.count) if top.count > 1 else None
    rows = Index.counting(top.rows), top.count
    return take(by_rank, Index.grid(rows, (ranks, 1))) if ranks else ZERO


@rule(StepKind.TOP)
def top_k(site: Site) -> list[Node]:
    """A rank follows its two holders, and owes its jump to the margins of the keys that passed."""
    top, (x,), (r,), (dx,) = site.step.detail_as(Top), site.x, site.r, site.dx

    def at_holders(keys: Node) -> list[Node]:
        """The margins, and the keys of each rank's holder at x and at r."""
        new, old = (top.pick.read(keys, side[1]) for side in (site.fx, site.fr))
        running = CumulativeSum(top.rows, top.count)
        return [running(sized(new - old, top.size)) if top.count > 1 else new - old, new, old]

    run, *runs = at_holders(finite_or_zero(x - r))
    change, *changes = at_holders(dx)
    # Those that enter were behind at r and are ahead at x, so the ratio is at most ½ either way.
    slope = minimum(maximum(finite_or_zero(at_holders(x + r)[0] / run), -1), 1) * 0.5
    values = total(changes) * 0.5 + slope * change - _before(top, slope * change)

    # A place jumps however little the margin changes. Where that is little beside what the two
    # holders' keys do, they share the jump instead, so that the multipliers stay bounded.
    runs = [(run + _before(top, run)) * _TRUST, *runs]
    changes = [(change + _before(top, change)) * _TRUST, *changes]
    progress = total(share * d for share, d in zip(share_along(runs), changes, strict=True))
    return [values, (site.fx[1] - site.fr[1]) * progress]


@rule(StepKind.TOP, method="gradient")
def top_k_gradient(site: Site) -> list[Node]:
    """Each rank passes on its holder. A place has no derivative."""
    return [site.step.detail_as(Top).pick.read(site.dx[0], site.fx[1]), ZERO]
