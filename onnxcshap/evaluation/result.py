"""The scores of an evaluation, their ranking, and their table and JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcshap.display.labels import counted, printable
from onnxcshap.evaluation.measures import MEASURES
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIE = 1e-5  # of the scores' usual size; methods that differ only by rounding share a rank


def quartiles(scores: Array) -> Array:
    """The lower quartile, the median and the upper quartile of the scores that are defined."""
    defined = scores[~np.isnan(scores)]
    return np.percentile(defined, [25, 50, 75]) if defined.size else np.full(3, np.nan)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _plain(numbers: Any) -> Any:
    """For JSON, which has no NaN."""
    array = np.asarray(numbers, float)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """How each method did. See docs/evaluation.md.

    Attributes:
        scores: by measure and method, a number for each sample. NaN where it is undefined.
        curves: by "deletion" or "insertion" and method, the target as (samples, points).
        fractions: the share of the features at each point of a curve.
        refused: by method, why it has no scores.
        skipped: by measure, what it would need.
        notes: by measure, how it was taken.
    """

    scores: dict[str, dict[str, Array]]
    curves: dict[str, dict[str, Array]]
    fractions: Array
    refused: dict[str, str]
    skipped: dict[str, str]
    notes: dict[str, str]
    samples: int
    device: str

    def medians(self, measure: str) -> dict[str, float]:
        return {name: float(quartiles(each)[1]) for name, each in self.scores[measure].items()}

    def ranks(self, measure: str) -> dict[str, float]:
        """From 1 for the best median. Ties share the mean of their ranks, and NaN comes last."""
        medians = self.medians(measure)
        merit = np.array(list(medians.values())) * (1 if MEASURES[measure].higher_is_better else -1)
        tie = _TIE * np.nan_to_num(quartiles(abs(merit))[1])
        merit = np.where(np.isnan(merit), -np.inf, merit)
        better, worse = merit > merit[:, None] + tie, merit < merit[:, None] - tie
        ranks = (1 + len(merit) + better.sum(1) - worse.sum(1)) / 2
        return dict(zip(medians, ranks.tolist(), strict=True))

    @property
    def ranking(self) -> dict[str, float]:
        """Each method's mean rank over the measures, the best first."""
        ranks = [self.ranks(measure) for measure in self.scores]
        means = {name: float(np.mean([each[name] for each in ranks])) for name in ranks[0]}
        return dict(sorted(means.items(), key=lambda item: item[1]))

    def as_lines(self) -> list[str]:
        medians = [self.medians(measure) for measure in self.scores]
        rows = [["method", "mean rank", *self.scores]]
        for name, rank in self.ranking.items():
            cells = ["-" if np.isnan(each[name]) else f"{each[name]:.4g}" for each in medians]
            rows.append([printable(name), f"{rank:.2f}", *cells])
        lines = [*aligned(rows), "", f"Medians of {counted(self.samples, 'sample')}."]
        for name, note in self.notes.items():
            better = "higher" if MEASURES[name].higher_is_better else "lower"
            lines.append(f"{name} ({better} is better): {note}")
        lines += [f"{name} was not measured: {why}" for name, why in self.skipped.items()]
        return lines + [f"{name} did not run: {why}" for name, why in self.refused.items()]

    def __repr__(self) -> str:
        return "\n".join(self.as_lines())

    def as_json(self) -> str:
        medians = {measure: self.medians(measure) for measure in self.scores}
        ranks = {measure: self.ranks(measure) for measure in self.scores}

        def result(name: str, measure: str) -> dict[str, Any]:
            found = {
                "median": _plain(medians[measure][name]),
                "rank": ranks[measure][name],
                "scores": _plain(self.scores[measure][name]),
            }
            if measure in self.curves:
                found["curve"] = _plain(self.curves[measure][name].mean(0))
            return found

        methods = [
            {"method": name, "mean_rank": rank, **{m: result(name, m) for m in self.scores}}
            for name, rank in self.ranking.items()
        ]
        fields = ("samples", "device", "notes", "skipped", "refused")
        rest = {field: getattr(self, field) for field in fields}
        return json.dumps({"methods": methods, "fractions": _plain(self.fractions), **rest})

    def plot(self, path: StrPath | None = None) -> Figure:
        """Draw each measure's scores and the curves, and save that if `path` is given."""
        from onnxcshap.display.plots.sheet import save
        from onnxcshap.evaluation.picture import draw  # matplotlib is slow to import

        figure = draw(self)
        if path is not None:
            save(figure, path)
        return figure
