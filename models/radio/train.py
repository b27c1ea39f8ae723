"""Train the modulation classifier on simulated frames, and write it beside this file.

From the repository root: python -m models.radio.train
"""

import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from models.layers import export_onnx
from models.radio.network import FRAME_SHAPE, ModulationClassifier
from models.radio.signals import CLASSES, FRAME, burst, noise

FOLDER = Path(__file__).parent
SEED = 0
STEPS = 3000
BATCH = 48
PEAK_LEARNING_RATE = 6e-3
SNR_DB = (5, 25)  # over the whole band that is sampled
GAIN_DB = 2  # either way
OFFSET = 0.005  # cycles per sample, either way
TEST_FRAMES = 3000


def frames(
    count: int, rng: np.random.Generator, snr_db: tuple[float, float] = SNR_DB
) -> tuple[Tensor, Tensor]:
    """New frames and their labels. The classes take turns."""
    labels, made = np.arange(count) % len(CLASSES), []
    for label in labels:
        frame = burst(CLASSES[label], FRAME, rng.uniform(-OFFSET, OFFSET), rng)
        frame += noise(FRAME, rng) * 10 ** (-rng.uniform(*snr_db) / 20)
        frame *= 10 ** (rng.uniform(-GAIN_DB, GAIN_DB) / 20)
        made.append([frame.real, frame.imag])
    return torch.from_numpy(np.array(made, np.float32)), torch.from_numpy(labels)


def train(network: nn.Module, rng: np.random.Generator) -> None:
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, STEPS)
    for _ in range(STEPS):
        x, labels = frames(BATCH, rng)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), labels).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(network: nn.Module, x: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([network(batch).argmax(1) for batch in x.split(BATCH)])
    return float((predictions == labels).float().mean())


def main() -> None:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)
    network, start = ModulationClassifier(), time.process_time()
    train(network, np.random.default_rng(SEED))
    print(f"trained on {STEPS * BATCH:,} frames in {time.process_time() - start:.0f} s")
    rng = np.random.default_rng(SEED + 1)
    for snr_db in (0, 5, 10, 20):
        score = accuracy(network, *frames(TEST_FRAMES, rng, (snr_db, snr_db)))
        print(f"accuracy on {TEST_FRAMES:,} new frames at {snr_db} dB: {score:.1%}")
    export_onnx(network, FRAME_SHAPE, FOLDER / "model.onnx")


if __name__ == "__main__":
    main()
