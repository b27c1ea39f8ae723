"""One call's samples and targets, fitted to the network that answers it. Nothing is compiled."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.samples import Samples
from onnxcshap.legend import SECONDS, Legend, shape_of
from onnxcshap.quantities import read_span
from onnxcshap.regions import Region, read_regions
from onnxcshap.structure.network import Network
from onnxcshap.targets import Targets, TargetsLike, resolve_targets


@dataclass(frozen=True)
class History:
    """How far before its target a stream is explained."""

    length: float
    is_seconds: bool

    @classmethod
    def read(cls, given: object) -> History:
        span = read_span(str(given)) if isinstance(given, str | Integral) else None
        length, end, unit = span or (-1.0, 0, "")
        if length == end >= 0 and (unit == SECONDS or (not unit and length.is_integer())):
            return cls(length, unit == SECONDS)
        raise InputError(f"the history is a time, such as '1s', or whole frames, not {given!r}")

    def frames(self, legend: Legend, count: int) -> int:
        time = legend.output[0]
        if self.is_seconds and time.unit != SECONDS:
            raise InputError(
                "a history in seconds needs a recording, or the sample rate and the frames' hop "
                "(--sample-rate, --hop); or give it in frames"
            )
        return round(self.length / (time.step * time.length / count if self.is_seconds else 1))


@dataclass(frozen=True)
class Question:
    given: Samples
    asked: TargetsLike  # as the user gave them
    network: Network
    samples: Points
    targets: Targets | None  # among the network's outputs
    legend: Legend
    unmeasured: Network  # the same, with the model's own output

    @property
    def skipped_frames(self) -> int:
        wrapping = self.network.wrapping
        return wrapping.frames.start if wrapping and wrapping.frames else 0

    def as_the_model_sees(self) -> tuple[Network, Points]:
        """The model's own network and samples: of a stream, its first frame."""
        if (wrapping := self.network.wrapping) is None:
            return self.network, self.samples
        arrays, examples = self.given.arrays, self.given.examples
        first = {name: a[:, 0] if examples[name].frames else a for name, a in arrays.items()}
        frame = wrapping.base
        rows = replace(self.given, arrays=first).rows(
            list(frame.inputs), list(frame.inputs), "input"
        )
        return frame, Points(rows[: len(frame.explained)], rows[len(frame.explained) :])

    @property
    def is_whole(self) -> bool:
        """Whether the network's output is all of the model's."""
        wrapping = self.network.wrapping
        frames = {example.frames for example in self.given.examples.values()} - {None}
        return not wrapping or not (wrapping.measures or frames - {len(wrapping.frames or ())})


def _of_regions(regions: list[Region], legend: Legend, count: int) -> Targets:
    """The mean of each, or its index if all are single outputs."""
    places = [region.places(legend.output) for region in regions]
    if all(len(own) == 1 for each in places for own in each):
        shape = shape_of(legend.output)
        indices = [
            int(np.ravel_multi_index(tuple(each), shape).item()) if shape else 0 for each in places
        ]
        return Targets(np.tile(indices, (count, 1)))
    weights = np.stack([region.weights(legend.output) for region in regions])
    return Targets(np.full((count, len(regions)), -1), weights)


def _recent_frames(whole: Network, targets: Targets | None, history: History) -> range:
    """From the history before the first target's frame, to the last one's. Later frames cannot
    matter. With no target, the top output is looked for in the stream's last frames."""
    assert whole.legend
    count, each = whole.output_shape[0], math.prod(whole.output_shape[1:])
    if targets is None:
        read = np.array([count * each - 1])
    else:
        read = targets.indices if targets.weights is None else targets.weights.nonzero()[1]
    first, last = (int(end) // each for end in (read.min(), read.max())) if read.size else (0, 0)
    return range(max(first - history.frames(whole.legend, count), 0), last + 1)


def _within(targets: Targets, start: int, size: int) -> Targets:
    if targets.weights is None:
        return Targets(targets.indices - start)
    indices = np.where(targets.indices < 0, -1, targets.indices - start)
    return Targets(indices, targets.weights[:, start : start + size])


def ask(intake: Intake, given: Samples, asked: TargetsLike, history: History | None) -> Question:
    network = intake.network(given)
    assert network.legend
    whole, shape, count = network.legend, network.output_shape, max(map(len, given.arrays.values()))
    regions = [each.fitted(whole, shape, network.is_complex) for each in read_regions(asked)]
    if regions:
        targets: Targets | None = _of_regions(regions, whole, count)
    else:
        targets = resolve_targets(asked, count, shape, network.is_complex)
    frames = _recent_frames(network, targets, history) if history else None
    if frames:
        network = intake.network(given, frames)
    assert network.legend
    legend, unmeasured = network.legend, network
    if regions and not regions[0].is_linear:
        network = intake.network(given, frames, tuple(regions))
        targets = Targets(np.full((count, len(regions)), -1), np.eye(len(regions)))
    elif frames and targets:
        targets = _within(targets, legend.skipped, math.prod(network.output_shape))
    if regions:
        legend = replace(legend, targets=tuple(region.mark(whole.output) for region in regions))
    return Question(given, asked, network, given.points(network), targets, legend, unmeasured)
