"""The model under test with its data, and what the checks share. Each piece is made once."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxcshap.errors import InputError, ModelError
from onnxcshap.explainer import Explainer
from onnxcshap.frontend.model import ModelSource, load_model, with_switches
from onnxcshap.frontend.session import CannotRun, RuntimeRefusal, Session, Tensors
from onnxcshap.frontend.walker import foreign_operators
from onnxcshap.inputs.samples import Samples
from onnxcshap.inputs.shapes import completed_examples
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.example import feed
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.network import Network
from onnxcshap.validation.lenient_intake import LenientIntake
from onnxcshap.validation.precision import Precision, precision_of
from onnxcshap.validation.runners import Lowered
from onnxcshap.validation.wiring import Wiring


@dataclass(frozen=True)
class Reading:
    """How a model is to be read and run: the arguments of `Explainer` with these names."""

    layout: str | None = None
    output: str | None = None
    fixed: Sequence[str] = ()
    device: str = "auto"
    threads: int | None = None
    output_layout: str | None = None
    stream: bool | Mapping[str, str] = False
    sample_rate: float | None = None
    hop: int | None = None


def stacked(samples: Sequence[Tensors]) -> Tensors:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def is_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(array).all() for array in tensors.values())


def joined_parts(tensors: Tensors, layout: Layout | None, name: str) -> Array:
    """The complex tensor that has this layout, or else the real one that has this name."""
    if not layout:
        return tensors[name]
    real, imaginary = layout.parts(tensors)
    with np.errstate(invalid="ignore"):
        return np.asarray(real + 1j * imaginary.astype(np.float64))


def _disturbed(values: Array, seen: Array, rng: np.random.Generator) -> Array:
    """Stays within the data's spread, since a quantised model is calibrated for no more."""
    noise = rng.standard_normal(values.shape) / 2
    if len(seen) == 1:
        return np.asarray(values + noise * (values.std() or 1))
    return np.asarray(np.clip(values + noise * seen.std(0), seen.min(), seen.max()))


class Subject:
    """A sample is a dict of one example's real arrays, by ONNX input name.

    Of a stream it is one frame, with the state that the frame meets as fixed inputs.
    """

    def __init__(self, source: ModelSource, reading: Reading) -> None:
        self.source = source
        self.model = self._as_saved = with_switches(
            load_model(source, reading.output), reading.fixed
        )
        self.name = "the model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
        self.input_names = [port.name for port in self.model.inputs]
        if not self.input_names:
            raise InputError(f"{self.name} has no input, so there is nothing to validate")
        self.read_as(reading)
        self.examples = completed_examples(self.model, {})
        self.samples: list[Tensors] = []
        self.background: list[Tensors] = []
        self.sizes_are_guessed = False

    def read_as(self, reading: Reading) -> None:
        """Before any check, and for the same output."""
        options = {
            n: getattr(reading, n) for n in ("layout", "output_layout", "sample_rate", "hop")
        }
        # It reads the user's data. Only for a stream is it another than that of the checks.
        self.data_intake = self.intake = LenientIntake(
            self._as_saved, fixed=reading.fixed, stream=reading.stream, **options
        )
        whole = self.data_intake.model
        self.state = whole.state or {}
        self.answers = [port.name for port in whole.outputs]
        self.reading = replace(reading, fixed=[*reading.fixed, *self.state])
        if self.state:
            carried = [port for port in self._as_saved.outputs if port.name not in self.answers]
            self.model = replace(self._as_saved, outputs=(*whole.outputs, *carried))
            self.intake = LenientIntake(self.model, fixed=self.reading.fixed, **options)
        self.output_names = [port.name for port in self.model.outputs]
        self._computed = list(dict.fromkeys([*self.output_names, *self.state.values()]))

    def fitted(self, data: Any, role: str) -> Samples:
        """The user's data in the model's own real arrays."""
        samples = self.data_intake.samples(data, role, is_complete=role == "input")
        self.data_intake.hints = samples.hints
        return samples

    @cached_property
    def _lowered(self) -> Lowered | ModelError:
        try:
            return Lowered(self.model, self.examples, self._computed)
        except ModelError as error:
            return error

    @property
    def refusal(self) -> ModelError | None:
        """Why we cannot run the model, if we cannot."""
        found = self._lowered, self.intake.network_or_refusal(self.examples)
        return next((each for each in found if isinstance(each, ModelError)), None)

    @property
    def network(self) -> Network:
        if isinstance(network := self.intake.network_or_refusal(self.examples), ModelError):
            raise CannotRun("onnxcshap cannot run the model")
        return network

    @property
    def lowered(self) -> Lowered:
        if isinstance(self._lowered, ModelError):
            raise CannotRun("onnxcshap cannot run the model")
        return self._lowered

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.model)

    @cached_property
    def precision(self) -> Precision:
        return precision_of(self.model)

    @cached_property
    def foreign(self) -> list[str]:
        return foreign_operators(self.model.graph)

    @cached_property
    def session(self) -> Session:
        if self.foreign:
            raise CannotRun(
                f"ONNX Runtime has no operator {', '.join(self.foreign)}, so the other checks "
                "use onnxcshap's own forward pass",
                "give the framework's outputs (--expected), which then take ONNX Runtime's place",
            )
        inner = self.reading.output is not None
        return Session(self.source, self.model, self._computed, inner, self.reading.threads)

    @cached_property
    def inner_session(self) -> Session:
        """Gives every tensor that depends on an input."""
        names = list(self.wiring.makers)
        return Session(self.source, self.model, names, True, self.reading.threads)

    @cached_property
    def inner_lowered(self) -> Lowered:
        try:
            return Lowered(self.model, self.examples, list(self.wiring.makers))
        except ModelError as error:
            raise CannotRun(f"onnxcshap cannot show the inner tensors: {error}") from None

    def feed(self, *batch: Tensors) -> Tensors:
        return feed(self.examples, batch)

    @cached_property
    def _first_result(self) -> Tensors | None:
        with contextlib.suppress(CannotRun, RuntimeRefusal):
            return self.session(self.feed(self.samples[0]))
        return None

    @property
    def has_runtime(self) -> bool:
        return self._first_result is not None

    def run(self, sample: Tensors) -> Tensors:
        """The outputs from ONNX Runtime, or ours where it is absent or refuses the model."""
        if sample is self.samples[0] and self._first_result is not None:
            return self._first_result
        return self.session(self.feed(sample)) if self.has_runtime else self.lowered(sample)

    def run_inner(self, sample: Tensors) -> Tensors:
        if self.has_runtime:
            return self.inner_session(self.feed(sample))
        return self.inner_lowered(sample)

    def one_sample(self, tensors: Tensors) -> Tensors:
        """The results without the copies that fill a batch of fixed size."""
        batch = max(example.batch for example in self.examples.values())
        return {n: a[:1] if a.shape[:1] == (batch,) else a for n, a in tensors.items()}

    @cached_property
    def results(self) -> list[Tensors]:
        """Of running each sample."""
        return [self.run(sample) for sample in self.samples]

    @cached_property
    def outputs(self) -> list[Tensors]:
        return [self.one_sample(each) for each in self.results]

    def explained_output(self, tensors: Tensors) -> Array:
        """The first output, complex if it is."""
        return joined_parts(tensors, self.network.output_layout, self.output_names[0])

    def varies(self, name: str) -> bool:
        """Whether any real numbers may stand in for this input's."""
        port = self.model.inputs[self.input_names.index(name)]
        return "float" in port.dtype.name and name not in self.reading.fixed

    def scaled(self, sample: Tensors, factor: float) -> Tensors:
        return {name: a * factor if self.varies(name) else a for name, a in sample.items()}

    def variants(self, count: int) -> list[Tensors]:
        """So many different samples: the data's, and then the data with seeded noise."""
        rng, distinct = np.random.default_rng(0), {}
        for sample in [*self.samples, *self.background][: 4 * count]:
            distinct[b"".join(sample[name].tobytes() for name in self.input_names)] = sample
        found = list(distinct.values())[:count]
        seen = stacked(found)
        for i in range(count - len(found)):
            found.append(
                {
                    name: _disturbed(a, seen[name], rng) if self.varies(name) else np.roll(a, i + 1)
                    for name, a in found[i % len(distinct)].items()
                }
            )
        return found

    @cached_property
    def references(self) -> list[Tensors]:
        """The background; or zeros; or, where zeros give NaN, a sample at half its size."""
        zeros = {
            name: np.zeros_like(a) if name in self.network.explained else a
            for name, a in self.samples[0].items()
        }
        return self.background or [zeros if is_finite(self.run(zeros)) else self._stand_in()]

    def _stand_in(self) -> Tensors:
        return self.scaled(self.variants(2)[1], 0.5)

    def avoid_zeros(self) -> None:
        """Takes another reference than the default, for a model that is singular at zero."""
        self.references = [self._stand_in()]
        self.explainer = self.explainer_for(self.references)

    def explainer_for(self, references: Sequence[Tensors]) -> Explainer:
        explained = {n: a for n, a in stacked(references).items() if n in self.network.explained}
        hinted = str(self.intake.hints[0]) if self.intake.hints else None
        return Explainer(
            self.model,
            explained,
            device=self.reading.device,
            layout=self.intake.checked_layout or hinted,
            output_layout=self.reading.output_layout,
            fixed=self.reading.fixed,
            threads=self.reading.threads,
        )

    @cached_property
    def explainer(self) -> Explainer:
        return self.explainer_for(self.references)
