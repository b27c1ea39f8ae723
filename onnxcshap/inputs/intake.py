"""Turns users' data into samples that fit a model, and gives the network for their shapes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.errors import InputError, ModelError, UnsupportedError, choice
from onnxcshap.frontend.model import Latest, Model, ModelSource, load_model, with_switches
from onnxcshap.frontend.state import as_stream
from onnxcshap.frontend.tensor import is_integer
from onnxcshap.inputs import tables
from onnxcshap.inputs.backgrounds import (
    Background,
    Given,
    Own,
    Paired,
    file_name,
    named_background,
    shared_background,
)
from onnxcshap.inputs.complex_data import unpack_complex
from onnxcshap.inputs.declared import Declared
from onnxcshap.inputs.formats.faults import ReadError
from onnxcshap.inputs.formats.stored import sample_names
from onnxcshap.inputs.formats.timing import Recorded
from onnxcshap.inputs.formats.wanted import Wanted
from onnxcshap.inputs.given import by_name, check_complete, finite_array
from onnxcshap.inputs.missing import imputed, takes_missing
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.samples import Samples
from onnxcshap.inputs.scopes import Scopes
from onnxcshap.inputs.shapes import (
    check_numeric,
    check_unmixed,
    completed_examples,
    needed_ports,
    takes_rate,
    training_mode,
)
from onnxcshap.inputs.wrapping import wrapped
from onnxcshap.plumbing.arrays import Array
from onnxcshap.regions import Region
from onnxcshap.structure.batching import batching_of
from onnxcshap.structure.example import Example
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.network import Network, analyse

SHAPES_KEPT = 4  # analyses of a model with dynamic sizes


class Intake:
    """The arguments are those of `Explainer`."""

    def __init__(
        self,
        model: ModelSource | Model,
        layout: str | None = None,
        output: str | None = None,
        fixed: str | Sequence[str] = (),
        output_layout: str | None = None,
        *,
        stream: bool | Mapping[str, str] = False,
        domain: str | None = None,
        sample_rate: float | None = None,
        hop: int | None = None,
        may_be_opaque: bool = False,  # for a method that only runs the model
    ) -> None:
        self.may_be_opaque = may_be_opaque
        self.fixed = [fixed] if isinstance(fixed, str) else list(fixed)
        loaded = with_switches(load_model(model, output), self.fixed)
        self.model = as_stream(loaded, stream, self.fixed)
        check_numeric(self.model)
        self.layout, self.output_layout = layout, output_layout
        self.names = [port.name for port in self.model.inputs]
        self._needed = [port.name for port in needed_ports(self.model)]
        self._takes_missing = takes_missing(self.model)
        self.scopes = Scopes(self.model, domain, sample_rate, hop)
        self._networks = Latest()
        for name in self.fixed:
            choice("input to fix", name, self.names)
        # What the background showed. It holds wherever later data shows nothing else.
        self.sizes: Mapping[str, Example] = {}
        self.hints: tuple[Layout, ...] = ()
        self.columns: dict[str | None, tables.Columns] = {}

    def examples(self, given: Mapping[str, Example] | None = None) -> dict[str, Example]:
        """Each input's shape: as given, or else as those and the file suggest."""
        return completed_examples(self.model, self.sizes if given is None else given)

    def network(
        self,
        samples: Samples | None = None,
        frames: range | None = None,
        measures: tuple[Region, ...] = (),
        reorders_output: bool = False,
    ) -> Network:
        """For samples like these. A stream has all their frames, unless some are chosen."""
        examples = self.examples(samples.examples if samples else None)
        base = self.analysed(examples, self.layout, samples.hints if samples else self.hints)
        scope = self.scopes.of(base, examples, samples)
        scope = replace(
            scope, frames=frames or scope.frames, measures=measures, reorders_output=reorders_output
        )
        key = base.output, tuple(base.inputs.values()), tuple(examples.items()), scope
        return self._networks.get(key, partial(wrapped, base, examples, scope), 2 * SHAPES_KEPT)

    def analysed(
        self, examples: Mapping[str, Example], layout: str | None, hints: tuple[Layout, ...]
    ) -> Network:
        """Kept with the model, so that every intake of it shares one analysis."""
        self._check_batching({}, "")
        word = self.output_layout
        if self.model.state is not None:
            examples = {name: replace(each, frames=None) for name, each in examples.items()}
        key = tuple(examples.items()), frozenset(self.fixed), layout, hints, word
        given = self.model, dict(examples), self.fixed, layout, hints, word
        make = partial(analyse, *given, self.may_be_opaque)
        try:
            return self.model.analyses.get((key, self.may_be_opaque), make, SHAPES_KEPT)
        except UnsupportedError:
            raise
        except ModelError as error:
            rates = [examples[p.name].value for p in filter(takes_rate, self.model.inputs)]
            if not any(rates):
                raise
            raise ModelError(
                f"the model does not run on samples of this length at a sample rate of "
                f"{rates[0]:,.12g} Hz, and nothing is resampled: {error}"
            ) from None

    def _check_batching(self, arrays: Mapping[str, Array], role: str) -> None:
        """Refuses a model in training mode, and arrays that would be split where it mixes them."""
        batching = batching_of(self.model)
        if batching.averager and not batching.mixer:
            raise training_mode(batching.averager)
        for port in self.model.inputs:
            if port.name in arrays:
                check_unmixed(self.model, port, arrays[port.name].shape, role)

    def _layouts_shown(self, given: Mapping[str, Example]) -> Sequence[Layout]:
        return self.analysed(self.examples(given), self.layout, self.hints).layouts

    def wanted(self) -> Wanted:
        """What the samples of a file must fit."""

        def layouts() -> Sequence[Layout]:
            try:
                return self.analysed(completed_examples(self.model, {}), None, ()).layouts
            except (InputError, ModelError):  # the layout is open, or the guessed sizes are wrong
                return ()

        return Declared(self.model, layouts)

    def _read(self, data: Any, name: str | None = None) -> Any:
        """The data, with each path replaced by what its file holds."""
        if name is None and isinstance(data, Mapping):
            return {key: self._read(value, str(key)) for key, value in data.items()}
        if not isinstance(data, str | os.PathLike):
            return data
        from onnxcshap.inputs.formats.readers import open_data  # slow to import

        opened = open_data(data, self.wanted(), name if name in self.names else None)
        return (
            {n: r.read() for n, r in opened.items()} if isinstance(opened, dict) else opened.read()
        )

    def _free_names(self) -> list[str]:
        """The inputs that a background must have. Integers may be tokens, if they are all."""
        free = [port for port in needed_ports(self.model) if port.name not in self.fixed]
        floats = [port for port in free if not (is_integer(port.dtype) or port.dtype == np.bool_)]
        return [port.name for port in floats or free]

    def _given(
        self, data: Any, role: str, xp: Any
    ) -> tuple[dict[str | None, Array], dict[str | None, tables.Columns], dict[str, Recorded]]:
        """The arrays by input name, the columns of those that were tables, and what files said."""
        try:
            data = self._read(data)
        except ReadError as error:
            raise InputError(str(error).replace("read", f"read the {role}", 1)) from error
        is_background = role == "background" and len(self.names) > 1
        given = by_name(
            self.model, data, role, self._free_names() if is_background else self._needed
        )
        arrays, columns = {}, {}
        described = {name or "": each for name, each in given.items() if isinstance(each, Recorded)}
        for name, value in given.items():
            value = value.values if isinstance(value, Recorded) else value
            what = f"the {role}" + f" {name!r}" * (len(given) > 1)
            if (table := tables.as_table(value)) is not None:
                table, columns[name] = tables.in_order(table, self.columns.get(name), what)
                value = tables.numbers(table, what, self._takes_missing).reshape(value.shape)
            # An input that is held still may be an attention mask of −inf.
            arrays[name] = finite_array(value, what, name in self.fixed, self._takes_missing, xp)
        if role == "background":
            self.columns = columns
        return arrays, self.columns | columns, described

    def samples(
        self, data: Any, role: str = "input", xp: Any = np, is_complete: bool = False
    ) -> Samples:
        """The data in the model's own layout. With CuPy as `xp`, arrays on a GPU stay there.

        If `is_complete`, it must have every input.
        """

        def found_for(arrays: dict[str, Array]) -> Sequence[Layout]:
            return self._layouts_shown(Samples.of(self.model, arrays, role).examples)

        given, columns, described = self._given(data, role, xp)
        timings = [each.timing for each in described.values() if each.timing]
        timing = self.scopes.agreed_timing(timings, role)
        if is_complete:
            check_complete(self.model, given)
        given |= self.scopes.rate_inputs(given, timing)
        arrays, hints = unpack_complex(self.model, given, self.layout, self.fixed, found_for, role)
        self._check_batching(arrays, role)
        samples = Samples.of(self.model, arrays, role)
        if self._takes_missing:
            filled = imputed(self.model, samples.arrays, self.examples(samples.examples), role)
            samples = replace(samples, arrays=filled)
        if is_complete:
            samples = self._with_state(samples)
            samples.rows(self.names, self.names, role)
        named = tables.named({name or next(iter(arrays)): own for name, own in columns.items()})
        starts = next((each.starts for each in described.values() if each.timing), None)
        axes = {n: each.axes for n, each in described.items() if each.axes}
        cut = next((each.cut for each in described.values() if each.cut), None)
        samples = replace(samples, axes=self.scopes.agreed_axes(axes, role), cut=cut)
        hints = [*self.hints, *hints]
        return replace(samples, hints=tuple(hints), columns=named, timing=timing, starts=starts)

    def _with_state(self, samples: Samples) -> Samples:
        """A stream starts from zeros, unless its state is given."""
        missing = [name for name in self.model.state or () if name not in samples.arrays]
        if not missing:
            return samples
        examples = self.examples(samples.examples)
        zeros = {name: np.zeros((1, *examples[name].shape), np.float32) for name in missing}
        own = {name: examples[name] for name in missing}
        return replace(samples, arrays=samples.arrays | zeros, examples=samples.examples | own)

    def check_file(self, path: str | os.PathLike[str]) -> None:
        """Refuses a file of samples that lacks an input, from its first sample alone."""
        from onnxcshap.inputs.formats.readers import open_data  # slow to import

        # If it does not fit, its arrays as they are stored still show what it lacks. Those of a
        # folder do not: without the model, its files would count as samples.
        attempts = [self.wanted()] if os.path.isdir(path) else [self.wanted(), None]
        for wanted in attempts if len(self._needed) > 1 else ():
            with contextlib.suppress(ReadError):  # reading it in full says why
                opened = open_data(path, wanted, keep_unreadable=True)
                files = opened if isinstance(opened, dict) else {"": opened}
                if len(files) == 1 or files.keys() <= set(self.names):
                    first = {name: rows[:1] for name, rows in files.items()}
                    check_complete(self.model, by_name(self.model, first, "input", self._needed))
                return

    def sample_names(self, path: str | os.PathLike[str]) -> list[str]:
        """Where the samples are in what the path names: their rows, or their files."""
        from onnxcshap.inputs.formats.readers import open_data  # slow to import

        opened = open_data(path, self.wanted())
        count = max(map(len, opened.values())) if isinstance(opened, dict) else len(opened)
        return sample_names(opened, range(count))

    def points(self, data: Any, xp: Any = np) -> tuple[Network, Points]:
        """The samples to explain, which must have every input, and the network for them."""
        samples = self.samples(data, "input", xp, is_complete=True)
        network = self.network(samples)
        return network, samples.points(network)

    def background(self, data: Any, may_be_own: bool = False) -> Background:
        """Unless `may_be_own`, all samples must have the same references."""
        data = named_background(data) if may_be_own else shared_background(data)
        if isinstance(data, Paired):
            data = Own(self.samples(data.references, "background"), file_name(data.references))
        elif data is not None and not isinstance(data, Background):
            data = Given(self.samples(data, "background"), file_name(data))
        if isinstance(data, Given):
            self.sizes, self.hints = data.given.examples, data.given.hints
        return data or Background()

    def probe(self, sizes: Mapping[str, Example] | None = None) -> dict[str, Array]:
        """One seeded random sample, for a dry run."""
        rng, examples = np.random.default_rng(0), self.examples(sizes)
        probe = {}
        for port in self.model.inputs:
            example = examples[port.name]
            shape = (1, *filter(None, [example.frames]), *example.shape)
            if port.name in (self.model.state or ()):
                probe[port.name] = np.zeros(shape, port.dtype)
            elif example.value is not None:
                probe[port.name] = np.full(shape, example.value, port.dtype)
            elif is_integer(port.dtype) or port.dtype == np.bool_:
                probe[port.name] = np.ones(shape, port.dtype)
            else:
                probe[port.name] = rng.standard_normal(shape, np.float32)
        return probe
