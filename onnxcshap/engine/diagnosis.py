"""Finds the node to blame for results that are not finite, or that miss their sum."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from onnxcshap.engine.runner import Runner
from onnxcshap.errors import InputError, LocalAccuracyError, OnnxCShapError
from onnxcshap.graph.evaluate import evaluate_all
from onnxcshap.graph.node import Node, ancestors, variable
from onnxcshap.graph.primitives import inline_steps
from onnxcshap.graph.routines import Embedding
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.points import Points
from onnxcshap.multipliers.linearise import linearise, recomputed
from onnxcshap.multipliers.registry import Settings
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.network import Network

Point = Mapping[Node, Array]

_ABSURD_GAIN = 10
_BOXES = (
    "; with a sampling_ratio of 0, no box may be larger than the image: clip the boxes, "
    "or export with a ratio above 0"
)
_BACKGROUNDS = (
    "give a background of realistic samples, each sample's own reference (paired:FILE), "
    "or noise (noise:level=-20dB)"
)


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
        if isinstance(node.attr, Embedding):
            tokens, rows = values[node.args[0]], node.args[1].size // node.attr.width
            if (strays := tokens[(tokens < -rows) | (tokens >= rows)]).size:
                return f"{node.origin} reads token {strays[0]:.0f} from a table of {rows} rows"
    return None


def not_finite_error(output: Node, point: Point, role: str, number: int) -> InputError | None:
    """Why the output is not finite at this "sample" or "reference", if it is not."""
    values = evaluate_all([output], point)
    if stray := _stray_token(values):
        return InputError(f"at {role} {number}, {stray}")
    if (node := _first_not_finite(output, values)) is None:
        return None
    cure = f"; {_BACKGROUNDS}. With no background, the one reference is all zeros"
    return InputError(
        f"the model is not finite at {role} {number}, from {node.origin} on"
        + _BOXES * node.origin.startswith("RoiAlign ")
        + cure * (role == "reference")
    )


def _differences(
    network: Network, x: Point, r: Point, settings: Settings, moved: Point | None = None
) -> Iterator[tuple[Node, Array, Array, Array]]:
    """Runs the rules forwards. Gives each node, its values at x and r, and the difference that the
    rules predict if the inputs move by `moved`, or else by x − r."""
    outputs = [network.output]
    sides = [{node: variable("side", node.size) for node in x} for _ in (x, r)]
    at_x, at_r = (recomputed(outputs, side) for side in sides)
    differences = {node: variable("difference", node.size) for node in network.explained.values()}
    tangents = linearise(outputs, differences, at_x, at_r, settings)
    nodes = [node for node in ancestors(outputs) if node in tangents]
    given = {side[node]: rows[node] for side, rows in zip(sides, (x, r), strict=True) for node in x}
    given |= {own: moved[n] if moved else x[n] - r[n] for n, own in differences.items()}
    values = evaluate_all([f(n) for n in nodes for f in (tangents.__getitem__, at_x, at_r)], given)
    return ((n, values[at_x(n)], values[at_r(n)], values[tangents[n]]) for n in nodes)


def _point(network: Network, at: Points) -> Point:
    pairs = zip(network.inputs.values(), at.rows, strict=True)
    return {node: row.astype(np.float64) for node, row in pairs}


def unstable_node(runner: Runner, sample: Points, references: Points) -> str:
    """The first node whose multipliers make half of the input's change into an absurd one."""
    network, rng = runner.network, np.random.default_rng(0)
    x, blamed = _point(network, sample), []
    for r in (_point(network, references[i : i + 1]) for i in range(min(len(references), 4))):
        half = {n: (x[n] - r[n]) * rng.integers(2, size=n.size) for n in network.explained.values()}
        for node, *arrays in _differences(network, x, r, runner.job.settings, half):
            end, start, predicted = (np.linalg.norm(a[np.isfinite(a)]) for a in arrays)
            blamed.append((min(predicted / (end + start or np.inf), _ABSURD_GAIN), node.origin))
    return max(blamed, key=itemgetter(0))[1]


def _first_loss(network: Network, x: Point, r: Point, settings: Settings) -> Node | None:
    """The first node whose predicted difference is not its true one."""
    for node, end, start, predicted in _differences(network, x, r, settings):
        finite = np.isfinite(end) & np.isfinite(start)
        with np.errstate(all="ignore"):
            error = np.where(finite, abs(predicted - (end - start)), 0)
        if not error.max() <= 1e-9 * np.where(finite, abs(end) + abs(start), 0).max():
            return node
    return None


def diagnose(
    runner: Runner, given: Points, background: Background, number: int, sums: bool
) -> OnnxCShapError:
    """The error for a sample whose results are not finite, or miss a sum that should hold."""
    network, one = runner.network, given[number : number + 1].on_host()
    sample = runner.entered(one)
    starts = Points(runner.reference_rows(background, one), sample.fixed)

    point = partial(_point, network)
    x, references = point(sample), [point(starts[i : i + 1]) for i in range(len(starts))]
    mixes = map(point, runner.suspects(sample, starts))
    (output,) = inline_steps([network.output])
    points = itertools.chain(
        [(x, "sample", number)],
        [(r, "reference", i) for i, r in enumerate(references)],
        ((mix, "a mix of a reference and sample", number) for mix in mixes),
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
    if not any(rows.any() for rows in starts.explained):
        cause += "; a norm can be near singular at zero, so give a background of realistic samples"
    return LocalAccuracyError(
        f"the contributions of sample {number} do not sum to the change in the output, "
        f"even in float64: {cause}"
    )
