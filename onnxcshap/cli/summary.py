"""What `onnxcshap explain` prints: a few lines for people, or everything as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxcshap.display.labels import counted, json_number
from onnxcshap.display.plots.view import Names
from onnxcshap.display.trust import assessment, distance_of, noise_of
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Array

SHOWN_SAMPLES = 3
SHOWN_TARGETS = 3
TOP_FEATURES = 3


@dataclass(frozen=True)
class Feature:
    input: str
    index: tuple[int, ...]
    value: complex

    def __str__(self) -> str:
        return f"{self.input}[{','.join(map(str, self.index))}] {self.value:+.3g}"


@dataclass(frozen=True)
class Group:
    number: int
    extent: str
    value: complex

    def __str__(self) -> str:
        return f"{self.number} in {self.extent} {self.value:+.3g}"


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
                at = sample, column
                yield (
                    f"  {self._names.of_target(e, *at)}: "
                    f"output {e.outputs[at]:.4g}, base value {e.base_values[at]:.4g}, "
                    f"residual {abs(e.residual[at]):.1e}"
                )
                groups = top_groups(e, sample, column)
                listed = ", ".join(map(str, groups or top_features(e, sample, column)))
                kind = "groups" if groups else "features"
                yield f"    top {kind}: {listed or 'none, every value is zero'}"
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
                {"input": f.input or None, "index": f.index, "value": json_number(f.value)}
                for f in top_features(e, sample, column)
            ],
            "top_groups": [
                {"group": g.number, "extent": g.extent, "value": json_number(g.value)}
                for g in top_groups(e, sample, column)
            ],
        }

    def _largest_residual(self) -> float:
        return float(np.abs(self.explanation.residual).max(initial=0))


def top_features(explanation: Explanation, sample: int, column: int) -> list[Feature]:
    """The non-zero contributions of the largest magnitude, across all inputs."""
    features = []
    for name, array in by_input(explanation.values).items():
        values = array[sample, ..., column]
        features += [Feature(name, index, values[index].item()) for index in _largest(values)]
    return sorted(features, key=lambda feature: -abs(feature.value))[:TOP_FEATURES]


def top_groups(explanation: Explanation, sample: int, column: int) -> list[Group]:
    """Likewise, of the groups if there are any."""
    if explanation.groups is None or explanation.group_values is None:
        return []
    values, masks = explanation.group_values[sample, :, column], by_input(explanation.groups)
    return [Group(n, _extent(masks, n), values[n].item()) for (n,) in _largest(values)]


def _largest(values: Array) -> list[tuple[int, ...]]:
    order = np.argsort(-np.abs(values), axis=None, kind="stable")[:TOP_FEATURES]
    indices = [tuple(map(int, np.unravel_index(flat, values.shape))) for flat in order]
    return [index for index in indices if values[index]]


def _extent(masks: Mapping[str, Array], group: int) -> str:
    """The smallest slices that hold a group's features, such as `[1,0:8]`."""
    boxes = []
    for name, mask in masks.items():
        if len(places := np.argwhere(mask == group)):
            ends = zip(places.min(0), places.max(0), strict=True)
            slices = [f"{low}:{high + 1}" if high > low else str(low) for low, high in ends]
            boxes.append(f"{name}[{','.join(slices)}]")
    return " and ".join(boxes)
