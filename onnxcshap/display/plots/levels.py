"""How an input or an output looks: in decibels, in colours, or as a signal's spectrogram."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcshap.display.plots.grid import Grid, Span
from onnxcshap.display.plots.view import View, has_phase
from onnxcshap.legend import SAMPLES, Axis
from onnxcshap.plumbing.arrays import Array
from onnxcshap.regions import spectrum_axis

DECIBELS_SHOWN = 80
_SMOOTH_PHASE = 0.7  # the coherence of neighbours; speckle and noise have less
_CONSTANT_PHASE = 0.995
_PAULI_TOP, _LARGEST_PATCH = 2.5, 64
_LONGEST_WINDOW = 512
_SPECTRA = 700  # about as many as a picture is wide
_SCATTERING = {"S11": "HH", "S12": "HV", "S21": "VH", "S22": "VV"}  # as PolSARpro names them


@dataclass(frozen=True)
class Level:
    """`unit` labels the scale. Colours have none: they lie between 0 and 1, on a third axis."""

    grid: Grid
    limits: Span = 0.0, 1.0
    unit: str = ""
    about: str = ""  # how the channels became one picture

    @property
    def in_decibels(self) -> bool:
        return self.unit == "dB"

    @property
    def is_photograph(self) -> bool:
        return not (self.unit or self.about)

    def brightness(self) -> Grid:
        """Between 0 and 1."""
        values, (low, high) = self.grid.values, self.limits
        grey = values.mean(-1) if values.ndim == 3 else (values - low) / (high - low)
        return self.grid.with_values(np.clip(grey, 0, 1))


def level_of(view: View, planes: Array, channel: int | None = None) -> Level:
    """Of one channel, or of all in one picture."""
    if channel is None and (found := colours_of(view, planes)):
        return Level(view.grid(found[0]), about=found[1])
    chosen = planes if channel is None else planes[channel : channel + 1]
    about = f"norm of {len(chosen)} channels" * (len(chosen) > 1)
    if len(chosen) == 1 and not has_phase(chosen) and not view.in_decibels:
        return Level(view.grid(chosen[0].real), _limits(chosen[0].real), "value")
    magnitude = view.grid(np.linalg.norm(chosen, axis=0))
    if view.in_decibels:
        return replace(in_decibels(magnitude), about=about)
    return Level(magnitude, (0, _limits(magnitude.values)[1]), "magnitude", about)


def in_decibels(magnitude: Grid) -> Level:
    """The scale starts in the noise, but at most `DECIBELS_SHOWN` below the peak."""
    sizes = magnitude.values
    peak = float(sizes.max(where=np.isfinite(sizes), initial=0)) or 1.0
    floor = peak * 10 ** (-DECIBELS_SHOWN / 20)
    noise = np.percentile(heard, 5) if (heard := sizes[sizes > 0]).size else floor
    if (sizes == 0).mean() > 0.1:  # what was measured should stand out from what was not
        noise /= 4
    low, high = 20 * np.log10([np.clip(noise, floor, peak / 10), peak])
    levels = 20 * np.log10(np.maximum(sizes, floor, dtype=float))
    return Level(magnitude.with_values(levels), (low, high), "dB")


def _limits(values: Array) -> Span:
    """A few bright points would leave the rest black."""
    finite = values[np.isfinite(values)].astype(float)
    for ends in ([0.2, 99.8], [0, 100]) if finite.size else ():
        low, high = np.percentile(finite, ends)
        if low < high:
            return float(low), float(high)
    only = float(finite[0]) if finite.size else 0.0
    return (min(only, 0), max(only, 0)) if only else (0, 1)


def colours_of(view: View, planes: Array) -> tuple[Array, str] | None:
    """(rows, columns, 3) and what they are, for PolSAR and for three real channels."""
    if view.kind != "image":
        return None
    names = [re.sub(r"[\W_]", "", label).upper() for label in view.labels or ()]
    if (pauli := pauli_amplitudes(names, planes)) is not None:
        # A scene has each colour stretched on its own, as is usual. That would turn a patch of
        # one kind grey, so there the three share a scale.
        is_scene = max(planes.shape[1:]) > _LARGEST_PATCH
        usual = np.nanmean(pauli, (0, 1)) if is_scene else np.nanmedian(pauli.mean(-1))
        return np.clip(pauli / np.where(usual > 0, _PAULI_TOP * usual, 1), 0, 1), "Pauli colours"
    if len(planes) != 3 or has_phase(planes):
        return None
    initials = "".join(name[:1] for name in names or "RGB")
    is_named = sorted(initials) == list("BGR")
    planes = planes.real[[initials.index(each) for each in "RGB"] if is_named else slice(None)]
    # A photograph that was standardised has lost each colour's own offset and gain.
    is_standardised = planes.min() < 0 or not is_named
    limits = [_limits(plane) for plane in planes] if is_standardised else [(0, _limits(planes)[1])]
    low, high = np.array(limits, np.float32).T
    colours = np.clip((np.moveaxis(planes, 0, -1) - low) / (high - low), 0, 1)
    return colours, "" if is_named else f"{', '.join(view.labels or ())} as red, green, blue"


def pauli_amplitudes(names: Sequence[str], planes: Array) -> Array | None:
    """|HH − VV|, |HV + VH| and |HH + VV|, each over √2, on a last axis.

    The channels are named as those of a scattering, coherency (T) or covariance (C) matrix.
    """
    known = dict(zip((_SCATTERING.get(name, name) for name in names), planes, strict=False))
    cross = [known[name] for name in ("HV", "VH") if name in known]
    c13 = known.get("C13", known.get("C13REAL"))
    if known.keys() >= {"HH", "VV"} and cross and has_phase(planes):
        sums = known["HH"] - known["VV"], 2 * np.mean(cross, 0), known["HH"] + known["VV"]
        powers = [abs(each) ** 2 / 2 for each in sums]
    elif known.keys() >= {"T11", "T22", "T33"}:
        powers = [known[name].real for name in ("T22", "T33", "T11")]
    elif known.keys() >= {"C11", "C22", "C33"} and c13 is not None:
        mean = (known["C11"].real + known["C33"].real) / 2
        powers = [mean - c13.real, known["C22"].real, mean + c13.real]
    else:
        return None
    return np.asarray(np.sqrt(np.maximum(np.stack(powers, -1), 0)))


def shows_phase(view: View, plane: Array) -> bool:
    """Whether the phase varies, and smoothly enough to be more than a picture of noise."""
    if not has_phase(plane) or view.is_kspace or view.kind not in ("image", "spectrum"):
        return False
    plane = plane.astype(complex)
    pairs = [own[1:] * own[:-1].conj() for own in (plane, plane.T) if len(own) > 1]
    # Square roots keep a few bright points from speaking for the whole picture.
    pairs = [own / np.sqrt(np.maximum(abs(own), 1e-300)) for own in pairs]
    is_smooth = any(own.real.sum() > _SMOOTH_PHASE * abs(own).sum() for own in pairs)
    return is_smooth and bool(abs(plane.sum()) < _CONSTANT_PHASE * abs(plane).sum())


def spectra(
    signals: Array, time: Axis, centre: float | None, shown: int
) -> tuple[Array, Axis, Axis]:
    """The power (..., bins, frames) of signals (..., time), and those two axes.

    The window suits a picture that is `shown` samples wide.
    """
    best = min(2 ** np.round(np.log2(2 * np.sqrt(shown))), time.length // 4)
    length = min(time.length, int(np.clip(best, 32, _LONGEST_WINDOW)))
    hop = int(np.clip(shown // _SPECTRA, max(length // 8, 1), length))
    window = np.hanning(length + 2)[1:-1].astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(signals, length, -1)[..., ::hop, :]
    is_complex = np.iscomplexobj(signals)
    found = (np.fft.fft if is_complex else np.fft.rfft)(frames * (window / window.sum()))
    time = replace(time, unit=time.unit or SAMPLES)
    first = time.start + (length - 1) / 2 * time.step
    times = replace(time, length=found.shape[-2], start=first, step=hop * time.step)
    bins = spectrum_axis(time, length, is_complex, centre)
    return np.swapaxes(abs(found) ** 2, -1, -2), bins, times


def spectrogram(signal: Grid, centre: float | None) -> Level:
    """Of a signal, or of several in a grid's rows together."""
    time = signal.columns
    padded = np.pad(
        signal.values, [(0, 0), (_LONGEST_WINDOW // 2,) * 2], "reflect"
    )  # to reach both ends
    wider = replace(
        time, length=padded.shape[1], start=time.start - _LONGEST_WINDOW // 2 * time.step
    )
    power, bins, times = spectra(padded, wider, centre, time.length)
    whole = Grid.ascending(np.sqrt(power.sum(0)), bins, times)
    return in_decibels(whole.within((whole.box[0], signal.box[1])))
