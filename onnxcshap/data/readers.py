"""Reading the files that a user gives as inputs, backgrounds and targets."""

from onnxcshap.data.numpy_files import Arrays, read_numpy
from onnxcshap.errors import InputError
from onnxcshap.files import StrPath


def read_data(path: StrPath) -> Arrays:
    """Read an array of numbers, or a dict of them by name."""
    data = read_numpy(path)
    arrays = list(data.values()) if isinstance(data, dict) else [data]
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    for array in arrays:
        if array.dtype.kind not in "biufc":
            raise InputError(f"{path} holds an array of type {array.dtype}, and not of numbers")
    return data
