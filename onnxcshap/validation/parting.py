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

from onnxcshap.graph.index import Array
from onnxcshap.validation.runners import Tensors
from onnxcshap.validation.subject import Subject

_INPUTS = 16
_ELEMENTS_KEPT, _ELEMENTS_SOUGHT = 256, 16
_SIZE_RATIO = 4  # a tensor may hold both parts, of several layers side by side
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


def _gaps(sought: Array, trace: Array) -> Array:
    """From each sought element to the nearest of a tensor, over the sought one's own variation."""
    if sought.dtype.kind != "f" or trace.dtype.kind != "f":  # quantised, at some scale
        sought, trace = _standardised(sought), _standardised(trace)
    sought, trace = sought.astype(np.float32), np.nan_to_num(trace.astype(np.float32, copy=False))
    scores = sought.T @ trace - np.einsum("ij,ij->j", trace, trace) / 2
    gaps = np.linalg.norm(trace[:, scores.argmax(1)] - sought, axis=0)
    return np.asarray(gaps / np.linalg.norm(sought - sought.mean(0), axis=0))


def first_to_part(
    subject: Subject, other: Subject, convert: Callable[[Tensors], Tensors], level: float
) -> list[str]:
    """The first nodes of the subject whose values are not within `level` of any in the other."""
    samples, wiring = subject.variants(_INPUTS), subject.wiring
    sizes = {name: values.size for name, values in subject.run_inner(samples[0]).items()}
    ours = _traces(subject, samples, _some)
    theirs = _traces(other, map(convert, samples), lambda values: values)

    @cache
    def is_found(name: str) -> bool:
        if name not in ours or name not in wiring.makers:
            return name not in wiring.makers
        with np.errstate(all="ignore"):
            spread = ours[name].astype(np.float64).std(0)
            lively = np.flatnonzero(~(spread < np.median(spread[spread != 0])))
            sought, gaps = ours[name][:, lively[:_ELEMENTS_SOUGHT]], np.array(np.inf)
            for candidate in sorted(theirs, key=lambda each: each != name):
                if 1 / _SIZE_RATIO <= theirs[candidate].shape[1] / sizes[name] <= _SIZE_RATIO:
                    gaps = np.fmin(gaps, _gaps(sought, theirs[candidate]))
                    if np.quantile(gaps, 0.75) <= level:
                        return True
        return False

    # How many layers lie between each lost tensor and the last that were found.
    depths: dict[str, int] = {}
    for name in wiring.behind(subject.output_names, lambda name: not is_found(name)):
        before = max([depths.get(source, 0) for source in wiring.sources[name]])
        goes_on = name not in ours or (before > 0 and wiring.makers[name].op in _SUMS)
        depths[name] = before + (not goes_on)
    first = [name for name, depth in depths.items() if depth == 1 and name in ours]
    return wiring.labels(first or subject.output_names)
