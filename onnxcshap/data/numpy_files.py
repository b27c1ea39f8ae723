"""Reading .npy and .npz files. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from onnxcshap.errors import InputError
from onnxcshap.files import StrPath

Array = NDArray[Any]
Arrays = Array | dict[str, Array]

_ZIP_MAGIC = b"PK"
_PICKLE_MAGIC = b"\x80"
# What zipfile and NumPy's header parser raise on damaged bytes.
_DAMAGE = (
    EOFError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_numpy(path: StrPath) -> Arrays:
    """Read a .npy file as an array or a .npz file as a dict, in native byte order and C order."""
    try:
        with open(path, "rb") as file:
            start = file.read(len(np.lib.format.MAGIC_PREFIX))
            file.seek(0)
            if start == np.lib.format.MAGIC_PREFIX:
                return _read_array(file)
            if start.startswith(_ZIP_MAGIC):
                return _read_archive(file)
            raise InputError(_describe_foreign(start))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (InputError, MemoryError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except _DAMAGE as error:
        raise InputError(f"cannot read {path}: it is truncated or damaged ({error})") from error


def _read_archive(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if not name.endswith(".npy"):
                raise InputError(f"it is not a .npz file, but a zip archive that holds {name!r}")
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = _read_array(member)
    return arrays


def _read_array(file: IO[bytes]) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "Object arrays" in str(error):
            raise InputError(_describe_foreign(_PICKLE_MAGIC)) from error
        raise
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _describe_foreign(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(_PICKLE_MAGIC):
        return "it holds pickled objects, which are never loaded; save arrays of numbers instead"
    return "it is not a .npy or .npz file"
