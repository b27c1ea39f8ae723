"""Reads the option `domain`, and fits its transform to a signal's axes."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.legend import (
    COLUMN,
    FREQUENCY,
    ROW,
    TIME,
    Axes,
    named,
    place_of,
    shape_of,
    spatial_axes,
)
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.domains import Fft, Plane, Stft, tapered_window
from onnxcshap.structure.network import Transform

_FORM = re.compile(
    r"fft|stft:(?P<length>\d{1,7}), ?(?P<hop>\d{1,7})(?:,(?P<window>[-\w]+))?"
    r"|(?:image|kspace)(?::(?P<origin>centred|corner))?"
)
_CLEARLY = 2  # times the power


@dataclass(frozen=True)
class Domain:
    kind: str
    window: tuple[float, ...] = ()
    hop: int = 0
    is_centred: bool | None = None  # None until k-space shows it

    @classmethod
    def read(cls, text: object) -> Domain:
        match = _FORM.fullmatch(text) if isinstance(text, str) else None
        if not match or 0 in [int(size or 1) for size in match.group("length", "hop")]:
            raise InputError(
                "the domain must be 'fft', 'stft:LENGTH,HOP[,WINDOW]', 'image' or 'kspace', "
                f"the last two with ':centred' or ':corner' if need be; not {text!r}"
            )
        kind = match[0].partition(":")[0]
        if kind != "stft":
            origin = match["origin"] or ("centred" if kind == "kspace" else None)
            return cls(kind, is_centred=origin == "centred" if origin else None)
        length, hop = int(match["length"]), int(match["hop"])
        if match["window"]:
            from onnxcshap.inputs.formats.tracks import named_window  # slow to import

            window = named_window(match["window"], length)
        else:
            window = tapered_window(length, min(hop, length))
        Stft(0, None, tuple(window.tolist()), hop)  # refuses a pair that does not invert
        return cls(kind, tuple(window.tolist()), hop)

    @property
    def is_spectral(self) -> bool:
        return self.kind in ("fft", "stft")

    def transform(self, axes: Axes, centre: float | None) -> Transform:
        if not self.is_spectral:
            return Plane(plane_of(axes), self.kind == "image", bool(self.is_centred))
        place = place_of(axes, TIME)
        if place is None or named(axes, FREQUENCY):
            raise InputError(
                f"the domain {self.kind!r} is for time samples, and the features of shape "
                f"{shape_of(axes)} " + ("have no time axis" if place is None else "are spectra")
            )
        if self.kind == "fft":
            return Fft(place, centre)
        if len(self.window) > axes[place].length:
            raise InputError(
                f"the domain's window takes {len(self.window):,} samples, and the input has "
                f"{axes[place].length:,}"
            )
        return Stft(place, centre, self.window, self.hop)


def plane_of(axes: Axes) -> tuple[int, int]:
    shape, rows, columns = shape_of(axes), place_of(axes, ROW), place_of(axes, COLUMN)
    if rows is not None and columns is not None:
        return rows, columns
    long = [place for place, length in enumerate(shape) if length > 1]
    places = spatial_axes(shape) if len(long) > 2 else long
    if len(places) < 2:
        raise InputError(f"an image or k-space has two axes, and the features have shape {shape}")
    return places[-2], places[-1]


def is_centred(magnitudes: Array, places: tuple[int, int]) -> bool:
    """Whether k-space has its power in the middle, and not at the corners as `fft2` leaves it."""
    power = np.moveaxis(magnitudes**2, [1 + place for place in places], (0, 1))
    middle = tuple(slice(n // 2 - n // 4, n // 2 + n // 4 + 1) for n in power.shape[:2])
    return bool(power[middle].sum() > _CLEARLY * np.fft.fftshift(power, (0, 1))[middle].sum())
