"""From a recording to the track that frames are cut from: its samples, or its spectra."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import library
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Key, Stored, joined
from onnxcshap.inputs.formats.timing import Clock
from onnxcshap.legend import CHANNEL, HERTZ, SAMPLES, SECONDS, TIME, Axes, Axis
from onnxcshap.plumbing.arrays import Array
from onnxcshap.quantities import read_hertz, read_quantity
from onnxcshap.regions import find_annotation, next_start, spectrum_axis

STEREO = {
    "mean": "of the two",
    "iq": "left is I, right is Q",
    "qi": "the reverse",
    "left": "",
    "right": "",
    "channels": "two real channels",
}
STFT_OPTIONS = ("window", "pad", "spectrum", "first", "stride")
_LONGEST_WINDOW = 2**20


@dataclass(frozen=True)
class Track:
    """`stored` has time along axis 0, as `axes` describe it."""

    stored: Stored
    axes: Axes


def from_stereo(stored: Stored, stereo: str) -> Stored:
    if stereo == "channels":
        return stored

    def read(key: tuple[Key, ...]) -> Array:
        left, right = np.split(stored.read(key), 2, axis=1)
        if stereo == "mean":
            return np.asarray(left / 2 + right / 2)
        first, second = (left, right) if stereo in ("iq", "left") else (right, left)
        return joined(first, second) if is_complex else first

    is_complex = stereo in ("iq", "qi")
    return replace(stored, shape=(stored.shape[0], 1), is_complex=is_complex, read=read)


def _stated_clock(clock: Clock, source: Source) -> Clock:
    """`rate=` and `centre=` are for a file that does not say."""
    found = {}
    for option, own in (("rate", clock.rate), ("centre", clock.centre)):
        if (text := source.options.get(option)) is None:
            continue
        found[option] = value = read_hertz(text)
        if value is None or (value <= 0 and option == "rate"):
            raise InputError(f"{option}= takes hertz, such as 16000 or 2.4MHz, not {text!r}")
        if own not in (None, value):
            raise InputError(f"its {option} is {own:,.12g} {HERTZ}, and not {text}")
    return replace(
        clock, rate=found.get("rate", clock.rate), centre=found.get("centre", clock.centre)
    )


def _place(source: Source, option: str, rate: float | None) -> int | None:
    seconds = read_quantity(source.options.get(option, ""), SECONDS)
    if seconds is None or seconds < 0:
        return source.number(option, least=0)
    if rate is None:
        raise source.needs(f"{option}= in seconds needs its sample rate", {"rate=HERTZ": ""})
    return round(seconds * rate)


def excerpt(stored: Stored, source: Source) -> Track:
    """The part from `start=` to `stop=`, or that an annotation covers."""
    clock, total, ends = _stated_clock(stored.clock, source), stored.shape[0], [0, stored.shape[0]]
    if (wanted := source.options.get("annotation")) is not None:
        first, last = find_annotation(clock.annotations, wanted).spans[TIME]
        end = last + 1 if last > first else next_start(clock.annotations, first)
        ends = [max(int(first), 0), int(min(end, total))]
    stated = (_place(source, option, clock.rate) for option in ("start", "stop"))
    start, stop = (end if own is None else own for own, end in zip(stated, ends, strict=True))
    if start >= stop or stop > total:
        seconds = f" ({total / clock.rate:.4g} s)" if clock.rate else ""
        none = f"none from start={source.options.get('start', start)} on"
        lacks = none if start >= total else f"not those from {start:,} to {stop:,}"
        raise InputError(f"it has {total:,} samples{seconds}, and so {lacks}")

    def read(key: tuple[Key, ...]) -> Array:
        assert isinstance(key[0], slice)
        return stored.read((slice(start + key[0].start, start + key[0].stop),))

    clock = _stated_clock(stored.clock.between(start, stop), source)
    shape = stop - start, stored.shape[1]
    axes = Axis(shape[0], TIME, start, 1, SAMPLES), Axis(shape[1], CHANNEL)
    return Track(replace(stored, shape=shape, read=read, clock=clock), axes)


def named_window(name: str, length: int) -> Array:
    """SciPy's, in their periodic form, with sqrt- before the name for its square root."""
    plain = name.removeprefix("sqrt-")
    try:
        window = library("scipy.signal").get_window(plain, length)
    except ValueError:
        raise InputError(
            f"the window {name!r} is none of SciPy's, such as hann, hamming, blackman or rect, "
            "nor one of those after sqrt-"
        ) from None
    return np.asarray(window if plain == name else np.sqrt(abs(window)))


def spectra(track: Track, source: Source, as_magnitudes: bool) -> Track:
    """Unscaled, and by default with frames centred on each hop, as PyTorch's `stft` has them."""
    stored, length, hop = track.stored, source.number("stft", least=2) or 0, source.number("hop")
    duration, channels = stored.shape
    if length > _LONGEST_WINDOW:
        raise InputError(f"stft={length} is past the limit of {_LONGEST_WINDOW:,} samples")
    if duration < length:
        raise InputError(f"it has {duration:,} samples, and one frame takes {length:,}")
    if hop is None:
        raise source.needs("an STFT needs the model's hop", {f"hop={length // 2}": "or another"})
    padding = source.choice("pad", ["reflect", "zeros", "none"]) or "reflect"
    margin, middle = length // 2 * (padding != "none"), length // 2
    window = named_window(source.options.get("window", "hann"), length)
    sides = "twosided" if stored.is_complex else "onesided"
    stft = library("scipy.signal").ShortTimeFFT(window, hop, 1, fft_mode=sides, phase_shift=None)

    def read(key: tuple[Key, ...]) -> Array:
        assert isinstance(key[0], slice)
        count = key[0].stop - key[0].start
        places = key[0].start * hop - margin + np.arange((count - 1) * hop + length)
        mirrored = duration - 1 - abs(duration - 1 - abs(places))
        first = int(mirrored.min())
        values = stored.read((slice(first, int(mirrored.max()) + 1),))[mirrored - first]
        values = values * ((places == mirrored) | (padding == "reflect"))[:, None]
        found = np.moveaxis(stft.stft(values.T, 0, count, k_offset=middle), -1, 0)
        found = found.astype(np.result_type(values, np.complex64))
        return np.asarray(abs(found) if as_magnitudes else found)

    time, frames = track.axes[0], (duration + 2 * margin - length) // hop + 1
    bins = spectrum_axis(time, length, stored.is_complex, None)
    axes = Axis(frames, TIME, time.start + middle - margin, hop, SAMPLES), track.axes[1], bins
    shape = frames, channels, bins.length
    return Track(replace(stored, shape=shape, is_complex=not as_magnitudes, read=read), axes)
