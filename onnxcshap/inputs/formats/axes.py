"""Which axis of a stored array counts samples, and where its channels go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Rows, Stored, as_key
from onnxcshap.inputs.formats.wanted import Dims, Wanted, aligned, shown
from onnxcshap.plumbing.arrays import Array

_SAMPLE_AXES = ("none", "first", "last")
_CHANNEL_MOVES = ("keep", "move")
_FEW_CHANNELS = 4
_ADVICE = {
    "array": "; axis 0 counts samples, unless you add samples=last",
    "picture": "; a picture is never resized, and colour=gray or colour=rgb sets its channels",
}


@dataclass(frozen=True)
class _Reading:
    samples: str
    channels: str
    axis: int | None
    order: tuple[int, ...]  # of one sample's axes
    shape: tuple[int, ...]  # of one sample, as the model takes it
    as_complex: bool = False


def arranged(stored: Stored, source: Source, wanted: Wanted | None, name: str | None) -> Rows:
    """The array's samples. Its axes are moved only if just one way of doing so fits the model."""
    samples = source.choice("samples", _SAMPLE_AXES)
    channels = source.choice("channels", _CHANNEL_MOVES)
    if wanted is None:
        samples = samples or ("none" if stored.kind == "picture" else "first")
        return _rows(stored, _reading(stored.shape, samples, channels or "keep"))
    is_plain = stored.kind == "array" and not samples and not channels
    if is_plain and (axis := wanted.sample_axis(name, stored.shape, stored.is_complex)):
        return _rows(stored, _reading(stored.shape, axis, "keep"))

    usual = {"array": _SAMPLE_AXES[:2], "matlab": _SAMPLE_AXES, "picture": _SAMPLE_AXES[:1]}
    moves = _CHANNEL_MOVES[: 1 if stored.kind == "array" else 2]
    tried = [
        _reading(stored.shape, axis, move)
        for axis in ([samples] if samples else usual[stored.kind])
        for move in ([channels] if channels else moves)
    ]
    tried = [each for each in tried if channels or each.channels == "keep" or _has_channels(each)]
    fitting = _fitting(stored, tried, wanted.forms(name, stored.is_complex), False)
    if not fitting and not stored.is_complex and stored.kind != "array":
        # A picture has no imaginary part, and MATLAB drops one that is zero.
        fitting = _fitting(stored, tried, wanted.forms(name, True), True)
        fitting = fitting if fitting and wanted.takes_complex(name) else []
    if len(fitting) == 1:
        return _rows(stored, fitting[0])
    what = f"its {'complex ' * stored.is_complex}array of shape {shown(stored.shape)}"
    if fitting:
        raise source.needs(
            f"{what} fits the model in several ways", dict(_choices(stored, fitting))
        )
    advice = _ADVICE.get(stored.kind, "")
    raise InputError(f"{what} does not fit the model, which takes {wanted}{advice}")


def _reading(shape: tuple[int, ...], samples: str, channels: str) -> _Reading:
    axis = {"none": None, "first": 0, "last": len(shape) - 1}[samples] if shape else None
    order = [each for each in range(len(shape)) if each != axis]
    if channels == "move":
        order = order[-1:] + order[:-1]
    return _Reading(samples, channels, axis, tuple(order), tuple(shape[each] for each in order))


def _has_channels(moved: _Reading) -> bool:
    """With two axes the move is a transposition, which only a short axis makes plausible."""
    long_axes = [length for length in moved.shape if length > 1]
    if len(long_axes) == 2:
        return moved.shape[0] <= _FEW_CHANNELS < max(long_axes)
    return len(long_axes) > 2


def _fitting(
    stored: Stored, tried: Sequence[_Reading], forms: Sequence[Dims], as_complex: bool
) -> list[_Reading]:
    """The readings that fit. Those that differ only in axes of length 1 count once."""
    found: dict[tuple[int, ...], _Reading] = {}
    for each in tried:
        long_axes = tuple(axis for axis in each.order if stored.shape[axis] > 1)
        for form in forms:
            if (shape := aligned(each.shape, form)) is not None:
                found.setdefault(long_axes, replace(each, shape=shape, as_complex=as_complex))
    return list(found.values())


def _choices(stored: Stored, readings: Sequence[_Reading]) -> Iterator[tuple[str, str]]:
    differing = [
        option
        for option in ("samples", "channels")
        if len({getattr(each, option) for each in readings}) > 1
    ]
    for each in readings:
        count = 1 if each.axis is None else stored.shape[each.axis]
        items = ",".join(f"{option}={getattr(each, option)}" for option in differing)
        yield items, f"{count} of shape {shown(each.shape)}"


def _rows(stored: Stored, reading: _Reading) -> Rows:
    axis = reading.axis

    def fetch(indices: Array) -> Array:
        if axis is None:
            values = np.transpose(stored.read(()), reading.order)
        else:
            key = (*[slice(None)] * axis, as_key(indices))
            values = stored.read(key).transpose(axis, *reading.order)
        values = values.reshape(len(indices), *reading.shape)
        return values.astype(np.result_type(values, np.complex64)) if reading.as_complex else values

    return Rows(1 if axis is None else stored.shape[axis], fetch)
