"""Where DeepLIFT (Shrikumar, Greenside and Kundaje, 2017) departs from DeepCSHAP."""

from __future__ import annotations

from dataclasses import replace

from onnxcshap.graph.node import ZERO, Node, total
from onnxcshap.graph.primitives import StepKind
from onnxcshap.multipliers.affine import Affine
from onnxcshap.multipliers.registry import Site, legs, rule
from onnxcshap.structure.selections import Selection

from .activations import secants, values_on_the_way
from .signs import signed_terms
from .winners import Winners, share_along


@rule(StepKind.SELECTION, method="deeplift")
def selection(site: Site) -> list[Node]:
    """A window's whole change goes to the position with the greatest key, at x or at r."""
    pick = Winners(site.step.detail_as(Selection), site.x, site.r).pick
    x, r, dx = ([pick(part) for part in parts] for parts in (site.x, site.r, site.dx))
    shares = share_along([a - b for a, b in zip(x, r, strict=True)])
    progress = total(share * d for share, d in zip(shares, dx, strict=True))
    return [d + ((site.fx[i] - x[i]) - (site.fr[i] - r[i])) * progress for i, d in enumerate(dx)]


@rule(StepKind.REVEAL_CANCEL, method="deeplift")
def reveal_cancel(site: Site) -> list[Node]:
    """The positive and the negative terms of an activation's argument play a two-player game."""
    affine = site.step.detail_as(Affine)
    count = len(affine.maps.outputs)
    x, r, dx = (nodes[count:] for nodes in (site.x, site.r, site.dx))
    changes = [ZERO if d is ZERO else a - b for a, b, d in zip(x, r, dx, strict=True)]
    rises, d_rises = (signed_terms(affine, x, changes, each) for each in (changes, dx))
    site = replace(site, x=site.x[:count], r=site.r[:count], dx=site.dx[:count])
    site = replace(site, step=affine.feeds or site.step)
    values, orders = values_on_the_way(site), site.orders()

    def mean_slopes(part: int, *spans: tuple[list[Node], list[Node]]) -> list[Node]:
        both = [secants(site, part, a, b, (values(a), values(b))) for a, b in spans]
        return [total(slopes) / (2 * len(orders)) for slopes in zip(*both, strict=True)]

    results = [ZERO] * len(site.fx)
    for part, start, end in (leg for order in orders for leg in legs(site.x, site.r, order)):
        risen, fallen = list(start), list(start)
        risen[part] = start[part] + rises[part].positive
        fallen[part] = end[part] - rises[part].positive
        positive = mean_slopes(part, (start, risen), (fallen, end))
        negative = mean_slopes(part, (start, fallen), (risen, end))
        for k, (up, down) in enumerate(zip(positive, negative, strict=True)):
            results[k] += down * site.dx[part] + (up - down) * d_rises[part].positive
    return results
