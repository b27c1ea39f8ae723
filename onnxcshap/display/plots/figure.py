"""The picture of an explanation: a block for each sample, or a timeline. See docs/pictures.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

import numpy as np
from matplotlib.figure import Figure

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import captions, charts
from onnxcshap.display.plots.images import Image
from onnxcshap.display.plots.outputs import output_of
from onnxcshap.display.plots.sheet import Item, column, row, save, sheet, size_of
from onnxcshap.display.plots.signals import Signal
from onnxcshap.display.plots.subject import Scene, Subject
from onnxcshap.display.plots.timeline import Timeline
from onnxcshap.display.plots.view import Names, View, group_count, shares, views_of
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.files import StrPath

MAX_SHOWN = 4  # of samples, of targets and of inputs, unless they are chosen
_MAX_MAPS = 6  # of one input of one sample
_PAGE_WIDTH, _PAGE_HEIGHT = 17, 14  # inches
_WIDE_TRACK, _NARROW_TRACK = 7.5, 5.5
_CHARTS = "bars", "groups", "magnitude-phase"


class PlotOptions(TypedDict, total=False):
    kind: str | None
    samples: Sequence[int] | None
    channels: Sequence[int] | str | None
    class_names: Sequence[str] | None
    channel_names: Sequence[str] | None
    target_name: str | None
    sample_names: Sequence[str] | None
    note: str | None
    parts: bool | None
    zoom: bool | None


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


class _Picture:
    def __init__(self, titled: Sequence[tuple[str, Explanation]], options: PlotOptions) -> None:
        self.e, self.options = titled[0][1], options
        names = Names(
            options.get("class_names"),
            options.get("channel_names"),
            options.get("target_name"),
            options.get("sample_names"),
        ).completed(self.e)
        self.views = views_of(self.e, options.get("kind"), names.channels)
        self.kind = options.get("kind") or self._usual_kind(titled)
        for _, e in titled:
            if self.kind == "groups" and e.group_values is None:
                raise InputError("a plot of groups needs an explanation with groups (--groups)")
            if self.kind == "magnitude-phase" and e.magnitude is None:
                raise InputError("a plot of magnitude against phase needs polar=True (--polar)")
        if self.kind == "timeline" and not self._is_capture:
            raise InputError(
                "a timeline needs several frames that were cut from one recording, such as a WAV "
                "or SigMF file; a stream is drawn over time without it"
            )
        in_parts = bool(options.get("parts")) and np.iscomplexobj(self.e.outputs)
        maps = len(titled) * (1 + in_parts) * len(shares(self.e, self.views[0].name))
        targets = range(self.e.outputs.shape[1])[: min(MAX_SHOWN, max(1, _MAX_MAPS // maps))]
        titled = titled if len(titled) > 1 else [("", self.e)]
        self.subject = Subject(titled, names, targets, in_parts, options.get("zoom") is not False)

    @property
    def _is_capture(self) -> bool:
        return bool(self.e.legend) and self.e.starts is not None

    def _usual_kind(self, titled: Sequence[tuple[str, Explanation]]) -> str | None:
        if self._is_capture and len(self.e.outputs) > 1 and self.options.get("samples") is None:
            return "timeline"
        has_groups = all(group_count(e) for _, e in titled)
        has_map = self.e.groups is not None and any(view.kind != "bars" for view in self.views)
        return "groups" if has_groups and not has_map else None

    def figure(self) -> Figure:
        e, count, chosen = self.e, len(self.e.outputs), self.options.get("samples")
        samples = range(count) if chosen is None else _indices(chosen, count, "sample")
        notes = [
            captions.setting(e, self.subject.titled),
            "Red raises the output and blue lowers it.",
        ]
        if np.iscomplexobj(e.outputs) and not self.subject.in_parts:
            notes[-1] = "The output is complex: red makes it larger along its own direction."
        if self.kind == "timeline":
            view = max(self.views, key=lambda view: view.is_signal)
            timeline = Timeline(self.subject, view, np.array(samples), self._channels(view))
            body, shown, inputs = timeline.block(), len(samples), 1
            details = [timeline.note()]
        else:
            (body, shown), inputs = self._blocks(samples, chosen is None), MAX_SHOWN
            details = []
            if (
                output := output_of(e, self.subject.names, 0, range(1))
            ) and self.kind not in _CHARTS:
                notes.append("Green marks the target." * bool(output.places[0].spans))
        counts = {
            "samples": (shown, count),
            "targets": (len(self.subject.targets), e.outputs.shape[1]),
            "inputs": (inputs, len(self.views)),
        }
        cuts = ", ".join(f"{n:,} of {of:,} {noun}" for noun, (n, of) in counts.items() if n < of)
        details.append(cuts and f"Showing {cuts}.")
        lines = [" ".join(filter(None, each)) for each in (notes, details)]
        title = captions.headline(e, e.method * (len(self.subject.titled) == 1))
        return sheet(title, [*lines, self.options.get("note")], body)

    def _blocks(self, samples: Sequence[int], may_cut: bool) -> tuple[Item, int]:
        """As many samples as fit on a page, in two columns if they are narrow and tall."""
        is_alone = len(samples) == 1
        first = self._block(samples[0], _WIDE_TRACK if is_alone else _NARROW_TRACK)
        width, above, below = size_of(first)
        across = 2 if 2 * width <= _PAGE_WIDTH and (above + below) * 2.5 > width else 1
        if may_cut:
            samples = samples[
                : min(MAX_SHOWN, across * max(1, int(_PAGE_HEIGHT / (above + below))))
            ]
        blocks = [first, *(self._block(sample, _NARROW_TRACK) for sample in samples[1:])]
        rows = [row(blocks[at : at + across]) for at in range(0, len(blocks), across)]
        return column(rows), len(samples)

    def _block(self, sample: int, track_width: float) -> Item:
        scenes = [
            Scene(self.subject, sample, view, self._channels(view), view is self.views[0])
            for view in self.views[: 1 if self.kind == "groups" else None]
        ]
        totals = row(charts.input_totals(scenes)) if len(scenes) > 1 else None
        inputs = [self._input(scene, track_width) for scene in scenes[:MAX_SHOWN]]
        caption = self.subject.names.of_sample(self.e, sample)
        is_bare = len(self.e.outputs) == 1 and caption == "sample 0"
        return column([totals, *inputs], caption * (not is_bare))

    def _input(self, scene: Scene, track_width: float) -> Item:
        if self.kind == "groups":
            return row(charts.group_bars(scene, each, each.title) for each in scene.quantities)
        if self.kind == "magnitude-phase":
            return row(charts.magnitude_against_phase(scene))
        if scene.view.kind == "bars":
            return row(charts.feature_bars(scene))
        return Signal(scene, track_width).block() if scene.view.is_signal else Image(scene).block()

    def _channels(self, view: View) -> list[int] | None:
        """Those that get pictures of their own: none for their sum, and None for the default."""
        chosen = self.options.get("channels")
        if isinstance(chosen, str):
            if chosen != "sum":
                raise InputError(f"channels must be a list of indices or 'sum', not {chosen!r}")
            return []
        if chosen is None or view.channels == 1:
            return None if view is self.views[0] or view.labels else []
        return _indices(chosen, view.channels, "channel")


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
