"""From a method's flat results to the fields of an `Explanation`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcshap.engine.accuracy import residual
from onnxcshap.engine.batch import Attribution
from onnxcshap.engine.runner import Runner, is_shown
from onnxcshap.inputs.complex_data import by_feature
from onnxcshap.inputs.features import Features
from onnxcshap.inputs.question import Question
from onnxcshap.legend import CHANNEL, plain_axes, shape_of
from onnxcshap.methods.focus import NO_PREDICTION
from onnxcshap.plumbing.arrays import Array, on_host
from onnxcshap.structure.network import Network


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


def _shown_outputs(outputs: Array | None, question: Question) -> Array | None:
    """Class scores are kept only where they run over time, or over a scene."""
    legend = question.legend
    if outputs is None or (
        legend.has_classes and question.given.starts is None and not question.keeps_scores
    ):
        return None
    return outputs.reshape(len(outputs), *shape_of(legend.output))


def result_fields(
    runner: Runner, blocks: Sequence[Attribution], question: Question
) -> dict[str, Any]:
    found, samples = _joined(blocks), question.samples
    outputs = found.all_outputs if question.network is question.unmeasured else None
    if outputs is None and question.outputs is not None and is_shown(question.unmeasured):
        outputs = question.outputs.astype(
            np.result_type(runner.dtype, 1j if question.unmeasured.is_complex else 1.0)
        )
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
        targets=np.where(found.targets < 0, -1, found.targets + question.legend.skipped),
        residual=residual(found, counted),
        data=by_feature(
            _by_input(network, data.astype(runner.dtype, copy=False)),
            network.layouts,
            lambda real, imaginary: real + 1j * imaginary,
        ),
        predictions=np.where(question.is_whole, found.predictions, NO_PREDICTION),
        model_outputs=_shown_outputs(outputs, question),
        device=runner.device.name,
        **_extras(runner, found, counted),
    )


def _regions(question: Question) -> Array | None:
    """Where in a map each weighted target reads, whatever the channel."""
    axes, targets = question.legend.output, question.targets
    if not targets or targets.weights is None or question.network is not question.unmeasured:
        return None
    if sum(axis.name != CHANNEL for axis in axes) < 2:
        return None
    read = targets.weights.reshape(-1, *shape_of(axes)) != 0
    read = read.any(tuple(1 + place for place, axis in enumerate(axes) if axis.name == CHANNEL))
    if targets.rows is not None:
        return np.asarray(np.moveaxis(read[targets.rows], 1, -1))
    return np.broadcast_to(
        np.moveaxis(read, 0, -1), (len(targets.indices), *read.shape[1:], len(read))
    )


def name_fields(runner: Runner, question: Question) -> dict[str, Any]:
    """What pictures need to name the axes, the features and a difference."""
    network, given, legend = runner.valued.network, question.given, question.legend
    if runner.job.options.layer:
        shapes = runner.valued.features.shapes
        legend = replace(legend, features={n: plain_axes(shape) for n, shape in shapes.items()})
    model = runner.job.model
    legend = replace(
        legend,
        targets=question.aim.marks if question.aim else (),
        model=model.name,
        output_name=model.outputs[0].name,
        background=str(question.background),
        groups=runner.valued.features.group_names,
    )
    found: dict[str, Any] = {"legend": legend, "regions": _regions(question)}
    columns = [name for each in network.explained for name in given.columns.get(each, ())]
    if columns and len(network.explained) == 1 and len(columns) == runner.valued.features.count:
        found["feature_names"] = columns
    if question.aim:
        found |= {"subtracted": question.aim.subtracted, "classes": question.aim.classes}
    if given.starts is not None:
        found["starts"] = given.starts / (legend.sample_rate or 1)
    return found
