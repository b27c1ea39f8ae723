"""Marks where guided backpropagation filters the gradient: after ReLUs and complex activations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxcshap.graph.index import Index
from onnxcshap.graph.node import ZERO, Node, ancestors, dependents, originating_in
from onnxcshap.graph.primitives import (
    Function,
    Step,
    StepKind,
    inside_scans,
    is_step,
    results,
    step_of,
    substitute,
)
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.evidence import seeds
from onnxcshap.structure.network import Network
from onnxcshap.structure.phase import Orientation, Skeleton
from onnxcshap.structure.regions import CLEARLY_COMPLEX, probe_count

# Values whose gradients are filtered together, and for each of their elements its other part.
_Site = tuple[list[Node], Index | None]


def _partners(size: int, distance: int) -> Index:
    return Index.strided(
        (size // 2 // distance, 2 * distance), (2, -distance), (distance, 1), start=distance
    )


def _steps(outputs: Sequence[Node], rule: StepKind) -> list[Node]:
    return [node for node in ancestors(outputs) if is_step(node, rule)]


def _packed_distance(answer: Array) -> int | None:
    """How far apart the two parts lie, in a value that holds both."""
    if answer.shape[1] % 2:
        return None
    half = answer.shape[1] // 2
    for distance in map(int, np.flatnonzero(half % np.arange(1, half + 1) == 0) + 1):
        parts = answer.reshape(len(answer), -1, 2, distance)
        if Orientation.of(parts[:, :, 0], parts[:, :, 1]).exceeds(CLEARLY_COMPLEX):
            return distance
    return None


def _complex_relus(network: Network) -> Iterator[_Site]:
    """A CReLU is two ReLUs, or one of a packed tensor. Its parts answer a turn of phase."""
    nodes = ancestors([network.output])
    varying, probes = dependents(nodes, network.explained.values()), probe_count(nodes)
    shapes = {name: network.examples[name].onnx_shape for name in network.explained}
    given = seeds(network.layouts, network.explained, shapes, probes)
    given |= {
        node: np.zeros((2 * probes, node.size))
        for node in network.explained.values()
        if node not in given
    }
    relus = [step for step in _steps([network.output], StepKind.RELU) if step in varying]
    skeleton = Skeleton(given, varying, lambda node: (), probes, reseed=True)
    answers = zip(relus, skeleton.answers(*[step.args[0] for step in relus]), strict=True)
    reached = {step: answer for step, answer in answers if answer is not ZERO}
    values = skeleton.sample([(answer, Index.counting(answer.size)) for answer in reached.values()])
    waiting = dict(zip(reached, values, strict=True))
    for step in relus:
        if step not in waiting:
            continue
        answer, (value,) = waiting.pop(step), results(step)
        for other in waiting:
            if (
                step_of(other).sizes == step_of(step).sizes
                and Orientation.of(answer, waiting[other]).exceeds(CLEARLY_COMPLEX)
                and step not in ancestors([other])
            ):
                del waiting[other]
                yield [value, *results(other)], _partners(2 * value.size, value.size)
                break
        else:
            if distance := _packed_distance(answer):
                yield [value], _partners(value.size, distance)


def _guided(outputs: Sequence[Node], sites: Sequence[_Site], whole_values: bool) -> list[Node]:
    sites, taken = list(sites), {value for values, _ in sites for value in values}
    sites += [
        (results(s), None) for s in _steps(outputs, StepKind.RELU) if results(s)[0] not in taken
    ]
    for step in _steps(outputs, StepKind.ACTIVATION):
        if step_of(step).detail == 2 == len(values := results(step)):
            size = values[0].size
            sites.append((values, _partners(2 * size, size) if whole_values else None))
    current = {node: node for node in (*outputs, *[v for values, _ in sites for v in values])}
    for originals, partners in sites:
        values = [current[value] for value in originals]
        sizes = tuple(value.size for value in values)
        with originating_in(values[0].origin):
            marked = Step(
                StepKind.GUIDE, Function.traced(lambda *same: same, sizes), sizes, partners
            )
            replaced = dict(zip(values, marked(*values), strict=True))
        current = dict(zip(current, substitute(list(current.values()), replaced), strict=True))
    return inside_scans(
        [current[output] for output in outputs], lambda body: _guided(body, (), whole_values)
    )


def with_guides(network: Network, whole_values: bool) -> Node:
    """The output. With `whole_values`, a complex gradient passes only if both parts would."""
    sites = list(_complex_relus(network)) if whole_values else []
    return _guided([network.output], sites, whole_values)[0]
