"""Gives each step its rule, and so maps the differences of the inputs to those of every node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnxcshap.errors import UnsupportedError
from onnxcshap.graph.node import ZERO, Node, ancestors, originating_in, variable
from onnxcshap.graph.primitives import (
    Function,
    Scan,
    linear,
    rebuild,
    results,
    scan_of,
    step_of,
    substitute,
)
from onnxcshap.graph.routines import routine_of
from onnxcshap.multipliers.linearity import checked
from onnxcshap.multipliers.registry import Settings, Site

# A forward node's value at the sample, or at the reference.
ValueAt = Callable[[Node], Node]


def recomputed(outputs: Sequence[Node], params: Mapping[Node, Node]) -> ValueAt:
    """Looks values up by computing them again from these stand-ins for the inputs."""
    nodes = ancestors(outputs)
    nodes += [value for node in nodes if node.op in ("step", "scan") for value in results(node)]
    return dict(zip(nodes, substitute(nodes, params), strict=True)).__getitem__


def _scan(node: Node, dx: Sequence[Node], at: Sequence[ValueAt], settings: Settings) -> list[Node]:
    """A scan of the body's rules. Each turn recomputes the body from the carries it began with."""
    scan = scan_of(node)
    params, carries = scan.body.params, scan.carries
    histories = results(node)[len(scan.sizes) - carries :]
    moving = [i for i in range(len(params)) if i < carries or dx[i] is not ZERO]
    differences = {params[i]: variable("difference", params[i].size) for i in moving}
    sides = [{param: variable(side, param.size) for param in params} for side in "xr"]
    x, r = (recomputed(scan.body.outputs, side) for side in sides)
    tangents = linearise(scan.body.outputs, differences, x, r, settings)
    body = Function(
        (*differences.values(), *[param for side in sides for param in side.values()]),
        tuple(tangents.get(output, ZERO) for output in scan.body.outputs),
    )
    rows = [side(value) for side in at for value in (*histories, *node.args[carries:])]
    linearised = Scan(body, carries, scan.length, scan.row_sizes, scan.backwards)
    return linearised(*[dx[i] for i in moving], *rows)


def _step(node: Node, dx: Sequence[Node], at: Sequence[ValueAt], settings: Settings) -> list[Node]:
    if all(difference is ZERO for difference in dx):  # as a gradient is behind a TopK's places
        return [ZERO] * len(step_of(node).sizes)
    rule = settings.rule_for(step_of(node).rule)
    if rule is None:
        raise UnsupportedError(
            f"{node.origin}: {settings.method} has no rule {step_of(node).rule!r}"
        )
    x, r = ([side(arg) for arg in node.args] for side in at)
    fx, fr = ([side(value) for value in results(node)] for side in at)
    site = Site(step_of(node), x, r, dx, fx, fr, settings)
    return checked(rule(site), site, node.origin)


def _linear(node: Node, tangents: Mapping[Node, Node], x: ValueAt) -> Node:
    """The node's own operation on the differences. Constant terms, such as a bias, drop out."""
    if node.op == "linear":
        return linear(tangents[node.args[0]], node.layer.unbiased)
    if node.op == "call":
        routine = routine_of(node)
        moves = [a in tangents and i not in routine.indices for i, a in enumerate(node.args)]
        args = [tangents[a] if moves[i] else x(a) for i, a in enumerate(node.args)]
        return routine(*args) if any(moves) else ZERO
    factors = {"mul": (0, 1), "div": (1,), "where": (0,)}.get(node.op, ())
    args = [tangents.get(a) or (x(a) if i in factors else ZERO) for i, a in enumerate(node.args)]
    return rebuild(node, args)


def linearise(
    outputs: Sequence[Node],
    differences: Mapping[Node, Node],
    x: ValueAt,
    r: ValueAt,
    settings: Settings,
) -> dict[Node, Node]:
    """The difference of each node that varies, as a linear map of the inputs' differences."""
    tangents = dict(differences)
    for node in ancestors(outputs):
        if node in tangents or not any(arg in tangents for arg in node.args):
            continue
        with originating_in(node.origin):
            if node.op in ("step", "scan"):
                dx = [tangents.get(arg, ZERO) for arg in node.args]
                values = (_step if node.op == "step" else _scan)(node, dx, (x, r), settings)
                tangents.update(zip(results(node), values, strict=True))
            else:
                tangents[node] = _linear(node, tangents, x)
    return tangents
