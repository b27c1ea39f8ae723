"""The two data sets, checked and divided into what is trained on and what is explained."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from models.digits.train import FOLDER, TRAINING_DIGITS, as_network_input, seeded_split
from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.numpy_files import read_numpy
from onnxcshap.plumbing.arrays import Array

DIGITS_MODEL = FOLDER / "model.onnx"
_TEST_SHARE = 0.2
_COMPRESSION = 0.3  # the power that magnitudes are raised to


@dataclass(frozen=True)
class Labelled:
    """`x` has its real and imaginary parts on a last axis."""

    x: Array
    labels: Array

    def __getitem__(self, chosen: Array | slice) -> "Labelled":
        return Labelled(self.x[chosen], self.labels[chosen])


def _read(path: Path, samples: str) -> dict[str, Array]:
    arrays = read_numpy(path)
    if not isinstance(arrays, dict) or not {samples, "labels"} <= arrays.keys():
        raise InputError(f"{path} must be a .npz file with the arrays {samples!r} and 'labels'")
    if arrays["labels"].shape != arrays[samples].shape[:1]:
        raise InputError(f"{path} must have one label for each sample")
    return arrays


def read_digits(path: Path) -> tuple[Labelled, Labelled]:
    """The digits that models/digits was trained on, and the others."""
    arrays = _read(path, "images")
    if arrays["images"].shape[1:] != (28, 28) or len(arrays["images"]) <= TRAINING_DIGITS:
        raise InputError(f"{path} must hold more than {TRAINING_DIGITS:,} images of 28×28")
    digits = Labelled(as_network_input(arrays["images"]), arrays["labels"].astype(np.int64))
    training, held_out = seeded_split(len(digits.x))
    return digits[training.numpy()], digits[held_out.numpy()]


def read_complex(path: Path) -> tuple[Labelled, Labelled]:
    """Training and test samples as (channels, height, width), with compressed magnitudes."""
    arrays = _read(path, "x")
    z, labels = arrays["x"], np.unique(arrays["labels"], return_inverse=True)[1]
    if z.dtype.kind != "c" or z.ndim not in (3, 4) or not np.isfinite(z).all() or not z.any():
        raise InputError(
            f"'x' in {path} must be complex and finite, of shape (samples, [channels,] height, "
            f"width) and not all zero; it is {z.dtype} of shape {z.shape}"
        )
    drawn = np.random.default_rng(0).random(len(z)) < _TEST_SHARE
    is_test = arrays.get("is_test", drawn).astype(bool)
    if is_test.shape != labels.shape:
        raise InputError(f"'is_test' in {path} must have one entry for each sample")
    if min(len(set(labels[part])) for part in (is_test, ~is_test)) < 2:
        raise InputError(f"{path} needs two classes or more, both for training and for testing")
    z = z.reshape(len(z), -1, *z.shape[-2:])
    z = abs(z) ** _COMPRESSION * np.exp(1j * np.angle(z))
    z /= np.sqrt(np.mean(abs(z[~is_test]) ** 2))
    samples = Labelled(np.stack([z.real, z.imag], -1).astype(np.float32), labels)
    return samples[~is_test], samples[is_test]


def pairs(samples: Labelled, count: int, rng: np.random.Generator) -> Labelled:
    """Two samples of different classes side by side as channels, with labels (count, 2)."""
    first = np.resize(rng.permutation(len(samples.x)), count)
    second = [rng.choice(np.flatnonzero(samples.labels != own)) for own in samples.labels[first]]
    both = samples[np.stack([first, second], 1)]
    return Labelled(both.x.reshape(count, -1, *both.x.shape[3:]), both.labels)
