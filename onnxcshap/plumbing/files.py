"""Writing files so that a reader sees the old contents or the new, and never a part."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnxcshap.errors import InputError
from onnxcshap.plumbing.companions import with_companions

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` if the block ends without an error."""
    with blaming(path):
        destination = _destination(path)
        # Not tempfile: it makes files that only their owner can read, whatever the umask.
        temporary = destination.with_name(f".onnxcshap-{os.urandom(8).hex()}.tmp")
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)


def check_writable(path: StrPath) -> None:
    """Raise the OSError that `atomic_write(path)` would meet, without touching `path`."""
    with blaming(path):
        tempfile.TemporaryFile(dir=_destination(path).parent).close()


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
    for end in range(len(whole), 0, -1):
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
