"""Tells from a real layer's weights whether it is a complex one, or a DFT."""

from __future__ import annotations

import numpy as np

from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.ties import ties

_ROUNDING = 1e-5
_COLUMNS_TRIED = 8
_SHORTEST_DFT = 8


def _products(some: Array, vectors: Array) -> Array:
    return np.asarray(
        some.reshape(len(some), vectors[0].size) @ vectors.reshape(len(vectors), -1).T
    )


def _squares(vectors: Array) -> Array:
    return np.asarray(np.einsum("ijk,ijk->i", vectors, vectors))


def _pairs_off(vectors: Array) -> bool:
    """Whether each vector has a twin as long as it and at right angles to it, as z and i·z are.

    They must read the same elements: the bands of a real filter bank are at right angles too.
    """
    products, squares = _products(vectors[:_COLUMNS_TRIED], vectors), _squares(vectors)
    own = squares[:_COLUMNS_TRIED, None]
    twins = (abs(products) <= _ROUNDING * own) & (abs(squares - own) <= _ROUNDING * own)
    read = (abs(vectors) > _ROUNDING * abs(vectors).max()).astype(np.float64)
    shared, counts = _products(read[:_COLUMNS_TRIED], read), _squares(read)
    twins &= (shared == counts) & (shared == counts[:_COLUMNS_TRIED, None])
    return bool(twins.any(1).all())


def _is_tied(filters: Array, real: slice, imaginary: slice) -> bool:
    """Whether each filter has another as its other part, perhaps with a whitening folded in."""
    p, q = (filters[:, part].reshape(len(filters), -1) for part in (real, imaginary))
    alive = np.flatnonzero(p.any(1))[:_COLUMNS_TRIED]
    return all(any(tie.is_complex for tie in ties(p, q, row)) for row in alive)


def is_complex_layer(weights: Array) -> bool:
    """For weights (groups, taps, in, out), with real and imaginary parts among the channels."""
    _, taps, fan_in, fan_out = weights.shape
    if fan_in % 2 or fan_out % 2 or np.count_nonzero(weights[0]) <= max(fan_in, fan_out):
        return False  # the last is a choice of channels, in which any two are twins
    if is_filter_bank(weights):
        return False
    filters = np.ascontiguousarray(weights[0].T, np.float64)  # as ONNX stores them
    if _pairs_off(filters) and _pairs_off(np.ascontiguousarray(filters.swapaxes(0, 1))):
        return True
    packings = np.s_[: fan_in // 2, fan_in // 2 :], np.s_[::2, 1::2]
    return taps * fan_in > 2 and any(_is_tied(filters, *parts) for parts in packings)


def _are_tones(weights: Array) -> bool:
    groups, taps, fan_in, _ = weights.shape
    filters = weights[..., :_COLUMNS_TRIED].reshape(groups, taps * fan_in, -1)
    spectra = abs(np.fft.rfft(filters, axis=1))
    return bool(spectra.any() and ((spectra > _ROUNDING * spectra.max()).sum(1) <= 1).all())


def is_filter_bank(weights: Array) -> bool:
    """Whether the filters are tones or Walsh's square waves, whose symmetries look complex."""
    _, taps, fan_in, _ = weights.shape
    if taps * fan_in < _SHORTEST_DFT:
        return False
    filters = weights[0].reshape(taps * fan_in, -1)[:, :_COLUMNS_TRIED].astype(np.float64)
    overlaps = np.triu(filters.T @ filters, 1)
    are_square = np.ptp(abs(filters)) == 0 and filters.shape[1] > 2 and not overlaps.any()
    return bool(are_square) or _are_tones(weights)


def is_fourier_basis(weights: Array) -> bool:
    """Whether each filter is one pure tone, and there are enough tones for a DFT."""
    groups, taps, fan_in, fan_out = weights.shape
    return _SHORTEST_DFT <= taps * fan_in <= groups * fan_out * 2 and _are_tones(weights)
