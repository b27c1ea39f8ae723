"""Backgrounds: where the references of a call come from. See docs/formats.md."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.samples import Samples
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.network import Network, Wrapping

_FEW_FEATURES = 36  # a 6×6 matrix
_NO_CHANCE = 8  # zeros in a row


class Background:
    """One reference of zeros, unless a subclass says otherwise."""

    is_shared = True  # by all samples; or else each has references of its own

    def __str__(self) -> str:
        return "zeros"

    def count(self, network: Network) -> int:
        """Of one sample's references. Raises if the network cannot take them."""
        return 1

    def rows(self, network: Network, samples: Points | None = None) -> list[Array]:
        """(references, size) for each explained input: all samples', or each one's in turn."""
        return [np.zeros((1, node.size), np.float32) for node in network.explained.values()]

    def check_samples(self, network: Network, count: int) -> None:
        """Raises if it has no references for a call with so many samples."""

    def averaged(self) -> Background:
        """With the mean as the one reference."""
        return _Mean(self)


class Given(Background):
    def __init__(self, given: Samples, file: str = "") -> None:
        self.file = file
        # A copy, because the references' activations are kept and must go on matching it.
        self.given = replace(given, arrays={name: a.copy() for name, a in given.arrays.items()})
        self._wrapped: tuple[Wrapping | None, Samples] = None, self.given

    def __str__(self) -> str:
        count = max(map(len, self.given.arrays.values()))
        if count == 1:
            return self.file or "one reference"
        return f"{count:,} references" + f" from {self.file}" * bool(self.file)

    def count(self, network: Network) -> int:
        base = network.wrapping.base if network.wrapping else network
        for name in [name for name in base.explained if name in self.given.examples]:
            theirs, ours = self.given.examples[name].shape, base.examples[name].shape
            if theirs != ours:
                raise InputError(
                    f"{name!r} has shape {ours} in the input, but {theirs} in the background"
                )
        return len(self.rows(network)[0])

    def rows(self, network: Network, samples: Points | None = None) -> list[Array]:
        last, wrapping = self._wrapped, network.wrapping
        if last[0] is not wrapping:
            last = self._wrapped = wrapping, self.given.wrapped(wrapping, "background")
        return last[1].rows(list(network.explained), (), "background")


class Own(Given):
    """One reference for each sample, in the samples' order."""

    is_shared = False

    def __str__(self) -> str:
        return "each sample's own reference" + f" from {self.file}" * bool(self.file)

    def count(self, network: Network) -> int:
        super().count(network)
        return 1

    def check_samples(self, network: Network, count: int) -> None:
        if (references := len(self.rows(network)[0])) != count:
            raise InputError(f"there are {count} samples, but paired references for {references}")

    def rows(self, network: Network, samples: Points | None = None) -> list[Array]:
        return [rows[samples.places] if samples else rows for rows in super().rows(network)]

    def averaged(self) -> Background:
        return self


@dataclass(frozen=True)
class Paired(Background):
    """Each sample's own reference, such as the clean recording of a noisy one. `references` is in
    any form that the inputs can take, with as many samples."""

    references: Any
    is_shared = False


@dataclass(frozen=True, eq=False)
class _Mean(Background):
    of: Background

    def __str__(self) -> str:
        return f"the mean of {self.of}"

    def count(self, network: Network) -> int:
        if self.of.count(network) > 1 and network.has_tokens:
            raise InputError(
                "tokens have no mean; give one reference, or a method that averages over them, "
                "such as expected-deeplift"
            )
        return 1

    def rows(self, network: Network, samples: Points | None = None) -> list[Array]:
        with np.errstate(invalid="ignore"):  # of the values that are not missing
            return [
                np.nansum(rows, 0, np.float64, keepdims=True) / (~np.isnan(rows)).sum(0)
                for rows in self.of.rows(network)
            ]


def _check_draws(name: str, copies: int, seed: int) -> None:
    whole = all(isinstance(number, int | np.integer) for number in (copies, seed))
    if not whole or copies < 1 or seed < 0:
        raise InputError(f"a {name} background needs 1 or more copies, and a seed ≥ 0")


@dataclass(frozen=True)
class Noise(Background):
    """Gaussian noise. `level` is a feature's RMS magnitude, or else in decibels above each sample's
    own, as in "-20dB". All samples get the same draws."""

    level: float | str = "-20dB"
    copies: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        _check_draws("noise", self.copies, self.seed)
        object.__setattr__(self, "is_shared", not str(self.level).lower().endswith("db"))
        with np.errstate(over="ignore"), contextlib.suppress(ValueError):
            if 0 < self._gain < math.inf:
                return
        raise InputError(f"the noise's level must be above 0, or such as -20dB, not {self.level!r}")

    def __str__(self) -> str:
        return f"{self.copies:,} draws of noise at {self.level}"

    @property
    def _gain(self) -> float:
        text = str(self.level)
        return float(text) if self.is_shared else float(np.power(10, float(text[:-2]) / 20))

    def count(self, network: Network) -> int:
        if network.has_tokens:
            raise InputError("tokens cannot be noise; give a background of tokens")
        return self.copies

    def rows(self, network: Network, samples: Points | None = None) -> list[Array]:
        rng, found = np.random.default_rng(self.seed), {}
        for name, node in network.explained.items():
            found[name] = self._gain * rng.standard_normal((self.copies, node.size), np.float32)
        pairs = {name: layout.names for layout in network.layouts for name in layout.names}
        if self.is_shared:  # a complex feature's power is that of its two parts
            return [rows / math.sqrt(1 + (name in pairs)) for name, rows in found.items()]
        assert samples is not None
        given = zip(network.explained, samples.explained, strict=True)
        powers = {name: np.square(rows, dtype=float).mean(1) for name, rows in given}
        levels = [
            np.sqrt(np.mean([powers[n] for n in pairs.get(name, [name])], 0)) for name in found
        ]
        return list(map(np.kron, [level[:, None] for level in levels], found.values()))

    def averaged(self) -> Background:
        raise InputError("the mean of noise is zero; use a method that takes each reference")


def _real_channels(imaginary: Array) -> Array:
    """The features that are real by nature among complex ones, as a coherency matrix's diagonal is.

    One zero may be chance, but not a whole plane or row of them, nor one among a few features.
    """
    is_real, found = imaginary == 0, np.zeros(imaginary.shape, bool)
    if is_real.all() or is_real.size <= _FEW_FEATURES:
        return found if is_real.all() else np.asarray(is_real)
    axes = range(imaginary.ndim)
    for along in (part for cut in axes for part in (axes[:cut], axes[cut:])):
        if math.prod(imaginary.shape[axis] for axis in along) >= _NO_CHANCE:
            found |= is_real.all(tuple(along), keepdims=True)
    return found


@dataclass(frozen=True)
class PhaseScrambled(Background):
    """Each sample's references are copies of itself, with every feature's phase turned at random.

    All samples get the same turns, so a sample's values do not depend on the others.
    """

    copies: int = 16
    seed: int = 0
    is_shared = False

    def __post_init__(self) -> None:
        _check_draws("phase-scrambled", self.copies, self.seed)

    def __str__(self) -> str:
        return f"{self.copies:,} phase-scrambled copies"

    def count(self, network: Network) -> int:
        if not network.layouts:
            raise InputError(
                "a phase-scrambled background needs a complex input, and this one is real"
            )
        return self.copies

    def rows(self, network: Network, samples: Points | None = None) -> list[Array]:
        assert samples is not None
        each = [self.of(network, sample) for sample in zip(*samples.explained, strict=True)]
        return list(map(np.concatenate, zip(*each, strict=True)))

    def averaged(self) -> Background:
        raise InputError(
            "the mean of phase-scrambled copies is zero; use a method that takes each reference, "
            "such as expected-deeplift"
        )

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
            turns = np.where(_real_channels(imaginary[0]), 0, turns)
            turned = (real + 1j * imaginary) * np.exp(2j * np.pi * turns)
            real[...], imaginary[...] = turned.real, turned.imag
        return [array.reshape(self.copies, -1) for array in copies.values()]


def file_name(data: Any) -> str:
    """Without its folders and options. Empty if the data is no path."""
    return Source.parse(data).path.name if isinstance(data, str | os.PathLike) else ""


def named_background(background: Any) -> Any:
    """None for "zeros", a `Background` for another name, and anything else as it is."""
    if not isinstance(background, str | os.PathLike) or os.path.exists(background):
        return background
    name, _, rest = os.fspath(background).partition(":")
    if name == "paired":
        if not rest:
            raise InputError("a paired background needs its data, as in paired:clean.npz")
        return Paired(rest)
    if name not in ("noise", "phase-scrambled"):
        return None if (name, rest) == ("zeros", "") else background
    source, is_noise = Source.of(Path(name), rest), name == "noise"
    if source.name or not source.options.keys() <= {"copies", "seed", *["level"] * is_noise}:
        raise InputError(f"{name} takes {'level=L, ' * is_noise}copies=N and seed=N, not {rest!r}")
    draws = source.number("copies") or PhaseScrambled.copies, source.number("seed", least=0) or 0
    if is_noise:
        return Noise(source.options.get("level", Noise.level), *draws)
    return PhaseScrambled(*draws)


def shared_background(background: Any) -> Any:
    """`named_background`, for what needs the same references for every sample."""
    named = named_background(background)
    if isinstance(named, Background) and not named.is_shared:
        raise InputError("this background differs for each sample, so only explain can take it")
    return named
