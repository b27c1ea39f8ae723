"""How far each distortion of the input moves the output, and a classifier's decision."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.frontend.session import Tensors
from onnxcshap.graph.evaluate import evaluate
from onnxcshap.inspection.origins import Origins
from onnxcshap.legend import TIME, Axes, named, plain_axes, shape_of
from onnxcshap.plumbing.arrays import Array
from onnxcshap.regions import is_waveform
from onnxcshap.structure.signals import Signal, signals_of
from onnxcshap.validation.cost import RUNTIME, pass_seconds
from onnxcshap.validation.distortions import DISTORTIONS, Distortion, Setting
from onnxcshap.validation.findings import Finding, Status
from onnxcshap.validation.precision import distances
from onnxcshap.validation.trial import Trial, leading_signal

# What one sweep may take, which grows as the time to explain does: some seconds, more for each
# node that has to be compiled, and this share of a run on all the data.
_SECONDS, _SECONDS_PER_NODE, _SHARE_OF_DATA = 0.06, 2e-4, 0.25
_SLOWER_IN_NUMPY = 20
_USUAL_STEPS = 8
_FEWEST_FRAMES = 32
_FOLLOWS = 0.5  # the most that may be left of the change, for an output to follow its input


@dataclass(frozen=True)
class _Effect:
    """Of one step."""

    change: float
    beyond: float | None  # from the output with the same distortion, if it can have one
    decisions_changed: float | None  # as a share


class Sweeps:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.subject, frame = trial, trial.subject, trial.base
        cost = pass_seconds([frame.output, *frame.carries.values()], RUNTIME)
        cost *= 1 if self.subject.has_runtime else _SLOWER_IN_NUMPY
        passes = int((_SECONDS + _SECONDS_PER_NODE * len(self.subject.wiring.nodes)) / cost)
        passes += int(_SHARE_OF_DATA * len(trial.samples) * (trial.frames or 1))
        self.frames = trial.loudest_frames(max(_FEWEST_FRAMES, passes // _USUAL_STEPS))
        self.runs = max(1, passes // len(self.frames or [0]))
        self.network = trial.labelled_network(self.frames)
        assert self.network.legend
        self.legend, self.signals = self.network.legend, signals_of(self.network)
        self.lead = leading_signal(self.network)
        self._points = trial.given.points(self.network)
        self._undistorted: dict[int, Array] = {}

    def _sample(self, number: int) -> Tensors:
        rows = zip(self.network.inputs, self._points.rows, strict=True)
        return {n: each[number].reshape(self.network.examples[n].shape) for n, each in rows}

    def _output(self, sample: Tensors) -> Array:
        if wrapping := self.network.wrapping:  # a recording is cut into its frames again
            given = {node: sample[n].reshape(1, -1) for n, node in self.network.inputs.items()}
            values = evaluate(list(wrapping.inputs.values()), given, np.float64)
            sample = self.trial.shaped(dict(zip(wrapping.inputs, values, strict=True)))
        return self.trial.explained_output(self.trial.run(sample)).ravel()

    def _before(self, number: int) -> Array:
        if not self.frames:
            return self.trial.explained_output(self.trial.outputs[number]).ravel()
        if number not in self._undistorted:
            self._undistorted[number] = self._output(self._sample(number))
        return self._undistorted[number]

    @cached_property
    def _output_axes(self) -> Axes:
        """Plain, where ONNX Runtime's output has a fixed batch that is not in front."""
        axes, size = self.legend.output, self._before(0).size
        return axes if math.prod(shape_of(axes)) == size else plain_axes([size])

    @property
    def _choices(self) -> Axes:
        """Of the output at one time."""
        return tuple(axis for axis in self._output_axes if axis.name != TIME)

    @cached_property
    def _decision(self) -> str:
        """What the model decides, for each sample or frame; nothing, if it is no classifier."""
        axes, time = self._choices, named(self._output_axes, TIME)
        if (self.frames and not time) or (time and is_waveform(time, self.legend)):
            return ""
        frame = self.trial.labelled_network(None).legend if self.frames else self.legend
        if len(axes) == 1 and frame and frame.has_classes:
            return "the top class"
        values = self._before(0)
        if axes or np.iscomplexobj(values) or values.min() < 0 or values.max() > 1:
            return ""
        nodes = Origins(self.subject.model.graph).nodes.values()
        return "the side of 0.5" if any(node.op == "Sigmoid" for node in nodes) else ""

    def _decided(self, outputs: Array) -> Array:
        classes = math.prod(shape_of(self._choices))
        scores = outputs.reshape(len(outputs), -1, classes)
        scores = abs(scores) if np.iscomplexobj(scores) else scores
        return np.asarray(scores.argmax(-1) if scores.shape[-1] > 1 else scores[..., 0] > 0.5)

    def _affected(self, name: str) -> list[Signal]:
        """A phase is common to all that is complex. The rest leave a mask or a state as it is."""
        if name == "phase":
            return [signal for signal in self.signals if signal.layout]
        kind = self.lead.shape, self.lead.layout is None
        return [signal for signal in self.signals if (signal.shape, signal.layout is None) == kind]

    def _distorted(
        self, number: int, signals: Sequence[Signal], distortion: Distortion, step: float
    ) -> Tensors:
        sample = self._sample(number)
        for signal in signals:
            sample |= {name: sample[name].astype(np.float64) for name in signal.names}
            parts = signal.layout.parts(sample) if signal.layout else [sample[signal.name]]
            values = parts[0] + 1j * parts[1] if signal.layout else parts[0]
            changed = distortion.apply(values, self.legend.features[signal.key], step)
            assert changed is not None
            for part, new in zip(parts, (changed.real, changed.imag), strict=False):
                part[...] = new
        return sample

    def _effect(
        self, name: str, distortion: Distortion, step: float, numbers: Sequence[int]
    ) -> _Effect:
        def followed(output: Array) -> Array | None:
            axes = self._output_axes
            found = distortion.apply(output.reshape(shape_of(axes)), axes, step)
            return None if found is None else np.ravel(found)

        signals = self._affected(name)
        before = np.array([self._before(number) for number in numbers])
        after = np.array(
            [self._output(self._distorted(n, signals, distortion, step)) for n in numbers]
        )
        change, beyond, expected = max(distances(list(after), list(before))), None, before
        kept = np.ones(before.shape[1], bool)
        if (ones := followed(np.ones_like(before[0]))) is not None:
            moved, kept = np.array(list(map(followed, before))), ones != 0  # zeros were moved in
            beyond = max(distances(list(after[:, kept]), list(moved[:, kept])))
            expected = moved if distortion.moves_decisions else before
        if not self._decision:
            return _Effect(change, beyond, None)
        differs = self._decided(after[:, kept]) != self._decided(expected[:, kept])
        return _Effect(change, beyond, float(differs.mean()))

    def _answer(self, distortion: Distortion, effects: Sequence[_Effect]) -> str:
        change = max(effect.change for effect in effects)
        beyond = max(each.change if each.beyond is None else each.beyond for each in effects)
        follows = f"{distortion.verbs[0]} the output with it"
        if change <= self.subject.precision.output:
            return "leaves the output as it is"
        if beyond <= self.subject.precision.output:
            return follows
        if beyond < min(change, _FOLLOWS):
            return f"{follows}; {distortion.verbs[1]} back, it is within {beyond:.2g} of its size"
        return f"changes the output by up to {change:.2g} of its size"

    def _plan(self, distortion: Distortion) -> tuple[list[float], list[int]]:
        """The steps and the samples that the time allows. Steps come first."""
        steps = sorted(distortion.steps[: self.runs], key=lambda step: (abs(step), step))
        count = min(len(self._points), max(1, self.runs // len(steps)))
        return steps, np.linspace(0, len(self._points) - 1, count).round().astype(int).tolist()

    def _extent(self, count: int) -> str:
        """Of the data that was used, unless that is all."""
        words = [f"{count} of {counted(len(self._points), 'sample')}"] * (count < len(self._points))
        if self.frames and len(self.frames) < self.trial.frames:
            time = self.legend.output[0]
            words.append(time.text(*time.coordinates()[[0, -1]]))
        return f" (on {', '.join(words)})" if words else ""

    def check(self, name: str) -> Iterator[Finding]:
        if not self.subject.varies(self.lead.name) and name != "phase":
            return  # whole numbers, such as tokens
        axes, rate = self.legend.features[self.lead.key], self.legend.sample_rate
        setting = Setting(axes, bool(self.lead.layout), rate, len(self.frames or ()))
        if not isinstance(distortion := DISTORTIONS[name](setting), Distortion):
            yield from [Finding(Status.INFO, distortion)] if distortion else ()
            return
        steps, numbers = self._plan(distortion)
        effects = [self._effect(name, distortion, step, numbers) for step in steps]
        figures: dict[str, Any] = {
            **{"unit": distortion.unit, "steps": steps, "labels": [*map(distortion.text, steps)]},
            **{"samples": len(numbers), "changes": [effect.change for effect in effects]},
        }
        if any(effect.beyond is not None for effect in effects):
            figures["changes_beyond"] = [effect.beyond for effect in effects]
        ends = " to ".join(dict.fromkeys(map(distortion.text, (min(steps), max(steps)))))
        evidence = f"{distortion.action} by {ends} {self._answer(distortion, effects)}"
        if name == "phase":  # one radian is tried on every sample
            turn = effects[steps.index(1)]
            if not self.frames and len(numbers) < len(self._points):
                turn = self._effect(name, distortion, 1, range(len(self._points)))
            figures["change"] = turn.change
            figures |= {} if turn.beyond is None else {"change_beyond_the_turn": turn.beyond}
            evidence = f"{distortion.action} by 1 radian {self._answer(distortion, [turn])}"
        if self._decision:
            shares = [effect.decisions_changed or 0.0 for effect in effects]
            first = next((step for step, share in zip(steps, shares, strict=True) if share), None)
            figures |= {"decisions_changed": shares, "smallest_step_to_change_one": first}
            evidence += f"; {self._decision} " + (
                "never changes" if first is None else f"first changes at {distortion.text(first)}"
            )
        yield Finding(Status.INFO, evidence + self._extent(len(numbers)), figures=figures)
