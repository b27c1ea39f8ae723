"""A whole store in a few numbers, computed a chunk at a time. See docs/datasets.md."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcshap.dataset.schema import DONE
from onnxcshap.dataset.store import Store, status_counts
from onnxcshap.dataset.work import Report
from onnxcshap.display.plots.view import View, views_of
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Array, Arrays
from onnxcshap.plumbing.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_MEANS = 2**24  # numbers, over all classes
_ROUNDING = 1e-6  # a class whose spread is below this share of its mean has no unusual sample


@dataclass(frozen=True)
class Standing:
    """One explanation: a sample, and which column of its targets."""

    sample: int
    column: int
    target: int
    score: float
    name: str = ""  # where the input has the sample: its row, or its file in a folder


@dataclass(kw_only=True, repr=False, eq=False)
class DatasetSummary:
    """An explanation's class is the output that it explains: by default, the prediction.

    Attributes:
        classes: (classes,), in order. The first column of weights is -1, the next -2, and so on.
        counts: (classes,), the explanations of each.
        classes_left_out: the rarest, if the means of all would not fit in memory.
        mean, mean_absolute: (classes, *features). Dicts by name where `values` is one.
        by_channel, absolute_by_channel: (classes, channels), summed over the positions.
        by_position: (classes, rows, columns), the mean summed over the channels.
        magnitude, phase: (classes,), the mean sum of each's absolute values; None without `polar`.
        worst_residuals: the largest first, each scored by its absolute value.
        unusual: scored by the distance from its class's mean, over the RMS of those distances.
    """

    store: Store
    samples: dict[str, int]
    views: list[View]
    has_complex_features: bool
    classes: Array
    counts: Array
    classes_left_out: int
    mean: Arrays
    mean_absolute: Arrays
    by_channel: Arrays
    absolute_by_channel: Arrays
    by_position: Arrays
    magnitude: Array | None
    phase: Array | None
    worst_residuals: list[Standing]
    unusual: list[Standing]

    def __repr__(self) -> str:
        return f"DatasetSummary({self.samples}, classes={len(self.classes)})"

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


def _classes_of(targets: Array) -> Array:
    return np.where(targets < 0, -1 - np.arange(targets.shape[1]), targets)


def _flat(arrays: Arrays) -> Array:
    """(samples, targets, the features of all inputs)."""
    each = [a.reshape(len(a), -1, a.shape[-1]).mT for a in by_input(arrays).values()]
    return np.concatenate(each, -1, dtype=np.result_type(each[0], np.float64))


def _by_class(e: Explanation, classes: Array) -> Iterator[tuple[int, Array]]:
    """The place of each class that occurs, and a mask of its explanations."""
    own = _classes_of(e.targets)
    for place in np.flatnonzero(np.isin(classes, own)):
        yield int(place), own == classes[place]


def _best(
    kept: list[Standing], numbers: Array, e: Explanation, scores: Array, top: int
) -> list[Standing]:
    classes, order = _classes_of(e.targets), np.argsort(-scores, None, kind="stable")[:top]
    new = [
        Standing(int(numbers[at[0]]), int(at[1]), int(classes[at]), float(scores[at]))
        for at in zip(*np.unravel_index(order, scores.shape), strict=True)
    ]
    return sorted([*kept, *new], key=lambda each: -each.score)[:top]


def _named(store: Store, ranked: Sequence[Standing]) -> list[Standing]:
    names = store.names([each.sample for each in ranked])
    return [replace(each, name=name) for each, name in zip(ranked, names, strict=True)]


class _Moments:
    """Each class's means, and its squared distances by Chan's update, which does not cancel."""

    def __init__(self, classes: Array, example: Explanation) -> None:
        like = _flat(example.values)
        self.classes, shape = classes, (len(classes), like.shape[-1])
        self.counts, self.squares = np.zeros(len(classes), int), np.zeros(len(classes))
        self.mean, self.absolute = np.zeros(shape, like.dtype), np.zeros(shape)
        self.polar = None if example.magnitude is None else np.zeros((2, len(classes)))

    def add(self, e: Explanation) -> None:
        values = _flat(e.values)
        shares = [abs(_flat(each)).sum(-1) for each in (e.magnitude, e.phase) if each is not None]
        for place, chosen in _by_class(e, self.classes):
            rows, before = values[chosen], self.counts[place]
            self.counts[place] += len(rows)
            mean, weight = rows.mean(0), len(rows) / self.counts[place]
            shift = mean - self.mean[place]
            self.squares[place] += (abs(rows - mean) ** 2).sum()
            self.squares[place] += (abs(shift) ** 2).sum() * before * weight
            self.mean[place] += shift * weight
            self.absolute[place] += (abs(rows).mean(0) - self.absolute[place]) * weight
            if self.polar is not None:
                means = np.array([each[chosen].mean() for each in shares])
                self.polar[:, place] += (means - self.polar[:, place]) * weight

    def oddness(self, e: Explanation) -> Array:
        values, scores = _flat(e.values), np.zeros(e.targets.shape)
        for place, chosen in _by_class(e, self.classes):
            spread = np.sqrt(self.squares[place] / self.counts[place])
            if spread > _ROUNDING * np.linalg.norm(self.mean[place]):
                scores[chosen] = np.linalg.norm(values[chosen] - self.mean[place], axis=1) / spread
        return scores


def _commonest_classes(store: Store, done: Array, most: int) -> tuple[Array, int]:
    counts: dict[int, int] = {}
    for numbers in store.by_chunk(done):
        found = np.unique_counts(_classes_of(store.array("targets", numbers)))
        for each, count in zip(found.values.tolist(), found.counts.tolist(), strict=True):
            counts[each] = counts.get(each, 0) + count
    kept = sorted(counts, key=lambda each: (-counts[each], each))[:most]
    return np.array(sorted(kept, key=lambda each: (each < 0, abs(each)))), len(counts) - len(kept)


def _per_input(flat: Array, views: Sequence[View], summed: Any = None) -> Arrays:
    """Each input's features, or its planes summed over some of (channels, rows, columns)."""
    ends = np.cumsum([np.prod(view.shape, dtype=int) for view in views])
    found = {}
    for view, own in zip(views, np.split(flat, ends[:-1], 1), strict=True):
        own = own.reshape(len(flat), *view.shape)
        if summed is not None:
            own = np.stack([view.planes(each).sum(summed) for each in own])
        found[view.name] = own
    return found.get("", found)


def summarize(
    store: Store | StrPath,
    *,
    top: int = 10,
    kind: str | None = None,
    channel_names: Sequence[str] | None = None,
    progress: Report = None,
) -> DatasetSummary:
    """Sum up the samples of a store that are done, in two passes over it.

    Args:
        top: how many of the worst residuals and of the most unusual samples to keep.
        kind, channel_names: as for `Explanation.plot`. The kind decides which axes are channels.
    """
    store = store if isinstance(store, Store) else Store(store)
    if not isinstance(top, int | np.integer) or top < 1:
        raise InputError(f"top must be a whole number of 1 or more, not {top!r}")
    status = store.array("status")  # once, as a run may be adding to it
    if not (done := np.flatnonzero(status == DONE)).size:
        raise InputError(f"{store.path} has no finished sample to sum up")
    example = store.read(done[:1])
    views = views_of(example, kind, channel_names)
    most = max(1, _MOST_MEANS // _flat(example.values).shape[-1])
    classes, left_out = _commonest_classes(store, done, most)

    def stream(before: int) -> Iterator[tuple[Array, Explanation]]:
        for numbers in store.by_chunk(done):
            yield numbers, store.explanation(numbers)
            before += len(numbers)
            if progress:
                progress(before // 2, len(done))

    moments, worst, unusual = _Moments(classes, example), list[Standing](), list[Standing]()
    for numbers, e in stream(0):
        moments.add(e)
        worst = _best(worst, numbers, e, abs(e.residual), top)
    for numbers, e in stream(len(done)):
        unusual = _best(unusual, numbers, e, moments.oddness(e), top)
    return DatasetSummary(
        store=store,
        samples=status_counts(status),
        views=views,
        has_complex_features=any(map(np.iscomplexobj, by_input(example.data).values())),
        classes=classes,
        counts=moments.counts,
        classes_left_out=left_out,
        mean=_per_input(moments.mean, views),
        mean_absolute=_per_input(moments.absolute, views),
        by_channel=_per_input(moments.mean, views, (1, 2)),
        absolute_by_channel=_per_input(moments.absolute, views, (1, 2)),
        by_position=_per_input(moments.mean, views, 0),
        magnitude=None if moments.polar is None else moments.polar[0],
        phase=None if moments.polar is None else moments.polar[1],
        worst_residuals=_named(store, worst),
        unusual=_named(store, [each for each in unusual if each.score > 0]),
    )
