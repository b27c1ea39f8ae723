"""Trains a network once, and keeps its ONNX file for the experiments that follow."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from experiments import networks
from experiments.data import Labelled, pairs
from models.digits.train import train
from models.layers import export_onnx

_BATCH = 32
_PEAK_LEARNING_RATE = 1e-2


def _kept(
    folder: Path, name: str, data: Labelled, shape: tuple[int, ...], make: Callable[[], nn.Module]
) -> Path:
    """The file's name tells the data and the code apart, so a stale network is never reused."""
    sources = [Path(file).read_bytes() for file in (__file__, networks.__file__)]
    digest = hashlib.sha256(b"".join([data.x.tobytes(), data.labels.tobytes(), *sources]))
    path = folder / f"{name}-{digest.hexdigest()[:8]}.onnx"
    if not path.exists():
        print(f"training {path}", file=sys.stderr)
        torch.manual_seed(0)
        unfinished = path.with_suffix(".part")
        export_onnx(make(), shape, unfinished)
        unfinished.replace(path)
    return path


def _turned(x: Tensor) -> Tensor:
    """Turns the phase of each of the two sources at random."""
    z = torch.view_as_complex(x).unflatten(1, (2, -1))
    turns = torch.exp(2j * torch.pi * torch.rand(len(z), 2, 1, 1, 1))
    return torch.view_as_real((z * turns).flatten(1, 2))


def two_source_resnet(training: Labelled, classes: int, steps: int, folder: Path) -> Path:
    """Names the classes of both samples of a pair. The loss and optimiser are the paper's."""
    channels, *rest = training.x.shape[1:]

    def make() -> nn.Module:
        network, rng = networks.small_resnet(2 * channels, classes), np.random.default_rng(0)
        optimizer = torch.optim.Adam(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_LEARNING_RATE, steps)
        for _ in range(steps):
            batch = pairs(training, _BATCH, rng)
            present = nn.functional.one_hot(torch.from_numpy(batch.labels), classes).sum(1).float()
            logits = network(_turned(torch.from_numpy(batch.x)))
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, present).backward()
            optimizer.step()
            schedule.step()
        return network

    return _kept(folder, f"resnet-{steps}", training, (2 * channels, *rest), make)


def digits_network(training: Labelled, activation: str, folder: Path) -> Path:
    def make() -> nn.Module:
        network = networks.small_digits_cnn(activation)
        train(network, torch.from_numpy(training.x), torch.from_numpy(training.labels))
        return network

    return _kept(folder, activation, training, training.x.shape[1:], make)
