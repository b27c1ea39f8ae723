"""The picture of an explanation: a row for each sample, input and channel. See docs/pictures.md."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypedDict, Unpack

import numpy as np
from matplotlib.figure import Figure

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import panels
from onnxcshap.display.plots.panels import Panel
from onnxcshap.display.plots.sheet import Scale, Sheet, colour_bar, save
from onnxcshap.display.plots.view import (
    FEW_CHANNELS,
    MAX_BARS,
    Names,
    View,
    group_count,
    group_labels,
    real_parts,
    shares,
    views_of,
)
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath

MAX_SHOWN = 4  # of samples, of targets and of inputs, unless they are chosen
_MAX_ROWS = 8
_MAX_MAPS = 6  # in a row


class PlotOptions(TypedDict, total=False):
    kind: str | None
    samples: Sequence[int] | None
    channels: Sequence[int] | str | None
    class_names: Sequence[str] | None
    channel_names: Sequence[str] | None
    target_name: str | None
    sample_names: Sequence[str] | None
    note: str | None


def compare(
    explanations: Sequence[Explanation] | Mapping[str, Explanation],
    path: StrPath | None = None,
    **options: Unpack[PlotOptions],
) -> Figure:
    """Draw explanations of the same samples and targets side by side, each on its own scale.

    A dict gives their titles, which are otherwise their methods.
    """
    if isinstance(explanations, Mapping):
        titled = [(printable(str(title)), e) for title, e in explanations.items()]
    else:
        titled = [(e.method, e) for e in explanations]
    titled = [(title, e.to_numpy()) for title, e in titled]
    _check_comparable(titled)
    if unknown := options.keys() - PlotOptions.__optional_keys__:
        raise TypeError(f"a plot has no option {unknown.pop()!r}")
    figure = _Picture(titled, options).figure()
    if path is not None:
        save(figure, path)
    return figure


@dataclass(frozen=True)
class _Row:
    heading: str
    panels: list[Panel]


class _Picture:
    def __init__(self, titled: Sequence[tuple[str, Explanation]], options: PlotOptions) -> None:
        self.e, self.options = titled[0][1], options
        self.titled = titled if len(titled) > 1 else [("", self.e)]
        self.names = Names(
            options.get("class_names"),
            options.get("channel_names"),
            options.get("target_name"),
            options.get("sample_names"),
        )
        self.kind = options.get("kind")
        if self.kind is None and all(0 < group_count(e) <= MAX_BARS for _, e in titled):
            self.kind = "groups"
        self.views = views_of(self.e, self.kind, self.names.channels)
        for _, e in titled:
            if self.kind == "groups" and e.group_values is None:
                raise InputError("a plot of groups needs an explanation with groups (--groups)")
            if self.kind == "magnitude-phase" and e.magnitude is None:
                raise InputError("a plot of magnitude against phase needs polar=True (--polar)")
        maps = (
            len(titled) * len(real_parts(self.e.outputs)) * len(shares(self.e, self.views[0].name))
        )
        fitting = _MAX_MAPS // (maps * (1 + (self.views[0].kind == "iq")))
        self.targets = range(self.e.outputs.shape[1])[: min(MAX_SHOWN, max(1, fitting))]

    def figure(self) -> Figure:
        count, chosen = len(self.e.outputs), self.options.get("samples")
        rows: list[_Row] = []
        shown = 0
        for sample in (
            range(count)[:MAX_SHOWN] if chosen is None else _indices(chosen, count, "sample")
        ):
            own = list(self._rows(sample))
            if chosen is None and rows and len(rows) + len(own) > _MAX_ROWS:
                break
            rows, shown = rows + own, shown + 1
        counts = {
            "samples": (shown, count),
            "targets": (len(self.targets), self.e.outputs.shape[1]),
            "inputs": (MAX_SHOWN, len(self.views)),
        }
        cuts = ", ".join(f"{n} of {of:,} {noun}" for noun, (n, of) in counts.items() if n < of)
        title = f"{self.e.method} contributions" if len(self.titled) == 1 else "contributions"
        heading = [title, cuts and f"showing {cuts}", self.options.get("note")]
        sheet = Sheet(len(rows), max(len(row.panels) for row in rows), heading)
        for number, row in enumerate(rows):
            last_of_scale = {id(panel.scale): panel for panel in row.panels}
            for column, panel in enumerate(row.panels):
                axes = sheet.panel(
                    number, column, "" if column else row.heading, *panel.title.split("\n")
                )
                panel.draw(axes)
                if panel.scale and last_of_scale[id(panel.scale)] is panel:
                    colour_bar(axes, panel.scale, "contribution")
        return sheet.figure

    def _rows(self, sample: int) -> Iterator[_Row]:
        heading = self.names.of_sample(self.e, sample)
        if self.kind == "groups":
            yield _Row(heading, list(self._group_panels(sample)))
            return
        for view in self.views[:MAX_SHOWN]:
            if self.kind == "magnitude-phase":
                yield _Row(heading, list(self._polar_panels(view, sample)))
            else:
                yield from (_Row(heading, row) for row in self._channel_rows(view, sample))

    def _maps(self, method: str, sample: int, values: Array) -> dict[tuple[int, str], Array]:
        """One sample's real arrays, by their target's column and their title."""
        found = {}
        for column in self.targets:
            target = self.names.of_target(self.e, sample, column)
            for part, array in real_parts(values[sample, ..., column]).items():
                found[column, f"{method}\n{target}{part}".lstrip("\n")] = array
        return found

    def _channel_rows(self, view: View, sample: int) -> Iterator[list[Panel]]:
        data = view.planes(by_input(self.e.data)[view.name][sample])
        picks = self._channels(view)
        rows = []
        for label, pick in picks:
            plane = data[pick[0]] if len(pick) == 1 else np.linalg.norm(data[pick], axis=0)
            which = label if len(pick) == 1 else f"norm of {len(pick)} channels"
            name = ", ".join(filter(None, [printable(view.name), which])) or "input"
            rows.append((plane, panels.input_panels(view, plane, name)))
        for method, e in self.titled:
            maps = [
                (column, title + share, [view.planes(array)[pick].sum(0) for _, pick in picks])
                for share, values in shares(e, view.name).items()
                for (column, title), array in self._maps(method, sample, values).items()
            ]
            # The channels and targets of a sample share a scale, so that they compare.
            scale = Scale([plane for *_, planes in maps for plane in planes])
            for _, title, planes in sorted(maps, key=operator.itemgetter(0)):
                for (plane, row), values, (label, pick) in zip(rows, planes, picks, strict=True):
                    full = f"{title}\n{label}" if len(pick) > 1 else title
                    row += panels.value_panels(view, plane, values, full, scale)
        return (row for _, row in rows)

    def _channels(self, view: View) -> list[tuple[str, list[int]]]:
        """The label of each row, and the channels that it sums."""
        count, chosen = view.planes_shape[0], self.options.get("channels")
        if count == 1:
            return [(view.label(0) if view.labels and view.kind != "bars" else "", [0])]
        if chosen is None:
            chosen = range(count) if count <= FEW_CHANNELS else "sum"
        if isinstance(chosen, str):
            if chosen != "sum":
                raise InputError(f"channels must be a list of indices or 'sum', not {chosen!r}")
            return [(f"sum of {count} channels", list(range(count)))]
        return [(view.label(each), [each]) for each in _indices(chosen, count, "channel")]

    def _group_panels(self, sample: int) -> Iterator[Panel]:
        for method, e in self.titled:
            maps = self._maps(method, sample, np.asarray(e.group_values))
            scale, labels = Scale(list(maps.values())), group_labels(e, self.names.channels)
            for (column, title), values in maps.items():
                errors = e.standard_errors
                spread = None if errors is None else abs(np.asarray(errors)[sample, :, column])
                yield Panel(title, partial(panels.bars, values, labels, spread, scale))

    def _polar_panels(self, view: View, sample: int) -> Iterator[Panel]:
        for method, e in self.titled:
            total, magnitude, phase = (
                self._maps(method, sample, values) for values in shares(e, view.name).values()
            )
            scale = Scale(list(total.values()))
            for key in total:
                pair = magnitude[key].ravel(), phase[key].ravel()
                title = ", ".join(filter(None, [key[1], printable(view.name)]))
                yield Panel(title, partial(panels.magnitude_against_phase, *pair, scale), scale)


def _indices(chosen: Sequence[int], count: int, noun: str) -> list[int]:
    indices = np.atleast_1d(chosen)
    if (
        not indices.size
        or indices.dtype.kind not in "iu"
        or not np.isin(indices, range(count)).all()
    ):
        raise InputError(f"the {noun}s to draw must be among 0 to {count - 1}, not {chosen}")
    return [int(index) for index in indices]


def _check_comparable(titled: Sequence[tuple[str, Explanation]]) -> None:
    if not titled:
        raise InputError("there is no explanation to draw")
    first_title, first = titled[0]
    for title, e in titled[1:]:
        ours, theirs = by_input(first.data), by_input(e.data)
        same_data = ours.keys() == theirs.keys() and all(
            ours[name].shape == theirs[name].shape and np.allclose(ours[name], theirs[name])
            for name in ours
        )
        if not same_data or not np.array_equal(e.targets, first.targets):
            what = "targets" if same_data else "samples"
            raise InputError(f"{first_title} and {title} explain different {what}")
