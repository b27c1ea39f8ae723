"""Finds the first layer at which two exports part, by the values of their tensors.

Over some inputs, each element of a tensor traces a short vector. A tensor is found again in the
other model if its elements' vectors are there too, in any tensor and any order. So names, layouts
and packings do not matter. Tensors that only one exporter makes do no harm either, because the
search goes back from the outputs and stops at the first that are found.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from onnxcshap.frontend.session import Tensors
from onnxcshap.plumbing.arrays import Array
from onnxcshap.validation.subject import Subject

_INPUTS = 16
_ELEMENTS_KEPT, _ELEMENTS_SOUGHT = 256, 16
_FINE = 0.01
_SIZE_RATIO = 3  # a tensor may hold both parts, or three layers side by side
_VIEWS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "Split"}
_VIEWS |= {"Concat", "Gather", "Expand", "Cast", "QuantizeLinear"}
_SUMS = {"Add", "Sub", "Neg", "Sum", "BatchNormalization", "DequantizeLinear", "QLinearAdd"}


def _traces(
    subject: Subject, samples: Iterable[Tensors], keep: Callable[[Array], Array]
) -> Tensors:
    """(inputs, elements) for each tensor that computes something, and varies."""
    rows, makers = defaultdict(list), subject.wiring.makers
    for sample in samples:
        inner = {n: a for n, a in subject.run_inner(sample).items() if makers[n].op not in _VIEWS}
        for name, values in (sample | inner).items():
            if values.dtype.kind == "f" or values.dtype.name in ("int8", "uint8", "int32"):
                rows[name].append(keep(values.ravel()))
    found = {}
    for name in list(rows):
        if len({row.size for row in rows[name]}) == 1 and len(rows[name]) == _INPUTS:
            trace = np.stack(rows.pop(name))
            if (trace != trace[0]).any():
                found[name] = trace
    return found


def _some(values: Array) -> Array:
    return np.asarray(values[np.random.default_rng(0).integers(values.size, size=_ELEMENTS_KEPT)])


def _standardised(trace: Array) -> Array:
    centred = trace - trace.mean(0)
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-30))


def _searchable(trace: Array, standardise: bool) -> Array:
    """With a last row of −|v|²/2, so that one product ranks the elements by their distance."""
    values = np.nan_to_num(_standardised(trace) if standardise else trace).astype(np.float32)
    return np.vstack([values, np.einsum("ij,ij->j", values, values) / -2])


def _gaps(sought: Array, searchable: Array) -> Array:
    """From each sought element to the nearest of a tensor, over the sought one's own variation."""
    scores = np.vstack([sought, np.ones_like(sought[0])]).T.astype(np.float32) @ searchable
    gaps = np.linalg.norm(searchable[:-1, scores.argmax(1)] - sought, axis=0)
    return np.asarray(gaps / np.linalg.norm(sought - sought.mean(0), axis=0))


class _Haystack:
    """The other model's traces. Integers are quantised values, and match at any scale."""

    def __init__(self, traces: Tensors) -> None:
        self.integers = {name for name, trace in traces.items() if trace.dtype.kind != "f"}
        self.traces = {n: _searchable(traces.pop(n), n in self.integers) for n in list(traces)}

    def holds(self, sought: Array, name: str, size: int, level: float) -> bool:
        """`name` and `size` are those of the tensor that the sought elements are from."""
        gaps, is_integer = np.full(sought.shape[1], np.inf), sought.dtype.kind != "f"
        # Coarse numbers change a pool's winner, or cross a threshold, in some elements.
        wanted = len(gaps) * (0.75 if level > _FINE else 0.9)
        for candidate in sorted(self.traces, key=lambda each: each != name):
            trace, is_scaled = self.traces[candidate], candidate in self.integers
            if 1 / _SIZE_RATIO <= trace.shape[1] / size <= _SIZE_RATIO:
                trace = _searchable(trace[:-1], True) if is_integer and not is_scaled else trace
                own = _standardised(sought) if is_integer or is_scaled else sought.astype(float)
                gaps = np.fmin(gaps, _gaps(own, trace))
                if np.count_nonzero(gaps <= level) >= wanted:
                    return True
        return False


def first_to_part(
    subject: Subject, other: Subject, convert: Callable[[Tensors], Tensors], level: float
) -> list[str]:
    """The first nodes of the subject whose values are not within `level` of any in the other."""
    samples, wiring = subject.variants(_INPUTS), subject.wiring
    sizes = {name: values.size for name, values in subject.run_inner(samples[0]).items()}
    ours = _traces(subject, samples, _some)
    theirs = _Haystack(_traces(other, map(convert, samples), lambda values: values))

    @cache
    def is_found(name: str) -> bool:
        if name not in ours or name not in wiring.makers:
            return name not in wiring.makers
        with np.errstate(all="ignore"):
            spread = ours[name].astype(np.float64).std(0)
            lively = np.flatnonzero(~(spread < np.median(spread[spread != 0])))
            sought = ours[name][:, lively[:_ELEMENTS_SOUGHT]]
            return theirs.holds(sought, name, sizes[name], level)

    # How many layers lie between each lost tensor and the last that were found.
    depths: dict[str, int] = {}
    for name in wiring.behind(subject.output_names, lambda name: not is_found(name)):
        before = max([depths.get(source, 0) for source in wiring.sources[name]])
        goes_on = name not in ours or (before > 0 and wiring.makers[name].op in _SUMS)
        depths[name] = before + (not goes_on)
    first = [name for name, depth in depths.items() if depth == 1 and name in ours]
    return wiring.labels(first or subject.output_names)
