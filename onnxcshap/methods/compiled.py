"""A method compiled for one shape of input and one number type, at the inputs or at a layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.errors import InputError, OnnxCShapError
from onnxcshap.frontend.model import Model
from onnxcshap.graph.index import Array
from onnxcshap.graph.node import ancestors
from onnxcshap.methods.accuracy import diagnose
from onnxcshap.methods.cut import Cut
from onnxcshap.methods.engine import Engine
from onnxcshap.methods.gradcam import GradCam, Overlay, last_convolutions
from onnxcshap.methods.runner import Advance, Attribution, Job, Runner, equal_runs
from onnxcshap.methods.table import Method
from onnxcshap.runtime.tiling import even_slices
from onnxcshap.targets import Targets


class Compiled:
    """`job` describes the features that get the values, and `whole` the model's own inputs."""

    def __init__(self, method: Method, whole: Job) -> None:
        self.method, self.whole, self.job = method, whole, whole
        self.runner = self._built(whole)

    @property
    def stays_on_device(self) -> bool:
        """Whether samples may be given on the device, and their contributions then stay there."""
        options = self.job.options
        plain = options.get("groups") is None and options.get("reduce") != "abs"
        plain &= not options.get("polar")
        return plain and type(self) is Compiled and type(self.runner) is Engine

    def _built(self, job: Job) -> Runner:
        if job.options.get("polar") and not job.network.layouts:
            raise InputError("polar needs complex features, and those explained here are real")
        if job.options.get("groups") is not None:
            job.features  # noqa: B018  (refuses groups that do not fit, before any work)
        return self.method.build(job)

    def explain(
        self, rows: Sequence[Array], targets: Targets | None, advance: Advance
    ) -> Iterator[tuple[slice, Attribution]]:
        return self.runner.explain(rows, targets, advance)

    def diagnose(self, number: int, sample: Sequence[Array], sums: bool) -> OnnxCShapError:
        return diagnose(self.runner, number, sample, sums)


class AtLayer(Compiled):
    def __init__(
        self, method: Method, whole: Job, model: Model, names: Sequence[str], is_real: bool = False
    ) -> None:
        self.method, self.whole = method, whole
        self.cut = Cut(model, whole.network, names, is_real, whole.machine)
        count, network = len(whole.background[0]), self.cut.network
        unknown = [np.broadcast_to(0.0, (count, node.size)) for node in network.explained.values()]
        options = {**whole.options, "groups": None} if is_real else whole.options
        self.job = replace(whole, network=network, background=unknown, options=options)
        self.runner = self._built(self.job)
        self._latest: tuple[Sequence[Array], Runner] | None = None

    def _runner_for(self, fixed: Sequence[Array]) -> Runner:
        """The layer's references depend on the fixed inputs."""
        latest = self._latest
        if latest is None or not all(map(np.array_equal, latest[0], fixed)):
            layers = self.cut.rows([*self.whole.background, *fixed])[: len(self.job.background)]
            latest = self._latest = (
                [row.copy() for row in fixed],
                self.runner.with_background(layers),
            )
        return latest[1]

    def _finished(self, found: Attribution, inner: Sequence[Array]) -> Attribution:
        return replace(found, data=np.concatenate(inner[: len(self.runner.background)], 1))

    def explain(
        self, rows: Sequence[Array], targets: Targets | None, advance: Advance
    ) -> Iterator[tuple[slice, Attribution]]:
        fixed = rows[len(self.whole.background) :]
        for run in equal_runs(fixed, len(rows[0])):
            runner = self._runner_for([values[run][:1] for values in fixed])
            for some in even_slices(run.stop - run.start, self.cut.head.budget.block // 2):
                numbers = np.arange(run.start, run.stop)[some]
                inner = self.cut.rows([values[run][some] for values in rows])
                for span, found in runner.explain(
                    inner, targets and targets.of_samples(numbers), advance
                ):
                    done = slice(int(numbers[span][0]), int(numbers[span][-1]) + 1)
                    yield done, self._finished(found, [values[span] for values in inner])

    def diagnose(self, number: int, sample: Sequence[Array], sums: bool) -> OnnxCShapError:
        rows = [row[None] for row in sample]
        runner = self._runner_for(rows[len(self.whole.background) :])
        return diagnose(runner, number, [row[0] for row in self.cut.rows(rows)], sums)


class _OverInput(AtLayer):
    """Grad-CAM at the last convolution, laid over the input."""

    def __init__(self, method: Method, whole: Job, model: Model) -> None:
        super().__init__(method, whole, model, last_convolutions(model), is_real=True)
        assert isinstance(self.runner, GradCam)
        self.overlays = [Overlay(channels, whole.features) for channels in self.runner.channels]

    def _finished(self, found: Attribution, inner: Sequence[Array]) -> Attribution:
        shape = (*found.targets.shape, len(self.whole.features.of_slot))
        totals = np.zeros(shape, found.contributions.dtype)
        for overlay in self.overlays:
            overlay.add(totals, found.contributions)
        return replace(found, contributions=totals)


def with_baseline(job: Job) -> Job:
    """The job, with the background's mean as its one reference if the options say so."""
    if job.options.get("baseline") != "mean" or len(job.background[0]) == 1:
        return job
    tokens = [
        n.args[0]
        for n in ancestors([job.network.output])
        if n.op == "step" and n.attr.rule == "lookup"
    ]
    if not set(ancestors(tokens, lambda n: n.op != "take")).isdisjoint(
        job.network.explained.values()
    ):
        raise InputError(
            "tokens have no mean; give one reference, or a method that averages over them, "
            "such as expected-deeplift"
        )
    return replace(
        job, background=[rows.mean(0, np.float64, keepdims=True) for rows in job.background]
    )


def compile_method(method: Method, job: Job, model: Model, layer: Sequence[str]) -> Compiled:
    job = with_baseline(job)
    if layer:
        return AtLayer(method, job, model, layer)
    return _OverInput(method, job, model) if method.name == "gradcam" else Compiled(method, job)
