"""A pool takes its values from the elements whose keys it compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.graph.primitives import StepKind, is_step, step_of
from onnxcshap.inspection.origins import Origins
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.selections import Selection
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.subject import Subject

_MOST_POSITIONS = 2**17


def _elements_behind(value: Node) -> dict[Node, list[Array]]:
    """For each layer's result that a value is a formula of, the elements at each position."""
    found, seen = defaultdict(list), set()
    pending = [(value, np.arange(0, value.size, 1 + 2 * (value.size // _MOST_POSITIONS)))]
    while pending:
        node, elements = pending.pop()
        if not node.axes or (key := (node, elements.tobytes())) in seen:
            continue
        seen.add(key)
        if node.op == "take":
            pending.append((node.args[0], node.index.at(elements)))
        elif node.is_elementwise:
            pending += [(arg, elements) for arg in node.args]
        elif node.op == "result" and is_step(node.args[0], StepKind.ACTIVATION, StepKind.RELU):
            pending += [(arg, elements) for arg in node.args[0].args]
        else:
            found[node].append(elements)
    return found


def _share_astray(step: Node) -> float:
    """The share of positions whose value is taken from an element that is another's key."""
    key = step_of(step).detail_as(Selection).key
    in_key = set(ancestors(key.outputs))
    parts = dict(zip(key.params, step.args, strict=True))
    keys = [_elements_behind(arg) for param, arg in parts.items() if param in in_key]
    worst = 0.0
    for arg in (arg for param, arg in parts.items() if param not in in_key):
        for source, tables in _elements_behind(arg).items():
            compared = [table for each in keys for table in each.get(source, ())]
            for table in tables:
                if compared and np.isin(table, compared).all():
                    worst = max(worst, float((table != np.array(compared)).all(0).mean()))
    return worst


def check_pools(subject: Subject) -> Iterator[Finding]:
    steps = [node for node in ancestors([subject.network.output]) if node.op == "step"]
    pools = [step for step in steps if is_step(step, StepKind.SELECTION)]
    origins, sound = Origins(subject.model.graph), True
    for pool in pools:
        if share := _share_astray(pool):
            sound = False
            window = origins.pool_behind(pool.origin, step_of(pool).detail_as(Selection).players)
            yield Finding(
                Status.FAIL,
                f"at {share:.0%} of its positions, the pool compares one element and takes another",
                list(dict.fromkeys([window, pool.origin])),
                "gather within each sample and channel; a pool's indices count within one plane",
            )
    if pools and sound:
        yield Finding(Status.PASS, f"{counted(len(pools), 'pool')}, each taking what it compares")
