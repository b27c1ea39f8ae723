"""From a method's flat results to the fields of an `Explanation`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcshap.engine.accuracy import residual
from onnxcshap.engine.batch import Attribution
from onnxcshap.engine.runner import Runner
from onnxcshap.inputs.complex_data import by_feature
from onnxcshap.inputs.features import Features
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.samples import Samples
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.structure.network import Network
from onnxcshap.targets import Difference, TargetsLike


def targets_last(arrays: Any) -> Any:
    if isinstance(arrays, dict):
        return {name: targets_last(array) for name, array in arrays.items()}
    return arrays.transpose(0, *range(2, arrays.ndim), 1).copy()


def _by_input(network: Network, slots: Array) -> dict[str, Array]:
    return {
        name: own.reshape(*slots.shape[:-1], *network.examples[name].shape)
        for name, own in zip(network.explained, network.by_input(slots), strict=True)
    }


def errors_field(features: Features, errors: Array) -> Any:
    """From (samples, targets, groups)."""
    return targets_last(errors if features.is_grouped else features.shaped(errors))


def _extras(runner: Runner, found: Attribution, counted: Array) -> dict[str, Any]:
    """The fields that only some methods and options give."""
    extras: dict[str, Any] = {"refined": found.refined, "distance": found.distance}
    if found.errors is not None:
        extras["standard_errors"] = errors_field(runner.valued.features, found.errors)
    if runner.job.options.groups is not None:
        extras["groups"] = runner.valued.features.shaped(runner.valued.features.group)
        extras["group_values"] = targets_last(runner.valued.features.sums(counted, of_groups=True))
    if runner.job.rules == "lrp":
        extras["absorbed"] = found.outputs - on_host(counted.sum(-1, found.outputs.dtype))
    if found.magnitude is not None:
        for name, share in (("magnitude", found.magnitude), ("phase", counted - found.magnitude)):
            extras[name] = targets_last(
                runner.valued.features.shaped(runner.valued.features.sums(share))
            )
    return extras


def _joined(blocks: Sequence[Attribution]) -> Attribution:
    if len(blocks) == 1:
        return blocks[0]
    arrays = [block.arrays() for block in blocks]
    return Attribution(**{name: np.concatenate([a[name] for a in arrays]) for name in arrays[0]})


def result_fields(runner: Runner, blocks: Sequence[Attribution], samples: Points) -> dict[str, Any]:
    found = _joined(blocks)
    network, counted = runner.valued.network, found.contributions
    data = samples.slots if found.data is None else found.data
    if runner.job.options.reduce == "abs":  # each part carries half of its feature's magnitude
        counted = runner.valued.features.magnitudes(abs(counted))
        counted[..., runner.valued.features.partner >= 0] /= 2
    return dict(
        values=targets_last(by_feature(_by_input(network, counted), network.layouts, operator.add)),
        parts=targets_last(_by_input(network, found.contributions)),
        outputs=found.outputs,
        base_values=found.base_values,
        targets=found.targets.copy(),
        residual=residual(found, counted),
        data=by_feature(
            _by_input(network, data.astype(runner.dtype, copy=False)),
            network.layouts,
            lambda real, imaginary: real + 1j * imaginary,
        ),
        predictions=found.predictions,
        device=runner.device.name,
        **_extras(runner, found, counted),
    )


def name_fields(runner: Runner, given: Samples, targets: TargetsLike) -> dict[str, Any]:
    """What pictures need to name the features and a difference."""
    network, found = runner.valued.network, dict[str, Any]()
    columns = [name for each in network.explained for name in given.columns.get(each, ())]
    if columns and len(network.explained) == 1 and len(columns) == runner.valued.features.count:
        found["feature_names"] = columns
    if isinstance(targets, Difference):
        count = max(map(len, given.arrays.values()))
        found["subtracted"] = np.full((count, 1), targets.second)
    return found
