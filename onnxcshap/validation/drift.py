"""Compares two exports of one network: their outputs, and what they attribute them to."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from onnxcshap.errors import InputError, ModelError
from onnxcshap.explanation import Explanation
from onnxcshap.graph.index import Array, positions
from onnxcshap.labels import counted
from onnxcshap.samples import Example, declared_examples, fit
from onnxcshap.structure.layout import Layout, Shapes, possible_layouts
from onnxcshap.targets import PerSample
from onnxcshap.validation.correspondence import Correspondence, correspondences, flat
from onnxcshap.validation.findings import CannotRun, Finding, Status
from onnxcshap.validation.parting import first_to_part
from onnxcshap.validation.precision import distance, distances
from onnxcshap.validation.runners import Tensors
from onnxcshap.validation.subject import Subject, stacked

_GROUPS = 4
_CLEARLY_BETTER = 0.25  # what another correspondence must bring the drift down to
_SAMPLES_LISTED = 8


def _shapes(examples: Mapping[str, Example]) -> dict[str, tuple[int, ...]]:
    return {name: example.shape for name, example in examples.items()}


def _layouts(subject: Subject) -> list[Layout]:
    return [] if subject.refusal else list(subject.network.layouts)


def _explained_tensors(subject: Subject, outputs: Tensors) -> tuple[Shapes, list[Layout]]:
    layout = None if subject.refusal else subject.network.output_layout
    names = layout.names if layout else subject.output_names[:1]
    return {name: outputs[name].shape for name in names}, [layout] if layout else []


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


def _listed(drifts: list[float]) -> str:
    more = " …" * (len(drifts) > _SAMPLES_LISTED)
    return " ".join(f"{drift:.2g}" for drift in drifts[:_SAMPLES_LISTED]) + more


class Comparison:
    """`other` is the export that is trusted. It gets the subject's data, in its own layout."""

    def __init__(self, subject: Subject, other: Subject) -> None:
        self.subject, self.other = subject, other
        self.precision = max(subject.precision, other.precision)
        other.examples = _sized_like(subject, other)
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
            ends = *_explained_tensors(subject, found), *_explained_tensors(other, wanted)
            for outputs in correspondences(*ends):
                names = list(outputs.theirs)
                gap = distance(flat(outputs(found), names), flat(wanted, names))
                if best is None or gap < min(_CLEARLY_BETTER * least, self.precision.inner):
                    best, least = (inputs, outputs), gap
            if best is None:
                raise InputError(
                    f"{other.name} is not an export of the same network: "
                    f"it gives {ends[2]}, and {subject.name} gives {ends[0]}"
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

    def _our_targets(self, theirs: Array) -> Array:
        def places(subject: Subject, shapes: Shapes) -> Array:
            """Where each target's real part lies among the outputs' numbers."""
            size = sum(math.prod(shape) for shape in shapes.values())
            numbered = Correspondence({"": (size,)}, shapes, positions(size))({"": positions(size)})
            return np.asarray(subject.explained_output(numbered).real, np.int64).ravel()

        outputs = self._best[1]
        if (self.subject.network.output_layout is None) != (
            self.other.network.output_layout is None
        ):
            raise CannotRun("only one of the two outputs is read as complex")
        wanted = outputs.places[places(self.other, outputs.theirs)[theirs]]
        return np.array(
            [np.argmax(places(self.subject, outputs.ours) == place) for place in wanted]
        )

    def attribution_drifts(self) -> tuple[list[float], list[float]]:
        """For the trusted model's top output: by groups, and feature by feature."""
        subject, other, inputs = self.subject, self.other, self._best[0]
        other.background = [inputs(reference) for reference in subject.references]
        theirs = other.explainer(stacked(other.samples))
        targets = PerSample(self._our_targets(theirs.targets[:, 0]))
        ours = subject.explainer(stacked(subject.samples), targets)

        def parts(explanation: Explanation, number: int, shapes: Shapes) -> Tensors:
            given = {name: values[number] for name, values in explanation.parts.items()}
            return {n: given.get(n, np.zeros(shape)).reshape(shape) for n, shape in shapes.items()}

        grouped, single, names = [], [], list(inputs.theirs)
        for number in range(len(subject.samples)):
            found = flat(inputs(parts(ours, number, inputs.ours)), names)
            wanted = flat(parts(theirs, number, inputs.theirs), names)
            grouped.append(grouped_drift(*[np.append(v.real, v.imag) for v in (found, wanted)]))
            single.append(distance(found, wanted))
        return grouped, single

    def _verdict(self, drifts: list[float], allowed: float, what: str) -> Finding:
        over = sum(drift > allowed for drift in drifts)
        evidence = f"up to {max(drifts):.2g} from {self.other.name} (allowed: {allowed:g})"
        evidence += f", too much at {counted(over, 'sample')}" * bool(over)
        advice = f"correct the layer where they part, or raise --max-{what}-drift if it is meant"
        return Finding(
            Status.FAIL if over else Status.PASS,
            f"{evidence}; by sample: {_listed(drifts)}",
            advice=advice if over else "",
            figures={"drift": drifts, "allowed": allowed, "precision": self.precision.name},
        )

    def check_outputs(self, limit: float | None) -> Iterator[Finding]:
        drifts = self.output_drifts()
        verdict = self._verdict(drifts, self.precision.output if limit is None else limit, "output")
        if verdict.status is Status.PASS:
            yield verdict
            return
        level = min(self.precision.inner, float(np.median(drifts)) / 2) or self.precision.inner
        try:
            nodes = first_to_part(self.subject, self.other, self._best[0], level)
        except (CannotRun, ModelError) as error:
            yield dataclasses.replace(verdict, advice=f"the layer was not looked for: {error}")
        else:
            evidence = f"{verdict.evidence}; the models part at these nodes"
            yield dataclasses.replace(verdict, evidence=evidence, nodes=nodes)

    def check_attributions(self, limit: float | None) -> Iterator[Finding]:
        grouped, single = self.attribution_drifts()
        allowed = self.precision.attribution if limit is None else limit
        verdict = self._verdict(grouped, allowed, "attribution")
        yield dataclasses.replace(verdict, figures={**verdict.figures, "by_feature": single})
