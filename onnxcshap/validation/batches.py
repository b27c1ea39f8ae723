"""A sample's output does not depend on the rest of its batch.

We compile one example, so only ONNX Runtime can show this. A batch of different samples is set
against batches that each hold copies of one of them. All have the same shapes, so their tensors
can be compared element by element, wherever the batch axis has gone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.frontend.ops.refusals import RANDOM, SHAPED_BY_DATA
from onnxcshap.frontend.session import CannotRun, RuntimeRefusal, Session, Tensors
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.batching import batching_of
from onnxcshap.structure.example import Example, feed
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.model_file import nodes_named_in
from onnxcshap.validation.precision import FLOAT32, distance
from onnxcshap.validation.subject import Subject

_SAMPLES = 3


def _gap_to_nearest(together: Array, apart: Sequence[Array]) -> float:
    """How far the elements are from what any one sample alone makes them."""
    if any(each.shape != together.shape for each in apart):
        return np.inf
    choices = np.stack(apart).astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(abs(choices - together), nan=0)
    return distance(together, np.take_along_axis(choices, gaps.argmin(0)[None], 0))


def _gap_to_own(together: Array, apart: Sequence[Array], size: int) -> float:
    """Also sees a sample that gets another's result, if an axis is as long as the batch."""
    if any(each.shape != together.shape for each in apart) or size not in together.shape:
        return _gap_to_nearest(together, apart)
    return min(
        distance(
            together, np.stack([apart[i % len(apart)].take(i, axis) for i in range(size)], axis)
        )
        for axis, dim in enumerate(together.shape)
        if dim == size
    )


def _with_open_axes(subject: Subject) -> dict[str, Example]:
    """An input in which no batch axis was found gets its dynamic axis of length 1, as state has."""
    examples = dict(subject.examples)
    for port in subject.model.inputs:
        sizes = enumerate(zip(port.dims or (), examples[port.name].onnx_shape, strict=False))
        axes = [axis for axis, (dim, size) in sizes if isinstance(dim, str) and size == 1]
        if examples[port.name].axis is None and len(axes) == 1:
            examples[port.name] = replace(examples[port.name], axis=axes[0])
    return examples


class _Runs:
    def __init__(self, subject: Subject, session: Session, size: int) -> None:
        try:
            self._run(subject.examples, subject.variants(min(size, _SAMPLES)), session)
        except RuntimeRefusal:
            if (examples := _with_open_axes(subject)) == subject.examples:
                raise
            self._run(examples, subject.variants(min(size, _SAMPLES)), session)
        self.size = size

    def _run(self, examples: dict[str, Example], samples: list[Tensors], session: Session) -> None:
        # An input with no batch axis is the same for the whole batch.
        common = {n: a for n, a in samples[0].items() if examples[n].axis is None}
        samples = [sample | common for sample in samples]
        self.together = session(feed(examples, samples))
        self.apart = [session(feed(examples, [sample] * len(samples))) for sample in samples]

    def gap(self, name: str, by_row: bool) -> float:
        if any(name not in run for run in (self.together, *self.apart)):
            return 0
        together, apart = self.together[name], [run[name] for run in self.apart]
        return (
            _gap_to_own(together, apart, self.size) if by_row else _gap_to_nearest(together, apart)
        )


def _first_to_mix(subject: Subject, size: int, level: float) -> list[str]:
    runs = _Runs(subject, subject.inner_session, size)
    for by_row in (False, True):
        for name in subject.wiring.makers:
            if runs.gap(name, by_row) > level:
                return [name]
    return subject.output_names[:1]


def _quick_gap(subject: Subject) -> float:
    """Of one batch from its samples alone. A sound model is spared the batches of copies."""
    if any(example.axis is None or example.batch > 1 for example in subject.examples.values()):
        return np.inf
    samples = subject.variants(_SAMPLES)
    together, alone = subject.session(subject.feed(*samples)), list(map(subject.run, samples))

    def gap(name: str) -> float:
        if any(name not in run for run in (together, *alone)):
            return 0
        many, ones = together[name], [run[name] for run in alone]
        axes = [
            axis
            for axis, length in enumerate(many.shape)
            if length == _SAMPLES and all(one.shape == many.take([0], axis).shape for one in ones)
        ]
        return min((distance(many, np.concatenate(ones, axis)) for axis in axes), default=np.inf)

    return max(map(gap, subject.output_names))


def _gap_to_alone(subject: Subject, copies: Tensors) -> float:
    """How far a sample among copies of itself is from the same in a batch of one."""
    alone, gaps = subject.session(subject.feed(subject.variants(1)[0])), [0.0]
    for name in alone.keys() & copies.keys():
        one, many = alone[name], copies[name]
        if one.ndim == many.ndim and np.all(np.less_equal(one.shape, many.shape)):
            gaps.append(distance(many[tuple(map(slice, one.shape))], one))
    return max(gaps)


def check_batches(subject: Subject) -> Iterator[Finding]:
    fixed_at = max(example.batch for example in subject.examples.values())
    if all(example.axis is None for example in subject.examples.values()):
        yield Finding(Status.PASS, "the model takes one sample at a time, so none can mix")
        if mixer := batching_of(subject.model).mixer:
            yield Finding(Status.INFO, "axis 0 is not read as a batch, since it is mixed", [mixer])
        return
    if subject.foreign:
        yield Finding(Status.INFO, "only ONNX Runtime could run a batch, so none was tried")
        return
    reasons = {each.reason for each in getattr(subject.refusal, "refusals", ())}
    if RANDOM in reasons:
        raise CannotRun("the model is random, so two runs cannot be compared")
    if not subject.has_runtime:  # for the reason
        subject.session(subject.feed(subject.samples[0]))
    size = _SAMPLES if fixed_at <= 1 else fixed_at
    sound = f"in a batch of {size}, no sample's output depends on the others"
    try:
        if (gap := _quick_gap(subject)) <= FLOAT32.output:
            yield Finding(Status.PASS, sound, figures={"distance": gap})
            return
        runs = _Runs(subject, subject.session, size)
    except RuntimeRefusal as error:
        yield Finding(
            Status.FAIL,
            f"the batch is declared dynamic, but a batch of {size} does not run: {error}",
            nodes_named_in(subject, str(error)),
            "export with a dynamic batch and an example of more than one sample, or declare it 1",
        )
        return
    gap = max(runs.gap(name, by_row=True) for name in subject.output_names)
    if gap == np.inf and SHAPED_BY_DATA in reasons:
        raise CannotRun("an output's shape depends on the data, so two batches cannot be compared")
    figures = {"distance": gap}
    if gap > FLOAT32.output:
        mixing = _first_to_mix(subject, size, FLOAT32.output / 10)
        nodes = subject.wiring.labels(mixing)
        evidence = f"in a batch of {size}, the other samples change a sample's output by {gap:.2g}"
        if any("DynamicQuantize" in node for node in nodes) and gap <= subject.precision.inner:
            evidence += ", as dynamic quantisation takes one scale for the whole batch"
            yield Finding(Status.INFO, evidence, nodes, "quantise statically to avoid it", figures)
            return
        advice = "make this node work sample by sample: check its axes and indices, and eval mode"
        yield Finding(Status.FAIL, f"{evidence}: samples mix", nodes, advice, figures)
    elif (shift := _gap_to_alone(subject, runs.apart[0])) > subject.precision.inner:
        evidence = f"a sample's output changes by {shift:.2g} with the size of its batch"
        advice = "look for a shape's first entry in the arithmetic, as in a mean written by hand"
        yield Finding(Status.FAIL, evidence, subject.wiring.labels(subject.output_names), advice)
    else:
        yield Finding(Status.PASS, sound, figures=figures)
