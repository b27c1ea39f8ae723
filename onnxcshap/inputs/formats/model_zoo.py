"""Reading the `test_data_set_*/*.pb` files that the ONNX model zoo puts beside a model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import ReadError
from onnxcshap.plumbing.arrays import Array


def find_test_sets(model: Path) -> list[Path]:
    """List the test folders beside `model` in their numerical order."""
    return [path for path in _numbered(model.parent, "test_data_set_*") if path.is_dir()]


def zoo_sets_in(folder: Path) -> list[Path]:
    """The test folders in `folder`, or itself if it is one."""
    return [folder] if folder.match("test_data_set_*") else find_test_sets(folder / "model.onnx")


def read_test_sets(folders: Sequence[Path], input_names: Sequence[str]) -> dict[str, Array]:
    """Join the folders' tensors into one array of samples for each input."""
    return _joined(folders, [_read_test_set(folder, "input", input_names) for folder in folders])


def read_recorded_outputs(
    folders: Sequence[Path], output_names: Sequence[str]
) -> dict[str, Array] | None:
    """The folders' outputs, sample after sample, or None if there are none."""
    if not any(_numbered(folder, "output_*.pb") for folder in folders):
        return None
    return _joined(folders, [_read_test_set(folder, "output", output_names) for folder in folders])


def _joined(folders: Sequence[Path], sets: Sequence[dict[str, Array]]) -> dict[str, Array]:
    leading = [next(iter(tensors.values())) for tensors in sets]
    holds_batches = any(array.ndim > 1 and len(array) > 1 for array in leading)
    if not holds_batches:
        sets = [{name: array[None] for name, array in tensors.items()} for tensors in sets]
    try:
        return {name: np.concatenate([tensors[name] for tensors in sets]) for name in sets[0]}
    except ValueError as error:
        raise InputError(
            f"the test_data_set_* folders in {folders[0].parent} differ in shape; give --input"
        ) from error


def _read_test_set(folder: Path, role: str, names: Sequence[str]) -> dict[str, Array]:
    tensors = [read_tensor(path) for path in _numbered(folder, f"{role}_*.pb")]
    if len(tensors) != len(names):
        verb = "takes" if role == "input" else "gives"
        raise InputError(
            f"{folder} has {len(tensors)} {role}_*.pb files, and the model {verb} {len(names)}"
        )
    named = dict(tensors)
    if named.keys() == set(names):
        return {name: named[name] for name in names}
    # Many of the zoo's tensors have no name, or one from before the export.
    return {name: array for name, (_, array) in zip(names, tensors, strict=True)}


def read_tensor(path: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.load_tensor(path)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError("its data lies in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, KeyError, OSError, TypeError, ValueError) as error:
        raise ReadError(f"cannot read {path} as an ONNX tensor: {error}") from error


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """Shorter names come first, so that 2 precedes 10."""
    return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))
