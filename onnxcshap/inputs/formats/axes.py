"""Which axis of a stored array counts samples, and where its channels go."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Rows, Stored, as_key
from onnxcshap.inputs.formats.wanted import Dims, Wanted, aligned, shown
from onnxcshap.legend import CHANNEL, COLUMN, ROW, SPATIAL, Axes, Axis
from onnxcshap.plumbing.arrays import Array

_SAMPLE_AXES = ("none", "first", "last")
_CHANNEL_MOVES = ("keep", "move")
_FEW_CHANNELS = 4
_BART_AXES = (
    *("readout", "phase 1", "phase 2", "coil", "map", "echo", "coefficient", "coefficient 2"),
    *("iteration", "chemical shift", "time", "time 2", "level", "slice", "average", "batch"),
)
_VALUES_AT_ONCE = 2**22
_USUAL_SAMPLE_AXES = {
    **dict.fromkeys(["array", "pages"], ("none", "first")),
    **dict.fromkeys(["picture", "raster"], ("none",)),
    "matlab": _SAMPLE_AXES,
    "slices": ("first",),
    "volume": ("none", "last"),
}
_ADVICE = {
    "array": "; axis 0 counts samples, unless you add samples=last",
    "picture": "; a picture is never resized, and colour=gray or colour=rgb sets its channels",
    "slices": "; axis 0 counts slices, and FILE:NAME reads another of the file's arrays",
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
    has_contrasts = stored.kind == "volume" and len(stored.shape) == 4 and not stored.coil_axis
    samples = source.choice("samples", [*_SAMPLE_AXES, *["slices"] * has_contrasts])
    channels = source.choice("channels", _CHANNEL_MOVES)
    if wanted is None:
        samples = samples or ("none" if stored.kind in ("picture", "raster") else "first")
        return _rows(stored, _reading(stored, samples, channels or "keep"))
    is_as_given = stored.kind == "array" and not samples and not channels
    if is_as_given and (axis := wanted.sample_axis(name, stored.shape, stored.is_complex)):
        return _rows(stored, _reading(stored, axis, "keep"))

    usual = _USUAL_SAMPLE_AXES[stored.kind]
    if stored.kind == "volume" and len(_long_axes(stored)) < 3:
        usual = usual[:1]  # the lines of one image are no samples
    usual += ("slices",) * (has_contrasts and min(stored.shape) > 1)
    is_plain = stored.kind in ("array", "slices")
    moves = _CHANNEL_MOVES[: 1 if is_plain else 2]
    tried = [
        _reading(stored, axis, move)
        for axis in ([samples] if samples else usual)
        for move in ([channels] if channels else moves)
    ]
    if not (channels or stored.kind == "raster" or stored.coil_axis):
        tried = [each for each in tried if each.channels == "keep" or _has_channels(each)]
    advice = _ADVICE.get(stored.kind, "")
    # BART has only complex numbers, even for a sampling pattern. That comes before a complex fit,
    # which any real input with a dynamic axis offers.
    may_be_real = stored.kind == "volume" and stored.is_complex
    may_be_real = may_be_real and bool(_fitting(stored, tried, wanted.forms(name, False), False))
    if may_be_real and not wanted.takes_complex(name):
        stored = _real_if_so(stored)
        advice = "; it has imaginary parts, and the model takes real numbers there"
    fitting = _fitting(stored, tried, wanted.forms(name, stored.is_complex), False)
    if not fitting and not stored.is_complex and not is_plain:
        # A picture has no imaginary part, and MATLAB drops one that is zero.
        fitting = _fitting(stored, tried, wanted.forms(name, True), True)
        fitting = fitting if fitting and wanted.takes_complex(name) else []
    if len(fitting) > 1 and stored.is_complex:  # two channels, beside an axis of two parts
        fitting = _fitting(stored, tried, wanted.forms(name, True, as_shown=True), False) or fitting
    if len(fitting) == 1:
        return _rows(stored, fitting[0])
    what = f"its {'complex ' * stored.is_complex}array of shape {shown(stored.shape)}"
    if stored.kind == "volume" and stored.coil_axis:
        advice += f"; to BART, its axes are {_bart_sizes(stored)}"
    if fitting:
        raise source.needs(
            f"{what} fits the model in several ways", dict(_choices(stored, fitting))
        )
    raise InputError(f"{what} does not fit the model, which takes {wanted}{advice}")


def _real_if_so(stored: Stored) -> Stored:
    """Looks at one part of the last axis at a time, which a column-major file holds together."""
    *others, length = stored.shape
    step = max(1, _VALUES_AT_ONCE // math.prod(others))
    keys = ((*[slice(None)] * len(others), slice(n, n + step)) for n in range(0, length, step))
    if any(stored.read(key).imag.any() for key in keys):
        return stored
    return replace(stored, is_complex=False, read=lambda key: stored.read(key).real)


def _long_axes(stored: Stored) -> list[int]:
    """Other than the coils."""
    return [axis for axis, n in enumerate(stored.shape) if n > 1 and axis != stored.coil_axis]


def _reading(stored: Stored, samples: str, channels: str) -> _Reading:
    shape = stored.shape
    last = max(_long_axes(stored), default=0) if stored.kind == "volume" else len(shape) - 1
    axis = {"none": None, "first": 0, "last": last, "slices": 2}[samples] if shape else None
    order = [each for each in range(len(shape)) if each != axis]
    if channels == "move" and order:
        moved = stored.coil_axis or order[-1]
        order.sort(key=lambda each: each != moved)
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
        noun = "coils" if stored.coil_axis else "channels" if stored.kind == "raster" else ""
        place = f", {noun} {'first' if each.channels == 'move' else 'last'}" * bool(noun)
        yield items, f"{count} of shape {shown(each.shape)}{place}"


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

    axes = _raster_axes(stored) if stored.kind == "raster" else _scan_axes(stored, reading.order)
    known = tuple(axes[each] for each in reading.order if axes and axes[each].length > 1)
    return Rows(1 if axis is None else stored.shape[axis], fetch, axes=known)


def _raster_axes(stored: Stored) -> Axes:
    rows, columns, channels = stored.shape
    return (
        Axis(rows, ROW, stored.corner[0]),
        Axis(columns, COLUMN, stored.corner[1]),
        Axis(channels, CHANNEL, labels=stored.channel_names),
    )


def _scan_axes(stored: Stored, order: Sequence[int]) -> Axes:
    """Of a sample that is an image or a volume, with or without coils. Else there are none."""
    shape, coils = stored.shape, stored.coil_axis
    spatial = [axis for axis in sorted(order) if shape[axis] > 1 and axis != coils]
    if stored.kind == "volume" and not coils and spatial == [0, 1, 2, 3]:
        coils = spatial.pop()  # NIfTI's volumes, such as contrasts
    is_scan = max(spatial, default=0) < 3 if stored.kind == "volume" else coils and 0 not in order
    # A few planes of a NIfTI file are more likely channels than slices.
    is_thin = len(spatial) == 3 and not stored.coil_axis and min(shape[:3]) <= _FEW_CHANNELS
    if not is_scan or len(spatial) not in (2, 3) or is_thin:
        return ()
    names = dict(zip(spatial, SPATIAL, strict=False)) | {coils or -1: CHANNEL}
    return tuple(
        Axis(n, names.get(axis, ""), labels=tuple(f"coil {i}" for i in range(n) if is_coils))
        for axis, n in enumerate(shape)
        for is_coils in [axis == stored.coil_axis]
    )


def _bart_sizes(stored: Stored) -> str:
    named = zip(_BART_AXES, stored.shape, strict=False)
    return ", ".join(f"{name} ({n})" for name, n in named if n > 1)
