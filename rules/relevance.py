"""Layer-wise relevance propagation (Bach et al., 2015).

A value's relevance is the value times its multiplier, so no rule divides by a layer's output.
"""

from __future__ import annotations

from onnxcshap.graph.formula import finite_or_zero, maximum, minimum, where
from onnxcshap.graph.node import ZERO, Node, total
from onnxcshap.graph.primitives import StepKind
from onnxcshap.multipliers.affine import Affine
from onnxcshap.multipliers.linearise import linearise, recomputed
from onnxcshap.multipliers.registry import ANY_STEP, Site, rule

from . import gradients
from .signs import signed_terms
from .winners import share_along


@rule(StepKind.ACTIVATION, StepKind.TWO_PLAYER, ANY_STEP, method="lrp")
def activation(site: Site) -> list[Node]:
    """The derivative, corrected along z to pass on all of g(z) − g(0); g(0) counts as a bias."""
    moving = site.orders()[0]
    at_zero = site.step.body(*[ZERO if i in moving else x for i, x in enumerate(site.x)])
    shares = dict(zip(moving, share_along([site.x[i] for i in moving]), strict=True))
    changes = []
    for value, origin, slopes in zip(site.fx, at_zero, gradients.jacobian(site), strict=True):
        missing = value - finite_or_zero(origin) - total(slopes[i] * site.x[i] for i in moving)
        is_noise = abs(missing) <= abs(value) * (2 * site.settings.epsilon)
        missing = where(is_noise, 0, finite_or_zero(missing))
        changes.append(total((slopes[i] + missing * shares[i]) * site.dx[i] for i in moving))
    return changes


@rule(StepKind.PRODUCT, method="lrp")
def product(site: Site) -> list[Node]:
    """Each factor gets half."""
    return [gradients.product(site)[0] * 0.5]


@rule(StepKind.EPSILON, method="lrp")
def epsilon(site: Site) -> list[Node]:
    """A term t of the sum z gets t / (z + ε·sign z) of its relevance."""
    affine = site.step.detail_as(Affine)
    maps, size = affine.maps, abs(site.fx[0])
    at_x = recomputed(maps.outputs, dict(zip(maps.params, site.x, strict=True)))
    moving = dict(zip(maps.params[: affine.moving], site.dx, strict=False))
    change = linearise(maps.outputs, moving, at_x, at_x, site.settings)[maps.outputs[0]]
    stabiliser = affine.options.epsilon
    return [size / (size + stabiliser) * change if stabiliser else change]


@rule(StepKind.ALPHA_BETA, StepKind.Z_PLUS, method="lrp")
def alpha_beta(site: Site) -> list[Node]:
    """The positive terms share α of the relevance, and the negative ones −β. z⁺ has no bias."""
    affine = site.step.detail_as(Affine)
    (value,), (change,) = (
        signed_terms(affine, site.x, site.x, each, affine.never_negative)
        for each in (site.x, site.dx)
    )
    bias = ZERO if site.step.rule == StepKind.Z_PLUS else value.bias
    positive, negative = value.positive + maximum(bias, 0), value.negative + minimum(bias, 0)
    alpha, beta = ZERO + affine.options.alpha, ZERO + affine.options.beta
    if not affine.has_weights:  # a plain sum whose terms have one sign neither gains nor loses
        alpha, beta = where(negative < 0, alpha, 1), where(positive > 0, beta, -1)
    up, down = (finite_or_zero(site.fx[0] / side) for side in (positive, negative))
    return [alpha * up * change.positive - beta * down * change.negative]
