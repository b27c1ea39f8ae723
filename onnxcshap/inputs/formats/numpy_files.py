"""Reading .npy and .npz files. Nothing is ever unpickled."""

import struct
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO, Literal

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import reading
from onnxcshap.plumbing.arrays import Array, Arrays
from onnxcshap.plumbing.files import StrPath

_ZIP_MAGIC = b"PK"
_PICKLE_MAGIC = b"\x80"
_MAPPED_FROM = 2**22  # bytes. Smaller arrays are read whole, which checks an archive's checksum.
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def read_numpy(path: StrPath) -> Arrays:
    """Read a .npy file as an array or a .npz file as a dict, in native byte order and C order."""
    with reading(path):
        arrays = {name: native(load()) for name, load in open_numpy(path).items()}
    return arrays.get("", arrays)


def open_numpy(path: StrPath) -> dict[str, Callable[[], Array]]:
    """A loader for each array, which maps it into memory if it is large and not compressed."""
    with open(path, "rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    if start == np.lib.format.MAGIC_PREFIX:
        return {"": partial(_load_file, path)}
    if not start.startswith(_ZIP_MAGIC):
        raise InputError(_describe_foreign(start))
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    for name in (member.filename for member in members):
        if not name.endswith(".npy"):
            raise InputError(f"it is not a .npz file, but a zip archive that holds {name!r}")
    return {m.filename.removesuffix(".npy"): partial(_load_member, path, m) for m in members}


def native(array: Array) -> Array:
    """In memory, in this machine's byte order and in C order."""
    in_file = not array.flags.writeable
    return np.asarray(array).astype(array.dtype.newbyteorder("="), order="C", copy=in_file)


def _load_file(path: StrPath) -> Array:
    with open(path, "rb") as file:
        is_large = file.seek(0, 2) >= _MAPPED_FROM
        file.seek(0)
        return _map_array(file) if is_large else _read_array(file)


def _load_member(path: StrPath, member: zipfile.ZipInfo) -> Array:
    if member.compress_type != zipfile.ZIP_STORED or member.file_size < _MAPPED_FROM:
        with zipfile.ZipFile(path) as archive, archive.open(member) as packed:
            return _read_array(packed)
    with open(path, "rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
        return _map_array(file)


def _map_array(file: IO[bytes]) -> Array:
    """`np.load` maps only an array that starts its file."""
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(_describe_foreign(_PICKLE_MAGIC))
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    return np.memmap(file, dtype, "r", file.tell(), shape, order)


def _read_array(file: IO[bytes]) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "Object arrays" in str(error):
            raise InputError(_describe_foreign(_PICKLE_MAGIC)) from error
        raise
    return array


def _describe_foreign(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(_PICKLE_MAGIC):
        return "it holds pickled objects, which are never loaded; save arrays of numbers instead"
    return "it is not a .npy or .npz file"
