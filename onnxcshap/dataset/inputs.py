"""A data set whose samples are read a few at a time, and of which some may be bad."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxcshap.errors import InputError, LocalAccuracyError, ModelError, UnstableError
from onnxcshap.inputs.formats.openers import files_read
from onnxcshap.inputs.formats.readers import open_data
from onnxcshap.inputs.formats.stored import Rows, Stored, as_key, sample_names
from onnxcshap.inputs.formats.timing import Recorded
from onnxcshap.inputs.formats.wanted import Wanted
from onnxcshap.plumbing.arrays import Array, as_array

T = TypeVar("T")

# A model may fail at one sample's own size.
SAMPLE_FAULTS = (InputError, LocalAccuracyError, ModelError, UnstableError)
_BYTES_HASHED_AT_ONCE = 2**22
_CLOCK_TICK = 2 * 10**9  # nanoseconds, of the coarsest file systems
_FILES_WATCHED = 64


def isolating(work: Callable[[Array], T], numbers: Array) -> Iterator[tuple[Array, T | Exception]]:
    """The work's results, in order. Samples that fail together are halved until one is to blame."""
    try:
        result: T | Exception = work(numbers)
    except SAMPLE_FAULTS as error:
        result = error.with_traceback(None)
    if isinstance(result, Exception) and len(numbers) > 1:
        for half in np.array_split(numbers, 2):
            yield from isolating(work, half)
    else:
        yield numbers, result


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def by_name(data: Any) -> Mapping[str, Any]:
    return data if isinstance(data, Mapping) else {"": data}


def anchored(data: Any) -> Any:
    """With full paths, as a worker starts in a folder of its own."""
    if isinstance(data, Mapping):
        return {name: anchored(each) for name, each in data.items()}
    return os.path.join(os.getcwd(), data) if is_path(data) else data


def _array_rows(data: Any, wanted: Wanted, name: str | None, role: str) -> Rows:
    """Anything with a shape and a NumPy type, as in h5py or Zarr, stays where it is."""
    if isinstance(data, Recorded):  # as a background is, when it reaches a worker
        rows = _array_rows(data.values, wanted, name, role)
        return replace(rows, timing=data.timing, axes=data.axes)
    try:
        array = data if isinstance(getattr(data, "dtype", None), np.dtype) else as_array(data)
        stored = Stored.of(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the {role} is not an array of numbers: {error}") from None
    shape = tuple(stored.shape)
    if not all(shape):
        raise InputError(f"the {role} is empty: it has shape {shape}")
    if not shape or wanted.sample_axis(name, shape, stored.is_complex) == "none":
        return Rows(1, lambda _: as_array(array)[None])
    return Rows(shape[0], lambda indices: as_array(stored.read((as_key(indices),))))


def open_rows(data: Any, wanted: Wanted, role: str) -> dict[str, Rows]:
    """By input name, from whatever `Explainer` takes. An array that is given alone is ""."""
    found: dict[str, Rows] = {}
    for key, value in by_name(data).items():
        name = key if key in wanted.names else None
        if is_path(value):
            opened = open_data(value, wanted, name, keep_unreadable=role == "input")
        else:
            opened = value if isinstance(value, Rows) else _array_rows(value, wanted, name, role)
        found |= opened if isinstance(opened, dict) else {str(key): opened}
    if not found:
        raise InputError(f"the {role} is empty")
    return found


def _state(path: Path) -> tuple[int, int, int, int]:
    """What any change to a file changes. The first, unlike the second, cannot be set back."""
    try:
        found = path.stat()
    except OSError:
        return 0, 0, 0, 0
    return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino


class Inputs:
    def __init__(self, data: Any, wanted: Wanted) -> None:
        self._given = by_name(anchored(data))
        self._opened_at = time.time_ns()
        files = [
            path for each in self._given.values() if is_path(each) for path in files_read(each)
        ]
        self._states = {path: _state(path) for path in files}
        self.rows = open_rows(self._given, wanted, "input")
        self.count = max(map(len, self.rows.values()))
        self.grid = next((rows.grid for rows in self.rows.values() if rows.grid), None)
        self.check_counts(shared=lambda name: True)

    def check_counts(self, shared: Callable[[str], bool]) -> None:
        """One sample of an input that is `shared` serves all."""
        counts = {name: len(rows) for name, rows in self.rows.items()}
        if any(n != self.count and not (n == 1 and shared(name)) for name, n in counts.items()):
            raise InputError(f"the arrays of the input have different numbers of samples: {counts}")

    def read(self, numbers: Array) -> dict[str, Array | Recorded]:
        return {
            name: rows.read(numbers if len(rows) == self.count else slice(1))
            for name, rows in self.rows.items()
        }

    def names(self, span: slice) -> list[str]:
        return sample_names(self.rows, range(self.count)[span])

    def stamp(self) -> str | None:
        """A name for the files as they are now. None if it might outlast a change to the data."""
        if sys.platform == "win32":  # whose st_ctime is the time of creation
            return None
        settled = self._opened_at - _CLOCK_TICK
        if not all(map(is_path, self._given.values())) or not all(
            0 < changed < settled for changed, *_ in self._states.values()
        ):
            return None
        return hashlib.sha256(repr((self._given, self._states)).encode()).hexdigest()

    def check_unchanged(self) -> None:
        """Looks at the first files only, to stay cheap beside a chunk's work."""
        for _, (path, state) in zip(range(_FILES_WATCHED), self._states.items(), strict=False):
            if _state(path)[1:3] != state[1:3]:
                raise InputError(f"{path} changed while it was being explained")


def digest_of_rows(
    found: Mapping[str, Rows], progress: Callable[[int, int], None] | None = None
) -> str:
    """Of the samples as they are read, whatever file or array holds them."""
    digest, total, done = hashlib.sha256(), sum(map(len, found.values())), 0
    for name, rows in sorted(found.items()):
        digest.update(repr((name if len(found) > 1 else "", len(rows))).encode())
        start, step = 0, 1
        while start < len(rows):
            numbers = np.arange(start, min(start + step, len(rows)))
            for _, block in isolating(rows.__getitem__, numbers):
                if isinstance(block, Exception):
                    digest.update(b"unreadable")
                    continue
                header = repr((block.dtype.name, block.shape[1:])).encode()
                for row in block.reshape(len(block), -1).view(np.uint8):
                    digest.update(header)
                    digest.update(row.data)
                step = max(1, _BYTES_HASHED_AT_ONCE * len(block) // block.nbytes)
            start, done = start + len(numbers), done + len(numbers)
            if progress:
                progress(done, total)
    return f"sha256:{digest.hexdigest()}"
