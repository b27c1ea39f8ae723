"""Cutting a recording into the frames that a model takes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import tracks
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Rows, Stored, as_key
from onnxcshap.inputs.formats.timing import Timing
from onnxcshap.inputs.formats.tracks import STEREO, Track
from onnxcshap.inputs.formats.wanted import Dims, Wanted, aligned, shown
from onnxcshap.legend import FREQUENCY, is_bins, named
from onnxcshap.plumbing.arrays import Array

# The ways to order a frame's axes, with the options that choose each.
_ORDERS = {(0, 1): {"channels": "keep"}, (1, 0): {"channels": "move"}}
_SPECTRAL_ORDERS = {
    (0, 2, 1): {"first": "time", "channels": "keep"},
    (1, 0, 2): {"first": "time", "channels": "move"},
    (2, 0, 1): {"first": "frequency", "channels": "keep"},
    (1, 2, 0): {"first": "frequency", "channels": "move"},
}
_MOST_CHANNELS = 8
_TEN_MILLISECONDS = 80  # samples, at the lowest usual rate


@dataclass(frozen=True)
class _Way:
    frame: tuple[int, ...]  # the shape that its time takes
    order: tuple[int, ...]  # of the track's axes
    shape: tuple[int, ...]
    options: Mapping[str, str]

    @property
    def length(self) -> int:
        return math.prod(self.frame)


def _stated_frame(source: Source) -> tuple[int, ...] | None:
    text = source.options.get("frame")
    if text is not None and not re.fullmatch(r"[1-9]\d{0,11}(x[1-9]\d{0,11})*", text):
        raise InputError(f"frame= takes a length or a shape, such as 1024 or 32x32, not {text!r}")
    return tuple(map(int, text.split("x"))) if text else None


def _forms(wanted: Wanted | None, name: str | None, is_complex: bool) -> list[Dims | None]:
    """Of one frame. None takes any shape."""
    return (
        [form[wanted.is_stream :] for form in wanted.forms(name, is_complex)] if wanted else [None]
    )


def _ways(track: Track, source: Source, wanted: Wanted | None, name: str | None) -> list[_Way]:
    (duration, *rest), stated = track.stored.shape, _stated_frame(source)
    is_spectral = len(rest) > 1
    chosen = {
        "channels": source.choice("channels", ["keep", "move"]),
        "first": source.choice("first", ["time", "frequency"]),
    }
    ways: dict[object, _Way] = {}
    for form in _forms(wanted, name, track.stored.is_complex):
        if wanted and wanted.is_stream and form and None in form and not is_spectral:
            if rest == [1] and max(filter(None, form), default=0) > _MOST_CHANNELS:
                form = tuple(dim or 1 for dim in form)  # the dynamic axis counts such frames
            elif not stated:
                raise source.needs("the model takes frames of any length", {"frame=N,hop=N": ""})
        duration = 1 if wanted and wanted.is_stream else duration
        is_open = form is None or None in form
        sizes = [duration] if is_open else list(filter(None, form or ()))
        frames = (
            [stated]
            if stated
            else [(size,) for size in sizes + [1] * (is_spectral and not is_open)]
        )
        for frame in frames:
            for order, options in (_SPECTRAL_ORDERS if is_spectral else _ORDERS).items():
                parts = [[frame, *[(size,) for size in rest]][axis] for axis in order]
                shape = tuple(
                    size for part in parts if part is frame or part != (1,) for size in part
                )
                found = shape if form is None else aligned(shape, form)
                if found is None and form and frame == (1,):
                    found = aligned(shape, tuple(dim or 1 for dim in form))
                if found is not None:
                    long = tuple(a for a, part in zip(order, parts, strict=True) if part != (1,))
                    ways.setdefault((frame, long), _Way(frame, order, found, options))
    found_ways = list(ways.values())
    for option, value in chosen.items():
        if value and len({way.options.get(option) for way in found_ways}) > 1:
            found_ways = [way for way in found_ways if way.options[option] == value]
    return found_ways if wanted else found_ways[:1]


def _tracks(track: Track, source: Source, is_real: bool) -> Iterator[Track]:
    """Those that may be meant, the likeliest first."""
    if "stft" not in source.options:
        for option in source.options.keys() & set(tracks.STFT_OPTIONS):
            raise source.needs(f"{option}= is for an STFT", {"stft=LENGTH": ""})
        yield track
        return
    stated = source.choice("spectrum", ["complex", "magnitude"])
    for kind in [stated] if stated else ["complex", "magnitude"][:: -1 if is_real else 1]:
        yield tracks.spectra(track, source, kind == "magnitude")


def _is_round(length: int, track: Track) -> bool:
    """Whether frames of so many samples are likely to lie back to back."""
    rate = track.stored.clock.rate
    is_tens = not length % _TEN_MILLISECONDS or bool(rate and not length * 100 % rate)
    return is_tens or not length & (length - 1)


def _stft_hint(track: Track, wanted: Wanted | None, name: str | None) -> dict[str, str]:
    """For a model that has an axis as long as a usual spectrum."""
    sizes = [size for form in _forms(wanted, name, False) for size in form or () if size]
    return {
        f"stft={2 * bins - 2},hop={bins - 1},window=hann": "with the model's own hop and window"
        for bins in filter(is_bins, sizes[:4])
        if not _is_round(bins, track)
    }


def _misfit(
    track: Track, source: Source, wanted: Wanted | None, name: str | None, stereo: str | None
) -> InputError:
    stored = track.stored
    if "stft" in source.options:
        frames = f", in frames of {source.options['frame']}," if "frame" in source.options else ""
        channels = f" of {stored.shape[1]} channels" * (stored.shape[1] > 1)
        bins = f"its STFT{channels}{frames} has {stored.shape[2]:,} bins"
        advice = "; add stereo=left, right or mean for one" * (stereo == "channels")
        return InputError(f"{bins}, and does not fit {wanted}{advice}")
    kind = "complex" if stored.is_complex else "real"
    problem = f"a {kind} recording of shape {shown(stored.shape)} does not fit {wanted}"
    if hint := _stft_hint(track, wanted, name):
        return source.needs(problem, hint)
    if stereo == "channels":
        return source.needs(problem, {f"stereo={k}": v for k, v in list(STEREO.items())[:-1]})
    if "frame" in source.options:
        return InputError(f"in frames of {source.options['frame']}, {problem}")
    return source.needs(problem, {"frame=AxB": "if it holds A × B arrays, row after row"})


def _step(track: Track, way: _Way, source: Source, wanted: Wanted | None, name: str | None) -> int:
    duration, length = track.stored.shape[0], way.length
    option, noun = ("stride", "spectra") if "stft" in source.options else ("hop", "samples")
    is_stream = bool(wanted and wanted.is_stream)
    if duration < length:
        raise InputError(f"it has {duration:,} {noun}, and one frame takes {length:,}")
    if (step := source.number(option)) is not None:
        if is_stream and step > length:
            raise InputError(f"{option}={step} would skip {noun} between frames of {length:,}")
        return step
    if is_stream and option == "hop" and not _is_round(length, track):
        shorter = 1 << length.bit_length() - 1
        choices = {
            f"hop={shorter}": f"if each repeats {length - shorter:,} samples of the one before",
            f"hop={length}": "if they are back to back",
        }
        if hint := _stft_hint(track, wanted, name):
            raise source.needs(f"the model's frames of {length:,} look like spectra", hint)
        raise source.needs(f"the model's frames of {length:,} may overlap", choices)
    if not is_stream and duration % length:
        raise source.needs(
            f"its {duration:,} {noun} are not a whole number of frames of {length:,}",
            {f"{option}={length}": f"which leaves out the last {duration % length:,}"},
        )
    return length


def _timing(track: Track, way: _Way, step: int) -> Timing:
    time, *rest = track.axes
    own = [replace(time, length=way.length, start=0), *rest]
    axes = [own[axis] for axis in way.order if axis or len(way.frame) == 1]
    known = tuple(axis for axis in axes if axis.length > 1)
    return Timing(track.stored.clock, known, time.start, step * time.step)


def _cut(track: Track, way: _Way, step: int, is_stream: bool) -> Rows:
    stored, length, timing = track.stored, way.length, _timing(track, way, step)
    total = (stored.shape[0] - length) // step + 1

    def run_of(first: int, count: int) -> Array:
        values = stored.read((slice(first * step, (first + count - 1) * step + length),))
        windows = np.lib.stride_tricks.sliding_window_view(values, length, axis=0)[::step]
        frames = np.moveaxis(windows, -1, 1).transpose(0, *[1 + axis for axis in way.order])
        return frames.reshape(count, *way.shape)

    def fetch(indices: Array) -> Array:
        if isinstance(as_key(indices), slice) and step <= length:
            return run_of(int(indices[0]), len(indices))
        return np.concatenate([run_of(int(index), 1) for index in indices])

    def starts(indices: Array) -> Array:
        """A lone spectrum is timed by its centre, and begins half a window before."""
        bins = named(track.axes, FREQUENCY)
        early = 0.5 / bins.step if bins and length == 1 else 0
        return np.asarray(timing.first - early + indices * (timing.step or 0), float)

    if is_stream:
        return Rows(1, lambda _: run_of(0, total)[None], timing=timing)
    return Rows(total, fetch, timing=timing, starts=starts if total > 1 else None)


def framed(stored: Stored, source: Source, wanted: Wanted | None, name: str | None) -> Rows:
    stereo = source.choice("stereo", list(STEREO))
    is_stereo = stored.shape[1] == 2 and not stored.is_complex
    if stereo and not is_stereo:
        raise InputError("stereo= is for a real recording of two channels")
    if is_stereo:
        is_iq = wanted and "stft" not in source.options and wanted.takes_complex(name)
        if stored.clock.centre or "centre" in source.options:  # a receiver's
            is_iq = not wanted or "stft" in source.options or wanted.may_take_complex(name)
        stereo = stereo or ("iq" if is_iq else "channels")
        stored = tracks.from_stereo(stored, stereo)
    is_real = bool("stft" in source.options and wanted and not wanted.may_take_complex(name))
    for track in _tracks(tracks.excerpt(stored, source), source, is_real):
        if ways := _ways(track, source, wanted, name):
            break
    else:
        raise _misfit(track, source, wanted, name, stereo)
    if len(ways) > 1:
        choices = {
            ",".join([f"frame={way.length}", *map("=".join, way.options.items())]): (
                f"shape {shown(way.shape)}"
            )
            for way in ways
        }
        raise source.needs("its frames fit the model in several ways", choices)
    step = _step(track, ways[0], source, wanted, name)
    return _cut(track, ways[0], step, bool(wanted and wanted.is_stream))
