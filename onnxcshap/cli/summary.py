"""What `onnxcshap explain` prints: a few lines for people, or everything as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxcshap.display.labels import counted, json_number
from onnxcshap.display.plots.view import Names, axes_of, group_extent, index_label, later
from onnxcshap.display.trust import assessment, distance_of, noise_of
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import Axes, has_words, position_text
from onnxcshap.plumbing.arrays import Array

SHOWN_SAMPLES = 3
SHOWN_TARGETS = 3
TOP_FEATURES = 3


@dataclass(frozen=True)
class Feature:
    input: str
    index: tuple[int, ...]
    value: complex
    axes: Axes

    @property
    def place(self) -> str:
        """In units or with names, where there are any. Plain indices are shorter."""
        if not has_words(self.axes):
            return f"{self.input}{index_label(self.index)}"
        return f"{self.input}[{position_text(self.axes, self.index)}]"

    def __str__(self) -> str:
        return f"{self.place} {self.value:+.3g}"


@dataclass(frozen=True)
class Group:
    number: int
    extent: str
    value: complex
    name: str

    def __str__(self) -> str:
        return f"{self.name or self.number} in {self.extent} {self.value:+.3g}"


@dataclass(frozen=True)
class Summary:
    explanation: Explanation
    target_name: str | None
    seconds: float
    output: Path | None
    plot: Path | None
    report: Path | None = None
    class_names: Sequence[str] | None = None
    sample_names: Sequence[str] | None = None

    @property
    def _names(self) -> Names:
        return Names(self.class_names, target=self.target_name, samples=self.sample_names)

    def as_lines(self) -> Iterator[str]:
        e = self.explanation
        samples, targets = e.outputs.shape
        for sample in range(min(samples, SHOWN_SAMPLES)):
            yield self._names.of_sample(e, sample)
            for column in range(min(targets, SHOWN_TARGETS)):
                at, marks = (sample, column), e.legend.targets if e.legend else ()
                unit = f" {marks[column].unit}".rstrip() if marks else ""
                yield (
                    f"  {self._names.of_target(e, *at)}: "
                    f"output {e.outputs[at]:.4g}{unit}, base value {e.base_values[at]:.4g}{unit}, "
                    f"residual {abs(e.residual[at]):.1e}"
                )
                groups = top_groups(e, sample, column)
                listed = ", ".join(map(str, groups or top_features(e, sample, column)))
                kind = "groups" if groups else "features"
                yield f"    top {kind}: {listed or 'none, every value is zero'}"
                if densest := densest_spans(e, sample, column):
                    yield f"    half of their magnitude lies in {densest}"
                yield from (f"    {line}" for line in assessment(e, sample, column))
            if targets > SHOWN_TARGETS:
                yield f"  and {counted(targets - SHOWN_TARGETS, 'more target')}"
        if samples > SHOWN_SAMPLES:
            yield f"and {counted(samples - SHOWN_SAMPLES, 'more sample')}"
        yield (
            f"{e.method} on {e.device}: {counted(samples, 'sample')} in {self.seconds:.2f} s, "
            f"largest residual {self._largest_residual():.1e}"
        )
        if e.refined is not None and (redone := int(e.refined.sum())):
            yield f"{counted(redone, 'sample')} redone, since the first values were absurd"
        for path in filter(None, (self.output, self.plot, self.report)):
            yield f"wrote {path}"

    def as_json(self, dry_run: bool, graph: str | None) -> str:
        e = self.explanation
        samples = [
            {
                "name": self.sample_names[sample] if self.sample_names else str(sample),
                "prediction": int(prediction) if prediction >= 0 else None,
                "refined": e.refined is not None and bool(e.refined[sample]),
                "targets": [self._target(sample, column) for column in range(e.outputs.shape[1])],
            }
            for sample, prediction in enumerate(e.predictions)
        ]
        document = {
            "method": e.method,
            "device": e.device,
            "seconds": self.seconds,
            "dry_run": dry_run,
            "largest_residual": json_number(self._largest_residual()),
            "output": self.output and str(self.output),
            "plot": self.plot and str(self.plot),
            "report": self.report and str(self.report),
            "graph": graph,
            "samples": samples,
        }
        return json.dumps(document, allow_nan=False)

    def _target(self, sample: int, column: int) -> dict[str, Any]:
        e, at = self.explanation, (sample, column)
        return {
            "target": int(e.targets[at]),
            "label": self._names.of_target(e, *at),
            "output": json_number(e.outputs[at].item()),
            "base_value": json_number(e.base_values[at].item()),
            "residual": json_number(e.residual[at].item()),
            "distance": json_number(distance_of(e, *at)),
            "relative_standard_error": json_number(noise_of(e, *at)),
            "top_features": [
                {
                    "input": f.input or None,
                    "index": f.index,
                    "coordinates": {
                        axis.name: axis.coordinates()[i]
                        for axis, i in zip(f.axes, f.index, strict=True)
                        if axis.unit
                    },
                    "value": json_number(f.value),
                }
                for f in top_features(e, sample, column)
            ],
            "top_groups": [
                {"group": g.number, "extent": g.extent, "value": json_number(g.value)}
                | ({"name": g.name} if g.name else {})
                for g in top_groups(e, sample, column)
            ],
        }

    def _largest_residual(self) -> float:
        return float(np.abs(self.explanation.residual).max(initial=0))


def _axes(e: Explanation, name: str, sample: int) -> Axes:
    """In the time of the recording that the sample was cut from."""
    start = 0.0 if e.starts is None else float(e.starts[sample])
    return tuple(later(axis, start) for axis in axes_of(e, name))


def top_features(explanation: Explanation, sample: int, column: int) -> list[Feature]:
    """The non-zero contributions of the largest magnitude, across all inputs."""
    features = []
    for name, array in by_input(explanation.values).items():
        values = array[sample, ..., column]
        axes = _axes(explanation, name, sample)
        features += [Feature(name, i, values[i].item(), axes) for i in _largest(values)]
    return sorted(features, key=lambda feature: -abs(feature.value))[:TOP_FEATURES]


def top_groups(explanation: Explanation, sample: int, column: int) -> list[Group]:
    """Likewise, of the groups if there are any."""
    if explanation.groups is None or explanation.group_values is None:
        return []
    values = explanation.group_values[sample, :, column]
    names = explanation.legend.groups if explanation.legend else ()
    return [
        Group(n, group_extent(explanation, n), values[n].item(), names[n] if names else "")
        for (n,) in _largest(values)
    ]


def densest_spans(explanation: Explanation, sample: int, column: int) -> str:
    """The shortest span of time, and the narrowest band, that hold half of Σ|values|."""
    name, values = next(iter(by_input(explanation.values).items()))
    sizes, spans = abs(values[sample, ..., column]), []
    for place, axis in enumerate(_axes(explanation, name, sample) if sizes.any() else ()):
        if axis.unit and axis.length > 1:
            order = np.argsort(centres := axis.coordinates())
            sums = np.r_[0, np.moveaxis(sizes, place, 0).reshape(axis.length, -1).sum(1)[order]]
            sums = np.cumsum(sums, dtype=float)
            ends = np.searchsorted(sums, sums + sums[-1] / 2)
            first = int(np.where(ends <= axis.length, ends - np.arange(len(ends)), np.inf).argmin())
            spans.append(axis.text(centres[order[first]], centres[order[ends[first] - 1]]))
    return ", and half in ".join(spans)


def _largest(values: Array) -> list[tuple[int, ...]]:
    sizes = np.abs(values).ravel()
    large = np.flatnonzero(
        sizes >= np.partition(sizes, -min(TOP_FEATURES, sizes.size))[-TOP_FEATURES:].min()
    )
    order = large[np.argsort(-sizes[large], kind="stable")[:TOP_FEATURES]]
    indices = [tuple(map(int, np.unravel_index(flat, values.shape))) for flat in order]
    return [index for index in indices if values[index]]
