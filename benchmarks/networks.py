"""The networks that are timed, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from models.digits.network import DIGIT_SHAPE, digits_cnn
from models.layers import (
    Chain,
    Classifier,
    ComplexBatchNorm,
    CReLU,
    GlobalAveragePool,
    MagnitudePool,
    Residual,
    complex_conv,
    complex_dense,
)

CLASSES = 10


def normalised_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Chain:
    conv = complex_conv(inputs, outputs, kernel, stride, bias=False)
    for weight in conv.parameters():
        # He's variance, shared between the two parts, keeps the signal alive through 18 layers.
        nn.init.kaiming_normal_(weight, nonlinearity="linear")
    return Chain(conv, ComplexBatchNorm(outputs))


def basic_block(inputs: int, outputs: int) -> Chain:
    stride = 1 if inputs == outputs else 2
    branch = Chain(
        normalised_conv(inputs, outputs, 3, stride), CReLU(), normalised_conv(outputs, outputs, 3)
    )
    shortcut = Chain() if inputs == outputs else normalised_conv(inputs, outputs, 1, stride)
    return Chain(Residual(branch, shortcut), CReLU())


def resnet18() -> Classifier:
    stem = [normalised_conv(4, 64, 7, stride=2), CReLU(), MagnitudePool(3, 2, padding=1)]
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = [basic_block(inputs, outputs) for inputs, outputs in pairwise(widths)]
    return Classifier(*stem, *blocks, GlobalAveragePool(), complex_dense(512, CLASSES))


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    default_references: int


NETWORKS = {
    "cnn": Network(digits_cnn, DIGIT_SHAPE, default_references=100),
    "resnet18": Network(resnet18, (4, 100, 100, 2), default_references=16),
}
