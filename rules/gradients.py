"""The derivative at the sample. On paired reals, its transpose is 2·∂f/∂z̄ (Equation 7)."""

from __future__ import annotations

from onnxcshap.errors import UnsupportedError
from onnxcshap.graph.derivative import derivatives
from onnxcshap.graph.formula import exp, finite_or_zero, where
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import Node, total
from onnxcshap.graph.primitives import Function, StepKind, concatenate, guide, split
from onnxcshap.graph.softmax import across_rows
from onnxcshap.multipliers.registry import ANY_STEP, Site, rule
from onnxcshap.structure.selections import Selection

from .winners import Winners


def jacobian(site: Site) -> list[dict[int, Node]]:
    """Each result's derivative by each argument that moves; 0 where there is none, as at |0|."""
    body = site.step.body
    columns = {
        i: Function(body.params, tuple(derivatives(body.outputs, body.params[i])))(*site.x)
        for i in site.orders()[0]
    }
    return [
        {i: finite_or_zero(column[k]) for i, column in columns.items()}
        for k in range(len(body.outputs))
    ]


@rule(StepKind.ACTIVATION, StepKind.TWO_PLAYER, ANY_STEP, method="gradient")
def elementwise(site: Site) -> list[Node]:
    """The derivative of the step's formula."""
    return [total(slope * site.dx[i] for i, slope in row.items()) for row in jacobian(site)]


@rule(StepKind.RELU, method="gradient")
def relu(site: Site) -> list[Node]:
    """1 where x > 0, and else 0."""
    return [where(site.x[0] > 0, site.dx[0], 0)]


@rule(StepKind.PRODUCT, method="gradient")
def product(site: Site) -> list[Node]:
    """d(a·b) = da·b + a·db."""
    (a, b), (da, db) = map(finite_or_zero, site.x), site.dx
    return [site.step.body(da, b)[0] + site.step.body(a, db)[0]]


@rule(StepKind.SELECTION, method="gradient")
def selection(site: Site) -> list[Node]:
    """Each window passes on its winner."""
    return list(map(Winners(site.step.detail_as(Selection), site.x).pick, site.dx))


@rule(StepKind.LOG_SOFTMAX, method="gradient")
def log_softmax(site: Site) -> list[Node]:
    """dy = dx − Σ p·dx."""
    return [site.dx[0] - across_rows("add", exp(site.fx[0]) * site.dx[0], site.step.detail_as(int))]


@rule(StepKind.LOOKUP, method="gradient")
def lookup(site: Site) -> list[Node]:
    """None: a token has no derivative."""
    raise UnsupportedError(
        "tokens have no gradient; set the layer to their embedding, "
        "or use a method that compares with a reference, such as deepcshap or occlusion"
    )


@rule(StepKind.GUIDE, method="gradient")
def guided(site: Site) -> list[Node]:
    """Guided backpropagation (section 4): only positive gradients go back into an activation."""
    if site.step.detail is None:
        return [guide(dx) for dx in site.dx]
    together = concatenate(site.dx, site.step.sizes)
    return split(guide(together, site.step.detail_as(Index)), len(site.dx))
