"""From a method's flat results to an `Explanation`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcshap.complex_data import by_feature
from onnxcshap.explanation import Explanation
from onnxcshap.graph.index import Array
from onnxcshap.methods.accuracy import residual
from onnxcshap.methods.compiled import Compiled
from onnxcshap.methods.runner import Attribution, Job
from onnxcshap.network import Network
from onnxcshap.residence import on_host


def targets_last(arrays: Any) -> Any:
    if isinstance(arrays, dict):
        return {name: targets_last(array) for name, array in arrays.items()}
    return arrays.transpose(0, *range(2, arrays.ndim), 1).copy()


def _by_input(network: Network, slots: Array) -> dict[str, Array]:
    ends = itertools.accumulate(node.size for node in network.explained.values())
    return {
        name: slots[..., end - node.size : end].reshape(
            *slots.shape[:-1], *network.examples[name].shape
        )
        for (name, node), end in zip(network.explained.items(), ends, strict=True)
    }


def _extras(job: Job, found: Attribution, counted: Array) -> dict[str, Any]:
    """The fields that only some methods and options give."""
    extras: dict[str, Any] = {}
    if found.errors is not None:
        errors = found.errors if job.features.is_grouped else job.features.shaped(found.errors)
        extras["standard_errors"] = targets_last(errors)
    if job.options.get("groups") is not None:
        extras["groups"] = job.features.shaped(job.features.group)
        extras["group_values"] = targets_last(job.features.sums(counted, of_groups=True))
    if job.settings.method == "lrp":
        extras["absorbed"] = found.outputs - on_host(counted.sum(-1, found.outputs.dtype))
    if found.magnitude is not None:
        for name, share in (("magnitude", found.magnitude), ("phase", counted - found.magnitude)):
            extras[name] = targets_last(job.features.shaped(job.features.sums(share)))
    return extras


def _joined(blocks: Sequence[Attribution]) -> Attribution:
    if len(blocks) == 1:
        return blocks[0]
    arrays = [block.arrays() for block in blocks]
    return Attribution(**{name: np.concatenate([a[name] for a in arrays]) for name in arrays[0]})


def assemble(
    compiled: Compiled, blocks: Sequence[Attribution], rows: Sequence[Array], device: str
) -> Explanation:
    """`rows` are the samples, as the method was given them."""
    found = _joined(blocks)
    job = compiled.whole if found.data is None else compiled.job
    network, counted = job.network, found.contributions
    data = np.concatenate(rows[: len(job.background)], 1) if found.data is None else found.data
    if job.options.get("reduce") == "abs":  # each part carries half of its feature's magnitude
        counted = job.features.magnitudes(abs(counted))
        counted[..., job.features.partner >= 0] /= 2
    return Explanation(
        values=targets_last(by_feature(_by_input(network, counted), network.layouts, operator.add)),
        parts=targets_last(_by_input(network, found.contributions)),
        outputs=found.outputs,
        base_values=found.base_values,
        targets=found.targets.copy(),
        residual=residual(found, counted),
        data=by_feature(
            _by_input(network, data.astype(job.machine.dtype, copy=False)),
            network.layouts,
            lambda real, imaginary: real + 1j * imaginary,
        ),
        predictions=found.predictions,
        method=compiled.method.name,
        device=device,
        **_extras(job, found, counted),
    )
