"""A store's folder: whose it is, which run holds it, and how a file gets into it.

A run writes each file in a scratch folder of its own, and renames it into place. The next run
removes that folder first, so a worker that outlives its run can no longer change the store.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from onnxcshap.errors import InputError
from onnxcshap.plumbing.files import blaming, check_writable, replace_file

METADATA = "zarr.json"
CREATOR = "onnxcshap"
SHARED_FIELD = "groups"  # has no axis of samples, and so is written with the metadata
_OURS = ".onnxcshap-"
_LOCK, _SCRATCH, _DIGESTS = (f"{_OURS}{name}" for name in ("lock", "run-", "digests"))


def _json_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def is_store(path: Path) -> bool:
    attributes = _json_object(path / METADATA).get("attributes")
    return isinstance(attributes, dict) and attributes.get("creator") == CREATOR


def _contents(path: Path) -> Iterator[Path]:
    """All but a run's own files, each folder after what it holds."""
    for entry in path.iterdir():
        if not entry.name.startswith(_OURS):
            if entry.is_dir() and not entry.is_symlink():
                yield from _contents(entry)
            yield entry


def _holds_nothing(path: Path) -> bool:
    """Whether it is empty, or has only what a run left that died while it laid out the store."""
    names = os.listdir(path)
    if _LOCK not in names or METADATA in names:
        return not names
    return all(
        entry.name == METADATA or entry.is_dir() or entry.is_relative_to(path / SHARED_FIELD)
        for entry in _contents(path)
    )


def check_destination(path: Path) -> None:
    """Refuse a place that is taken by anything but a store."""
    if not os.path.lexists(path):
        check_writable(path)
    elif not path.is_dir() or not (_holds_nothing(path) or is_store(path)):
        raise InputError(f"cannot write {path}: it exists, and is not an onnxcshap store")


def known_digests(path: Path) -> dict[str, str]:
    """The digests of the input files that an earlier run read, by their stamps."""
    return _json_object(path / _DIGESTS)


def _flush_renames(folder: Path) -> None:
    if sys.platform == "win32":  # which opens no folders; NTFS's journal keeps renames in order
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Lease:
    """One run's right to write a store. Its workers get a copy."""

    path: Path
    scratch: Path

    def check(self) -> None:
        if not self.scratch.is_dir():
            raise InputError(
                f"{self.path} is not the folder that this run holds: it was moved, a later run "
                "took it over, or it is not on storage that every worker shares"
            )

    def write(self, key: str, contents: bytes | memoryview) -> None:
        """No file that is written later outlasts a power cut unless this one does."""
        temporary, destination = self.scratch / os.urandom(8).hex(), self.path / key
        self.check()
        with blaming(self.path):
            try:
                with temporary.open("xb") as file:
                    file.write(contents)
                    file.flush()
                    os.fsync(file.fileno())
                    if hasattr(os, "posix_fadvise"):  # the next chunk can reuse the cache's pages
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                replace_file(temporary, destination)
            finally:
                temporary.unlink(missing_ok=True)
            _flush_renames(destination.parent)

    def lay_out(self, metadata: Mapping[str, bytes]) -> None:
        """The root's metadata goes last, since it is what makes the folder a store."""
        check_destination(self.path)
        with blaming(self.path):
            for leftover in _contents(self.path):
                leftover.rmdir() if leftover.is_dir() else leftover.unlink()
        self.restore(metadata)

    def restore(self, metadata: Mapping[str, bytes]) -> None:
        """Writes those of an empty store's files that are missing or empty."""
        for key in sorted(metadata, key=lambda key: key == METADATA):
            path = self.path / key
            with blaming(self.path):
                path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or not path.stat().st_size:
                self.write(key, metadata[key])

    def remember(self, digests: Mapping[str, str]) -> None:
        if digests != known_digests(self.path):
            self.write(_DIGESTS, json.dumps(digests).encode())


@contextmanager
def leased(path: Path) -> Iterator[Lease]:
    """Hold the folder, by a lock that the system drops when this process ends."""
    check_destination(path)
    with blaming(path):
        path.mkdir(exist_ok=True)
        lock = (path / _LOCK).open("ab")
    with lock:
        lease = Lease(path, path / f"{_SCRATCH}{os.urandom(8).hex()}")
        with blaming(path):
            if not lock_descriptor(lock.fileno(), blocking=False):
                raise InputError(f"{path} is in use by another run")
            for earlier in list(path.glob(f"{_SCRATCH}*")):
                # A rename shuts out its workers at once, even while they are adding files.
                shutil.rmtree(earlier.rename(f"{lease.scratch}-ended"))
            lease.scratch.mkdir()
        try:
            yield lease
        finally:
            shutil.rmtree(lease.scratch, ignore_errors=True)
