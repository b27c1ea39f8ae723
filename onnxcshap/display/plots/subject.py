"""What a picture is of: explanations side by side, and their contributions as real planes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import captions
from onnxcshap.display.plots.grid import Box, Grid, core
from onnxcshap.display.plots.outputs import Output, at_slice, output_of
from onnxcshap.display.plots.view import ALONG, Names, View, shares, signed_parts
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Array


@dataclass(frozen=True)
class Quantity:
    """One real part of one method's contributions to one target, for one sample and input."""

    e: Explanation
    method: str
    column: int
    part: str  # of a complex target
    share: str  # by magnitude or by phase, if it is not the whole
    name: str
    totals: str
    view: View
    planes: Array
    errors: Array | None  # of the groups if there are any, and else like `planes`
    group_values: Array | None
    by_slice: Array | None  # of a volume

    @property
    def title(self) -> str:
        lead = f"{self.method}\n" if self.method else "contributions to "
        return f"{lead}{self.name}\n{self.totals}"

    @property
    def label(self) -> str:
        """Tells it from the other quantities."""
        return f"{self.method}: " * bool(self.method) + self.name

    @property
    def unit(self) -> str:
        return captions.target_unit(self.e, self.column)

    @property
    def by_channel(self) -> Array:
        return np.asarray(self.planes.sum((1, 2), dtype=float))

    def grid(self, channel: int | None = None) -> Grid:
        """Of one channel, or summed over all."""
        return self.view.grid(self.planes.sum(0) if channel is None else self.planes[channel])

    def share_within(self, box: Box) -> int:
        """The percentage of Σ|values| that lies there, rounded down."""
        sizes = self.view.grid(np.nan_to_num(abs(self.planes)).sum(0, dtype=float))
        total = sizes.values.sum()
        return math.floor(100 * sizes.within(box).values.sum() / total + 1e-6) if total else 100

    def group_grid(self, channel: int | None = None) -> Grid | None:
        """The group of each place, unless that differs between channels or is the same all over."""
        if self.group_values is None or self.e.groups is None:
            return None
        groups = self.view.seen(by_input(self.e.groups)[self.view.name])
        groups = groups if channel is None else groups[channel : channel + 1]
        is_map = (groups == groups[0]).all() and groups.min() < groups.max()
        return self.view.grid(groups[0]) if is_map else None


def _by_slice(view: View, values: Array) -> Array | None:
    if view.depth is None:
        return None
    return np.asarray(values.sum(tuple(view.order), dtype=float))


@dataclass(frozen=True)
class Subject:
    titled: Sequence[tuple[str, Explanation]]  # a lone one has no title
    names: Names
    targets: range
    in_parts: bool  # whether a complex target is shown by its real and imaginary parts
    zooms: bool

    @property
    def e(self) -> Explanation:
        return self.titled[0][1]


@dataclass(frozen=True)
class Scene:
    """One input of one sample."""

    subject: Subject
    sample: int
    unplaced: View
    channels: Sequence[int] | None  # those that get pictures of their own; None for the default
    is_first: bool  # of the inputs

    @property
    def start(self) -> float:
        starts = self.subject.e.starts
        return 0.0 if starts is None else float(starts[self.sample])

    @cached_property
    def view(self) -> View:
        return at_slice(self.unplaced.starting_at(self.start), self.subject.e, self.sample)

    @cached_property
    def planes(self) -> Array:
        return self.view.seen(by_input(self.subject.e.data)[self.view.name][self.sample])

    @cached_property
    def output(self) -> Output | None:
        subject = self.subject
        return output_of(subject.e, subject.names, self.sample, subject.targets, self.start)

    def input_title(self, *details: str) -> str:
        name = f"input {printable(self.view.name)}".strip()
        return ", ".join(filter(None, [name, self.view.slice_text, *details]))

    @cached_property
    def quantities(self) -> list[Quantity]:
        return [
            quantity
            for (method, e), column in itertools.product(self.subject.titled, self.subject.targets)
            for quantity in self._quantities(method, e, column)
        ]

    def _quantities(self, method: str, e: Explanation, column: int) -> Iterator[Quantity]:
        at, view = (self.sample, ..., column), self.view

        def real(values: Array) -> dict[str, Array]:
            return signed_parts(values[at], e.outputs[at], self.subject.in_parts)

        target = self.subject.names.of_target(e, self.sample, column)
        outputs, base_values = real(e.outputs), real(e.base_values)
        unit = captions.target_unit(e, column)
        for share, values in shares(e, view.name).items():
            for part, own in real(values).items():
                total = float(own.sum(dtype=float))
                totals = captions.totals(
                    float(outputs[part]), float(base_values[part]), total, unit
                )
                if share:
                    totals = f"sum {captions.number(total, '+')} {unit}".strip()
                if view.name:
                    totals += f" from {printable(view.name)}"
                groups = None if share or e.group_values is None else real(e.group_values)[part]
                errors = None if share else self._errors(e, column)
                name = target + part.removesuffix(ALONG) + share
                yield Quantity(
                    e,
                    method,
                    column,
                    part,
                    share,
                    name,
                    totals,
                    view,
                    view.planes(own),
                    errors,
                    groups,
                    _by_slice(view, own),
                )

    def _errors(self, e: Explanation, column: int) -> Array | None:
        """Those of a complex value bound those of any part of it."""
        if e.standard_errors is None:
            return None
        own = by_input(e.standard_errors)["" if e.group_values is not None else self.view.name]
        errors = abs(own[self.sample, ..., column])
        if not np.isfinite(errors).any():
            return None
        return np.asarray(errors if e.group_values is not None else self.view.planes(errors))

    def alike(self, quantity: Quantity) -> list[Quantity]:
        """Those of its method, which share a scale so that they compare."""
        return [each for each in self.quantities if each.method == quantity.method]

    def core(self, share: float = 0.99) -> list[Box]:
        """For each quantity, the box that holds this share of its magnitude along each axis."""
        sizes = (abs(each.planes).sum(0) for each in self.quantities)
        return [core(self.view.grid(own), share) for own in sizes]

    def group_names(self, quantity: Quantity, groups: Sequence[int]) -> list[str]:
        given = self.subject.names.channels
        names = None if given is None else [printable(str(name)) for name in given]
        return [captions.group_name(quantity.e, group, names, self.start) for group in groups]
