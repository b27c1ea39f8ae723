"""A model, its samples and their targets: what every method is tried on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from onnxcshap.engine.cost import ONE_DAY, check_time_limit
from onnxcshap.engine.job import Job
from onnxcshap.engine.runner import Runner
from onnxcshap.errors import InputError, choice
from onnxcshap.explainer import Explainer
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.frontend.model import ModelSource
from onnxcshap.frontend.number_types import usual_dtype
from onnxcshap.inputs.intake import Intake
from onnxcshap.methods.runners import trusted_machine
from onnxcshap.multipliers.passes import output_alone
from onnxcshap.plumbing.arrays import Array
from onnxcshap.runtime.machine import open_machine, spare_for
from onnxcshap.targets import Difference, Targets, TargetsLike, resolve_targets

Attribute = Callable[[Any, Any], Any]  # (inputs, targets) to an Explanation, or its `values`
MASKS = ("mean", "zeros")


class Trial:
    """The arguments are those of `evaluate`. Arrays by feature are flat: (samples, features)."""

    def __init__(
        self,
        model: ModelSource,
        inputs: Any,
        background: Any = None,
        targets: TargetsLike = None,
        *,
        mask: str = "mean",
        seed: int = 0,
        layout: str | None = None,
        output_layout: str | None = None,
        output: str | None = None,
        fixed: Any = (),
        device: str = "auto",
        dtype: Any = None,
        memory_limit: int | None = None,
        time_limit: float = ONE_DAY,
        threads: int | None = None,
    ) -> None:
        choice("mask", mask, MASKS)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"the seed must be a whole number of 0 or more, not {seed!r}")
        intake = Intake(model, layout, output, fixed, output_layout)
        dtype = usual_dtype(intake.model) if dtype is None else dtype
        machine = open_machine(device, dtype, memory_limit, threads)
        starts = intake.background(background)
        network, samples = intake.points(inputs)
        spare = spare_for(device, dtype, memory_limit, threads)
        question = network, samples, starts
        machine = trusted_machine(intake.model, "occlusion", question, machine, spare)
        self.network = network
        self.inputs, self.seed, self.device = inputs, seed, machine.device.name
        self._explainer_arguments: dict[str, Any] = {
            "model": intake.model,
            "background": background,
            "layout": layout,
            "output_layout": output_layout,
            "fixed": fixed,
            "device": device,
            "dtype": dtype,
            "memory_limit": memory_limit,
            "time_limit": check_time_limit(time_limit),
            "threads": threads,
        }
        job = Job(intake.model, network, machine, starts.count(network))
        self.features, self.references = job.features, job.references
        self._runner = Runner(job, output_alone(job.output))
        self._x, self._fixed, self.count = samples.slots, samples.fixed, len(samples)
        self._blank = np.zeros(self._x.shape[1], np.float32)
        if mask == "mean":
            (mean := starts.averaged()).count(network)
            self._blank = np.concatenate(mean.rows(network), 1)[0].astype(machine.dtype)
        self.outputs = self._run(self._x, "")
        self._choose_targets(targets)

    def _run(self, slots: Array, state: str) -> Array:
        runner = self._runner
        outputs = runner.typed(
            runner.forward.outputs([*self.network.by_input(slots), *self._fixed])
        )
        for number in np.flatnonzero(~np.isfinite(outputs).all(1)):
            raise InputError(f"the model's output is not finite at sample {number}{state}")
        return outputs

    def _choose_targets(self, given: TargetsLike) -> None:
        """Sets `target`, and `rivals`: each sample's other class, if the model has classes."""
        shape, is_complex = self.network.output_shape, self._runner.is_complex
        classes: Any = [given.first, given.second] if isinstance(given, Difference) else given
        top = Targets(self._runner.predictions(self.outputs)[:, None])
        chosen = resolve_targets(classes, self.count, shape, is_complex) or top
        if chosen.indices.shape[1] > 1 and not isinstance(given, Difference):
            raise InputError("evaluate takes one target for each sample, or a difference of two")
        self.target = chosen.of_columns(slice(1))
        self.rivals: Array | None = None
        has_classes = not is_complex and max(shape, default=1) == self.outputs.shape[1] > 1
        if isinstance(given, Difference):
            if not has_classes or given.first == given.second:
                raise InputError("a difference needs two different classes of a real output")
            self.rivals = chosen.indices[:, 1:]
        elif has_classes and chosen.weights is None:
            is_target = np.arange(self.outputs.shape[1]) == self.target.indices
            self.rivals = np.where(is_target, -np.inf, self.outputs).argmax(1)[:, None]

    def masked(self, hidden: Array) -> Array:
        """The inputs end to end, with these features masked: both parts of a complex one."""
        return np.where(hidden[:, self.features.of_slot], self._blank, self._x)

    def outputs_without(self, hidden: Array) -> Array:
        state = " once features are masked; give a background at whose mean it is finite"
        return self._run(self.masked(hidden), state)

    def _real(self, values: Array) -> Array:
        """A complex target counts along its own direction at the sample, which keeps sums."""
        if not np.iscomplexobj(values):
            return values
        turn = np.exp(-1j * np.angle(self.target.pick(self.outputs)))
        return np.asarray((values * turn).real)

    def score(self, outputs: Array) -> Array:
        """Each sample's target among these outputs."""
        return self._real(self.target.pick(outputs))[:, 0]

    @cached_property
    def _shuffle(self) -> Array:
        return np.random.default_rng(self.seed).permutation(self.features.count)

    def places(self, values: Array) -> Array:
        """Each feature's place, from 0 for the highest value. Ties fall in a seeded order."""
        order = self._shuffle[np.argsort(-values[:, self._shuffle], kind="stable")]
        return np.asarray(np.argsort(order))

    def explainer(self, **options: Any) -> Explainer:
        return Explainer(**self._explainer_arguments, **options)

    def attributions(self, attribute: Attribute, with_rivals: bool = False) -> list[Array]:
        """A method's real values for the target, and then for the rival if that is wanted."""
        targets = self.target.indices
        if with_rivals and self.rivals is not None:
            targets = np.concatenate([targets, self.rivals], 1)
        weights = self.target.weights
        found = attribute(self.inputs, targets if weights is None else weights)
        values = found.values if isinstance(found, Explanation) else found
        given = by_input(dict(values) if isinstance(values, Mapping) else np.asarray(values))
        shapes = {name: np.shape(array) for name, array in given.items()}
        wanted = {n: (self.count, *s, targets.shape[1]) for n, s in self.features.shapes.items()}
        if shapes != wanted:
            raise InputError(
                f"its values have shape {shapes.get('', shapes)}, not {wanted.get('', wanted)}"
            )
        flat = [np.reshape(given[name], (self.count, -1, targets.shape[1])) for name in wanted]
        joined = np.concatenate(flat, 1)
        if not np.isfinite(joined).all():
            raise InputError("its values are not all finite")
        return [self._real(column).astype(np.float64) for column in np.moveaxis(joined, -1, 0)]
