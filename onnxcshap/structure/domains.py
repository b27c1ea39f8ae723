"""The domains in which an input can be explained. Each transform inverts exactly.

`forward` runs on the data, in NumPy or CuPy. `inverse` goes in front of the model, as a virtual
inspection layer (Vielhaben et al., arXiv 2303.06365). Complex bins are in NumPy's order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.ops.fourier import real_signal, unnormalised_fft
from onnxcshap.frontend.rearranging import Reading
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, flat_node
from onnxcshap.graph.index import Index, strides_of
from onnxcshap.graph.node import variable
from onnxcshap.graph.primitives import take
from onnxcshap.graph.transpose import transpose
from onnxcshap.legend import COLUMN, ROW, Axes, Axis
from onnxcshap.plumbing.arrays import Array
from onnxcshap.regions import spectrum_axis

_FAINTEST = 1e-4  # of the windows' power at a sample, beside the greatest. Less loses digits.


def _spliced(axes: Axes, place: int, *new: Axis) -> Axes:
    return (*axes[:place], *new, *axes[place + 1 :])


def _spectra(signals: Any, axis: int, scale: float) -> Any:
    fft = np.fft.fft if signals.dtype.kind == "c" else np.fft.rfft
    return fft(signals, axis=axis) * scale


def _signals(bins: Tensor, length: int, is_complex: bool, scale: float) -> Tensor:
    """Undoes `_spectra`, along the axis before the parts."""
    if is_complex:
        return unnormalised_fft(bins * (1 / (scale * length)), length, inverse=True)
    return real_signal(bins * (1 / scale), length)


def _windows(shape: tuple[int, ...], place: int, length: int, hop: int) -> Reading:
    """The view that cuts an axis into (windows, length)."""
    axes = list(zip(shape, strides_of(shape), strict=True))
    count, stride = (shape[place] - length) // hop + 1, axes[place][1]
    axes[place : place + 1] = (count, hop * stride), (length, stride)
    return Reading(Index.strided(*axes), check_size([size for size, _ in axes]))


@dataclass(frozen=True)
class Overlap:
    """From a stream's frames to the recording that they were cut from."""

    place: int  # of a frame's own time axis, among the stream's axes
    length: int
    hop: int
    time: Axis  # of the first frame

    def axes(self, given: Axes, is_complex: bool) -> tuple[Axes, bool]:
        whole = replace(self.time, length=(given[0].length - 1) * self.hop + self.length)
        return _spliced(given, self.place, whole)[1:], is_complex

    def forward(self, signals: Any) -> Any:
        frames = np.moveaxis(signals, (1, 1 + self.place), (-2, -1))
        shared = self.length - self.hop
        if not (frames[..., 1:, :shared] == frames[..., :-1, self.hop :]).all():
            raise InputError(
                f"with a hop of {self.hop:,}, each frame must begin with the last {shared:,} "
                "samples of the one before, and these do not"
            )
        new = frames[..., shared:].reshape(*frames.shape[:-2], -1)
        return np.moveaxis(np.concatenate([frames[..., 0, :shared], new], -1), -1, self.place)

    def inverse(self, parts: Tensor, given: Axes, is_complex: bool) -> Tensor:
        windows = _windows(parts.shape, self.place - 1, self.length, self.hop)
        return parts.view(windows).moveaxis(self.place - 1, 0)


@dataclass(frozen=True)
class Fft:
    """Scaled by 1/√length."""

    place: int
    centre: float | None

    def axes(self, given: Axes, is_complex: bool) -> tuple[Axes, bool]:
        time = given[self.place]
        bins = spectrum_axis(time, time.length, is_complex, self.centre)
        return _spliced(given, self.place, bins), True

    def forward(self, signals: Any) -> Any:
        return _spectra(signals, 1 + self.place, signals.shape[1 + self.place] ** -0.5)

    def inverse(self, parts: Tensor, given: Axes, is_complex: bool) -> Tensor:
        length, bins = given[self.place].length, parts.moveaxis(self.place, -2)
        return _signals(bins, length, is_complex, length**-0.5).moveaxis(-2, self.place)


def tapered_window(length: int, hop: int) -> Array:
    """Sine-shaped where windows overlap, and flat between: so it inverts at every hop."""
    taper = min(length - hop, length // 2)
    ramp = np.sin(np.pi / 2 * (np.arange(taper) + 0.5) / max(taper, 1))
    return np.concatenate([ramp, np.ones(length - 2 * taper), ramp[::-1]])


@dataclass(frozen=True)
class Stft:
    """The signal is padded with zeros, so that its ends lie in as many windows as the rest."""

    place: int
    centre: float | None
    window: tuple[float, ...]
    hop: int

    def __post_init__(self) -> None:
        if not self._power.min() > _FAINTEST * self._power.max():
            raise InputError(
                f"a window of {len(self.window):,} with a hop of {self.hop:,} leaves some samples "
                "out, so the STFT does not invert; take a shorter hop, or another window"
            )

    @property
    def _power(self) -> Array:
        """Of all windows together, at each place within a hop."""
        squares = np.square(self.window)
        return np.bincount(np.arange(len(squares)) % self.hop, squares, self.hop)

    def _padding(self, samples: int) -> tuple[int, int]:
        before = len(self.window) - self.hop
        return before, before + -(samples + before) % self.hop

    def axes(self, given: Axes, is_complex: bool) -> tuple[Axes, bool]:
        time, length = given[self.place], len(self.window)
        before, after = self._padding(time.length)
        count = (before + time.length + after - length) // self.hop + 1
        start = time.start + (length / 2 - before) * time.step
        frames = replace(time, length=count, start=start, step=time.step * self.hop)
        bins = spectrum_axis(time, length, is_complex, self.centre)
        return _spliced(given, self.place, frames, bins), True

    def forward(self, signals: Any) -> Any:
        signals, length = np.moveaxis(signals, 1 + self.place, -1), len(self.window)
        padded = np.pad(signals, [(0, 0)] * (signals.ndim - 1) + [self._padding(signals.shape[-1])])
        places = np.arange(0, padded.shape[-1] - length + 1, self.hop)[:, None] + np.arange(length)
        frames = padded[..., places] * np.asarray(self.window, like=signals)
        spectra = _spectra(frames, -1, length**-0.5)
        return np.moveaxis(spectra, (-2, -1), (1 + self.place, 2 + self.place))

    def inverse(self, parts: Tensor, given: Axes, is_complex: bool) -> Tensor:
        """The least-squares signal, so that any coefficients have one."""
        length, samples = len(self.window), given[self.place].length
        bins = parts.moveaxis(self.place + 1, -2).moveaxis(self.place, -3)
        dual = np.array(self.window) / np.resize(self._power, length)
        frames = _signals(bins, length, is_complex, length**-0.5) * Constant(dual[:, None])
        before, after = self._padding(samples)
        shape = (*frames.shape[:-3], before + samples + after, frames.shape[-1])
        # Overlap-add is the transpose of cutting into windows.
        padded = variable("signal", math.prod(shape))
        cut = take(padded, _windows(shape, len(shape) - 2, length, self.hop).index)
        (added,) = transpose([cut], [flat_node(frames)], [padded])
        signal = Addressed.of(added, shape, np.float32)[..., before : before + samples, :]
        return signal.moveaxis(-2, self.place)


@dataclass(frozen=True)
class Plane:
    """Between k-space and the image, scaled by 1/√size. If centred, as fastMRI and BART have it."""

    places: tuple[int, int]
    to_image: bool
    is_centred: bool

    def axes(self, given: Axes, is_complex: bool) -> tuple[Axes, bool]:
        for place, name in zip(self.places, (ROW, COLUMN), strict=True):
            given = _spliced(given, place, Axis(given[place].length, name))
        return given, True

    def forward(self, signals: Any) -> Any:
        axes = [1 + place for place in self.places]
        signals = np.fft.ifftshift(signals, axes) if self.is_centred else signals
        found = (np.fft.ifft2 if self.to_image else np.fft.fft2)(signals, axes=axes, norm="ortho")
        return np.fft.fftshift(found, axes) if self.is_centred else found

    def inverse(self, parts: Tensor, given: Axes, is_complex: bool) -> Tensor:
        for place in self.places:
            length = given[place].length
            order, rows = np.arange(length), parts.moveaxis(place, -2)
            rows = rows.take(np.fft.ifftshift(order), -2) if self.is_centred else rows
            rows = unnormalised_fft(rows * length**-0.5, length, inverse=not self.to_image)
            rows = rows.take(np.fft.fftshift(order), -2) if self.is_centred else rows
            parts = rows.moveaxis(-2, place)
        return parts if is_complex else parts[..., :1]
