"""Checks local accuracy, and finds the node to blame where it fails."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import InputError, LocalAccuracyError, OnnxCShapError
from onnxcshap.graph.evaluate import evaluate_all
from onnxcshap.graph.index import Array
from onnxcshap.graph.node import Node, ancestors, variable
from onnxcshap.graph.primitives import inline_steps
from onnxcshap.graph.routines import Lookup
from onnxcshap.methods.linearise import linearise, recomputed
from onnxcshap.methods.machine import Machine
from onnxcshap.methods.registry import Settings
from onnxcshap.methods.runner import Attribution, Runner
from onnxcshap.network import Network
from onnxcshap.residence import on_host

_OF_THE_DIFFERENCE = {4: 5e-5, 8: 1e-8}  # by the bytes of the number type
_ROUNDINGS = 32  # of the output's scale
_TF32_ROUNDINGS = 16 * 2.0**-11  # likewise


def residual(found: Attribution, contributions: Array) -> Array:
    sums = on_host(contributions.sum(-1, found.outputs.dtype))
    return np.asarray(sums - (found.outputs - found.base_values))


def misses(found: Attribution, machine: Machine) -> Array:
    """For each sample, whether some target's contributions fail to sum to its difference.

    A target that is small by cancellation is judged by the terms that cancel, but never by more
    than the largest output.
    """
    dtype, numbers = machine.dtype, np.finfo(machine.dtype)
    of_the_scale = _TF32_ROUNDINGS if machine.uses_tf32 else _ROUNDINGS * numbers.eps
    with np.errstate(all="ignore"):
        terms = np.minimum(on_host(abs(found.contributions).sum(-1)), found.largest)
        rounding = of_the_scale * np.maximum(found.scale, terms)
        allowed = _OF_THE_DIFFERENCE[dtype.itemsize] * abs(found.outputs - found.base_values)
        error = abs(residual(found, found.contributions))
        holds = np.isfinite(error) & (error <= allowed + np.fmax(rounding, numbers.tiny))
    return np.asarray(~holds.all(1))


def _first_not_finite(output: Node, values: Mapping[Node, Any]) -> Node | None:
    def is_bad(node: Node) -> bool:
        arrays = values[node] if isinstance(values[node], list) else [values[node]]
        return node.op != "literal" and not all(np.isfinite(array).all() for array in arrays)

    node = output
    while cause := next(filter(is_bad, node.args), None):
        node = cause
    return node if is_bad(output) else None


def _stray_token(values: Mapping[Node, Any]) -> str | None:
    """Describes a token that is outside the table that it reads."""
    for node in values:
        if isinstance(node.attr, Lookup):
            tokens, rows = values[node.args[0]], node.args[1].size // node.attr.width
            if (strays := tokens[(tokens < -rows) | (tokens >= rows)]).size:
                return f"{node.origin} reads token {strays[0]:.0f} from a table of {rows} rows"
    return None


def not_finite_error(
    output: Node, point: Mapping[Node, Array], role: str, number: int
) -> InputError | None:
    """Why the output is not finite at this "sample" or "reference", if it is not."""
    values = evaluate_all([output], point)
    if stray := _stray_token(values):
        return InputError(f"at {role} {number}, {stray}")
    if (node := _first_not_finite(output, values)) is None:
        return None
    cure = "; give a background of realistic samples (with none, the one reference is all zeros)"
    return InputError(
        f"the model is not finite at {role} {number}, from {node.origin} on"
        + cure * (role == "reference")
    )


def _first_loss(
    network: Network, x: Mapping[Node, Array], r: Mapping[Node, Array], settings: Settings
) -> Node | None:
    """Runs the rules forwards, and compares each node's predicted difference with its true one."""
    outputs = [network.output]
    sides = [{node: variable("side", node.size) for node in x} for _ in (x, r)]
    at_x, at_r = (recomputed(outputs, side) for side in sides)
    differences = {node: variable("difference", node.size) for node in network.explained.values()}
    tangents = linearise(outputs, differences, at_x, at_r, settings)
    nodes = [node for node in ancestors(outputs) if node in tangents]
    given = {side[node]: rows[node] for side, rows in zip(sides, (x, r), strict=True) for node in x}
    given |= {difference: x[node] - r[node] for node, difference in differences.items()}
    values = evaluate_all([f(n) for n in nodes for f in (tangents.__getitem__, at_x, at_r)], given)
    for node in nodes:
        end, start = values[at_x(node)], values[at_r(node)]
        finite = np.isfinite(end) & np.isfinite(start)
        with np.errstate(all="ignore"):
            error = np.where(finite, abs(values[tangents[node]] - (end - start)), 0)
        if not error.max() <= 1e-9 * np.where(finite, abs(end) + abs(start), 0).max():
            return node
    return None


def not_finite(found: Attribution) -> Array:
    """For each sample, whether any of its results is NaN or infinite."""
    finite = np.isfinite(found.outputs).all(1)
    for array in (found.base_values, found.contributions, found.errors, found.magnitude):
        if array is not None:
            finite &= on_host(np.isfinite(array).reshape(len(array), -1).all(1))
    return np.asarray(~finite)


def diagnose(runner: Runner, number: int, sample: Sequence[Array], sums: bool) -> OnnxCShapError:
    """The error for a sample whose results are not finite, or miss a sum that should hold."""
    network, background = runner.network, runner.background
    inputs = [*network.explained.values(), *network.fixed.values()]

    def point(rows: Sequence[Array]) -> dict[Node, Array]:
        given = [*rows, *sample[len(rows) :]]
        return {n: row.astype(np.float64)[None] for n, row in zip(inputs, given, strict=True)}

    x, references = point(sample), [point(rows) for rows in zip(*background, strict=True)]
    (output,) = inline_steps([network.output])
    points = itertools.chain(
        [(x, "sample", number)],
        [(r, "reference", i) for i, r in enumerate(references)],
        ((point(p), "a mix of a reference and sample", number) for p in runner.suspects(sample)),
    )
    if error := next(filter(None, (not_finite_error(output, *each) for each in points)), None):
        return error
    if not sums:
        return InputError(
            f"the results of sample {number} are not finite: they overflow {runner.dtype}"
            + "; set the dtype to float64" * (runner.dtype != np.float64)
        )
    losses = (_first_loss(network, x, r, runner.job.settings) for r in references)
    lost = next(filter(None, losses), None)
    cause = (
        f"the sum is first lost at {lost.origin}"
        if lost
        else "rounding adds up over the whole model"
    )
    if not any(rows.any() for rows in background):
        cause += "; a norm can be near singular at zero, so give a background of realistic samples"
    return LocalAccuracyError(
        f"the contributions of sample {number} do not sum to the change in the output, "
        f"even in float64: {cause}"
    )
