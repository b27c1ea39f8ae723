"""What to explain: each target is a weighted sum of the model's outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxcshap.errors import InputError
from onnxcshap.plumbing.arrays import Array, as_array
from onnxcshap.regions import FORMS, Region, Term


@dataclass(frozen=True)
class PerSample:
    """One flat index for each sample, such as its label."""

    indices: ArrayLike


@dataclass(frozen=True)
class Difference:
    """One output less another: why this class and not that one.

    Each is an index, a class's name, "predicted", or an index for each sample.
    """

    first: Term
    second: Term


@dataclass(frozen=True)
class Mask:
    """The mean of a class, or of a difference of two, where a map's mask is not zero.

    `mask` is "predicted" for where that class wins, or has the map's shape, with a leading axis if
    each sample has its own. By default the class is the one that is highest there.
    """

    mask: ArrayLike | str
    of: Term | Difference | None = None


@dataclass(frozen=True)
class Weights:
    """A weighted sum over the output, such as a region of an image or a band of a spectrum.

    The array has the output's shape, or is flat; a leading axis makes several targets.
    """

    weights: ArrayLike


TargetsLike = (
    int
    | Sequence[int | str]
    | Array
    | str
    | PerSample
    | Difference
    | Weights
    | Mask
    | Region
    | None
)


@dataclass(frozen=True)
class Targets:
    """`indices` is (samples, targets). `weights`, if any, is (targets, outputs) for all samples."""

    indices: Array
    weights: Array | None = None
    rows: Array | None = None  # like `indices`: the row of `weights`, if samples differ in that

    def _part(self, key: Any) -> Targets:
        if self.rows is None or self.weights is None:
            return Targets(self.indices[key], self.weights)
        used, rows = np.unique(self.rows[key], return_inverse=True)
        weights = self.weights if len(used) == len(self.weights) else self.weights[used]
        return Targets(self.indices[key], weights, rows.reshape(self.indices[key].shape))

    def of_samples(self, chosen: slice | Array) -> Targets:
        return self._part(chosen)

    def of_columns(self, chosen: slice) -> Targets:
        if self.weights is not None and self.rows is None:
            return Targets(self.indices[:, chosen], self.weights[chosen])
        return self._part((slice(None), chosen))

    def pick(self, outputs: Array) -> Array:
        """Each target's value, from outputs of shape (samples, outputs) or (outputs,)."""
        picked: Array
        if self.weights is not None:
            rows = np.broadcast_to(outputs, (len(self.indices), outputs.shape[-1]))
            picked = rows @ self.weights.T
            picked = picked if self.rows is None else np.take_along_axis(picked, self.rows, 1)
        elif outputs.ndim == 1:
            picked = outputs[self.indices]
        else:
            picked = outputs[np.arange(len(outputs))[:, None], self.indices]
        return picked

    def bound(self, magnitudes: Array) -> Array:
        """The most that each target could be, with outputs of these magnitudes."""
        sizes = self if self.weights is None else replace(self, weights=abs(self.weights))
        return sizes.pick(magnitudes)

    def dense(self, columns: slice, outputs: int) -> Array:
        """The weights of some targets, as (samples, targets, outputs)."""
        indices = self.indices[:, columns]
        if self.weights is None:
            return np.asarray(indices[..., None] == np.arange(outputs), np.float32)
        rows = columns if self.rows is None else self.rows[:, columns]
        return np.broadcast_to(self.weights[rows], (*indices.shape, outputs))


def _indices(given: Any, outputs: int) -> Array:
    try:
        indices = as_array(given)
    except ValueError:
        indices = np.array(None)
    if indices.size == 0 or indices.dtype.kind not in "iu":
        raise InputError(
            "targets must be an index, a list of indices, 'all', a PerSample, Difference or "
            f"Weights, or as text {FORMS}; not {str(given)[:60]!r}"
        )
    for index in indices.ravel().tolist():
        if not 0 <= index < outputs:
            raise InputError(f"target {index} is out of range: the outputs are 0 to {outputs - 1}")
    return indices.astype(np.int64)


def _weights(given: ArrayLike, shape: tuple[int, ...], is_complex: bool) -> Array:
    weights, size = as_array(given), math.prod(shape)
    if weights.dtype.kind not in "biuf" + "c" * is_complex or not np.isfinite(weights).all():
        raise InputError("a target's weights must be finite numbers, and real for a real output")
    squeezed, wanted = (tuple(dim for dim in s if dim != 1) for s in (weights.shape, shape))
    several = weights.ndim > 1 and squeezed[1:] in (wanted, (size,))
    if weights.size == 0 or not (squeezed in (wanted, (size,)) or several):
        raise InputError(
            f"a target's weights have shape {weights.shape}, but the output has {shape}"
        )
    return weights.reshape(-1, size).astype(np.result_type(weights, np.float64))


def _may_be_labels(array: Array, samples: int) -> bool:
    """Whether it has a class for each sample. As weights, it would have as many as the classes."""
    is_column = array.dtype.kind != "c" and array.shape in ((samples,), (samples, 1))
    return is_column and bool(np.isin(array, np.arange(samples)).all())


def explicit_targets(given: TargetsLike, samples: int) -> TargetsLike:
    """A bare array of floats becomes `Weights`, unless it could as well be the samples' labels."""
    if hasattr(given, "__dlpack_device__"):
        given = as_array(given)
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "bfc":
        return given
    if _may_be_labels(given, samples):
        raise InputError(
            f"the targets are whole numbers of type {given.dtype}, one for each sample, so they "
            "may be labels or weights; give labels as integers (in Python, as PerSample), and "
            f"weights with shape (1, {samples}) or as Weights"
        )
    return Weights(given)


def resolve_targets(
    given: TargetsLike, samples: int, shape: tuple[int, ...], is_complex: bool
) -> Targets | None:
    """None stands for each sample's top output, which only the forward pass can tell."""
    outputs = math.prod(shape)
    indices: Array
    weights: Array | None = None
    if given is None:
        return None
    given = explicit_targets(given, samples)
    if isinstance(given, Weights):
        weights = _weights(given.weights, shape, is_complex)
        indices = np.full(len(weights), -1)
    elif isinstance(given, Difference):
        first, second = _indices([given.first, given.second], outputs)
        indices, weights = np.array([first]), np.zeros((1, outputs))
        weights[0, first] += 1
        weights[0, second] -= 1
    elif isinstance(given, PerSample):
        indices = _indices(given.indices, outputs).reshape(-1, 1)
    else:
        everything = isinstance(given, str) and given == "all"
        indices = np.arange(outputs) if everything else _indices(given, outputs)
    if indices.ndim > 2 or (indices.ndim == 2 and len(indices) != samples):
        raise InputError(f"there are {samples} samples, but targets for {len(indices)}")
    if indices.ndim < 2:
        indices = indices.reshape(1, -1)
        indices = np.broadcast_to(indices, (samples, indices.size)) if samples > 1 else indices
    return Targets(indices, weights)
