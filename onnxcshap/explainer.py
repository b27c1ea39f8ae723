"""The Python API."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.engine.accuracy import checked_blocks
from onnxcshap.engine.backward import Engine
from onnxcshap.engine.cost import ONE_DAY, cheaper_options, check_cost, check_time_limit
from onnxcshap.engine.game import Game
from onnxcshap.engine.runner import Runner, is_shown
from onnxcshap.errors import InputError, OnnxCShapWarning, choice
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.model import Model, ModelSource
from onnxcshap.frontend.number_types import usual_dtype
from onnxcshap.inputs.backgrounds import Own, file_name
from onnxcshap.inputs.features import needs_units
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.question import History, Question, ask
from onnxcshap.inputs.shapes import declared_examples
from onnxcshap.methods.deepcshap.runner import DeepCShap
from onnxcshap.methods.deepcshap.timed_check import check_in_time
from onnxcshap.methods.results import name_fields, result_fields
from onnxcshap.methods.runners import Runners
from onnxcshap.methods.table import ALIASES, METHODS
from onnxcshap.multipliers.registry import GivenRules, own_rules
from onnxcshap.options import SPLITS, Options
from onnxcshap.plumbing.arrays import Array, is_resident, on_host
from onnxcshap.plumbing.progress import Progress
from onnxcshap.runtime.machine import open_machine, spare_for
from onnxcshap.structure.inner_layer import check_layer
from onnxcshap.structure.network import Network
from onnxcshap.structure.stream import last_state
from onnxcshap.targets import Targets, TargetsLike


class Explainer:
    """Explains one ONNX model against one background. See docs/api.md.

    Args:
        model: a path, or an `onnx.ModelProto`.
        background: the references, as `inputs` are given. None is one reference of zeros,
            and `Paired`, `Noise` and `PhaseScrambled` give each sample its own.
        method: "deepcshap", or another of docs/methods.md.
        device: "auto" (CUDA if it works), "cpu", "cuda" or "cuda:N".
        dtype: "float32" or "float64"; by default float32, unless the model computes in float64.
        split: "real-first", or "symmetric" for the mean over both orders of the parts.
        layout: how the parts lie in the input, where the graph does not show it.
        output_layout: the same, of the output.
        output: the tensor to explain, if not the first output.
        fixed: the inputs to hold at each sample's own value.
        stream: True, or the output for each state input, if the model takes one frame and its
            state. See docs/streams.md.
        history: of a stream, such as "1s" or 60 frames: how far before the target to explain.
        domain: "fft", "stft:LENGTH,HOP", "image" or "kspace", whose coefficients get the values.
        sample_rate: in hertz, for data that does not state it.
        hop: the samples from one frame to the next, likewise.
        class_names: of a classifier's outputs or a segmenter's channels, for targets and pictures.
        groups: "channel", "band:WIDTH", "band:500Hz", a patch size, or a mask of integers.
        layer: an inner tensor to attribute to, or the two that are its parts.
        memory_limit: bytes; by default 2 GiB on a CPU, and up to half a GPU's free memory.
        time_limit: hours; a call that would take longer is refused, with its estimate.
        threads: CPU threads; by default, all.
        tf32: lets a GPU multiply float32 layers on its tensor cores, to about three digits.
        rules: multiplier rules for this explainer alone, by step. See docs/extending.md.
        eager: whether to compile now, where the shapes are known, and not at the first call.
        options: those of the method, such as `refine`, `check` or `polar`.
    """

    def __init__(
        self,
        model: ModelSource | Model,
        background: Any = None,
        method: str = "deepcshap",
        device: str = "auto",
        dtype: Any = None,
        *,
        split: str = "real-first",
        layout: str | None = None,
        output_layout: str | None = None,
        output: str | None = None,
        fixed: str | Sequence[str] = (),
        stream: bool | Mapping[str, str] = False,
        history: str | int | None = None,
        domain: str | None = None,
        sample_rate: float | None = None,
        hop: int | None = None,
        class_names: Sequence[str] | None = None,
        groups: Any = None,
        layer: str | Sequence[str] = (),
        memory_limit: int | None = None,
        time_limit: float = ONE_DAY,
        threads: int | None = None,
        tf32: bool = False,
        rules: GivenRules | None = None,
        eager: bool = True,
        **options: Any,
    ) -> None:
        arguments = {name: a for name, a in locals().items() if name not in ("self", "options")}
        self.method = ALIASES.get(choice("method", method, [*METHODS, *ALIASES]), method)
        self._method = METHODS[self.method]
        if choice("split", split, SPLITS) != SPLITS[0] and not self._method.takes_split:
            raise InputError(f"{method} does not take the option 'split': it has no order of parts")
        self._settled = self._method.settle(options)
        layer = [layer] if isinstance(layer, str) else list(layer or ())
        self._options = Options(split, groups, layer, own_rules(rules), **self._settled)
        self._time_limit = check_time_limit(time_limit)
        self._signal = {n: arguments[n] for n in ("stream", "domain", "sample_rate", "hop")}
        self.intake = intake = Intake(
            model,
            layout,
            output,
            fixed,
            output_layout,
            may_be_opaque=self._method.rules is None and not layer,
            **self._signal,
        )
        self._class_names = None if class_names is None else list(map(str, class_names))
        self._history = None if history is None else History.read(history)
        if self._history and intake.model.state is None:
            raise InputError("a history is for a stream: also give --stream, or stream=True")
        if domain and (layer or (self.method == "gradcam" and not domain.startswith("image"))):
            raise InputError(f"a layer's values do not lie in the input's domain {domain!r}")
        dtype = usual_dtype(intake.model) if dtype is None else dtype
        machine = open_machine(device, dtype, memory_limit, threads, tf32)
        self.dtype, self.redone_in_float64, self._has_warned = machine.dtype, 0, False
        given = self._background = intake.background(background, may_be_own=True)
        if self._options.baseline == "mean":
            self._background = given.averaged()
        if layer:
            check_layer(intake.model, layer)
        source = os.path.abspath(model) if isinstance(model, str | os.PathLike) else model
        self._arguments = arguments | options | {"model": source, "background": given}
        spare = spare_for(device, dtype, memory_limit, threads)
        self._runners = Runners(intake.model, self._method, self._options, machine, spare)
        if eager and self._knows_its_network:
            self._runners.with_fallback(lambda: self._runner(intake.network()))

    @property
    def _knows_its_network(self) -> bool:
        """Before it has seen any sample."""
        intake, model = self.intake, self.intake.model
        if model.state is not None or intake.scopes.domain or needs_units(self._options.groups):
            return False
        has_shapes = intake.sizes or declared_examples(model, guess=False)
        return bool(has_shapes) and not any(port.is_switch for port in model.inputs)

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        """Compiled code cannot travel, so a copy is built again from the arguments."""
        return self._arguments, self.intake.columns

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        Explainer.__init__(self, **state[0])
        self.intake.columns = state[1]

    @property
    def device(self) -> str:
        """The device that was taken, such as "cpu" or "cuda:0"."""
        return self._runners.machine.device.name

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decide the values, with their defaults filled in."""
        options, intake = self._options, self.intake
        rules = {
            ":".join(key): getattr(rule, "__qualname__", repr(rule))
            for key, rule in options.rules.items()
        }
        signal = self._signal | {
            "stream": intake.model.state,
            "history": self._arguments["history"],
        }
        return {
            **{"method": self.method, "dtype": self.dtype.name, "split": options.split},
            **({"tf32": True} if self._runners.machine.uses_tf32 else {}),
            **{"layout": intake.layout, "output_layout": intake.output_layout},
            **{"output": self._arguments["output"], "fixed": sorted(intake.fixed)},
            **{"layer": options.layer, **self._settled, "groups": options.groups},
            **({"rules": rules} if rules else {}),
            **{name: value for name, value in signal.items() if value is not None},
        }

    @property
    def input_names(self) -> list[str]:
        return list(self.intake.names)

    @property
    def output_count(self) -> int:
        """Of one sample, counting a complex value once. Dynamic sizes are the background's."""
        return math.prod(self.intake.network().output_shape)

    def _runner(self, network: Network) -> Runner:
        return self._runners.get(network, self._background.count(network))

    def probe(self) -> dict[str, Array]:
        """One seeded random sample, for a dry run."""
        return self.intake.probe()

    def multiplier_graph(self) -> str:
        """The backward graph, a line for each node."""
        runner = self._runner(self.intake.network())
        if not isinstance(runner, Engine):
            raise InputError(f"{self.method} only runs the model, so it has no multiplier graph")
        return runner.listing

    def __call__(
        self,
        inputs: Any,
        targets: TargetsLike = None,
        progress: Callable[[int, int], None] | None = None,
        *,
        paired: Any = None,
    ) -> Explanation:
        """Explains each sample. `progress(done, total)` counts sample-reference pairs.

        `paired` has a reference for each sample, in place of the background.
        If an explained input is on a GPU, as the explainer is, so are the result's arrays.
        """
        return self._runners.with_fallback(
            lambda: self._answer(self.question(inputs, targets, paired), progress)
        )

    def question(self, inputs: Any, targets: TargetsLike = None, paired: Any = None) -> Question:
        """The first half of a call: reads and checks what it is given, before any compiling."""
        device, background = self._runners.machine.device, self._background
        if paired is not None:
            background = Own(self.intake.samples(paired, "background"), file_name(paired))
        with device.active():
            given = self.intake.samples(inputs, "input", device.xp, is_complete=True)
            groups = self._options.groups
            if given.starts is not None and isinstance(groups, str) and groups == "annotations":
                raise InputError(
                    "the groups 'annotations' would differ from frame to frame of this recording; "
                    "take one frame, with FILE:start=TIME,stop=TIME"
                )
            question = ask(self.intake, given, targets, self._history, self._class_names)
            question = replace(question, background=background)
            network, samples = question.network, question.samples
            if network.refused and not self._has_warned:
                self._has_warned = True
                note = f"ONNX Runtime runs the model on the CPU: {network.refused} has no rule"
                warnings.warn(note, OnnxCShapWarning, stacklevel=2)
            background.check_samples(network, len(samples))
            background.count(network)
            fixed = dict(zip(network.fixed, map(on_host, samples.fixed), strict=True))
            fixed |= self._state_before(question)
            question = replace(question, samples=replace(samples, fixed=list(fixed.values())))
            is_measured = network is not question.unmeasured and is_shown(question.unmeasured)
            return self.with_outputs(question) if is_measured or question.aim_anew else question

    def with_outputs(self, question: Question) -> Question:
        """Runs the whole model forwards, so that the answer has its output in any case."""
        return question.with_outputs(self._runners.outputs(question.unmeasured, question.samples))

    def for_pictures(self, question: Question) -> Question:
        """Pictures show the whole output, also where the targets need only a part of it."""
        is_part = self._runners.focus(
            question.network, self._runner(question.network), question.targets
        )
        return self.with_outputs(question) if is_part and question.outputs is None else question

    def _state_before(self, question: Question) -> dict[str, Array]:
        """What the frames before a stream's history leave, for the sample and its references."""
        wrapping, count = question.network.wrapping, question.skipped_frames
        if not (wrapping and count and (frame := wrapping.base).carries):
            return {}
        early = replace(wrapping, frames=range(count), transforms=(), measures=())
        network = replace(last_state(frame, wrapping.examples, count), wrapping=early)
        state = self._runners.outputs(network, question.given.points(network))
        ends = np.cumsum([frame.inputs[name].size for name in frame.carries])
        return dict(zip(frame.carries, np.split(state, ends[:-1], 1), strict=True))

    def answer(
        self, question: Question, progress: Callable[[int, int], None] | None = None
    ) -> Explanation:
        """The second half of a call."""
        return self._runners.with_fallback(partial(self._answer, question, progress))

    def outputs(self, question: Question) -> Array:
        """All that the question's network computes, as (samples, outputs). Nothing is explained."""
        work = partial(self._runners.outputs, question.network, question.samples)
        return self._runners.with_fallback(work)

    def _answer(
        self,
        question: Question,
        progress: Callable[[int, int], None] | None,
    ) -> Explanation:
        device, network = self._runners.machine.device, question.network
        samples, chosen, background = question.samples, question.targets, question.background
        with device.active():
            whole = self._runners.get(network, background.count(network))
            if focus := self._runners.focus(network, whole, chosen):
                chosen = chosen and focus.targets(chosen)
            outputs = focus.part.job.outputs if focus else None
            trusted = partial(self._runners.trusted, network, samples, background, outputs=outputs)
            runner = trusted()
            resident = any(map(is_resident, samples.explained))
            stays = resident and runner.stays_on_device and background.is_shared
            explained = map(device.xp.asarray if stays else on_host, samples.explained)
            samples = Points(list(explained), samples.fixed)
            self._check_cost(runner, len(samples), chosen.indices.shape[1] if chosen else 1)
            counter = Progress(len(samples) * runner.job.references, progress)
            exact = partial(trusted, np.float64) if self._method.sums else None
            done = checked_blocks(runner, exact, samples, background, chosen, counter.advance)
            blocks, redone = zip(*done, strict=True)
            counter.finish()
            self.redone_in_float64 += sum(redone)
            blocks = tuple(map(focus.restored, blocks)) if focus else blocks
            question = replace(question, samples=samples)
            fields = result_fields(whole, blocks, question) | name_fields(whole, question)
            result = Explanation(method=self.method, **fields)
            return result.with_arrays(device.xp.asarray) if resident else result

    def checked(
        self,
        found: Explanation,
        question: Question,
        chosen: tuple[Sequence[int], int],
        seconds: float,
    ) -> Explanation:
        """The answer to a question, with `check`'s fields for some samples and the first few
        targets, as far as the time allows. They are NaN for the rest."""
        deadline, (numbers, columns) = time.perf_counter() + seconds, chosen
        runner = self._runner(question.network)
        if not isinstance(runner, DeepCShap):
            return found
        focus = self._runners.focus(question.network, runner, question.targets)
        all_ = question.targets or Targets(found.targets - question.legend.skipped)
        first = all_.of_columns(slice(columns))
        asked = question.samples, question.background, focus.targets(first) if focus else first
        return check_in_time(runner, focus, found, asked, numbers, deadline)

    def operations(self, inputs: Any, targets: TargetsLike, columns: int) -> float:
        """Roughly, the arithmetic that one sample like these takes, for so many such targets."""
        given = self.intake.samples(inputs, is_complete=True)
        runner = self._runner(
            ask(self.intake, given, targets, self._history, self._class_names).network
        )
        return self._passes(runner, columns) * runner.forward.work

    def _passes(self, runner: Runner, targets: int) -> float:
        return runner.passes(targets) * (5 if self._options.polar else 1)

    def _check_cost(self, runner: Runner, samples: int, targets: int) -> None:
        has_players = isinstance(runner, Game) and runner.plan.by_group
        cheaper = cheaper_options(self._method.options, runner.job.references, has_players)
        passes = samples * self._passes(runner, targets)
        check_cost(self.method, runner.forward, passes, self._time_limit, cheaper)
