"""The backgrounds that have a name in place of data. See docs/formats.md."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcshap.data.numpy_files import Array
from onnxcshap.data.source import Source
from onnxcshap.errors import InputError

if TYPE_CHECKING:
    from onnxcshap.network import Network


@dataclass(frozen=True)
class PhaseScrambled:
    """Each sample's references are copies of itself, with every feature's phase turned at random.

    All samples get the same turns, so a sample's values do not depend on the others.
    """

    copies: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        whole = all(isinstance(number, int | np.integer) for number in (self.copies, self.seed))
        if not whole or self.copies < 1 or self.seed < 0:
            raise InputError("a phase-scrambled background needs 1 or more copies, and a seed ≥ 0")

    def of(self, network: Network, sample: Sequence[Array]) -> list[Array]:
        """The references of a sample, as (copies, size) for each explained input."""
        copies = {
            name: np.tile(row.astype(float), (self.copies, 1)).reshape(
                self.copies, *network.examples[name].shape
            )
            for name, row in zip(network.explained, sample, strict=False)
        }
        rng = np.random.default_rng(self.seed)
        for layout in network.layouts:
            real, imaginary = layout.parts(copies)
            # A feature's turns are evenly spaced, so their mean is zero and not just near it.
            steps = rng.random(real.shape).argsort(0)
            turns = (steps + rng.random(real.shape[1:])) / self.copies
            turned = (real + 1j * imaginary) * np.exp(2j * np.pi * turns)
            real[...], imaginary[...] = turned.real, turned.imag
        return [array.reshape(self.copies, -1) for array in copies.values()]


def named_background(background: Any) -> Any:
    """None for "zeros", `PhaseScrambled` for "phase-scrambled", and anything else as it is."""
    if not isinstance(background, str | os.PathLike) or os.path.exists(background):
        return background
    name, _, rest = os.fspath(background).partition(":")
    if name != "phase-scrambled":
        return None if (name, rest) == ("zeros", "") else background
    source = Source.of(Path(name), rest)
    if source.name or not source.options.keys() <= {"copies", "seed"}:
        raise InputError(f"{name} takes copies=N and seed=N, not {rest!r}")
    return PhaseScrambled(
        source.number("copies") or PhaseScrambled.copies, source.number("seed", least=0) or 0
    )


def shared_background(background: Any) -> Any:
    """`named_background`, for what needs the same references for every sample."""
    named = named_background(background)
    if isinstance(named, PhaseScrambled):
        raise InputError(
            "a phase-scrambled background differs for each sample, so only explain can take it"
        )
    return named
