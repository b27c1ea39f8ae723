"""The Python API."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.engine.accuracy import checked_blocks
from onnxcshap.engine.backward import Engine
from onnxcshap.engine.cost import ONE_DAY, cheaper_options, check_cost, check_time_limit
from onnxcshap.engine.game import Game
from onnxcshap.engine.runner import Runner
from onnxcshap.errors import InputError, choice
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.model import Model, ModelSource
from onnxcshap.frontend.number_types import usual_dtype
from onnxcshap.inputs.backgrounds import Background, Own
from onnxcshap.inputs.intake import Intake
from onnxcshap.inputs.points import Points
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
from onnxcshap.targets import Targets, TargetsLike, resolve_targets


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
        groups: "channel", "band:WIDTH", a patch size, or a mask of integers.
        layer: an inner tensor to attribute to, or the two that are its parts.
        memory_limit: bytes; by default 2 GiB on a CPU, and up to half a GPU's free memory.
        time_limit: hours; a call that would take longer is refused, with its estimate.
        threads: CPU threads; by default, all.
        tf32: lets a GPU multiply float32 layers on its tensor cores, to about three digits.
        rules: multiplier rules for this explainer alone, by step. See docs/extending.md.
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
        groups: Any = None,
        layer: str | Sequence[str] = (),
        memory_limit: int | None = None,
        time_limit: float = ONE_DAY,
        threads: int | None = None,
        tf32: bool = False,
        rules: GivenRules | None = None,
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
        self.intake = intake = Intake(model, layout, output, fixed, output_layout)
        dtype = usual_dtype(intake.model) if dtype is None else dtype
        machine = open_machine(device, dtype, memory_limit, threads, tf32)
        self.dtype, self.redone_in_float64 = machine.dtype, 0
        given = self._background = intake.background(background, may_be_own=True)
        if self._options.baseline == "mean":
            self._background = given.averaged()
        if layer:
            check_layer(intake.model, layer)
        source = os.path.abspath(model) if isinstance(model, str | os.PathLike) else model
        self._arguments = arguments | options | {"model": source, "background": given}
        spare = spare_for(device, dtype, memory_limit, threads)
        self._runners = Runners(intake.model, self._method, self._options, machine, spare)
        if intake.sizes or declared_examples(intake.model, guess=False):
            self._runners.with_fallback(lambda: self._runner(intake.network()))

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
        return {
            **{"method": self.method, "dtype": self.dtype.name, "split": options.split},
            **({"tf32": True} if self._runners.machine.uses_tf32 else {}),
            **{"layout": intake.layout, "output_layout": intake.output_layout},
            **{"output": self._arguments["output"], "fixed": sorted(intake.fixed)},
            **{"layer": options.layer, **self._settled, "groups": options.groups},
            **({"rules": rules} if rules else {}),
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
        background = self._background
        if paired is not None:
            background = Own(self.intake.samples(paired, "background"))
        return self._runners.with_fallback(
            partial(self._explained, inputs, background, targets, progress)
        )

    def _explained(
        self,
        inputs: Any,
        background: Background,
        targets: TargetsLike,
        progress: Callable[[int, int], None] | None,
    ) -> Explanation:
        device = self._runners.machine.device
        with device.active():
            given = self.intake.samples(inputs, "input", device.xp, is_complete=True)
            network = self.intake.network(given)
            samples = given.points(network)
            samples = replace(samples, fixed=list(map(on_host, samples.fixed)))
            background.check_samples(network, count := len(samples))
            whole = self._runners.get(network, background.count(network))
            chosen = resolve_targets(targets, count, whole.network.output_shape, whole.is_complex)
            if focus := self._runners.focus(network, whole, chosen):
                chosen = chosen and focus.targets(chosen)
            outputs = focus.part.job.outputs if focus else None
            trusted = partial(self._runners.trusted, network, samples, background, outputs=outputs)
            runner = trusted()
            resident = any(map(is_resident, samples.explained))
            stays = resident and runner.stays_on_device and background.is_shared
            explained = map(device.xp.asarray if stays else on_host, samples.explained)
            samples = Points(list(explained), samples.fixed)
            self._check_cost(runner, count, chosen.indices.shape[1] if chosen else 1)
            counter = Progress(count * runner.job.references, progress)
            exact = partial(trusted, np.float64) if self._method.sums else None
            done = checked_blocks(runner, exact, samples, background, chosen, counter.advance)
            blocks, redone = zip(*done, strict=True)
            counter.finish()
            self.redone_in_float64 += sum(redone)
            blocks = tuple(map(focus.restored, blocks)) if focus else blocks
            fields = result_fields(whole, blocks, samples) | name_fields(whole, given, targets)
            found = Explanation(method=self.method, **fields)
            return found.with_arrays(device.xp.asarray) if resident else found

    def checked(
        self,
        found: Explanation,
        points: tuple[Network, Points],
        targets: TargetsLike,
        chosen: tuple[Sequence[int], int],
        seconds: float,
    ) -> Explanation:
        """A result of this explainer's, with `check`'s fields for some samples and the first few
        targets, as far as the time allows. They are NaN for the rest. `points` is what
        `Intake.points` gives for its inputs."""
        deadline, (numbers, columns) = time.perf_counter() + seconds, chosen
        network, samples = points
        runner = self._runner(network)
        if not isinstance(runner, DeepCShap):
            return found
        count, shape = len(samples), runner.network.output_shape
        all_ = resolve_targets(targets, count, shape, runner.is_complex) or Targets(found.targets)
        focus = self._runners.focus(network, runner, all_) if found.predictions[0] < 0 else None
        first = all_.of_columns(slice(columns))
        question = samples, self._background, focus.targets(first) if focus else first
        return check_in_time(runner, focus, found, question, numbers, deadline)

    def operations(self, inputs: Any, targets: int = 1) -> float:
        """Roughly, the arithmetic that one sample like these takes, for so many targets."""
        runner = self._runner(self.intake.network(self.intake.samples(inputs)))
        return self._passes(runner, targets) * runner.forward.work

    def _passes(self, runner: Runner, targets: int) -> float:
        return runner.passes(targets) * (5 if self._options.polar else 1)

    def _check_cost(self, runner: Runner, samples: int, targets: int) -> None:
        has_players = isinstance(runner, Game) and runner.plan.by_group
        cheaper = cheaper_options(self._method.options, runner.job.references, has_players)
        passes = samples * self._passes(runner, targets)
        check_cost(self.method, runner.forward, passes, self._time_limit, cheaper)
