"""What a receiver may do to a signal: turn its phase, detune it, scale it and delay it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.legend import (
    CYCLES,
    FRAMES,
    FREQUENCY,
    HERTZ,
    SECONDS,
    TIME,
    Axes,
    named,
    place_of,
    prefixed,
)
from onnxcshap.plumbing.arrays import Array

# Each in the order in which its steps are kept, where a model is too slow for all.
# One radian comes first, since no symmetry of a quarter or half turn hides it.
_RADIANS = (1.0, *map(math.radians, (15, 180, 5, 90, 30)))
_DECIBELS = (6.0, -6.0, -20.0, 20.0, -1.0, 1.0, -3.0, 3.0)
_CYCLES_PER_SAMPLE = (1e-2, 1e-3, 1e-1, -1e-2, 3e-2, 3e-3, 1e-4)
_BINS = (1, 4, -1, 2, 16)
_SAMPLES = (1, 16, 4, 64, 2, 256)
_FRAMES = (1, 4, 2, 16)

UNDEFINED_PHASE = "no input is known to be complex, so there is no phase to turn"


@dataclass(frozen=True)
class Setting:
    """The signal that is distorted."""

    axes: Axes
    is_complex: bool
    rate: float | None
    frames: int  # of a stream, which is delayed where a lone sample is rotated; else 0

    @property
    def tick(self) -> float:
        """From one of the recording's samples to the next."""
        return 1 / (self.rate or 1)

    @property
    def is_sampled(self) -> bool:
        """Whether its time axis counts the recording's samples, and not frames."""
        time = named(self.axes, TIME)
        is_timed = time is not None and time.unit != FRAMES and math.isclose(time.step, self.tick)
        return is_timed and not named(self.axes, FREQUENCY)


@dataclass(frozen=True)
class Distortion:
    """`apply(values, axes, step)` serves for the output too. None means that it cannot follow."""

    action: str
    verbs: tuple[str, str]  # such as "turns" and "turned"
    unit: str
    steps: Sequence[float]
    apply: Callable[[Array, Axes, float], Array | None]
    moves_decisions: bool = False  # whether a frame's decision is expected in another frame

    def text(self, step: float) -> str:
        if self.unit == "rad":
            return f"{math.degrees(step):.0f}°"
        if self.unit in (SECONDS, HERTZ, CYCLES, "dB"):
            unit, factor = prefixed(self.unit, step)
            return f"{step / factor:{'+' * (self.unit != SECONDS)}.4g} {unit}"
        return counted(round(step), self.unit[:-1])


def _along(values: Array, axes: Axes, name: str) -> Array:
    return values.reshape([-1 if axis.name == name else 1 for axis in axes])


def _shifted(values: Array, place: int, count: int, wraps: bool) -> Array:
    moved = np.roll(values, count, place)
    if not wraps:
        np.moveaxis(moved, place, 0)[slice(count) if count > 0 else slice(count, None)] = 0
    return moved


def phase(setting: Setting) -> Distortion | str:
    def turned(values: Array, axes: Axes, radians: float) -> Array | None:
        return values * np.exp(1j * radians) if np.iscomplexobj(values) else None

    if not setting.is_complex:
        return UNDEFINED_PHASE
    return Distortion("turning the input's phase", ("turns", "turned"), "rad", _RADIANS, turned)


def gain(setting: Setting) -> Distortion:
    def scaled(values: Array, axes: Axes, decibels: float) -> Array:
        return np.asarray(values * 10 ** (decibels / 20))

    return Distortion("scaling the input", ("scales", "scaled"), "dB", _DECIBELS, scaled)


def _detuned(values: Array, axes: Axes, offset: float) -> Array | None:
    """A spectrogram's frames also turn, each by the phase that the offset has reached."""
    time, place = named(axes, TIME), place_of(axes, FREQUENCY)
    turns = time is not None and time.unit != FRAMES and np.iscomplexobj(values)
    if place is not None:
        values = _shifted(values, place, round(offset / axes[place].step), axes[place].wraps)
    if time and turns:
        elapsed = time.step * np.arange(time.length)
        values = values * _along(np.exp(2j * np.pi * offset * elapsed), axes, TIME)
    return values if turns or place is not None else None


def frequency(setting: Setting) -> Distortion | str | None:
    unit = HERTZ if setting.rate else CYCLES
    if bins := named(setting.axes, FREQUENCY):
        steps = [count * bins.step for count in _BINS if 2 * abs(count) < bins.length]
    elif not named(setting.axes, TIME):
        return None
    elif not setting.is_complex:
        return "the input is real and is no spectrum, so it has no carrier to offset"
    elif not setting.is_sampled:
        return "the time between the input's values is not known; give a recording, or --hop"
    else:
        steps = [cycles / setting.tick for cycles in _CYCLES_PER_SAMPLE]
    action = "offsetting the input's frequency"
    return Distortion(action, ("shifts", "shifted"), unit, steps, _detuned) if steps else None


def delay(setting: Setting) -> Distortion | str | None:
    def delayed(values: Array, axes: Axes, lag: float) -> Array | None:
        if (place := place_of(axes, TIME)) is not None:
            count = round(lag / axes[place].step)
            return _shifted(values, place, count, not setting.frames) if count else None
        if not ((bins := named(axes, FREQUENCY)) and np.iscomplexobj(values)):
            return None
        ramp = np.exp(-2j * np.pi * (bins.coordinates() - bins.start) * lag)
        return np.asarray(values * _along(ramp, axes, FREQUENCY))

    time, bins = named(setting.axes, TIME), named(setting.axes, FREQUENCY)
    if time:
        counts = _SAMPLES if setting.is_sampled else _FRAMES
        steps = [count * time.step for count in counts if 2 * count <= time.length]
    elif bins and setting.is_complex:
        steps = [count * setting.tick for count in _SAMPLES if 2 * count <= bins.length]
    else:
        return "the input is one spectrum of magnitudes, which shows no time" if bins else None
    unit = time.unit if time else SECONDS if setting.rate else "samples"
    words = "delaying the input", ("delays", "moved")
    return Distortion(*words, unit, steps, delayed, moves_decisions=True) if steps else None


# Each gives the distortion; or why it has no meaning; or None, for an input that is no signal.
DISTORTIONS: dict[str, Callable[[Setting], Distortion | str | None]] = {
    "phase": phase,
    "frequency": frequency,
    "gain": gain,
    "time shift": delay,
}
