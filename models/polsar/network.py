"""A classifier of the centre of a patch of a polarimetric radar's coherency matrices."""

import torch
from torch import Tensor, nn

from models.layers import Classifier, CReLU, Flatten, Pair, complex_conv, complex_dense, magnitude

PATCH = 11
PATCH_SHAPE = (6, PATCH, PATCH, 2)


class RootMagnitude(nn.Module):
    """Turns power into amplitude and keeps the phase: a scene's power spans 40 dB."""

    def forward(self, real: Tensor, imag: Tensor) -> Pair:
        gain = torch.rsqrt(magnitude(real, imag) + 1e-3)
        return gain * real, gain * imag


def patch_classifier(classes: int) -> Classifier:
    return Classifier(
        RootMagnitude(),
        *(complex_conv(6, 8, 3), CReLU()),
        *(complex_conv(8, 12, 3, stride=2), CReLU()),
        *(complex_conv(12, 12, 3, stride=2), CReLU()),
        *(Flatten(), complex_dense(12 * 3 * 3, classes)),
    )
