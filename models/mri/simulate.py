"""Phantoms of a head, four coils around it, and the k-space that they measure."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from models.mri.network import COILS, SIDE

Image = NDArray[np.float64]
Planes = NDArray[np.complex64]  # (coils, rows, columns)

ROWS, COLUMNS = np.indices((SIDE, SIDE))
MIDDLE = SIDE // 2
NOISE = 0.01  # the RMS magnitude of a k-space sample's noise
# Every third line, and the nine in the middle. A line is a column: the readout runs down it.
MASK = (((COLUMNS[0] - MIDDLE) % 3 == 0) | (abs(COLUMNS[0] - MIDDLE) <= 4)).astype(np.float32)
COIL_PLACES = ((-2, -2), (-2, 66), (66, -2), (66, 66))  # row and column: one at each corner

# The rows and columns of what is planted. Their rows differ, so that none aliases onto another.
TRUE_SPOT, LEARNT_SPOT, STRIPES = (20, 21), (28, 47), (44, 32)
SPOT_BRIGHTNESS = 0.5
STRIPE_CYCLES = 15  # across the image, so they lie that many lines from the middle of k-space


def ellipse(centre: tuple[float, float], height: float, width: float, turn: float = 0) -> Image:
    """1 inside and 0 outside, with an edge about a pixel wide. The sizes are half axes."""
    place = (COLUMNS - centre[1] + 1j * (ROWS - centre[0])) * np.exp(1j * turn)
    radius = np.hypot(place.real / width, place.imag / height)
    return np.asarray(np.clip((1 - radius) * min(height, width) + 0.5, 0, 1))


def spot(centre: tuple[float, float]) -> Image:
    return SPOT_BRIGHTNESS * ellipse(centre, 2.4, 2.4)


def stripes(centre: tuple[float, float], cycles: float, turn: float = 0) -> Image:
    along = ((COLUMNS - centre[1] + 1j * (ROWS - centre[0])) * np.exp(1j * turn)).real
    return np.asarray(0.25 * np.cos(2 * np.pi * cycles * along / SIDE) * ellipse(centre, 6, 13))


def head(height: float, width: float, tissue: float) -> Image:
    outside, inside = (ellipse((MIDDLE, MIDDLE), height - d, width - d) for d in (0, 2))
    return 0.8 * (outside - inside) + tissue * inside


def random_phantom(random: np.random.Generator) -> Image:
    def somewhere() -> tuple[float, float]:
        return random.uniform(15, 49), random.uniform(17, 47)

    image = head(random.uniform(27, 31), random.uniform(24, 29), random.uniform(0.25, 0.5))
    for _ in range(4):
        shape = ellipse(somewhere(), *random.uniform(2, 9, 2), random.uniform(0, np.pi))
        image += random.uniform(-0.2, 0.2) * shape
    image += random.uniform(0, 1.2) * spot(somewhere())
    image += random.uniform(0, 1.2) * stripes(somewhere(), *random.uniform((6, -0.5), (20, 0.5)))
    return np.clip(image, 0, None)


def example_phantom() -> Image:
    """It has the true spot and the stripes, and plain tissue where the network learnt a spot."""
    ventricles = ellipse((28, 28), 7, 2.5, 0.25) + ellipse((28, 36), 7, 2.5, -0.25)
    return head(30, 28, 0.35) - 0.2 * ventricles + spot(TRUE_SPOT) + stripes(STRIPES, STRIPE_CYCLES)


def coil_maps() -> Planes:
    """Each coil sees most of what is near it. Their squared magnitudes sum to 1 at each pixel."""
    offsets = np.stack([COLUMNS - column + 1j * (ROWS - row) for row, column in COIL_PLACES])
    maps = np.exp(1j * np.angle(offsets)) / (1 + (abs(offsets) / 20) ** 2) ** 1.5
    return np.asarray(maps / np.linalg.norm(maps, axis=0), np.complex64)


MAPS = coil_maps()


def measured(phantom: Image, random: np.random.Generator) -> Planes:
    """The noisy k-space of a phantom that has a slight slope of phase, zero off the mask."""
    offset, down, across = random.uniform(-0.2, 0.2, 3)
    phase = offset + down * (ROWS / MIDDLE - 1) + across * (COLUMNS / MIDDLE - 1)
    seen = np.fft.ifftshift(MAPS * phantom * np.exp(1j * phase), (1, 2))
    kspace = np.fft.fftshift(np.fft.fft2(seen, norm="ortho"), (1, 2))
    noise = random.standard_normal((COILS, SIDE, SIDE, 2)) @ [1, 1j] * NOISE / np.sqrt(2)
    return np.asarray(MASK * (kspace + noise), np.complex64)


def write_cfl(planes: NDArray[np.generic], stem: Path) -> None:
    """BART's axes are readout, two of phase encoding, and coil. The first varies fastest."""
    array = planes.transpose(1, 2, 0)[:, :, None].astype("<c8")
    sizes = array.shape + (1,) * (16 - array.ndim)
    stem.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, sizes))} \n")
    stem.with_suffix(".cfl").write_bytes(array.tobytes(order="F"))
