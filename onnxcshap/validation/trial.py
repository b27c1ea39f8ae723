"""The user's samples as wholes. A stream's are run frame by frame, with the state fed back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxcshap.errors import ModelError
from onnxcshap.frontend.session import CannotRun, RuntimeRefusal, Tensors
from onnxcshap.inputs.labelling import assumed_timing
from onnxcshap.inputs.samples import Samples
from onnxcshap.inputs.scopes import frame_count
from onnxcshap.inputs.wrapping import wrapped
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.network import Network
from onnxcshap.structure.signals import Signal, signals_of
from onnxcshap.validation.subject import Subject, is_finite, joined_parts, stacked

_SHORTEST_SIGNAL = 32  # fewer complex values are more likely a list of features
_LOUD_FRAMES = 3  # that the checks of one frame get, beside the first
_REFERENCES = 2  # of a stream, each of which has to be run in full


def leading_signal(network: Network) -> Signal:
    """The first complex input, or else the first. What follows may be a mask, or state."""
    return max(signals_of(network), key=lambda signal: signal.layout is not None)


class Trial:
    """Gives the subject its samples. In a stream's, axis 0 counts an input's frames."""

    def __init__(
        self, subject: Subject, given: Samples, samples: list[Tensors], background: list[Tensors]
    ) -> None:
        self.subject, self.given, self.samples = subject, given, samples
        self._framed = [name for name, example in given.examples.items() if example.frames]
        self.frames = frame_count(given.examples)
        self.background = background[: _REFERENCES if self.frames else None]
        self.chosen_frames: list[int] = []
        self._outputs: dict[int, Tensors] = {}
        subject.samples, subject.background = samples, background
        if self.frames:
            self._choose_frames()

    @property
    def base(self) -> Network:
        """Of one frame, with its state, if the model is a stream."""
        network = self.subject.data_intake.network_or_refusal(self.subject.examples)
        if isinstance(network, ModelError):
            raise CannotRun(str(network) if self.frames else "onnxcshap cannot run the model")
        return network

    def labelled_network(self, frames: range | None) -> Network:
        """With the frames joined, and with the axes that a complex input's shape suggests."""
        intake, examples = self.subject.data_intake, self.given.examples
        scope, signal = intake.scopes.of(self.base, examples, self.given), leading_signal(self.base)
        is_long = max(signal.shape, default=0) >= _SHORTEST_SIGNAL
        if signal.layout and is_long and not (scope.timing or scope.rasters):
            scope = replace(
                scope, timing=assumed_timing(signal.shape, intake.scopes.hop, False, False)
            )
        return wrapped(self.base, examples, replace(scope, frames=frames, joins_frames=True))

    def shaped(self, flat: Tensors) -> Tensors:
        return {
            name: flat[name].reshape([-1] * (name in self._framed) + list(example.shape))
            for name, example in self.subject.examples.items()
        }

    def frame(self, sample: Tensors, number: int) -> Tensors:
        """With the stream's first state."""
        return sample | {name: sample[name][number] for name in self._framed}

    def turns(self, sample: Tensors) -> Iterator[tuple[Tensors, Tensors]]:
        """Each frame with the state that it meets, and its outputs other than state."""
        subject = self.subject
        state: Tensors = {}
        for number in range(len(sample[self._framed[0]])):
            frame = self.frame(sample, number) | state
            found = subject.run(frame)
            for name, output in subject.state.items():
                example, values = subject.examples[name], found[output]
                if example.batch > 1 and example.axis is not None:  # which copies have filled
                    values = values.take(0, example.axis)
                if values.size != math.prod(example.shape):
                    raise CannotRun(f"the state {name!r} does not keep its size")
                state[name] = values.reshape(example.shape)
            yield frame, subject.one_sample({n: found[n] for n in subject.answers if n in found})

    def run(self, sample: Tensors) -> Tensors:
        if not self.frames:
            return self.subject.one_sample(self.subject.run(sample))
        return stacked([outputs for _, outputs in self.turns(sample)])

    @cached_property
    def outputs(self) -> list[Tensors]:
        if not self.frames:
            return self.subject.outputs
        return [self._outputs.get(i) or self.run(each) for i, each in enumerate(self.samples)]

    @cached_property
    def background_outputs(self) -> list[Tensors]:
        known, count = self._outputs, len(self.samples)
        return [known.get(i) or self.run(each) for i, each in enumerate(self.background, count)]

    def explained_output(self, tensors: Tensors) -> Array:
        return joined_parts(tensors, self.base.output_layout, self.subject.output_names[0])

    @cached_property
    def _energies(self) -> Array:
        """Of each frame of the first sample."""
        name = next(filter(self.subject.varies, self._framed), self._framed[0])
        return np.asarray(
            np.square(self.samples[0][name].reshape(self.frames, -1), dtype=float).sum(1)
        )

    def loudest_frames(self, count: int) -> range | None:
        """Up to so many in a row."""
        if not self.frames:
            return None
        count = min(count, self.frames)
        first = int(np.convolve(self._energies, np.ones(count), "valid").argmax())
        return range(first, first + count)

    def _reached(self, sample: Tensors, wanted: Sequence[int], key: int) -> dict[int, Tensors]:
        """These frames with their states, and the first whose output is not finite."""
        frames, outputs, is_sound = {}, [], True
        for number, (frame, found) in enumerate(self.turns(sample)):
            if number in wanted or (is_sound and not is_finite(found)):
                frames[number], is_sound = frame, is_sound and is_finite(found)
            outputs.append(found)
        self._outputs[key] = stacked(outputs)
        return frames

    def _choose_frames(self) -> None:
        """The first, and the loudest of each part of the stream; or what can be had of them."""
        subject, first = self.subject, self.samples[0]
        subject.samples = [self.frame(first, 0)]
        subject.background = [self.frame(each, 0) for each in self.background]
        self.chosen_frames = [0]
        try:
            own = [each for each in self.base.layouts if each.names[0] not in subject.state]
        except CannotRun:
            own = list(self.given.hints)
        subject.intake.hints = tuple(own)  # the state, which is now held, may be what showed them
        if not subject.has_runtime:
            return
        parts = np.array_split(np.arange(self.frames), min(_LOUD_FRAMES, self.frames))
        wanted = [0, *[int(part[self._energies[part].argmax()]) for part in parts]]
        try:
            frames = self._reached(first, wanted, 0)
            references = [
                self._reached(each, wanted[-1:], key)
                for key, each in enumerate(self.background, len(self.samples))
            ]
        except (CannotRun, RuntimeRefusal):  # the check of the stream meets it again, and says so
            return
        self.chosen_frames = list(frames)
        subject.samples += list(frames.values())[1:]
        subject.background = [frame for each in references for frame in each.values()]
