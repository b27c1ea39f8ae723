"""The networks that the experiments train."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

from models.layers import (
    Chain,
    Classifier,
    CReLU,
    Flatten,
    GlobalAveragePool,
    MagnitudePool,
    ModReLU,
    Pair,
    Residual,
    complex_conv,
    complex_dense,
    magnitude,
)


class PartNorm(nn.Module):
    """Batch norm of each part by itself."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.real_norm, self.imag_norm = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        return self.real_norm(real), self.imag_norm(imag)


class Cardioid(nn.Module):
    """Scales a value by (1 + cos of its phase) / 2 (Virtue et al., 2017)."""

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        gain = 0.5 + 0.5 * real / (magnitude(real, imag) + 1e-6)
        return gain * real, gain * imag


class ImageModReLU(ModReLU):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.bias = nn.Parameter(self.bias.detach()[..., None])


class MultiLabel(Classifier):
    """Each class has its own log-odds, which can be negative: a real part, and not a magnitude."""

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.body(x[..., 0], x[..., 1])[0]
        return logits


def _normalised(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Chain:
    return Chain(complex_conv(inputs, outputs, kernel, stride, bias=False), PartNorm(outputs))


def _halving_block(inputs: int, outputs: int) -> Chain:
    branch = Chain(_normalised(inputs, outputs, 3, 2), CReLU(), _normalised(outputs, outputs, 3))
    return Chain(Residual(branch, _normalised(inputs, outputs, 1, 2)), CReLU())


def small_resnet(channels: int, classes: int) -> MultiLabel:
    stem = [_normalised(channels, 16, 3), CReLU(), MagnitudePool(2, 2)]
    blocks = [_halving_block(*widths) for widths in pairwise((16, 24, 48))]
    return MultiLabel(*stem, *blocks, GlobalAveragePool(), complex_dense(48, classes))


ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "modReLU": ImageModReLU,
    "cardioid": lambda channels: Cardioid(),
}


def small_digits_cnn(activation: str) -> Classifier:
    """It has no pool, so that the order of the parts matters only in its activations."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((1, 8, 16, 32)):
        layers += [complex_conv(inputs, outputs, 3, stride=2), ACTIVATIONS[activation](outputs)]
    return Classifier(*layers, Flatten(), complex_dense(32 * 4 * 4, 10))
