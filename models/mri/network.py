"""An unrolled reconstruction of an MRI slice from the undersampled k-space of several coils."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from models.layers import Chain, CReLU, Pair, complex_conv, magnitude

SIDE, COILS, CASCADES, WIDTH = 64, 4, 4, 8
SAMPLE_SHAPES = {"kspace": (COILS, SIDE, SIDE, 2), "maps": (COILS, SIDE, SIDE, 2), "mask": (SIDE,)}


def centred(transform: Callable[..., Tensor], real: Tensor, imag: Tensor) -> Pair:
    """A unitary 2-D FFT or its inverse, with the origin in the middle, as BART's `fft -u`."""
    shift = (SIDE // 2, SIDE // 2), (2, 3)
    planes = torch.view_as_complex(torch.stack([real, imag], -1).roll(*shift))
    result = torch.view_as_real(transform(planes, norm="ortho")).roll(*shift)
    return result[..., 0], result[..., 1]


def to_kspace(real: Tensor, imag: Tensor, maps: Tensor) -> Pair:
    """What each coil would measure of an image."""
    a, b = maps[..., 0], maps[..., 1]
    return centred(torch.fft.fft2, a * real - b * imag, a * imag + b * real)


def to_image(real: Tensor, imag: Tensor, maps: Tensor) -> Pair:
    """The adjoint of `to_kspace`."""
    a, b = maps[..., 0], maps[..., 1]
    real, imag = centred(torch.fft.ifft2, real, imag)
    return (a * real + b * imag).sum(1, keepdim=True), (a * imag - b * real).sum(1, keepdim=True)


class Cascade(nn.Module):
    """A gradient step towards the measured lines, then a correction by a small complex CNN."""

    def __init__(self) -> None:
        super().__init__()
        self.step = nn.Parameter(torch.tensor(1.5))
        self.correction = Chain(
            *(complex_conv(1, WIDTH, 3), CReLU()),
            *(complex_conv(WIDTH, WIDTH, 3), CReLU()),
            complex_conv(WIDTH, 1, 3),
        )
        # A bias for each pixel, as in networks with a dense layer, can learn where things lie.
        self.bias = nn.Parameter(torch.zeros(2, SIDE, SIDE))

    def forward(self, image: Pair, kspace: Tensor, maps: Tensor, mask: Tensor) -> Pair:
        real, imag = to_kspace(*image, maps)
        misfit = to_image(mask * (real - kspace[..., 0]), mask * (imag - kspace[..., 1]), maps)
        real, imag = image[0] - self.step * misfit[0], image[1] - self.step * misfit[1]
        change = self.correction(real, imag)
        return real + change[0] + self.bias[0], imag + change[1] + self.bias[1]


class Reconstruction(nn.Module):
    """Returns a magnitude image. `mask` is 1 for each column of k-space that was measured."""

    def __init__(self) -> None:
        super().__init__()
        self.cascades = nn.ModuleList(Cascade() for _ in range(CASCADES))

    def forward(self, kspace: Tensor, maps: Tensor, mask: Tensor) -> Tensor:
        mask = mask[:, None, None, :]
        image = to_image(mask * kspace[..., 0], mask * kspace[..., 1], maps)
        for cascade in self.cascades:
            image = cascade(image, kspace, maps, mask)
        return magnitude(*image)[:, 0]
