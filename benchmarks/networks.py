"""The networks that are timed, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from benchmarks.contenders import PAIRS_PER_BATCH
from models.digits.network import DIGIT_SHAPE, digits_cnn
from models.layers import (
    Chain,
    Classifier,
    ComplexAttention,
    ComplexBatchNorm,
    ComplexLayerNorm,
    ComplexProduct,
    CReLU,
    EachPart,
    Flatten,
    GlobalAveragePool,
    IqClassifier,
    MagnitudePool,
    ModReLU,
    PositionCode,
    Residual,
    Skip,
    complex_conv,
    complex_dense,
    complex_map,
)

CLASSES = 10
MODULATIONS = 24  # as in RadioML 2018
UNET_SIZE = 128


def he_initialised(layer: ComplexProduct) -> ComplexProduct:
    """He's variance, shared between the two parts, keeps the signal alive through many layers."""
    for weight in layer.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight, nonlinearity="linear")
    return layer


def normalised_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Chain:
    conv = he_initialised(complex_conv(inputs, outputs, kernel, stride, bias=False))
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


def double_conv(inputs: int, outputs: int) -> Chain:
    first, second = normalised_conv(inputs, outputs, 3), normalised_conv(outputs, outputs, 3)
    return Chain(first, CReLU(), second, CReLU())


def unet_level(inputs: int, width: int, levels_below: int) -> Chain:
    if not levels_below:
        return double_conv(inputs, width)
    up = complex_map(partial(nn.ConvTranspose2d, 2 * width, width, 2, stride=2))
    below = Chain(MagnitudePool(2, 2), unet_level(width, 2 * width, levels_below - 1), up)
    return Chain(double_conv(inputs, width), Skip(below), double_conv(2 * width, width))


def unet() -> Classifier:
    """Four levels of 16 to 128 channels. The output is the magnitude image, flattened."""
    return Classifier(unet_level(1, 16, levels_below=3), complex_conv(16, 1, 1), Flatten())


def iq_network() -> Classifier:
    """The seven convolutions of O'Shea et al. (2018), with 32 complex channels for 64 real ones."""
    features: list[nn.Module] = []
    for inputs, outputs in pairwise((1, *[32] * 7)):
        conv = he_initialised(complex_map(partial(nn.Conv1d, inputs, outputs, 3, padding=1)))
        features += [conv, ModReLU(outputs), EachPart(partial(torch.avg_pool1d, kernel_size=2))]
    head = [Flatten(), complex_dense(256, 128), CReLU(), complex_dense(128, MODULATIONS)]
    return IqClassifier(*features, *head)


def transformer_block(width: int) -> Chain:
    attention = Chain(ComplexLayerNorm(width), ComplexAttention(width, heads=4))
    widen, narrow = complex_dense(width, 4 * width), complex_dense(4 * width, width)
    dense = Chain(ComplexLayerNorm(width), widen, CReLU(), narrow)
    return Chain(Residual(attention, Chain()), Residual(dense, Chain()))


def transformer() -> Classifier:
    embedding = [complex_dense(16, 64), PositionCode(tokens=64, width=64)]
    blocks = [transformer_block(64) for _ in range(3)]
    head = [ComplexLayerNorm(64), EachPart(partial(torch.mean, dim=1)), complex_dense(64, CLASSES)]
    return Classifier(*embedding, *blocks, *head)


def odd_cnn() -> Classifier:
    """No size is a multiple of a vector's length, and the first pool drops a row and a column."""
    features: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 11, 23, 37)):
        features += [complex_conv(inputs, outputs, 3), CReLU(), MagnitudePool(2, 2)]
    head = [Flatten(), complex_dense(37 * 4 * 5, 101), CReLU(), complex_dense(101, CLASSES)]
    return Classifier(*features, *head)


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    default_references: int
    all_targets: int = CLASSES
    first_target: int = 0
    pairs_per_batch: int = PAIRS_PER_BATCH


def sized_unet(size: int) -> Network:
    """Its targets are ten pixels from the centre on: a corner would see less of the image."""
    centre = size // 2 * size + size // 2
    return Network(unet, (1, size, size, 2), 16, first_target=centre, pairs_per_batch=8)


NETWORKS = {
    "cnn": Network(digits_cnn, DIGIT_SHAPE, default_references=100),
    "resnet18": Network(resnet18, (4, 100, 100, 2), default_references=16, pairs_per_batch=16),
    "unet": sized_unet(UNET_SIZE),
    "iq": Network(iq_network, (2, 1024), default_references=100, all_targets=MODULATIONS),
    "transformer": Network(transformer, (64, 16, 2), default_references=16, pairs_per_batch=32),
    "odd": Network(odd_cnn, (3, 37, 45, 2), default_references=100),
}
