"""The forms of `--target`."""

import re

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.readers import read_data
from onnxcshap.plumbing.arrays import Array
from onnxcshap.regions import FORMS, read_region
from onnxcshap.targets import Difference, PerSample

ParsedTargets = list[int] | str | Difference | PerSample | Array | None

_INDEX = r"\s*(\d{1,18})\s*"


def parse_targets(text: str | None) -> tuple[ParsedTargets, str | None]:
    """Return the engine's targets, and a name for them where their index would mislead."""
    if text is None or text == "all":
        return text, None
    if text.lower().endswith(".npy"):
        return _read_targets(text), None
    if re.fullmatch(f"{_INDEX}(,{_INDEX})*", text):
        return [int(index) for index in text.split(",")], None
    if match := re.fullmatch(f"{_INDEX}-{_INDEX}", text):
        first, second = map(int, match.groups())
        return Difference(first, second), f"target {first} minus {second}"
    if read_region(text):
        return text, None
    raise InputError(
        "--target takes an index (3), a list (3,8), all, a difference (8-3), a .npy file, "
        f"{FORMS}; not {text!r}"
    )


def _read_targets(path: str) -> PerSample | Array:
    array = read_data(path)
    if isinstance(array, dict):
        raise InputError(f"{path} is a .npz archive, and --target needs a single array")
    if array.dtype.kind not in "iu":
        return array  # weights, unless the number of samples shows that they may be labels
    if array.ndim != 1:
        raise InputError(
            f"{path} holds integers of shape {array.shape}; give one index for each sample, "
            "or floats to weight the output"
        )
    return PerSample(array.tolist())
