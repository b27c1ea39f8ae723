"""Simulated radio signals at baseband. Frequencies are in cycles per sample."""

import numpy as np
from numpy.typing import NDArray
from scipy.signal import upfirdn
from scipy.signal.windows import gaussian

Signal = NDArray[np.complex128]

CLASSES = ("noise", "carrier", "BPSK", "QPSK", "16QAM", "GFSK")
FRAME = 512  # samples, that the classifier takes at once
SAMPLES_PER_SYMBOL = 4
ROLL_OFF = 0.35
BANDWIDTH = (1 + ROLL_OFF) / SAMPLES_PER_SYMBOL
_PULSE_SYMBOLS = 12
_LEVELS = np.array([-3, -1, 1, 3])
_CONSTELLATIONS = {
    "BPSK": np.array([-1, 1]),
    "QPSK": np.array([1, 1j, -1, -1j]),
    "16QAM": (_LEVELS[:, None] + 1j * _LEVELS).ravel(),
}


def _root_raised_cosine() -> NDArray[np.float64]:
    """From its spectrum, which is flat and then falls as a quarter of a cosine."""
    frequencies = np.fft.rfftfreq(_PULSE_SYMBOLS * SAMPLES_PER_SYMBOL, 1 / SAMPLES_PER_SYMBOL)
    fallen = np.clip((frequencies - (1 - ROLL_OFF) / 2) / ROLL_OFF, 0, 1)
    return np.fft.fftshift(np.fft.irfft(np.cos(np.pi / 2 * fallen)))


_PULSE = _root_raised_cosine()
_SMOOTHING = gaussian(2 * SAMPLES_PER_SYMBOL + 1, 0.265 * SAMPLES_PER_SYMBOL)  # BT = 0.5


def tone(length: int, frequency: float, phase: float = 0.0) -> Signal:
    return np.exp(1j * (2 * np.pi * frequency * np.arange(length) + phase))


def noise(length: int, rng: np.random.Generator) -> Signal:
    """White, with a power of 1."""
    return (rng.standard_normal(length) + 1j * rng.standard_normal(length)) / np.sqrt(2)


def burst(kind: str, length: int, offset: float, rng: np.random.Generator) -> Signal:
    """With a power of 1, random symbols, and a random phase and symbol timing."""
    if kind == "noise":
        return np.zeros(length, complex)
    count = length // SAMPLES_PER_SYMBOL + 2 * _PULSE_SYMBOLS
    if kind == "carrier":
        wave = np.ones(count * SAMPLES_PER_SYMBOL)
    elif kind == "GFSK":  # each bit turns the phase by half a turn, one way or the other
        bits = np.repeat(rng.choice([-1, 1], count), SAMPLES_PER_SYMBOL)
        steps = np.convolve(bits, _SMOOTHING / _SMOOTHING.sum())
        wave = np.exp(1j * np.pi / SAMPLES_PER_SYMBOL * steps.cumsum())
    else:
        wave = upfirdn(_PULSE, rng.choice(_CONSTELLATIONS[kind], count), SAMPLES_PER_SYMBOL)
    wave = wave[len(_PULSE) + rng.integers(SAMPLES_PER_SYMBOL) :][:length]
    carrier = tone(length, offset, rng.uniform(0, 2 * np.pi))
    return wave / np.sqrt(np.mean(abs(wave) ** 2)) * carrier
