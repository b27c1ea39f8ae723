"""The Python API."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.engine.accuracy import checked_blocks
from onnxcshap.engine.backward import Engine
from onnxcshap.engine.cost import ONE_DAY, cheaper_options, check_cost, check_time_limit
from onnxcshap.engine.game import Game
from onnxcshap.engine.job import Job
from onnxcshap.engine.runner import Runner
from onnxcshap.errors import InputError, choice
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.model import Latest, Model, ModelSource
from onnxcshap.inputs.intake import SHAPES_KEPT, Intake
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.samples import declared_examples
from onnxcshap.methods.results import result_fields
from onnxcshap.methods.table import ALIASES, METHODS
from onnxcshap.multipliers.registry import GivenRules, own_rules
from onnxcshap.options import SPLITS, Options
from onnxcshap.plumbing.arrays import Array, is_resident, on_host
from onnxcshap.plumbing.progress import Progress
from onnxcshap.runtime.machine import open_machine
from onnxcshap.structure.inner_layer import check_layer
from onnxcshap.structure.network import Network
from onnxcshap.targets import TargetsLike, resolve_targets

_FLOAT64 = np.dtype(np.float64)


class Explainer:
    """Explains one ONNX model against one background. See docs/api.md.

    Args:
        model: a path, or an `onnx.ModelProto`.
        background: the references, as `inputs` are given. None is one reference of zeros,
            and "phase-scrambled" makes them from each sample.
        method: "deepcshap", or another of docs/methods.md.
        device: "auto" (CUDA if it works), "cpu", "cuda" or "cuda:N".
        dtype: "float32" or "float64".
        split: "real-first", or "symmetric" for the mean over both orders of the parts.
        layout: how the parts lie in the input, where the graph does not show it.
        output: the tensor to explain, if not the first output.
        fixed: the inputs to hold at each sample's own value.
        groups: "channel", "band:WIDTH", a patch size, or a mask of integers.
        layer: an inner tensor to attribute to, or the two that are its parts.
        memory_limit: bytes; by default 2 GiB on a CPU, and up to half a GPU's free memory.
        time_limit: hours; a call that would take longer is refused, with its estimate.
        threads: CPU threads; by default, all.
        tf32: lets a GPU multiply float32 layers on its tensor cores, to about three digits.
        rules: multiplier rules for this explainer alone, by step. See docs/extending.md.
        options: those of the method, such as `steps` or `polar`.
    """

    def __init__(
        self,
        model: ModelSource | Model,
        background: Any = None,
        method: str = "deepcshap",
        device: str = "auto",
        dtype: Any = "float32",
        *,
        split: str = "real-first",
        layout: str | None = None,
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
        self.method = ALIASES.get(choice("method", method, [*METHODS, *ALIASES]), method)
        self._method = METHODS[self.method]
        if choice("split", split, SPLITS) != SPLITS[0] and not self._method.takes_split:
            raise InputError(f"{method} does not take the option 'split': it has no order of parts")
        self._settled = self._method.settle(options)
        layer = [layer] if isinstance(layer, str) else list(layer or ())
        self._options = Options(split, groups, layer, own_rules(rules), **self._settled)
        self._time_limit = check_time_limit(time_limit)
        self._machine = open_machine(device, dtype, memory_limit, threads, tf32)
        self.dtype, self._output = self._machine.dtype, output
        self._intake = intake = Intake(model, layout, output, fixed)
        self._background = intake.background(background, may_be_own=True)
        if self._options.baseline == "mean":
            self._background = self._background.averaged()
        if layer:
            check_layer(intake.model, layer)
        self._runners = Latest()
        if intake.sizes or declared_examples(intake.model, guess=False):
            self._runner(intake.network(), self.dtype)

    @property
    def device(self) -> str:
        """The device that was taken, such as "cpu" or "cuda:0"."""
        return self._machine.device.name

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decide the values, with their defaults filled in."""
        options, intake = self._options, self._intake
        rules = {
            ":".join(key): getattr(rule, "__qualname__", repr(rule))
            for key, rule in options.rules.items()
        }
        return {
            **{"method": self.method, "dtype": self.dtype.name, "split": options.split},
            **({"tf32": True} if self._machine.uses_tf32 else {}),
            **{"layout": intake.layout, "output": self._output, "fixed": sorted(intake.fixed)},
            **{"layer": options.layer, **self._settled, "groups": options.groups},
            **({"rules": rules} if rules else {}),
        }

    @property
    def input_names(self) -> list[str]:
        return list(self._intake.names)

    @property
    def output_count(self) -> int:
        """Of one sample, counting a complex value once. Dynamic sizes are the background's."""
        return math.prod(self._intake.network().output_shape)

    def _runner(self, network: Network, dtype: np.dtype[Any]) -> Runner:
        def compiled() -> Runner:
            machine, count = replace(self._machine, dtype=dtype), self._background.count(network)
            with machine.device.active():
                job = Job(self._intake.model, network, machine, count, self._options)
                return self._method.compile(job)

        shapes = tuple(network.examples.items()), tuple(network.layouts)
        return self._runners.get(shapes, Latest, SHAPES_KEPT).get(dtype, compiled, 2)

    def probe(self) -> dict[str, Array]:
        """One seeded random sample, for a dry run."""
        return self._intake.probe()

    def multiplier_graph(self) -> str:
        """The backward graph, a line for each node."""
        runner = self._runner(self._intake.network(), self.dtype)
        if not isinstance(runner, Engine):
            raise InputError(f"{self.method} only runs the model, so it has no multiplier graph")
        return runner.listing

    def __call__(
        self,
        inputs: Any,
        targets: TargetsLike = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Explanation:
        """Explains each sample. `progress(done, total)` counts sample-reference pairs.

        If an explained input is on a GPU, as the explainer is, so are the result's arrays.
        """
        device, background = self._machine.device, self._background
        with device.active():
            network, samples = self._intake.points(inputs, device.xp)
            runner = self._runner(network, self.dtype)
            resident = any(map(is_resident, samples.explained))
            stays = resident and runner.stays_on_device and background.is_shared
            explained = map(device.xp.asarray if stays else on_host, samples.explained)
            samples = Points(list(explained), list(map(on_host, samples.fixed)))
            count, shape = len(samples), runner.network.output_shape
            chosen = resolve_targets(targets, count, shape, runner.is_complex)
            self._check_cost(runner, count, chosen.indices.shape[1] if chosen else 1)
            counter = Progress(count * runner.job.references, progress)
            exact = partial(self._runner, network, _FLOAT64) if self._method.sums else None
            blocks = list(
                checked_blocks(runner, exact, samples, background, chosen, counter.advance)
            )
            counter.finish()
            found = Explanation(method=self.method, **result_fields(runner, blocks, samples))
            return found.with_arrays(device.xp.asarray) if resident else found

    def operations(self, inputs: Any, targets: int = 1) -> float:
        """Roughly, the arithmetic that one sample like these takes, for so many targets."""
        runner = self._runner(self._intake.network(self._intake.samples(inputs)), self.dtype)
        return self._passes(runner, targets) * runner.forward.work

    def _passes(self, runner: Runner, targets: int) -> float:
        return runner.passes(targets) * (5 if self._options.polar else 1)

    def _check_cost(self, runner: Runner, samples: int, targets: int) -> None:
        has_players = isinstance(runner, Game) and runner.plan.by_group
        cheaper = cheaper_options(self._method.options, runner.job.references, has_players)
        passes = samples * self._passes(runner, targets)
        check_cost(self.method, runner.forward, passes, self._time_limit, cheaper)
