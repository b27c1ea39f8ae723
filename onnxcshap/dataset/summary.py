"""A whole store in a few numbers, computed a chunk at a time. See docs/datasets.md."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from onnxcshap.dataset.moments import Moments, Oddness
from onnxcshap.dataset.rows import Row, Rows
from onnxcshap.dataset.schema import DONE
from onnxcshap.dataset.store import Store, status_counts
from onnxcshap.dataset.work import Report
from onnxcshap.display.plots.view import ALONG, View, axes_of, signed_parts, views_of
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import CHANNEL, Legend, plain_axes
from onnxcshap.plumbing.arrays import Array, Arrays
from onnxcshap.plumbing.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_MEANS = 2**24  # numbers, over all classes


@dataclass(frozen=True)
class Standing:
    """One explanation: a sample, and which column of its targets."""

    sample: int
    column: int
    target: int
    score: float
    row: Row  # its class, in full
    name: str = ""  # where the input has the sample: its row, or its file in a folder


@dataclass(kw_only=True, repr=False, eq=False)
class DatasetSummary:
    """An explanation's class is the output that it explains: by default, the prediction.

    Where the output has no classes, each of the targets stands in for one.

    Attributes:
        classes: (classes,), in order. The first target that is no one output is -1, the next -2.
        counts: (classes,), the explanations of each.
        classes_left_out: the rarest, if the means of all would not fit in memory.
        mean, mean_absolute: (classes, *features). Dicts by name where `values` is one.
        signed_mean: like `mean`, but real: a complex target is taken along its own direction.
        by_channel, absolute_by_channel: (classes, channels), summed over the positions. Features
            that are drawn as bars are a channel each.
        by_position: (classes, rows, columns), the mean summed over the channels.
        magnitude, phase: (classes,), the mean sum of each's absolute values; None without `polar`.
        worst_residuals: the largest first, each scored by its absolute value.
        unusual: scored by the distance from the others of its class, over the usual distance.
    """

    store: Store
    samples: dict[str, int]
    views: list[View]
    rows: Rows
    counts: Array
    mean: Arrays
    signed_mean: Arrays
    mean_absolute: Arrays
    by_channel: Arrays
    absolute_by_channel: Arrays
    by_position: Arrays
    magnitude: Array | None
    phase: Array | None
    worst_residuals: list[Standing]
    unusual: list[Standing]

    @property
    def classes(self) -> Array:
        return self.rows.numbers

    @property
    def classes_left_out(self) -> int:
        return self.rows.left_out

    def names(self, class_names: Sequence[str] | None = None) -> list[str]:
        """Of the classes: by default, as the store has them."""
        return [self.rows.name(row, class_names) for row in self.rows.kept]

    def __repr__(self) -> str:
        return f"DatasetSummary({self.samples}, {self.rows.plural}={len(self.classes)})"

    def plot(
        self,
        path: StrPath | None = None,
        *,
        class_names: Sequence[str] | None = None,
    ) -> Figure:
        """Draw it, and save that if `path` is given."""
        from onnxcshap.dataset.picture import summary_figure  # matplotlib is slow to import

        return summary_figure(self, path, class_names)

    def report(self, path: StrPath, *, class_names: Sequence[str] | None = None) -> None:
        """Write one self-contained HTML page."""
        from onnxcshap.dataset.page import write_page

        write_page(self, path, class_names)


def _flat(arrays: Arrays) -> Array:
    """(samples, targets, the features of all inputs)."""
    each = [a.reshape(len(a), -1, a.shape[-1]).mT for a in by_input(arrays).values()]
    return np.concatenate(each, -1, dtype=np.result_type(each[0], np.float64))


def _signed(values: Array, e: Explanation) -> Array:
    """Complex values of many samples would cancel by their outputs' phases alone."""
    return signed_parts(values, e.outputs).get(ALONG, values)


def _best(
    kept: list[Standing], numbers: Array, rows: Rows, e: Explanation, scores: Array, top: int
) -> list[Standing]:
    (found, which), order = rows.rows_of(e), np.argsort(-scores, None, kind="stable")[:top]
    new = [
        Standing(int(numbers[at[0]]), int(at[1]), rows.number(row), float(scores[at]), row)
        for at in zip(*np.unravel_index(order, scores.shape), strict=True)
        for row in [found[which[at]]]
    ]
    return sorted([*kept, *new], key=lambda each: -each.score)[:top]


def _named(store: Store, ranked: Sequence[Standing]) -> list[Standing]:
    names = store.names([each.sample for each in ranked])
    return [replace(each, name=name) for each, name in zip(ranked, names, strict=True)]


class _Sums:
    def __init__(self, rows: Rows) -> None:
        like = _flat(rows.example.values)
        self.rows, shape = rows, (len(rows.kept), like.shape[-1])
        self.moments = Moments(*shape)
        self.values, self.absolute = np.zeros(shape, like.dtype), np.zeros(shape)
        self.polar = None if rows.example.magnitude is None else np.zeros((2, len(rows.kept)))

    def add(self, e: Explanation) -> None:
        values = _flat(e.values)
        signed = _signed(values, e)
        shares = [abs(_flat(each)).sum(-1) for each in (e.magnitude, e.phase) if each is not None]
        for place, chosen in self.rows.members(e):
            self.moments.add(place, signed[chosen])
            self.values[place] += values[chosen].sum(0)
            self.absolute[place] += abs(values[chosen]).sum(0)
            if self.polar is not None:
                self.polar[:, place] += [each[chosen].sum() for each in shares]


def _oddness(oddness: Oddness, rows: Rows, e: Explanation) -> Array:
    signed, scores = _signed(_flat(e.values), e), np.zeros(e.targets.shape)
    for place, chosen in rows.members(e):
        scores[chosen] = oddness.scores(place, signed[chosen])
    return scores


def channel_sums(view: View, features: Array) -> Array:
    """Bars, such as the channels of a scene's pixel, have no positions to sum over."""
    return np.asarray(view.planes(features).sum((-3 if view.kind == "bars" else -1, -2)))


def _position_sums(view: View, features: Array) -> Array:
    return np.asarray(view.planes(features).sum(-3))


def _per_input(
    flat: Array, views: Sequence[View], summed: Callable[[View, Array], Array] | None = None
) -> Arrays:
    ends = np.cumsum([np.prod(view.shape, dtype=int) for view in views])
    found = {}
    for view, own in zip(views, np.split(flat, ends[:-1], 1), strict=True):
        own = own.reshape(len(flat), *view.shape)
        found[view.name] = summed(view, own) if summed else own
    return found.get("", found)


def _views(e: Explanation, kind: str | None, channel_names: Sequence[str] | None) -> list[View]:
    """However many channels a scene has, they are no series."""
    names = {axis.name for name in by_input(e.data) for axis in axes_of(e, name) if axis.length > 1}
    return views_of(e, kind or ("bars" if names == {CHANNEL} else None), channel_names)


def summarize(
    store: Store | StrPath,
    *,
    top: int = 10,
    kind: str | None = None,
    class_names: Sequence[str] | None = None,
    channel_names: Sequence[str] | None = None,
    progress: Report = None,
) -> DatasetSummary:
    """Sum up the samples of a store that are done, in two passes over it.

    Args:
        top: how many of the worst residuals and of the most unusual samples to keep.
        kind, class_names, channel_names: as for `Explanation.plot`. The kind decides which axes
            are channels.
    """
    store = store if isinstance(store, Store) else Store(store)
    if not isinstance(top, int | np.integer) or top < 1:
        raise InputError(f"top must be a whole number of 1 or more, not {top!r}")
    status = store.array("status")  # once, as a run may be adding to it
    if not (done := np.flatnonzero(status == DONE)).size:
        raise InputError(f"{store.path} has no finished sample to sum up")
    example = store.read(done[:1])
    if class_names is not None:
        features = {name: axes_of(example, name) for name in by_input(example.data)}
        legend = example.legend or Legend(features, plain_axes([len(class_names)]))
        example.legend = legend.with_class_names(class_names)
    views = _views(example, kind, channel_names)
    most = max(1, _MOST_MEANS // _flat(example.values).shape[-1])
    rows = Rows.of(store, done, example, most)

    def stream(before: int) -> Iterator[tuple[Array, Explanation]]:
        for numbers in store.by_chunk(done):
            yield numbers, store.explanation(numbers)
            before += len(numbers)
            if progress:
                progress(before // 2, len(done))

    sums, worst, unusual = _Sums(rows), list[Standing](), list[Standing]()
    for numbers, e in stream(0):
        sums.add(e)
        worst = _best(worst, numbers, rows, e, abs(e.residual), top)
    oddness, counts = Oddness(sums.moments), sums.moments.counts
    for numbers, e in stream(len(done)):
        unusual = _best(unusual, numbers, rows, e, _oddness(oddness, rows, e), top)
    mean, absolute = sums.values / counts[:, None], sums.absolute / counts[:, None]
    return DatasetSummary(
        store=store,
        samples=status_counts(status),
        views=views,
        rows=rows,
        counts=counts,
        mean=_per_input(mean, views),
        signed_mean=_per_input(sums.moments.mean, views),
        mean_absolute=_per_input(absolute, views),
        by_channel=_per_input(mean, views, channel_sums),
        absolute_by_channel=_per_input(absolute, views, channel_sums),
        by_position=_per_input(mean, views, _position_sums),
        magnitude=None if sums.polar is None else sums.polar[0] / counts,
        phase=None if sums.polar is None else sums.polar[1] / counts,
        worst_residuals=_named(store, worst),
        unusual=_named(store, [each for each in unusual if each.score > 0]),
    )
