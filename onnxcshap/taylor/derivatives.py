"""A network's gradient as a network of its own, whose gradient is then the second derivative."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxcshap.engine.job import Job
from onnxcshap.graph.node import ZERO, Node, ancestors, dependents, variable
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    concatenate,
    rebuild,
    rewrite,
    scan_of,
    sized,
)
from onnxcshap.graph.routines import routine_of
from onnxcshap.graph.transpose import is_linear_in, transpose
from onnxcshap.multipliers.linearise import linearise
from onnxcshap.structure.network import Network


def _with_histories(node: Node, args: list[Node], moving: Sequence[bool]) -> Node:
    scan = scan_of(node)
    params, carries = scan.body.params, scan.body.params[: scan.carries]
    inputs = {*carries, *[param for param, moves in zip(params, moving, strict=True) if moves]}
    scan = scan.with_histories(_in_steps(scan.body.outputs, inputs))
    return Node("scan", rebuild(node, args).args, 0, scan)


def _in_steps(outputs: Sequence[Node], inputs: set[Node]) -> list[Node]:
    """The graph, with each operation that is not linear as a step of its own."""
    varying = dependents(ancestors(outputs), inputs)

    def change(node: Node, args: list[Node]) -> Node:
        moving = [arg in varying for arg in node.args]
        if node.op == "scan" and any(moving):
            return _with_histories(node, args, moving)
        if node.op == "call" and sum(moving) > 1 and not routine_of(node).indices:
            body = Function.traced(
                lambda *params: [routine_of(node)(*params)], [a.size for a in args]
            )
            return Step(StepKind.PRODUCT, body, (node.size,))(*args)[0]
        if node.is_elementwise and any(moving) and not is_linear_in(node, varying):
            body = Function.traced(
                lambda *params: [node.elementwise(node.op, params)], [1] * len(args)
            )
            return Step(StepKind.ACTIVATION, body, (node.size,))(*args)[0]
        return rebuild(node, args)

    return rewrite(outputs, change)


def gradient_network(job: Job) -> Network:
    """Its output has a number for each slot. Its last fixed input is the target's weights."""
    network, output = job.network, job.output
    inputs = list(network.explained.values())
    differences = {node: variable("difference", node.size) for node in inputs}
    tangents = linearise([output], differences, lambda node: node, lambda node: node, job.settings)
    weights = variable("target", output.size)
    slopes = transpose([tangents.get(output, ZERO)], [weights], list(differences.values()))
    sizes = [node.size for node in inputs]
    (gradient,) = _in_steps([sized(concatenate(slopes, sizes), sum(sizes))], set(inputs))
    return replace(
        network,
        fixed={**network.fixed, "": weights},
        output=gradient,
        output_shape=(gradient.size,),
        output_layout=None,
    )
