"""Simulate a capture, and write it beside this file with a background and the class names.

From the repository root: python -m models.radio.record
"""

from pathlib import Path

import numpy as np
import sigmf

from models.radio.signals import BANDWIDTH, CLASSES, FRAME, Signal, burst, noise, tone

FOLDER = Path(__file__).parent
SEED = 2
SAMPLE_RATE = 1e6
CENTRE = 868e6
FRAMES = 32
REFERENCES = 8
NOISE_DB = -15  # beside a burst
# The first frame, the number of frames, and the carrier's offset in hertz.
BURSTS = {
    "BPSK": (2, 4, 1500),
    "GFSK": (8, 4, -2000),
    "QPSK": (14, 9, 800),
    "16QAM": (25, 5, -1200),
}
INTERFERER = 17, 3, 78_125
INTERFERER_DB = -6
INTERFERER_WIDTH = 4000  # of its annotation, in hertz


def _receiver_noise(length: int, rng: np.random.Generator) -> Signal:
    return noise(length, rng) * 10 ** (NOISE_DB / 20)


def write_capture(rng: np.random.Generator) -> None:
    samples, annotations = _receiver_noise(FRAMES * FRAME, rng), []
    for label, (first, frames, offset) in (BURSTS | {"interferer": INTERFERER}).items():
        start, length, frequency = first * FRAME, frames * FRAME, offset / SAMPLE_RATE
        if label in BURSTS:
            wave, width = burst(label, length, frequency, rng), BANDWIDTH * SAMPLE_RATE
        else:
            wave, width = tone(length, frequency) * 10 ** (INTERFERER_DB / 20), INTERFERER_WIDTH
        samples[start : start + length] += wave
        fields = {
            "core:label": label,
            "core:freq_lower_edge": CENTRE + offset - width / 2,
            "core:freq_upper_edge": CENTRE + offset + width / 2,
        }
        annotations.append((start, length, fields))

    data = FOLDER / "capture.sigmf-data"
    samples.astype("<c8").tofile(data)
    about = {
        "core:datatype": "cf32_le",
        "core:sample_rate": SAMPLE_RATE,
        "core:description": "Simulated: four bursts, and a tone that interferes with one.",
    }
    recording = sigmf.SigMFFile(data_file=data, global_info=about)
    recording.add_capture(0, {"core:frequency": CENTRE})
    for annotation in annotations:
        recording.add_annotation(*annotation)
    recording.tofile(data.with_suffix(".sigmf-meta"), overwrite=True)


def main() -> None:
    rng = np.random.default_rng(SEED)
    write_capture(rng)
    quiet = _receiver_noise(REFERENCES * FRAME, rng).reshape(REFERENCES, FRAME)
    np.savez(FOLDER / "background.npz", x=np.stack([quiet.real, quiet.imag], 1, dtype=np.float32))
    (FOLDER / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES), encoding="utf-8")


if __name__ == "__main__":
    main()
