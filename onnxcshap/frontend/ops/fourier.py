"""Fourier transforms, as FFTs. A signal's last axis holds its parts: one if real, or two."""

from __future__ import annotations

import math

import numpy as np

from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.rearranging import Reading
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, flat_node, from_node, full
from onnxcshap.graph.index import Index
from onnxcshap.graph.routines import Fourier


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    """Cut, or padded with zeros, to this length along the axis."""
    axis %= x.ndim
    if length <= x.shape[axis]:
        return x[(*[slice(None)] * axis, slice(length))]
    missing = (*x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :])
    return concatenate([x, full(missing, 0, x.dtype)], axis)


def unnormalised_fft(signal: Tensor, length: int, inverse: bool = False) -> Tensor:
    """Along the axis before the parts."""
    if signal.shape[-1] not in (1, 2):
        raise ValueError(f"a signal's last axis must be 1 or 2 long, not {signal.shape[-1]}")
    shape = check_size([*signal.shape[:-2], length, 2])
    pairs = _resized(_resized(signal, -2, length), -1, 2)
    routine = Fourier(math.prod(shape[:-2]), length, inverse)
    return from_node(routine(flat_node(pairs)), shape, signal.dtype)


def _spectrum(signal: Tensor, length: int, onesided: bool) -> Tensor:
    return unnormalised_fft(signal, length)[..., : length // 2 + 1 if onesided else length, :]


def real_signal(half_spectrum: Tensor, length: int) -> Tensor:
    """Each bin also stands for its missing mirror image, which doubles its real part."""
    kept = half_spectrum[..., : length // 2 + 1, :]
    bins = np.arange(kept.shape[-2])[:, None]
    copies = np.where(2 * bins % length == 0, 1, 2)
    return unnormalised_fft(kept * Constant(copies / length), length, inverse=True)[..., :1]


def _positive(name: str, number: Tensor) -> int:
    if (value := int(number.value.item())) < 1:
        raise ValueError(f"its {name} must be positive, not {value}")
    return value


@op("DFT")
def dft(
    node: OnnxNode, x: Tensor, dft_length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor:
    """An FFT in every mode; its multiplier is the FFT in the other direction."""
    along = np.ravel(node.setting("axis", axis, -2 if node.opset >= 20 else 1)).item()
    signal = x.moveaxis(along, -2)
    if along % x.ndim == x.ndim - 1:
        raise ValueError("its axis is the last one, which holds the real and imaginary parts")
    inverse, onesided = node.get("inverse", 0), node.get("onesided", 0)
    length = 2 * (signal.shape[-2] - 1) if inverse and onesided else signal.shape[-2]
    length = _positive("length", dft_length or Constant(length))
    if not inverse:
        y = _spectrum(signal, length, onesided)
    elif onesided:
        y = real_signal(signal, length)
    else:
        y = unnormalised_fft(signal, length, inverse=True) / length
    return y.moveaxis(-2, along)


@op("STFT")
def stft(
    node: OnnxNode,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
) -> Tensor:
    """An FFT of each windowed frame."""
    signal = x[..., None] if x.ndim == 2 else x
    batch, samples, parts = signal.shape
    length = _positive("frame length", frame_length or Constant(window.size if window else samples))
    if length > samples:
        raise ValueError(f"a signal of {samples} samples is shorter than its frame of {length}")
    step = _positive("frame step", frame_step)
    shape = check_size([batch, (samples - length) // step + 1, length, parts])
    strides = samples * parts, step * parts, parts, 1
    frames = signal.view(Reading(Index.strided(*zip(shape, strides, strict=True)), shape))
    if window is not None:
        frames = frames * window.reshape(length, 1)
    return _spectrum(frames, length, node.get("onesided", 1))
