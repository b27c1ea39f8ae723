"""The Python API."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onnxcshap.assembly import assemble
from onnxcshap.backgrounds import PhaseScrambled, named_background
from onnxcshap.bound_model import SHAPES_KEPT, BoundModel, choice
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation
from onnxcshap.frontend.model import Model, ModelSource
from onnxcshap.graph.index import Array
from onnxcshap.methods.accuracy import misses, not_finite
from onnxcshap.methods.compiled import Compiled, compile_method
from onnxcshap.methods.cost import ONE_DAY, cheaper_options, check_cost, check_time_limit
from onnxcshap.methods.cut import check_layer
from onnxcshap.methods.engine import Engine
from onnxcshap.methods.game import Game
from onnxcshap.methods.machine import open_machine
from onnxcshap.methods.registry import SPLITS, Settings
from onnxcshap.methods.runner import Attribution, Job, unreported
from onnxcshap.methods.scrambled import Scrambled, with_room_for
from onnxcshap.methods.table import ALIASES, METHODS
from onnxcshap.progress import Progress
from onnxcshap.residence import is_resident, on_host
from onnxcshap.samples import Example, declared_examples, probe
from onnxcshap.structure.layout import Layout
from onnxcshap.targets import Targets, TargetsLike, resolve_targets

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
        **options: Any,
    ) -> None:
        self.method = ALIASES.get(choice("method", method, [*METHODS, *ALIASES]), method)
        self._method, self._split = METHODS[self.method], choice("split", split, SPLITS)
        if split != SPLITS[0] and not self._method.takes_split:
            raise InputError(f"{method} does not take the option 'split': it has no order of parts")
        self._options = self._method.settle(options) | {"groups": groups}
        self._time_limit = check_time_limit(time_limit)
        self._machine = open_machine(device, dtype, memory_limit, threads, tf32)
        self.dtype = self._machine.dtype
        background = named_background(background)
        self._scrambled = background if isinstance(background, PhaseScrambled) else None
        background = None if self._scrambled else background
        self._bound = bound = BoundModel(model, background, layout, output, fixed)
        self._layer = [layer] if isinstance(layer, str) else list(layer or ())
        if self._layer:
            check_layer(bound.model, self._layer)
        self._reading = {"layout": layout, "output": output, "fixed": sorted(bound.fixed)}
        self._lock = threading.RLock()
        self._by_dtype = lru_cache(SHAPES_KEPT)(lambda *shapes: dict[np.dtype[Any], Compiled]())
        if bound.background or declared_examples(bound.model, guess=False):
            self._compiled(bound.examples(bound.background), bound.known, self.dtype)

    @property
    def device(self) -> str:
        """The device that was taken, such as "cpu" or "cuda:0"."""
        return self._machine.device.name

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decide the values, with their defaults filled in."""
        chosen: dict[str, Any] = {
            "method": self.method,
            "dtype": self.dtype.name,
            "split": self._split,
        }
        chosen |= {"tf32": True} if self._machine.uses_tf32 else {}
        return chosen | self._reading | {"layer": self._layer} | self._options

    @property
    def input_names(self) -> list[str]:
        return list(self._bound.input_names)

    @property
    def output_count(self) -> int:
        """Of one sample, counting a complex value once. Dynamic sizes are the background's."""
        bound = self._bound
        return math.prod(bound.network(bound.examples(bound.background), bound.known).output_shape)

    def _compiled(
        self, examples: Mapping[str, Example], known: tuple[Layout, ...], dtype: np.dtype[Any]
    ) -> Compiled:
        bound = self._bound
        with self._lock, self._machine.device.active():
            kept = self._by_dtype(tuple(examples.items()), known)
            if dtype not in kept:
                network = bound.network(examples, known)
                rules = self._method.rules or "deepcshap"  # which then only diagnose
                job = Job(
                    network,
                    bound.references(network),
                    Settings(rules, self._split, float(np.finfo(dtype).eps)),
                    dataclasses.replace(self._machine, dtype=dtype),
                    self._options,
                )
                if self._scrambled:
                    job = with_room_for(self._scrambled.copies, job)
                made = compile_method(self._method, job, bound.model, self._layer)
                kept[dtype] = Scrambled(made, self._scrambled) if self._scrambled else made
            return kept[dtype]

    def probe(self) -> dict[str, Array]:
        """One seeded random sample, for a dry run."""
        return probe(self._bound.model, self._bound.examples(self._bound.background))

    def multiplier_graph(self) -> str:
        """The backward graph, a line for each node."""
        bound = self._bound
        runner = self._compiled(bound.examples(bound.background), bound.known, self.dtype).runner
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
        device = self._machine.device
        with device.active():
            samples, known = self._bound.samples(inputs, "input", device.xp)
            samples.rows(self.input_names, self.input_names, "input")
            compiled = self._compiled(samples.examples, known, self.dtype)
            network = compiled.whole.network
            rows = samples.rows([*network.explained, *network.fixed], list(network.fixed), "input")
            resident = any(map(is_resident, rows[: len(network.explained)]))
            staying = len(network.explained) if resident and compiled.stays_on_device else 0
            rows = [*map(device.xp.asarray, rows[:staying]), *map(on_host, rows[staying:])]
            exact = partial(self._compiled, samples.examples, known, _FLOAT64)
            found = self._explained(compiled, exact, rows, targets, progress)
            return found.with_arrays(device.xp.asarray) if resident else found

    def _explained(
        self,
        compiled: Compiled,
        exact: Callable[[], Compiled],
        rows: Sequence[Array],
        targets: TargetsLike,
        progress: Callable[[int, int], None] | None,
    ) -> Explanation:
        runner, count = compiled.runner, len(rows[0])
        chosen = resolve_targets(targets, count, runner.network.output_shape, runner.is_complex)
        self._check_cost(compiled, count, chosen.indices.shape[1] if chosen else 1)
        counter = Progress(count * len(runner.background[0]), progress)
        blocks = []
        for span, found in compiled.explain(rows, chosen, counter.advance):
            if self._method.sums and (missed := misses(found, self._machine).nonzero()[0]).size:
                found = self._redone(exact(), found, missed, span.start, rows, chosen)
            for number in span.start + not_finite(found).nonzero()[0]:
                raise compiled.diagnose(number, [on_host(a[number]) for a in rows], sums=False)
            blocks.append(found)
        counter.finish()
        return assemble(compiled, blocks, rows, self.device)

    def operations(self, inputs: Any, targets: int = 1) -> float:
        """Roughly, the arithmetic that one sample like these takes, for so many targets."""
        samples, known = self._bound.samples(inputs, "input")
        compiled = self._compiled(samples.examples, known, self.dtype)
        return self._passes(compiled, targets) * compiled.runner.forward.work

    def _passes(self, compiled: Compiled, targets: int) -> float:
        return compiled.runner.passes(targets) * (5 if self._options.get("polar") else 1)

    def _check_cost(self, compiled: Compiled, samples: int, targets: int) -> None:
        runner, passes = compiled.runner, samples * self._passes(compiled, targets)
        has_players = isinstance(runner, Game) and runner.plan.by_group
        cheaper = cheaper_options(self._options, len(runner.background[0]), has_players)
        check_cost(self.method, runner.forward, passes, self._time_limit, cheaper)

    def _redone(
        self,
        exact: Compiled,
        found: Attribution,
        missed: Array,
        first: int,
        rows: Sequence[Array],
        targets: Targets | None,
    ) -> Attribution:
        """The block, with the samples that missed their sums done again in float64."""
        numbers, arrays = first + missed, {name: a.copy() for name, a in found.arrays().items()}
        again = [values[numbers] for values in rows]
        for span, better in exact.explain(
            again, targets and targets.of_samples(numbers), unreported
        ):
            for number in numbers[span][misses(better, self._machine)]:
                raise exact.diagnose(number, [on_host(a[number]) for a in rows], sums=True)
            rounded = better.contributions.astype(found.contributions.dtype)
            narrowed = dataclasses.replace(better, contributions=rounded)
            # Huge contributions that cancel keep their sum only with all their digits.
            widens = misses(narrowed, self._machine).any()
            for name, values in better.arrays().items():
                arrays[name] = arrays[name].astype(values.dtype) if widens else arrays[name]
                arrays[name][missed[span]] = values
        return Attribution(**arrays)
