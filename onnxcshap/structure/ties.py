"""Tells a complex product from one with a wrong sign, by how its four real maps are tied.

Two results read a real part through weights P (2 × n) and an imaginary part through Q. In a
complex product, Q = T·P for one 2×2 matrix T, a quarter turn. A whitening before or after the layer
changes T, but its eigenvalues stay off the real axis. A wrong sign or a lost term, in four products
or in Gauss's three, keeps the tie and makes them real. A real layer has no tie at all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxcshap.plumbing.arrays import Array

_LOOSEST_TIE = 0.03  # weights that were rounded to 8 bits one by one
_CHANCE = 1e-10  # that unrelated weights pass for tied
_INDEPENDENT = 0.01  # the least squared sine between two filters that count as two
_FAINT = 0.01  # of a row's largest weight
_FEWEST_PAIRS = 3
MOST_PAIRS = 256


@dataclass(frozen=True)
class Tie:
    rows: tuple[int, int]
    turn: Array  # T
    misfit: float = 0

    @property
    def is_complex(self) -> bool:
        centred = self.turn - np.trace(self.turn) / 2 * np.eye(2)
        return bool(np.linalg.det(centred) > (self.misfit + 1e-6) * np.square(centred).sum())

    @property
    def is_conjugate(self) -> bool:
        """If the real part comes first among both the sources and the results."""
        return bool(self.turn[1, 0] < 0)

    @property
    def is_plain(self) -> bool:
        """Whether it is made by signs alone, with no whitening."""
        return bool(abs(self.turn - np.rint(self.turn)).max() < _LOOSEST_TIE / 3)

    def __str__(self) -> str:
        return str((np.round(self.turn, 2) + 0).tolist())


def _beyond(vectors: Array, direction: Array) -> Array:
    """What is left of the vectors at right angles to a direction."""
    return np.asarray(vectors - np.outer(vectors @ direction, direction) / (direction @ direction))


def _telling_pairs(real: Array, imaginary: Array, row: int) -> int:
    """How many weights of a row could break a tie. One that repeats, as under a mean, counts once,
    and the faint tail of a filter not at all."""
    mix = np.cos(np.arange(2 * len(real)))[:, None]  # equal columns get equal sums
    _, distinct = np.unique((np.vstack([real, imaginary]) * mix).sum(0), return_index=True)
    sizes = abs(np.stack([real[row, distinct], imaginary[row, distinct]]))
    return int((sizes > _FAINT * sizes.max(initial=0)).sum(1).min())


def _may_be_tied(real: Array, own: Array, other: Array) -> bool:
    """Whether some row lies about in the plane of these two. A real layer's rows fail quickly."""
    if not own.any():
        return False
    (wanted,) = _beyond(other[None], own)
    squares = np.einsum("ij,ij->i", real, real)
    lengths = squares - (real @ own) ** 2 / (own @ own)
    is_near = (real @ wanted) ** 2 > (1 - 2 * _LOOSEST_TIE**2) * lengths * (wanted @ wanted)
    return bool((is_near & (lengths > 1e-7 * squares)).any())


def ties(real: Array, imaginary: Array, row: int) -> Iterator[Tie]:
    """With each row that could be this one's other part. The arrays hold, for each result, the
    weights on the real and on the imaginary parts."""
    real, imaginary = real[:, :MOST_PAIRS], imaginary[:, :MOST_PAIRS]
    own, other = real[row], imaginary[row]
    if (
        not _may_be_tied(real, own, other)
        or (pairs := _telling_pairs(real, imaginary, row)) < _FEWEST_PAIRS
    ):
        return
    (wanted,), offered = _beyond(other[None], own), _beyond(real, own)
    if wanted @ wanted < _INDEPENDENT * (other @ other):
        return
    allowed = min(_LOOSEST_TIE, _CHANCE ** (1 / (2 * (pairs - 2))))
    lengths = np.square(offered).sum(1)
    fits = np.square(_beyond(offered, wanted)).sum(1) < allowed**2 * lengths
    for partner in np.flatnonzero(fits & (lengths > 1e-6 * np.square(real).sum(1))):
        first, second = sorted((row, int(partner)))
        p, q = real[[first, second]], imaginary[[first, second]]
        turn = np.linalg.lstsq(p.T, q.T, rcond=None)[0].T
        scales = np.linalg.norm(np.hstack([p, q]), axis=1)
        misfit = float((np.linalg.norm(q - turn @ p, axis=1) / scales).max())
        if misfit < allowed:
            yield Tie((first, second), turn, misfit)
