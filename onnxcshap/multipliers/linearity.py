"""Checks what a rule gives: transposing a map that is not linear would go wrong in silence."""

from __future__ import annotations

from collections.abc import Container, Sequence

from onnxcshap.errors import RuleError
from onnxcshap.graph.node import ZERO, Node, ancestors, dependents
from onnxcshap.graph.transpose import is_affine
from onnxcshap.multipliers.registry import Site

_FIRST_TERM = {"add": 0, "sub": 0, "pack": 0, "where": 1}  # the arguments from there on add up


def _fault(node: Node, moving: Container[Node]) -> str | None:
    if not is_affine(node, moving) and node.op not in ("guide", "scan", "result"):
        return f"applies {node.op!r} to a difference"
    terms = node.args[_FIRST_TERM.get(node.op, len(node.args)) :]
    if any(term not in moving and term is not ZERO for term in terms):
        return "adds a term that has no difference as a factor"
    return None


def checked(changes: Sequence[Node], site: Site, origin: str) -> list[Node]:
    """The changes of a step's results, if they are linear in `site.dx`."""
    subject = f"{origin}: the rule {site.step.rule!r}"
    if (
        not isinstance(changes, Sequence)
        or len(changes) != len(site.fx)
        or not all(isinstance(change, Node) for change in changes)
    ):
        raise RuleError(
            f"{subject} must return a list of {len(site.fx)}, a formula for each result"
        )
    # A view of a view, or a double minus, is built straight on what lies behind a difference.
    differences = set(ancestors(site.dx, lambda node: node.op not in ("take", "pack", "neg")))
    given = {*site.x, *site.r, *site.fx, *site.fr, *differences}
    nodes = [node for node in ancestors(changes, given.__contains__) if node not in given]
    moving = dependents(nodes, differences - {ZERO})
    faults = [_fault(node, moving) for node in nodes if node in moving]
    if any(change not in moving and change is not ZERO for change in changes):
        faults.append("gives a result that has no difference as a factor")
    if fault := next(filter(None, faults), None):
        raise RuleError(
            f"{subject} is not linear in site.dx: it {fault}; "
            "write each result as a sum of slope * site.dx[i]"
        )
    return list(changes)
