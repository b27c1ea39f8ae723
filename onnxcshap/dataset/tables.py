"""A summary in words and tables, for the terminal, the picture, the report and JSON."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcshap.dataset.summary import DatasetSummary, Standing, channel_sums
from onnxcshap.display.labels import counted, json_number, printable
from onnxcshap.display.plots import captions
from onnxcshap.display.plots.view import View, group_count
from onnxcshap.explanation import by_input
from onnxcshap.plumbing.arrays import Array

_MOST_ROWS, _MOST_COLUMNS = 50, 24
_LINE_LETTERS = 100
_FEW = 10  # samples in a class
_WIDE, _ZERO_WIDTH = ("W", "F"), ("Mn", "Me", "Cf")
UNUSUAL = "times the usual distance"


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]  # the first is the heading
    words: int = 1  # how many columns hold words; numbers follow
    note: str = ""
    shades: Array | None = None  # of its first columns of numbers, from -1 to 1


@dataclass(frozen=True)
class Crossing:
    """The mean contribution of each channel, or group, to each of some classes."""

    title: str
    labels: list[str]
    values: Array

    @property
    def shades(self) -> Array:
        """Each class has its own scale, so that a loud one does not blank the rest."""
        largest = abs(self.values).max(1, keepdims=True)
        return np.asarray(self.values / np.where(largest > 0, largest, 1))

    def texts(self) -> list[list[str]]:
        """Three digits of each row's largest, and the rest to the same decimal place."""
        rows = []
        for values in self.values:
            power = int(np.floor(np.log10(abs(values).max() or 1)))
            is_plain = -4 < power < 6
            style = f"+z.{max(2 - power, 0)}f" if is_plain else "+.2e"
            rows.append([f"{value:{style}}" for value in values])
        return rows


def commonest(summary: DatasetSummary, most: int) -> Array:
    """Places among the classes, in their order."""
    return np.sort(np.argsort(-summary.counts, kind="stable")[:most])


def headline(summary: DatasetSummary) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in summary.samples.items() if count)
    subject = captions.headline(summary.rows.example, summary.store.attributes["method"])
    return f"{subject} over {counted(len(summary.store), 'sample')}: {counts}"


def notes(summary: DatasetSummary) -> Iterator[str]:
    example = summary.rows.example
    if left_out := summary.classes_left_out:
        yield f"The rarest {summary.rows.plural}, {left_out:,} of them, are left out."
    if setting := captions.setting(example):
        yield setting
    if np.iscomplexobj(example.outputs):
        yield "Each complex output is taken along its own direction: positive makes it larger."
    could_split = any(map(np.iscomplexobj, by_input(example.data).values()))
    if summary.magnitude is None and could_split and "polar" in summary.store.attributes["origin"]:
        yield "For magnitude against phase, explain with --polar."


def scoring(summary: DatasetSummary) -> list[str]:
    """How "unusual" is scored, in sentences."""
    noun, fewest = summary.rows.noun, summary.counts.min()
    lines = [
        f"A sample's score is the distance of its values from the mean of the rest of its {noun},",
        "over the distance that is usual there. About 1 is ordinary.",
    ]
    if fewest < _FEW:
        lines.append(f"A small {noun} borrows the usual distance of the others, for its own size.")
    if fewest == 1:
        lines.append(f"A sample that is alone in its {noun} has its size over the median {noun}'s.")
    return lines


def channel_labels(view: View) -> list[str]:
    """A lone channel goes by its input's name."""
    name = printable(view.name)
    count = view.planes_shape[2 if view.kind == "bars" else 0]
    if count == 1 and not view.labels:
        return [name or "all"]
    labels = view.bar_labels(range(count)) if view.kind == "bars" else map(view.label, range(count))
    return [f"{name} " * bool(name) + label for label in labels]


def crossings(summary: DatasetSummary, shown: Array) -> Iterator[Crossing]:
    """By channel if there are several, and by group if there are any."""
    example, means = summary.rows.example, by_input(summary.signed_mean)

    def crossing(noun: str, values: Array, label: Callable[[int], str]) -> Crossing:
        whole = Crossing(f"Mean contribution by {summary.rows.noun} and {noun}", [], values)
        kept = np.sort(np.argsort(-abs(whole.shades).sum(0), kind="stable")[:_MOST_COLUMNS])
        cut = f" (the strongest {len(kept)} of {values.shape[1]:,})" * (len(kept) < values.shape[1])
        return Crossing(whole.title + cut, list(map(label, kept.tolist())), values[:, kept])

    labels = [label for view in summary.views for label in channel_labels(view)]
    channels = np.hstack([channel_sums(view, means[view.name][shown]) for view in summary.views])
    if len(labels) > 1:
        yield crossing("channel", channels, labels.__getitem__)
    if example.groups is not None:
        groups = np.zeros((group_count(example), len(shown)))
        for name, numbers in by_input(example.groups).items():
            np.add.at(groups, numbers.ravel(), means[name][shown].reshape(len(shown), -1).T)
        if groups.T.shape != channels.shape or not np.allclose(groups.T, channels, atol=0):
            yield crossing("group", groups.T, lambda n: captions.group_name(example, n, None))


def _totals(summary: DatasetSummary, is_signed: bool) -> dict[str, Array]:
    """A number for each class, by its name in JSON."""
    totals = {
        name: np.sum([each.reshape(len(each), -1).sum(1) for each in by_input(arrays).values()], 0)
        for name, arrays in (
            ("mean_sum", summary.signed_mean if is_signed else summary.mean),
            ("mean_absolute_sum", summary.mean_absolute),
        )
    }
    if summary.magnitude is not None and summary.phase is not None:
        totals |= {"by_magnitude": summary.magnitude, "by_phase": summary.phase}
    return totals


def tables(summary: DatasetSummary, class_names: Sequence[str] | None) -> Iterator[Table]:
    noun, shown = summary.rows.noun, commonest(summary, _MOST_ROWS)
    names = [summary.rows.name(summary.rows.kept[at], class_names) for at in shown]

    def cut(title: str, count: int, which: str) -> str:
        return title + f" (the {which} {_MOST_ROWS} of {count:,})" * (count > _MOST_ROWS)

    def ranking(title: str, score: str, ranked: Sequence[Standing], note: str = "") -> Table:
        rows = [
            [printable(each.name), summary.rows.name(each.row, class_names), f"{each.score:.3g}"]
            for each in ranked
        ]
        return Table(title, [["sample", noun, score], *rows], 2, note)

    for each in crossings(summary, shown):
        rows = [[name, *texts] for name, texts in zip(names, each.texts(), strict=True)]
        title = cut(each.title, len(summary.counts), f"commonest {summary.rows.plural},")
        yield Table(title, [[noun, *each.labels], *rows], shades=each.shades)
    totals = _totals(summary, is_signed=True)
    rows = [
        [name, f"{summary.counts[at]:,}", *(f"{each[at]:.4g}" for each in totals.values())]
        for name, at in zip(names, shown, strict=True)
    ]
    heading = [noun, "explanations", *(each.replace("_", " ") for each in totals)]
    yield Table(cut(f"By {noun}", len(summary.counts), "commonest"), [heading, *rows])
    if summary.unusual:
        note = "\n".join(scoring(summary))
        yield ranking(f"Most unusual for their {noun}", UNUSUAL, summary.unusual, note)
    yield ranking("Worst residuals", "residual", summary.worst_residuals)
    if failed := summary.samples["failed"]:
        causes = summary.store.failures(_MOST_ROWS)
        named = zip(summary.store.names(list(causes)), causes.values(), strict=True)
        rows = [[printable(sample), printable(cause)] for sample, cause in named]
        yield Table(cut("Failed", failed, "first"), [["sample", "cause"], *rows], 2)


def _cells(text: str) -> int:
    """How many a terminal gives it."""
    seen = (c for c in text if unicodedata.category(c) not in _ZERO_WIDTH)
    return sum(1 + (unicodedata.east_asian_width(c) in _WIDE) for c in seen)


def _aligned(table: Table) -> Iterator[str]:
    """Columns of numbers that would not fit a line go beneath, with the words again."""
    columns = []
    for number, texts in enumerate(zip(*table.rows, strict=True)):
        width = max(map(_cells, texts))
        pad = str.ljust if number < table.words else str.rjust
        columns.append([pad(text, width - _cells(text) + len(text)) for text in texts])
    words = columns[: table.words]
    blocks = [[*words]]
    for column in columns[table.words :]:
        width = sum(_cells(each[0]) + 2 for each in [*blocks[-1], column])
        if width > _LINE_LETTERS and len(blocks[-1]) > len(words):
            blocks.append([*words])
        blocks[-1].append(column)
    for number, block in enumerate(blocks):
        yield from [""] * (number > 0)
        yield from (f"  {'  '.join(row)}".rstrip(" ") for row in zip(*block, strict=True))


def as_lines(summary: DatasetSummary, class_names: Sequence[str] | None = None) -> Iterator[str]:
    yield headline(summary)
    yield from notes(summary)
    for table in tables(summary, class_names):
        yield from ("", table.title, *table.note.splitlines(), *_aligned(table))


def as_document(summary: DatasetSummary) -> dict[str, Any]:
    totals, names = _totals(summary, is_signed=False), summary.names()
    labels = {view.name: channel_labels(view) for view in summary.views}
    classes = [
        {
            "target": int(target),
            "name": names[at],
            "explanations": int(summary.counts[at]),
            **{name: json_number(each[at].item()) for name, each in totals.items()},
            "by_channel": [
                {"input": name or None, "mean_sum": list(map(json_number, each[at].tolist()))}
                for name, each in by_input(summary.by_channel).items()
            ],
        }
        for at, target in enumerate(summary.classes)
    ]

    def listed(ranked: Sequence[Standing]) -> list[dict[str, Any]]:
        return [{key: own for key, own in vars(each).items() if key != "row"} for each in ranked]

    return {
        "method": summary.store.attributes["method"],
        **summary.samples,
        "channels": [{"input": name or None, "names": own} for name, own in labels.items()],
        "classes": classes,
        "classes_left_out": summary.classes_left_out,
        "worst_residuals": listed(summary.worst_residuals),
        "unusual": listed(summary.unusual),
    }
