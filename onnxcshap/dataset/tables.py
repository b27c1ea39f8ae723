"""A summary in words and tables, for the terminal, the report and JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from onnxcshap.dataset.summary import DatasetSummary, Standing
from onnxcshap.display.labels import counted, json_number, printable
from onnxcshap.display.plots.view import Names, View
from onnxcshap.explanation import by_input
from onnxcshap.plumbing.arrays import Array

_MOST_ROWS = 50


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]  # the first is the heading


def class_name(summary: DatasetSummary, target: int, class_names: Sequence[str] | None) -> str:
    names, targets = Names(class_names), summary.store.attributes["origin"]["targets"]
    if isinstance(targets, dict) and (pair := targets.get("Difference")):
        return f"{names.of_class(pair['first'])} minus {names.of_class(pair['second'])}"
    return f"weights {-1 - target}" if target < 0 else names.of_class(target)


def commonest(summary: DatasetSummary, most: int) -> Array:
    """Places among the classes, in their order."""
    return np.sort(np.argsort(-summary.counts, kind="stable")[:most])


def headline(summary: DatasetSummary) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in summary.samples.items() if count)
    method = printable(summary.store.attributes["method"])
    return f"{method} over {counted(len(summary.store), 'sample')}: {counts}"


def notes(summary: DatasetSummary) -> Iterator[str]:
    if summary.classes_left_out:
        yield f"The rarest classes, {summary.classes_left_out:,} of them, are left out."
    could_split = summary.has_complex_features and "polar" in summary.store.attributes["origin"]
    if summary.magnitude is None and could_split:
        yield "For magnitude against phase, explain with --polar."


def _totals(summary: DatasetSummary) -> dict[str, Array]:
    """A number for each class, by its name in JSON."""
    totals = {
        name: np.sum([each.sum(1) for each in by_input(arrays).values()], 0)
        for name, arrays in (
            ("mean_sum", summary.by_channel),
            ("mean_absolute_sum", summary.absolute_by_channel),
        )
    }
    if summary.magnitude is not None and summary.phase is not None:
        totals |= {"by_magnitude": summary.magnitude, "by_phase": summary.phase}
    return totals


def tables(summary: DatasetSummary, class_names: Sequence[str] | None) -> Iterator[Table]:
    def name(target: int) -> str:
        return class_name(summary, target, class_names)

    def cut(title: str, count: int, which: str) -> str:
        return title + f" (the {which} {_MOST_ROWS} of {count:,})" * (count > _MOST_ROWS)

    def ranking(title: str, score: str, ranked: Sequence[Standing]) -> Table:
        rows = [[printable(each.name), name(each.target), f"{each.score:.3g}"] for each in ranked]
        return Table(title, [["sample", "class", score], *rows])

    totals = _totals(summary)
    rows = [
        [name(summary.classes[at]), f"{summary.counts[at]:,}"]
        + [f"{each[at]:.4g}" for each in totals.values()]
        for at in commonest(summary, _MOST_ROWS)
    ]
    heading = ["class", "explanations", *(each.replace("_", " ") for each in totals)]
    yield Table(cut("By class", len(summary.classes), "commonest"), [heading, *rows])
    weights = summary.counts / summary.counts.sum()
    channels = [
        [printable(f"{view.name} {label}".strip()), f"{mean:.4g}", f"{absolute:.4g}"]
        for view in summary.views
        for label, mean, absolute in zip(
            channel_labels(view),
            weights @ by_input(summary.by_channel)[view.name],
            weights @ by_input(summary.absolute_by_channel)[view.name],
            strict=True,
        )
    ]
    if len(channels) > 1:
        heading = ["channel", "mean sum", "mean absolute sum"]
        yield Table(cut("By channel", len(channels), "first"), [heading, *channels[:_MOST_ROWS]])
    yield ranking("Worst residuals", "residual", summary.worst_residuals)
    if summary.unusual:
        yield ranking("Most unusual for their class", "times the usual distance", summary.unusual)
    if failed := summary.samples["failed"]:
        causes = summary.store.failures(_MOST_ROWS)
        named = zip(summary.store.names(list(causes)), causes.values(), strict=True)
        rows = [[printable(sample), printable(cause)] for sample, cause in named]
        yield Table(cut("Failed", failed, "first"), [["sample", "cause"], *rows])


def channel_labels(view: View) -> list[str]:
    """The names of bars, which a view also keeps, are those of positions."""
    count = view.planes_shape[0]
    return ["all"] if view.kind == "bars" else [view.label(each) for each in range(count)]


def as_lines(summary: DatasetSummary, class_names: Sequence[str] | None) -> Iterator[str]:
    yield headline(summary)
    yield from notes(summary)
    for table in tables(summary, class_names):
        widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
        yield from ("", table.title)
        yield from (f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in table.rows)


def as_document(summary: DatasetSummary) -> dict[str, Any]:
    totals = _totals(summary)
    classes = [
        {
            "target": int(target),
            "explanations": int(summary.counts[at]),
            **{name: json_number(each[at].item()) for name, each in totals.items()},
            "by_channel": [
                {"input": name or None, "mean_sum": list(map(json_number, each[at].tolist()))}
                for name, each in by_input(summary.by_channel).items()
            ],
        }
        for at, target in enumerate(summary.classes)
    ]
    return {
        "method": summary.store.attributes["method"],
        **summary.samples,
        "classes": classes,
        "classes_left_out": summary.classes_left_out,
        "worst_residuals": [asdict(each) for each in summary.worst_residuals],
        "unusual": [asdict(each) for each in summary.unusual],
    }
