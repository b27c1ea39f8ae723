"""Files of named arrays: NumPy's, HDF5, MATLAB's, and ONNX tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import fastmri
from onnxcshap.inputs.formats.faults import library, reading
from onnxcshap.inputs.formats.model_zoo import read_tensor
from onnxcshap.inputs.formats.numpy_files import open_numpy
from onnxcshap.inputs.formats.packing import unpacked
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import (
    PART_NAMES,
    Contents,
    Key,
    Stored,
    check_numbers,
    joined,
    part_of,
    whole_key,
)
from onnxcshap.plumbing.arrays import Array

_MATLAB_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def open_npy(source: Source) -> Contents:
    def opened(load: Callable[[], Array]) -> Stored:
        return _numbers(load(), source)

    return {name: partial(opened, load) for name, load in open_numpy(source.path).items()}


def open_tensor(source: Source) -> Contents:
    name, array = read_tensor(source.path)
    return {name: partial(Stored.of, array)}


def open_hdf5(source: Source) -> Contents:
    datasets = _datasets(source)
    is_fastmri = fastmri.KSPACE in datasets and fastmri.is_fastmri(datasets[fastmri.KSPACE].file)

    def opened(name: str) -> Stored:
        stored = _dataset(datasets[name], source)
        if not (is_fastmri and name in fastmri.SLICED):
            return stored
        return replace(stored, kind="slices", coil_axis=1 if len(stored.shape) == 4 else None)

    return {name: partial(opened, name) for name in datasets}


def open_matlab(source: Source) -> Contents:
    """Arrays have the size that MATLAB shows, in either version. A struct's field is `s/field`."""
    matlab = library("scipy.io.matlab")
    with reading(source.path, matlab.MatReadError), open(source.path, "rb") as file:
        if matlab.matfile_version(file)[0] < 2:
            return dict(_variables(matlab, source))
    return {
        name: partial(_unreversed, found, source)
        for name, found in _datasets(source).items()
        if _holds_matlab_numbers(found)
    }


def _numbers(array: Any, source: Source) -> Stored:
    """An array or a dataset. A compound type of two parts is complex."""
    fields = array.dtype.names
    if not fields:
        return Stored.of(array)
    real, imaginary = _part_fields(fields, source)
    for name in (real, imaginary):
        check_numbers(array.dtype[name])
        if array.dtype[name].kind == "c":
            raise InputError(f"its field {name!r} is complex, so it cannot be a part")

    def read(key: tuple[Key, ...]) -> Array:
        records = part_of(array, key)
        for part, whole in (("f4", "c8"), ("f8", "c16")):
            if records.dtype == np.dtype([(real, part), (imaginary, part)]):
                return np.asarray(records).view(whole)  # spares a copy of a large array
        return joined(records[real], records[imaginary])

    return Stored(array.shape, True, read)


def _part_fields(fields: tuple[str, ...], source: Source) -> list[str]:
    if "fields" in source.options:
        named = source.options["fields"].split("+")
        if len(named) != 2 or not set(named) <= set(fields):
            raise InputError(f"fields= takes two of {', '.join(fields)}, joined by +")
        return named
    spelled = {name.lower(): name for name in fields}
    for pair in PART_NAMES:
        if set(pair) <= spelled.keys():
            return [spelled[name] for name in pair]
    raise source.needs(
        f"its compound type has the fields {', '.join(fields)}",
        {f"fields={'+'.join(fields[:2])}": "the real part, then the imaginary one"},
    )


def _datasets(source: Source) -> dict[str, Any]:
    h5py, found = library("h5py"), {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            found[name] = item

    # The file closes with its last dataset. The walk follows no link to another file.
    h5py.File(source.path, "r").visititems(visit)
    return {name: item for name, item in found.items() if item.dtype.kind not in "OSU"}


def _dataset(dataset: Any, source: Source) -> Stored:
    if dataset.external:
        raise InputError("its data lies in another file")
    is_netcdf = source.path.suffix.lower() == ".nc" or "_NCProperties" in dataset.file.attrs
    return unpacked(_numbers(dataset, source), dataset, is_netcdf)


def _holds_matlab_numbers(dataset: Any) -> bool:
    matlab_class = np.bytes_(dataset.attrs.get("MATLAB_class", "")).decode()
    is_hidden = dataset.name.startswith("/#") or dataset.attrs.get("MATLAB_empty")
    return matlab_class in _MATLAB_NUMBERS and not is_hidden


def _unreversed(dataset: Any, source: Source) -> Stored:
    """Version 7.3 is HDF5 with the axes in reverse."""
    stored = _dataset(dataset, source)

    def read(key: tuple[Key, ...]) -> Array:
        return stored.read(whole_key(key, len(stored.shape))[::-1]).T

    return replace(stored, shape=stored.shape[::-1], read=read, kind="matlab")


def _variables(matlab: Any, source: Source) -> Iterator[tuple[str, Callable[[], Stored]]]:
    def load(name: str) -> Any:
        with reading(source.path, matlab.MatReadError), open(source.path, "rb") as file:
            return matlab.loadmat(file, variable_names=[name])[name]

    def opened(name: str) -> Stored:
        return Stored.of(load(name), "matlab")

    for name, shape, matlab_class in matlab.whosmat(source.path, appendmat=False):
        if matlab_class in _MATLAB_NUMBERS and all(shape):
            yield name, partial(opened, name)
        elif matlab_class == "struct":
            yield from _fields(name, load(name))


def _fields(name: str, value: Any) -> Iterator[tuple[str, Callable[[], Stored]]]:
    if not isinstance(value, np.ndarray) or not value.size:
        return
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _fields(f"{name}/{field}", value[field].item())
    elif value.dtype.kind in "biufc":
        yield name, partial(Stored.of, value, "matlab")
