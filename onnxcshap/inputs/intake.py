"""Turns users' data into samples that fit a model, and gives the network for their shapes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.errors import InputError, choice
from onnxcshap.frontend.model import Model, ModelSource, load_model
from onnxcshap.frontend.tensor import is_integer
from onnxcshap.inputs.backgrounds import Background, Given, named_background, shared_background
from onnxcshap.inputs.complex_data import unpack_complex
from onnxcshap.inputs.declared import Declared
from onnxcshap.inputs.formats.faults import ReadError
from onnxcshap.inputs.formats.wanted import Wanted
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.samples import Samples, completed_examples, named_arrays
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.network import Example, Network, analyse

SHAPES_KEPT = 4  # analyses of a model with dynamic sizes


class Intake:
    """The arguments are those of `Explainer`."""

    def __init__(
        self,
        model: ModelSource | Model,
        layout: str | None = None,
        output: str | None = None,
        fixed: str | Sequence[str] = (),
    ) -> None:
        self.model, self.layout = load_model(model, output), layout
        self.names = [port.name for port in self.model.inputs]
        self.fixed = [fixed] if isinstance(fixed, str) else list(fixed)
        for name in self.fixed:
            choice("input to fix", name, self.names)
        # What the background showed. It holds wherever later data shows nothing else.
        self.sizes: Mapping[str, Example] = {}
        self.hints: tuple[Layout, ...] = ()

    def examples(self, given: Mapping[str, Example] | None = None) -> dict[str, Example]:
        """Each input's shape: as given, or else as those and the file suggest."""
        return completed_examples(self.model, self.sizes if given is None else given)

    def network(self, samples: Samples | None = None) -> Network:
        hints = samples.hints if samples else self.hints
        return self.analysed(
            self.examples(samples.examples if samples else None), self.layout, hints
        )

    def analysed(
        self, examples: Mapping[str, Example], layout: str | None, hints: tuple[Layout, ...]
    ) -> Network:
        """Kept with the model, so that every intake of it shares one analysis."""
        key = tuple(examples.items()), frozenset(self.fixed), layout, hints
        make = partial(analyse, self.model, dict(examples), self.fixed, layout, hints)
        return self.model.analyses.get(key, make, SHAPES_KEPT)

    def _layouts_shown(self, given: Mapping[str, Example]) -> Sequence[Layout]:
        return self.analysed(self.examples(given), self.layout, self.hints).layouts

    def wanted(self) -> Wanted:
        """What the samples of a file must fit."""

        def layouts() -> Sequence[Layout]:
            try:
                return self.analysed(completed_examples(self.model, {}), None, ()).layouts
            except InputError:  # the graph leaves the layout open
                return ()

        return Declared(self.model, layouts)

    def _read(self, data: Any, name: str | None = None) -> Any:
        """The data, with each path replaced by what its file holds."""
        if name is None and isinstance(data, Mapping):
            return {key: self._read(value, str(key)) for key, value in data.items()}
        if not isinstance(data, str | os.PathLike):
            return data
        from onnxcshap.inputs.formats.readers import read_data  # slow to import

        return read_data(data, self.wanted(), name if name in self.names else None)

    def samples(self, data: Any, role: str = "input", xp: Any = np) -> Samples:
        """The data in the model's own layout. With CuPy as `xp`, arrays on a GPU stay there."""

        def found_for(arrays: dict[str, Array]) -> Sequence[Layout]:
            return self._layouts_shown(Samples.of(self.model, arrays, role).examples)

        try:
            given = named_arrays(self.model, self._read(data), role, self.fixed, xp)
        except ReadError as error:
            raise InputError(str(error).replace("read", f"read the {role}", 1)) from error
        arrays, hints = unpack_complex(self.model, given, self.layout, found_for, role)
        return Samples.of(self.model, arrays, role, (*self.hints, *hints))

    def points(self, data: Any, xp: Any = np) -> tuple[Network, Points]:
        """The samples to explain, which must have every input, and the network for them."""
        samples = self.samples(data, "input", xp)
        samples.rows(self.names, self.names, "input")
        network = self.network(samples)
        return network, samples.points(network)

    def background(self, data: Any, may_be_own: bool = False) -> Background:
        """Unless `may_be_own`, all samples must have the same references."""
        data = named_background(data) if may_be_own else shared_background(data)
        if data is None or isinstance(data, Background):
            return data or Background()
        given = self.samples(data, "background")
        self.sizes, self.hints = given.examples, given.hints
        return Given(given)

    def probe(self, sizes: Mapping[str, Example] | None = None) -> dict[str, Array]:
        """One seeded random sample, for a dry run."""
        rng, examples = np.random.default_rng(0), self.examples(sizes)
        return {
            port.name: np.ones((1, *examples[port.name].shape), port.dtype)
            if is_integer(port.dtype) or port.dtype == np.bool_
            else rng.standard_normal((1, *examples[port.name].shape), np.float32)
            for port in self.model.inputs
        }
