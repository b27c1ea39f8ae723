"""Writing files so that a reader sees the old contents or the new, and never a part."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnxcshap.errors import InputError
from onnxcshap.plumbing.companions import with_companions

StrPath = str | os.PathLike[str]

# Windows does not replace a file while anything has it open, such as a virus scanner.
_WAITS_FOR_READERS = [0.01 * 2**n for n in range(8)] if sys.platform == "win32" else []  # seconds


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` if the block ends without an error."""
    with blaming(path):
        destination = _destination(path)
        temporary = _temporary_beside(destination)
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            replace_file(temporary, destination)
        finally:
            temporary.unlink(missing_ok=True)


def replace_file(source: Path, destination: Path) -> None:
    for seconds in _WAITS_FOR_READERS:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(seconds)
    source.replace(destination)


def _temporary_beside(path: Path) -> Path:
    """Not tempfile: only their owner can read its files, whatever the umask, and on Windows it
    goes on trying other names in a folder that is closed to it."""
    return path.with_name(f".onnxcshap-{os.urandom(8).hex()}.tmp")


def check_writable(path: StrPath) -> None:
    """Raise the OSError that `atomic_write(path)` would meet, without touching `path`."""
    with blaming(path):
        trial = _temporary_beside(_destination(path))
        trial.touch(exist_ok=False)
        trial.unlink()


def check_not_source(path: Path, **sources: StrPath | None) -> None:
    """Refuse to write over a file that is read, or any in a folder that is. Keywords are roles."""
    if not path.exists():
        return
    for role, given in sources.items():
        source = split_source(given)[0] if given else ""
        what = f"a file of the {role} folder" if os.path.isdir(source) else f"the {role} file"
        # Compared one by one, as a folder may hold links to files that lie elsewhere.
        inside = [os.path.join(at, name) for at, _, names in os.walk(source) for name in names]
        if any(os.path.exists(each) and path.samefile(each) for each in (source, *inside)):
            raise InputError(f"{path} is {what}, and would be overwritten")
        beside = with_companions(Path(source)) if os.path.isfile(source) else []
        if any(each.exists() and path.samefile(each) for each in beside):
            raise InputError(f"{path} is read with {what}, and would be overwritten")


def split_source(text: StrPath) -> tuple[str, str]:
    """Part `FILE:REST` at the last colon before which a file exists, as both may hold colons."""
    whole = os.fspath(text)
    for end in range(len(whole), len(os.path.splitdrive(whole)[0]), -1):
        if whole[end : end + 1] in ("", ":") and os.path.exists(whole[:end]):
            return whole[:end], whole[end + 1 :]
    return whole, ""


def _destination(path: StrPath) -> Path:
    """Follow links, and refuse what a rename would destroy, such as /dev/null."""
    destination = Path(os.path.realpath(path))
    if destination.exists() and not destination.is_file():
        raise OSError(errno.EINVAL, "Not a regular file")
    return destination


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
    """Make an OSError name the caller's path, and not the temporary file."""
    try:
        yield
    except OSError as error:
        reason = f"cannot write {path}: {error.strerror or error}"
        raise OSError(error.errno, reason) from error
