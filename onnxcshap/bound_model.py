"""A model with its background: turns users' data into networks and rows of references."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.backgrounds import shared_background
from onnxcshap.complex_data import unpack_complex
from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model, ModelSource, load_model
from onnxcshap.graph.index import Array
from onnxcshap.network import Network, analyse
from onnxcshap.samples import Example, Samples, completed_examples, named_arrays
from onnxcshap.structure.layout import Layout

SHAPES_KEPT = 4  # analyses of a model with dynamic sizes


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; the choices are {', '.join(choices)}")
    return str(value)


class BoundModel:
    """The arguments are those of `Explainer`."""

    def __init__(
        self,
        model: ModelSource | Model,
        background: Any,
        layout: str | None,
        output: str | None,
        fixed: str | Sequence[str],
    ) -> None:
        self.model, self._layout = load_model(model, output), layout
        self.input_names = [port.name for port in self.model.inputs]
        self.fixed = [fixed] if isinstance(fixed, str) else list(fixed)
        for name in self.fixed:
            choice("input to fix", name, self.input_names)
        self.known: tuple[Layout, ...] = ()  # the layouts that only the background's type shows
        self.background: Samples | None = None
        if (background := shared_background(background)) is not None:
            given, self.known = self.samples(background, "background")
            # A copy, because kept activations must go on matching it.
            self.background = Samples(
                {n: a.copy() for n, a in given.arrays.items()}, given.examples
            )

    def examples(self, samples: Samples | None) -> dict[str, Example]:
        """Each input's shape in these samples, or else as they and the file suggest."""
        return completed_examples(self.model, samples.examples if samples else {})

    def network(self, examples: Mapping[str, Example], known: tuple[Layout, ...]) -> Network:
        return self._analysed(examples, self._layout, known)

    def _analysed(
        self, examples: Mapping[str, Example], layout: str | None, known: tuple[Layout, ...]
    ) -> Network:
        """Kept with the model, so that all who bind it share one analysis."""
        key = tuple(examples.items()), frozenset(self.fixed), layout, known
        make = partial(analyse, self.model, dict(examples), self.fixed, layout, known)
        return self.model.analyses.get(key, make, SHAPES_KEPT)

    def _layouts_shown(self, examples: Mapping[str, Example]) -> Sequence[Layout]:
        return self.network(examples, self.known).layouts

    def samples(self, data: Any, role: str, xp: Any = np) -> tuple[Samples, tuple[Layout, ...]]:
        """The data in the model's own layout, and the layouts that are known with it.

        With CuPy as `xp`, arrays on a GPU stay there.
        """

        def found_for(arrays: dict[str, Array]) -> Sequence[Layout]:
            return self._layouts_shown(self.examples(Samples.of(self.model, arrays, role)))

        given = named_arrays(self.model, data, role, self.fixed, xp)
        arrays, hints = unpack_complex(self.model, given, self._layout, found_for, role)
        return Samples.of(self.model, arrays, role), (*self.known, *hints)

    def references(self, network: Network) -> list[Array]:
        """The background of each explained input, as (references, size)."""
        if self.background is None:
            return [np.zeros((1, node.size), np.float32) for node in network.explained.values()]
        rows = self.background.rows(list(network.explained), (), "background")
        for name in network.explained:
            theirs, ours = self.background.examples[name].shape, network.examples[name].shape
            if theirs != ours:
                raise InputError(
                    f"{name!r} has shape {ours} in the input, but {theirs} in the background"
                )
        return rows
