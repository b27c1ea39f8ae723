"""Tells from a real layer's weights whether it is a complex one, or a DFT."""

from __future__ import annotations

import numpy as np

from onnxcshap.graph.index import Array

_ROUNDING = 1e-5
_COLUMNS_TRIED = 8
_SHORTEST_DFT = 8


def _pairs_off(vectors: Array) -> bool:
    """Whether each vector has a twin as long as it and at right angles to it, as z and i·z are."""
    products = vectors[:_COLUMNS_TRIED] @ vectors.T
    squares = np.square(vectors).sum(1)
    own = squares[:_COLUMNS_TRIED, None]
    twins = (abs(products) <= _ROUNDING * own) & (abs(squares - own) <= _ROUNDING * own)
    return bool(twins.any(1).all())


def _spans_complex_lines(filters: Array) -> bool:
    """Whether each filter has another that is a multiple of it by a number that is not real.

    A batch norm's 2×2 whitening, folded into a complex layer, keeps that.
    """
    lengths = np.linalg.norm(filters, axis=1, keepdims=True)
    directions = filters[lengths[:, 0] > 0] / lengths[lengths[:, 0] > 0]
    cosines = directions[:_COLUMNS_TRIED].conj() @ directions.T
    return bool(((abs(cosines) > 1 - _ROUNDING) & (abs(cosines.imag) > 1e-2)).any(1).all())


def is_complex_layer(weights: Array) -> bool:
    """For weights (groups, taps, in, out), with real and imaginary parts among the channels."""
    _, taps, fan_in, fan_out = weights.shape
    group = weights[0].astype(np.float64)
    if fan_in % 2 or fan_out % 2 or np.count_nonzero(group) <= max(fan_in, fan_out):
        return False  # the last is a choice of channels, in which any two are twins
    filters, readers = group.transpose(2, 0, 1), group.transpose(1, 0, 2)
    if _pairs_off(filters.reshape(fan_out, -1)) and _pairs_off(readers.reshape(fan_in, -1)):
        return True
    packings = np.split(filters, 2, -1), (filters[..., ::2], filters[..., 1::2])
    return taps * fan_in > 2 and any(
        _spans_complex_lines((real + 1j * imaginary).reshape(fan_out, -1))
        for real, imaginary in packings
    )


def is_fourier_basis(weights: Array) -> bool:
    """Whether each filter is one pure tone, and there are enough tones for a DFT."""
    groups, taps, fan_in, fan_out = weights.shape
    if not _SHORTEST_DFT <= taps * fan_in <= groups * fan_out * 2:
        return False
    filters = weights[..., :_COLUMNS_TRIED].reshape(groups, taps * fan_in, -1)
    spectra = abs(np.fft.rfft(filters, axis=1))
    return bool(spectra.any() and ((spectra > _ROUNDING * spectra.max()).sum(1) <= 1).all())
