"""One method's compiled runners, for each shape and number type, on a device that works."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np

from onnxcshap.engine.crosscheck import blaming_the_gpu, check_against_cpu
from onnxcshap.engine.forward import Forward, as_complex
from onnxcshap.engine.job import Job
from onnxcshap.engine.runner import Runner
from onnxcshap.errors import DeviceError, OnnxCShapWarning
from onnxcshap.frontend.limits import within_memory
from onnxcshap.frontend.model import Latest, Model
from onnxcshap.graph.index import Index
from onnxcshap.inputs.backgrounds import Background
from onnxcshap.inputs.intake import SHAPES_KEPT
from onnxcshap.inputs.points import Points
from onnxcshap.methods.focus import Focus, needed_outputs, saves_work
from onnxcshap.methods.table import METHODS, Method
from onnxcshap.multipliers.passes import merged, output_alone
from onnxcshap.options import Options
from onnxcshap.plumbing.arrays import Array
from onnxcshap.runtime.machine import Machine
from onnxcshap.structure.network import Network
from onnxcshap.targets import Targets

T = TypeVar("T")

_KEPT_BY_OTHERS = 0.25  # of the memory limit


class Runners:
    """`spare`, if any, takes over from a GPU that fails or computes wrongly."""

    def __init__(
        self,
        model: Model,
        method: Method,
        options: Options,
        machine: Machine,
        spare: Callable[[], Machine] | None,
    ) -> None:
        self.model, self.method, self.options, self.machine = model, method, options, machine
        self._spare, self._kept, self._trusted = spare, Latest(), WeakSet[Runner]()
        self._fields, self._savings, self._used = Latest(), Latest(), WeakSet[Runner]()
        self._forwards = Latest()

    def _compiled(
        self, network: Network, references: int, outputs: Index | None, machine: Machine
    ) -> Runner:
        with machine.device.active(), within_memory("the model"), blaming_the_gpu(machine):
            job = Job(self.model, network, machine, references, self.options, outputs=outputs)
            return self.method.compile(job)

    def _key(self, network: Network) -> Hashable:
        """Units decide only what a measure reads, and what groups hold."""
        legend, wrapping = network.legend, network.wrapping
        has_units = isinstance(self.options.groups, str) or (wrapping and wrapping.measures)
        units = legend.as_json() if legend and has_units else None
        return tuple(network.examples.items()), tuple(network.layouts), wrapping, units

    def outputs(self, network: Network, points: Points) -> Array:
        """Of a network that only runs forwards, as (samples, outputs)."""

        def compiled() -> Forward:
            with self.machine.device.active(), within_memory("the model"):
                saved = output_alone(merged(network, self.machine.dtype))
                return Forward(list(network.inputs.values()), saved, self.machine)

        key = self._key(network), network.output_shape, self.machine.device
        forward = self._forwards.get(key, compiled, 2)
        with np.errstate(all="ignore"):
            found = forward.outputs(points.rows)
        for scratch in forward.scratches:
            scratch.release()
        return as_complex(found) if network.is_complex else found

    def get(
        self, network: Network, references: int, dtype: Any = None, outputs: Index | None = None
    ) -> Runner:
        machine = replace(self.machine, dtype=np.dtype(dtype or self.machine.dtype))
        key = self._key(network), references, machine.device
        make = partial(self._compiled, network, references, outputs, machine)
        kept = (
            self._fields.get((key, outputs), Latest, 1)
            if outputs
            else self._kept.get(key, Latest, SHAPES_KEPT)
        )
        return kept.get(machine.dtype, make, 2)

    def focus(self, network: Network, whole: Runner, targets: Targets | None) -> Focus | None:
        """The method on the targets' receptive field, if that saves much."""
        outputs = needed_outputs(whole, targets) if targets and self.method.is_local else None
        if outputs is None:
            return None
        # One output shows at once, and for all later targets, that a model mixes everything.
        for each in (Index.counting(1, math.prod(network.output_shape) // 2), outputs):
            if not self._savings.get(
                (network.output, each), partial(saves_work, network, each), SHAPES_KEPT
            ):
                return None
        return Focus(whole, self.get(network, whole.job.references, outputs=outputs))

    def trusted(
        self,
        network: Network,
        samples: Points,
        background: Background,
        dtype: Any = None,
        outputs: Index | None = None,
    ) -> Runner:
        """The first time that it is to run on a GPU, it is compared with the CPU."""
        runner = self.get(network, count := background.count(network), dtype, outputs)
        self._make_room_for(runner)
        if runner.device.name != "cpu" and runner not in self._trusted:
            check_against_cpu(
                runner, partial(self._compiled, network, count, outputs), samples, background
            )
            self._trusted.add(runner)
        return runner

    def _make_room_for(self, runner: Runner) -> None:
        """Each runner keeps memory between calls, and the limit is for all of them."""
        for other in [each for each in self._used.copy() if each is not runner]:
            if other.held_bytes > _KEPT_BY_OTHERS * self.machine.memory_limit:
                other.release()
        self._used.add(runner)

    def with_fallback(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except DeviceError as error:
            if not self._spare:
                raise
            warnings.warn(f"taking the CPU, since {error}", OnnxCShapWarning, stacklevel=3)
        self.machine = self._spare()
        return work()


def trusted_machine(
    model: Model,
    method: str,
    question: tuple[Network, Points, Background],
    machine: Machine,
    spare: Callable[[], Machine] | None,
) -> Machine:
    """For work that is no method: the machine, or its spare if this method goes wrong on it."""
    if machine.device.name == "cpu":
        return machine
    options = Options(**METHODS[method].settle({}))
    runners = Runners(model, METHODS[method], options, machine, spare)
    runners.with_fallback(lambda: runners.trusted(*question))
    return runners.machine
