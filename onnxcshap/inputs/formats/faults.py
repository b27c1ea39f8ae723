"""What goes wrong while a file is read, as one error that names the file."""

import importlib
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnxcshap.errors import InputError
from onnxcshap.plumbing.files import StrPath

# What the formats' libraries raise on damaged bytes.
_DAMAGE = (
    EOFError,
    LookupError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_NAMES_LISTED = 20


class ReadError(InputError):
    """An InputError that already names its file."""


def library(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"its format needs {error.name or module}: pip install 'onnxcshap[formats]'"
        ) from error


@contextmanager
def reading(path: StrPath, *damage: type[Exception]) -> Iterator[None]:
    """Name the file in whatever goes wrong. `damage` is what its library raises on bad bytes."""
    damaged: tuple[type[Exception], ...] = (*_DAMAGE, *damage)
    try:
        yield
    except ReadError:
        raise
    except OSError as error:
        raise ReadError(f"cannot read {path}: {error.strerror or error}") from error
    except (InputError, MemoryError) as error:
        raise ReadError(f"cannot read {path}: {error}") from error
    except damaged as error:
        raise ReadError(f"cannot read {path}: it is truncated or damaged ({error})") from error


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(name or "a nameless one" for name in names[:_NAMES_LISTED]) + more
