"""Small seeded networks with data, which between them have every kind of layer."""

import math
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np
from definitions import (
    Activation,
    AveragePool,
    BatchNorm,
    Conv,
    Dense,
    MagnitudePool,
    Product,
    RealHead,
    Residual,
    deepcshap,
)

CRELU, MODRELU, CARDIOID, MAGNITUDE = map(Activation, ["crelu", "modrelu", "cardioid", "magnitude"])
IMAGE, SIGNAL = (2, 5, 5), (2, 9)


class Draw:
    """Seeded data and layers."""

    def __init__(self, seed, bias_scale=0.25):
        self.generator = np.random.default_rng(seed)
        self.bias_scale = bias_scale

    def complex(self, *shape, scale=1.0):
        """On a grid, so that float32 holds each value, and the sum of any two, exactly."""
        real, imag = np.round(self.generator.normal(0, scale, (2, *shape)) * 2**20) / 2**20
        return real + 1j * imag

    def tied(self, *shape):
        """Different values of equal magnitude, so that the way a pool breaks ties matters."""
        return self.generator.choice([5, -5, 5j, 3 + 4j, 4 - 3j, -3 + 4j, 3, 4j, 0], shape) / 4

    def weights(self, outputs, *fan_in):
        weight = self.complex(outputs, *fan_in, scale=(2 * math.prod(fan_in)) ** -0.5)
        return weight, self.complex(outputs, scale=self.bias_scale)

    def conv(self, inputs, outputs, kernel=(3, 3), **options):
        return Conv(*self.weights(outputs, inputs // options.get("groups", 1), *kernel), **options)

    def dense(self, inputs, outputs, gauss=False):
        return Dense(*self.weights(outputs, inputs), gauss)

    def batch_norm(self, channels):
        matrix = np.eye(2)[..., None] + self.complex(2, 2, channels, scale=0.3).real
        mean, shift = self.complex(2, channels, scale=self.bias_scale)
        return BatchNorm(mean, matrix, shift)

    def logits(self, inputs):
        return [self.dense(inputs, 3), MAGNITUDE]


def with_activation(name):
    def recipe(draw):
        activation = Activation(name)
        hidden = [draw.conv(2, 3, stride=2, padding=1), activation, draw.dense(27, 5), activation]
        return IMAGE, [*hidden, *draw.logits(5)]

    return recipe


def with_pool(shape, activation, pool, pooled):
    def recipe(draw):
        conv = draw.conv(2, 2, (3,) * len(pool.kernel), padding=1)
        return shape, [conv, activation, pool, *draw.logits(pooled)]

    return recipe


def tied_pool(draw):
    return IMAGE, [MagnitudePool((2, 2), 1), *draw.logits(32)]


def tied_padded_pool(draw):
    return IMAGE, [MagnitudePool((3, 3), 2, padding=1), *draw.logits(18)]


def pools_in_a_row(draw):
    pools = [MagnitudePool((2, 2), 1), MagnitudePool((2, 2), 2)]
    return IMAGE, [draw.conv(2, 2, padding=1), *pools, *draw.logits(8)]


def dilated_grouped_conv(draw):
    first = draw.conv(2, 4, (3, 2), padding=2, dilation=2)
    second = draw.conv(4, 6, (2, 3), stride=2, groups=2)
    return IMAGE, [first, MODRELU, second, CRELU, *draw.logits(36)]


def conv_1d(draw):
    first = draw.conv(2, 3, (4,), stride=2, padding=3, dilation=2)
    depthwise = draw.conv(3, 3, (3,), padding=1, groups=3)
    return SIGNAL, [first, CARDIOID, depthwise, MODRELU, *draw.logits(15)]


def gauss_dense(draw):
    hidden = [draw.dense(7, 5, gauss=True), MODRELU]
    return (7,), [*hidden, draw.dense(5, 3, gauss=True), MAGNITUDE]


def resnet(draw):
    def normalised(inputs, outputs, *kernel, **options):
        return [draw.conv(inputs, outputs, *kernel, **options), draw.batch_norm(outputs)]

    stem = [*normalised(2, 3, padding=1), CRELU, MagnitudePool((2, 2), 1)]
    plain = Residual([*normalised(3, 3, padding=1), CRELU, *normalised(3, 3, padding=1)], [])
    strided = Residual(normalised(3, 4, stride=2, padding=1), normalised(3, 4, (1, 1), stride=2))
    return IMAGE, [*stem, plain, CRELU, strided, MODRELU, AveragePool((2, 2), 2), *draw.logits(4)]


def joined_activations(draw):
    hidden = [draw.conv(2, 3), CRELU, draw.batch_norm(3), CARDIOID]
    return IMAGE, [*hidden, draw.dense(27, 3), CARDIOID, draw.batch_norm(3), MAGNITUDE]


def real_gate(draw):
    gated = Product([draw.conv(3, 3, padding=1), Activation("real-gate")], [])
    return IMAGE, [draw.conv(2, 3), gated, *draw.logits(27)]


def complex_product(draw):
    both = Product([draw.conv(2, 3), CARDIOID], [draw.conv(2, 3)])
    return IMAGE, [both, *draw.logits(27)]


def complex_output(draw):
    return IMAGE, [draw.conv(2, 3), MODRELU, draw.dense(27, 3)]


def real_head(draw):
    hidden = [draw.conv(2, 3), CARDIOID, AveragePool((2, 2), 1)]
    return IMAGE, [*hidden, RealHead(*draw.weights(3, 12))]


RECIPES = {
    **{
        name: with_activation(name)
        for name in ["crelu", "modrelu", "zrelu", "cardioid", "tilted-swish", "exp", "square"]
    },
    "pool-2x2": with_pool(IMAGE, CRELU, MagnitudePool((2, 2), 2), 8),
    "pool-3x3-padded": with_pool(IMAGE, CRELU, MagnitudePool((3, 3), 2, padding=1), 18),
    "pool-4x4": with_pool((2, 4, 4), CARDIOID, MagnitudePool((4, 4), 4), 2),
    "pool-1d": with_pool(SIGNAL, MODRELU, MagnitudePool((3,), 2), 8),
    "tied-pool": tied_pool,
    "tied-padded-pool": tied_padded_pool,
    "pools-in-a-row": pools_in_a_row,
    "dilated-grouped-conv": dilated_grouped_conv,
    "conv-1d": conv_1d,
    "gauss-dense": gauss_dense,
    "resnet": resnet,
    "joined-activations": joined_activations,
    "real-gate": real_gate,
    "complex-product": complex_product,
    "complex-output": complex_output,
    "real-head": real_head,
}


@dataclass
class Specimen:
    layers: list
    samples: np.ndarray
    references: np.ndarray

    @property
    def shape(self):
        return self.samples.shape[1:]


@cache
def specimen(name, samples=2, references=3, bias_scale=0.25):
    draw = Draw(zlib.crc32(name.encode()), bias_scale)
    shape, layers = RECIPES[name](draw)
    data = draw.tied if name.startswith("tied") else draw.complex
    # Smaller data keeps two exponentials in a row within float32's reach.
    scale = 0.25 if name == "exp" else 1
    return Specimen(layers, scale * data(samples, *shape), scale * data(references, *shape))


@cache
def expected_parts(name, split):
    case = specimen(name)
    return deepcshap(case.layers, case.samples, case.references, split)
