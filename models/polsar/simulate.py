"""Polarimetric radar scenes made of known scattering mechanisms, and PolSARpro's folder of one.

A coherency matrix T is in the Pauli basis: T11 is the power of a single bounce, T22 that of a
double bounce, and T33 the cross-polar power, which comes mostly from volumes such as tree crowns.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Matrices = NDArray[np.complex128]  # (..., 3, 3)
Labels = NDArray[np.int64]

LOOKS = 4
NOISE_POWER = 0.002
REFLECTOR_POWER = 150.0


def mechanism(single: complex, double: complex) -> Matrices:
    """The coherency matrix, of unit power, of one scatterer with these Pauli components."""
    vector = np.array([single, double, 0], complex)
    return np.outer(vector, vector.conj()) / np.vdot(vector, vector)


def crop(degrees: float) -> Matrices:
    """Soil and stalks under thin leaves. The angle is the phase of T12, and changes no power."""
    return 0.2 * mechanism(1, 0.6 * np.exp(-1j * np.radians(degrees))) + 0.08 * VOLUME


SURFACE, DOUBLE_BOUNCE = mechanism(1, -0.25), mechanism(0.2, 1)
VOLUME = np.diag([0.5, 0.25, 0.25]).astype(complex)  # dipoles that point every way
CLASSES = {
    "water": 0.03 * SURFACE,
    "forest": 0.6 * VOLUME + 0.04 * DOUBLE_BOUNCE,
    "buildings": 1.2 * DOUBLE_BOUNCE + 0.15 * SURFACE + 0.15 * VOLUME,
    "wheat": crop(60),
    "maize": crop(-60),
}
WATER, FOREST, BUILDINGS, WHEAT, MAIZE = range(5)
# The shape of the gamma law of each class's brightness. Towns are a few bright points.
EVENNESS = np.array([50, 8, 0.7, 20, 20])

SCENE_SHAPE = (112, 160)
REFLECTOR = (30, 94)  # its row and column, in a wheat field


def speckled(labels: Labels, random: np.random.Generator) -> Matrices:
    """Each pixel's matrix, drawn from the complex Wishart law of its class."""
    brightness = random.gamma(EVENNESS[labels], 1 / EVENNESS[labels])
    means = np.stack(list(CLASSES.values()))[labels] * brightness[..., None, None]
    white = random.standard_normal((*labels.shape, 3, LOOKS, 2)) @ [1, 1j] / np.sqrt(2)
    looks = np.linalg.cholesky(means + NOISE_POWER * np.eye(3)) @ white
    return np.asarray(looks @ looks.conj().mT / LOOKS)


def channels(matrices: Matrices) -> NDArray[np.complex64]:
    """(6, rows, columns): T11, T12, T13, T22, T23 and T33."""
    rows, columns = np.triu_indices(3)
    upper = matrices[..., rows, columns]
    upper = np.where(rows == columns, upper.real, upper)
    return np.moveaxis(upper, -1, 0).astype(np.complex64)


def random_parcels(side: int, count: int, random: np.random.Generator) -> Labels:
    """A square of land, cut into the cells around random points."""
    places = np.indices((side, side)).transpose(1, 2, 0)[:, :, None]
    distances = np.linalg.norm(places - random.uniform(0, side, (count, 2)), axis=-1)
    return np.asarray(random.permutation(count)[distances.argmin(-1)] % len(CLASSES))


def example_labels() -> Labels:
    """A river, with a forest to its west, and six fields and a town to its east."""
    rows, columns = np.indices(SCENE_SHAPE)
    fields = np.array([[MAIZE, WHEAT, MAIZE], [WHEAT, MAIZE, WHEAT]])
    labels = fields[rows // 56, np.digitize(columns + rows // 8, (78, 118))]
    labels[np.hypot(rows - 104, columns - 150) < 40] = BUILDINGS
    river = 34 + 9 * np.sin(rows / 17)
    labels[columns < river] = FOREST
    labels[abs(columns - river) < 8] = WATER
    return np.asarray(labels)


def reflector() -> Matrices:
    """What a dihedral corner reflector adds to the example: a point, blurred by the radar."""
    rows, columns = np.indices(SCENE_SHAPE)
    blur = (np.sinc((rows - REFLECTOR[0]) / 2) * np.sinc((columns - REFLECTOR[1]) / 2)) ** 2
    blur[(abs(rows - REFLECTOR[0]) > 1) | (abs(columns - REFLECTOR[1]) > 1)] = 0
    return np.asarray(REFLECTOR_POWER * blur[..., None, None] * mechanism(0, 1))


def write_t3(matrices: Matrices, folder: Path) -> None:
    """Nine planes of little-endian floats, each with an ENVI header, and `config.txt`."""
    folder.mkdir(exist_ok=True)
    rows, columns = matrices.shape[:2]
    config = {"Nrow": rows, "Ncol": columns, "PolarCase": "monostatic", "PolarType": "full"}
    entries = (f"{key}\n{value}\n" for key, value in config.items())
    (folder / "config.txt").write_text("---------\n".join(entries))
    for i, j in zip(*np.triu_indices(3), strict=True):
        entry = matrices[..., i, j]
        planes = {"": entry.real} if i == j else {"_real": entry.real, "_imag": entry.imag}
        for part, plane in planes.items():
            name = f"T{i + 1}{j + 1}{part}.bin"
            plane.astype("<f4").tofile(folder / name)
            (folder / f"{name}.hdr").write_text(envi_header(name, rows, columns))


def envi_header(name: str, rows: int, columns: int) -> str:
    """The place on the map is arbitrary, with pixels of 10 m."""
    return f"""ENVI
description = {{
PolSARpro File Imported to ENVI}}
samples = {columns}
lines   = {rows}
bands   = 1
header offset = 0
file type = ENVI Standard
data type = 4
interleave = bsq
sensor type = Unknown
byte order = 0
map info = {{UTM, 1, 1, 660000.0, 5810000.0, 10.0, 10.0, 31, North, WGS-84, units=Meters}}
band names = {{
{name} }}
"""
