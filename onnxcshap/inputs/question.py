"""One call's samples and targets, fitted to the network that answers it. Nothing is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.aiming import Aim, aim, as_measure, in_scene, needs_outputs
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.samples import Samples
from onnxcshap.inputs.target_text import as_channels, read_targets
from onnxcshap.legend import CHANNEL, SECONDS, Axes, Legend, plain_axes, shape_of
from onnxcshap.plumbing.arrays import Array
from onnxcshap.quantities import read_span
from onnxcshap.regions import Region
from onnxcshap.structure.network import Network
from onnxcshap.targets import Difference, Targets, TargetsLike, resolve_targets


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
    network: Network
    samples: Points
    aim: Aim | None  # among all of the model's outputs, or the measures
    legend: Legend
    unmeasured: Network  # the same, with the model's own output
    aim_anew: Callable[[Array], Aim] | None  # if it depends on the model's outputs
    whole_output: Axes
    outputs: Array | None = None  # of `unmeasured`, if they were needed
    background: Background = field(default_factory=Background)
    keeps_scores: bool = False  # whether the answer has all the classes' outputs

    @cached_property
    def targets(self) -> Targets | None:
        """Among the network's outputs."""
        wrapping = self.network.wrapping
        if not (self.aim and wrapping and wrapping.frames) or wrapping.measures:
            return self.aim.targets if self.aim else None
        return _within(self.aim.targets, self.legend.skipped, math.prod(self.network.output_shape))

    def with_outputs(self, outputs: Array) -> Question:
        if self.aim_anew is None:
            return replace(self, outputs=outputs)
        before = self.legend.skipped
        after = math.prod(shape_of(self.whole_output)) - before - outputs.shape[1]
        found = self.aim_anew(np.pad(outputs, [(0, 0), (before, after)]))
        return replace(self, aim=found, aim_anew=None, outputs=outputs)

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
    return Targets(indices, targets.weights[:, start : start + size], targets.rows)


def _regions(asked: object, whole: Network, legend: Legend) -> list[Region]:
    given = asked if isinstance(asked, list) else [asked]
    found = [
        each if each.is_linear else as_measure(each) for each in given if isinstance(each, Region)
    ]
    if found and (len(found) < len(given) or len({each.is_linear for each in found}) > 1):
        raise InputError("the targets of one call must be of one kind: indices, means or measures")
    return [each.fitted(legend, whole.output_shape, whole.is_complex) for each in found]


def ask(
    intake: Intake,
    given: Samples,
    asked: TargetsLike,
    history: History | None = None,
    class_names: Sequence[str] | None = None,
) -> Question:
    def named(network: Network) -> Legend:
        assert network.legend
        legend = network.legend.with_class_names(class_names) if class_names else network.legend
        # A target that speaks of classes settles what the model leaves open.
        if (
            len(legend.output) == 1
            and intake.model.state is None
            and any(each.classes for each in own)
        ):
            return replace(legend, has_classes=True, output=plain_axes(shape_of(legend.output)))
        return legend

    class_names = class_names or intake.model.class_names or None
    asked = read_targets(asked, class_names)
    own = [
        each for each in (asked if isinstance(asked, list) else [asked]) if isinstance(each, Region)
    ]
    network_of = partial(intake.network, given, reorders_output=any(not r.is_linear for r in own))
    network = network_of()
    whole, count = named(network), max(map(len, given.arrays.values()))
    if any(axis.name == CHANNEL and axis.labels for axis in whole.output):
        asked = as_channels(asked)
    regions = [in_scene(each, given.cut, whole) for each in _regions(asked, network, whole)]
    frames = None
    found = aim(regions, whole, None, count) if regions else None
    shape, is_complex = network.output_shape, network.is_complex
    targets = found.targets if found else resolve_targets(asked, count, shape, is_complex)
    if history:
        network = network_of(frames := _recent_frames(network, targets, history))
    legend, unmeasured, aim_anew = named(network), network, None
    if regions and not regions[0].is_linear:
        network = network_of(frames, tuple(regions))
        measures = Targets(np.full((count, len(regions)), -1), np.eye(len(regions)))
        found = Aim(measures, tuple(region.mark(whole.output) for region in regions))
    elif regions and needs_outputs(regions, whole):
        aim_anew = partial(aim, regions, whole, count=count)
    if isinstance(asked, Difference):
        assert targets
        found = Aim(targets, (), None, np.full((count, 1), asked.second))
    found = found or (Aim(targets, ()) if targets else None)
    return Question(
        given, network, given.points(network), found, legend, unmeasured, aim_anew, whole.output
    )
