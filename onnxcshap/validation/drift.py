"""Compares two exports of one network: their outputs, and what they attribute them to."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from onnxcshap.errors import InputError, ModelError
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.session import CannotRun, Tensors
from onnxcshap.inputs.shapes import declared_examples, fit
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.example import Example
from onnxcshap.structure.layout import Layout, Shapes, possible_layouts
from onnxcshap.targets import PerSample
from onnxcshap.validation.correspondence import Correspondence, correspondences, flat, numbered
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.parting import first_to_part
from onnxcshap.validation.precision import Limits, distance, distances
from onnxcshap.validation.subject import Subject, stacked

_GROUPS = 4
_CLEARLY_BETTER = 0.25  # what another correspondence must bring the drift down to


def _shapes(examples: Mapping[str, Example]) -> dict[str, tuple[int, ...]]:
    return {name: example.shape for name, example in examples.items()}


def _layouts(subject: Subject) -> list[Layout]:
    return [] if subject.refusal else list(subject.network.layouts)


def _output_layouts(subject: Subject) -> list[Layout]:
    return [] if subject.refusal else list(filter(None, [subject.network.output_layout]))


def _explained_shapes(subject: Subject, outputs: Tensors, other: Subject) -> Shapes:
    """Rounding or a fault may hide that two outputs are a pair, where the other model shows it."""
    names = subject.output_names[: 1 + any(len(k.names) > 1 for k in _output_layouts(other))]
    for layout in _output_layouts(subject):
        names = list(layout.names)
    return {name: outputs[name].shape for name in names}


def _places(subject: Subject, shapes: Shapes) -> Array:
    """Where each target's parts lie among the outputs' numbers: (parts, targets)."""
    places = subject.explained_output(numbered(shapes)).ravel()
    return np.array([places.real, places.imag][: 1 + np.iscomplexobj(places)], np.int64)


def _sized_like(subject: Subject, other: Subject) -> dict[str, Example]:
    """The other model's examples, with any dynamic sizes taken from the data."""
    if declared := declared_examples(other.model, guess=False):
        return declared
    shapes = list(_shapes(subject.examples).values())
    for layout in _layouts(subject):
        shape = layout.parts(subject.samples[0])[0].shape
        packings = possible_layouts({"": (*[2 * n for n in shape], 2)})
        shapes += [shape, *[p.packed_shape(shape) for p in packings if -p.axis <= len(shape)]]
        shapes += [(*shape[:i], 2, *shape[i:]) for i in range(len(shape) + 1)]
    found = {}
    for port in other.model.inputs:
        own = [subject.examples[port.name].shape] if port.name in subject.examples else []
        fitting = (fit(other.model, port, (1, *shape)) for shape in [*own, *shapes])
        found[port.name] = next(filter(None, fitting), other.examples[port.name])
    return found


def grouped_drift(found: Array, wanted: Array) -> float:
    """The share of the attribution that has moved between groups of features.

    The features are ranked by their wanted values, and cut into groups that carry equal shares.
    Rounding scatters single values, and that cancels within a group; other reasons do not.
    """
    order = np.argsort(wanted)
    shares = np.cumsum(abs(wanted[order]))
    if not shares[-1]:
        return math.inf if found.any() else 0.0
    middles = (shares - abs(wanted[order]) / 2) / shares[-1]
    groups = 2 * np.minimum(middles * _GROUPS, _GROUPS - 1).astype(int) + (wanted[order] > 0)
    return float(abs(np.bincount(groups, (found - wanted)[order])).sum() / shares[-1])


class Comparison:
    """`other` is the export that is trusted. It gets the subject's data, in its own layout."""

    def __init__(self, subject: Subject, other: Subject) -> None:
        self.subject, self.other = subject, other
        self.precision = max(subject.precision, other.precision)
        switches = {n: each.value for n, each in subject.examples.items() if each.value is not None}
        other.examples = {  # the same branch is taken in both
            name: dataclasses.replace(each, value=guess and switches.get(name, guess))
            for name, each in _sized_like(subject, other).items()
            for guess in [other.examples[name].value]
        }
        ours, theirs = _shapes(subject.examples), _shapes(other.examples)
        self._choices = correspondences(ours, _layouts(subject), theirs, _layouts(other))
        if not self._choices:
            raise InputError(
                f"{other.name} is not an export of the same network: "
                f"it takes {theirs}, and {subject.name} takes {ours}"
            )

    @cached_property
    def _best(self) -> tuple[Correspondence, Correspondence]:
        """Of the inputs and of the outputs. Where the shapes leave a choice, the values decide."""
        subject, other = self.subject, self.other
        sample, found = subject.samples[0], subject.outputs[0]
        best, least = None, math.inf
        for inputs in self._choices:
            other.samples = [inputs(sample)]
            wanted = other.one_sample(other.run(other.samples[0]))
            ours, theirs = (
                _explained_shapes(subject, found, other),
                _explained_shapes(other, wanted, subject),
            )
            ends = ours, _output_layouts(subject), theirs, _output_layouts(other)
            for outputs in correspondences(*ends):
                names = list(outputs.theirs)
                gap = distance(flat(outputs(found), names), flat(wanted, names))
                if best is None or gap < min(_CLEARLY_BETTER * least, self.precision.inner):
                    best, least = (inputs, outputs), gap
            if best is None:
                raise InputError(
                    f"{other.name} is not an export of the same network: "
                    f"it gives {theirs}, and {subject.name} gives {ours}"
                )
            if least <= self.precision.output:
                break
        assert best is not None
        other.samples = [best[0](each) for each in subject.samples]
        return best

    def output_drifts(self) -> list[float]:
        """The worst of the explained output, and of the others that have one name and shape."""
        outputs, ours, theirs = self._best[1], self.subject.outputs, self.other.outputs
        names = list(outputs.theirs)
        drifts = [
            distances([flat(outputs(y), names) for y in ours], [flat(y, names) for y in theirs])
        ]
        for name in ours[0].keys() & theirs[0].keys() - {*names, *outputs.ours}:
            if ours[0][name].shape == theirs[0][name].shape:
                drifts.append(distances([y[name] for y in ours], [y[name] for y in theirs]))
        return [float(drift) for drift in np.max(drifts, axis=0)]

    def _our_targets(self, theirs: Array) -> tuple[Array, Array]:
        """The part and the target of ours that hold the real part of each of their targets."""
        outputs = self._best[1]
        wanted = outputs.places[_places(self.other, outputs.theirs)[0, theirs]]
        matches = _places(self.subject, outputs.ours) == wanted[:, None, None]
        if not matches.any((1, 2)).all():
            raise CannotRun("the two models keep their outputs' parts in different orders")
        _, parts, targets = np.nonzero(matches)
        return parts, targets

    def attribution_drifts(self) -> tuple[list[float], list[float]]:
        """For the trusted model's top output: by groups, and feature by feature."""
        subject, other, inputs = self.subject, self.other, self._best[0]
        other.background = [inputs(reference) for reference in subject.references]
        theirs = other.explainer(stacked(other.samples))
        parts, targets = self._our_targets(theirs.targets[:, 0])
        ours = subject.explainer(stacked(subject.samples), PerSample(targets))

        def values(explanation: Explanation, number: int, shapes: Shapes) -> Tensors:
            given = {name: each[number] for name, each in explanation.parts.items()}
            return {n: given.get(n, np.zeros(shape)).reshape(shape) for n, shape in shapes.items()}

        grouped, single, names = [], [], list(inputs.theirs)
        for number, part in enumerate(parts):
            found = flat(inputs(values(ours, number, inputs.ours)), names)
            wanted = flat(values(theirs, number, inputs.theirs), names)
            if np.iscomplexobj(found) and np.iscomplexobj(wanted):
                found, wanted = (np.append(each.real, each.imag) for each in (found, wanted))
            else:
                found, wanted = found.imag if part else found.real, wanted.real
            grouped.append(grouped_drift(found, wanted))
            single.append(distance(found, wanted))
        return grouped, single

    def _verdict(self, what: str, drifts: list[float], limit: float | None) -> Finding:
        limits = Limits.of(getattr(self.precision, what), limit)
        holds = limits.admit(drifts)
        advice = f"correct the layer where they part, or raise --max-{what}-drift if it is meant"
        return Finding(
            Status.PASS if holds else Status.FAIL,
            f"from {self.other.name}: {limits.describe(drifts)}",
            advice="" if holds else advice,
            figures={"drift": drifts, "precision": self.precision.name, **vars(limits)},
        )

    def check_outputs(self, limit: float | None) -> Iterator[Finding]:
        drifts = self.output_drifts()
        verdict = self._verdict("output", drifts, limit)
        if verdict.status is Status.PASS:
            yield verdict
            return
        level = min(self.precision.inner, float(np.median(drifts)) / 2) or self.precision.inner
        try:
            nodes = first_to_part(self.subject, self.other, self._best[0], level)
        except (CannotRun, ModelError) as error:
            yield dataclasses.replace(verdict, advice=f"the layer was not looked for: {error}")
        else:
            evidence = f"{verdict.evidence}; they part at these nodes, or in what these read"
            yield dataclasses.replace(verdict, evidence=evidence, nodes=nodes)

    def check_attributions(self, limit: float | None) -> Iterator[Finding]:
        grouped, single = self.attribution_drifts()
        verdict = self._verdict("attribution", grouped, limit)
        yield dataclasses.replace(verdict, figures={**verdict.figures, "by_feature": single})
