"""Reading a store, and writing a chunk of it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import zarr
from zarr.storage import LocalStore, MemoryStore, StorePath

from onnxcshap.dataset.folder import SHARED_FIELD, Lease, is_store
from onnxcshap.dataset.schema import DONE, FAILED, PENDING, SKIPPED, STORE_VERSION
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, check_format_version
from onnxcshap.inputs.formats.faults import reading
from onnxcshap.inputs.formats.stored import as_key
from onnxcshap.legend import Legend
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath

_BOOKKEEPING = ("status", "cause", "device", "name")
_CHECKSUM_BYTES = 4


def status_counts(status: Array) -> dict[str, int]:
    found = np.bincount(status, minlength=4).tolist()
    counts = {"done": found[DONE], "failed": found[FAILED], "pending": found[PENDING]}
    return counts | ({"skipped": found[SKIPPED]} if found[SKIPPED] else {})


class Store:
    """The explanations of a data set, on disk. It may be read while a run writes it."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        if not is_store(self.path):
            reason = "it is not an onnxcshap store" if os.path.exists(path) else "it does not exist"
            raise InputError(f"cannot read {path}: {reason}")
        with reading(path):
            root = zarr.open_group(LocalStore(self.path, read_only=True), mode="r")
            self.attributes = cast(dict[str, Any], root.attrs.asdict())
            check_format_version(path, self.attributes["format_version"], STORE_VERSION)
            self._arrays: dict[str, Any] = {
                key: member
                for key, member in sorted(root.members(max_depth=None))
                if isinstance(member, zarr.Array)
            }
            self.chunk_size: int = self._arrays["status"].chunks[0]

    def __len__(self) -> int:
        return int(self._arrays["status"].shape[0])

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, {self.counts()})"

    def array(self, key: str, samples: Any = slice(None)) -> Array:
        """Part of one array as it is stored, such as `array("residual", slice(100))`."""
        with reading(self.path / key):
            # Zarr would fill in for a missing file, as it does for one that is still to come.
            for chunk in self._chunks_of(key, samples) if key != "status" else ():
                if self._is_lost(key, chunk):
                    raise InputError(
                        f"its file {self._file(key, chunk).name} is missing or cut short; "
                        "repeat the run that made the store, which does that chunk again"
                    )
            return np.asarray(self._arrays[key][samples])

    def _chunks_of(self, key: str, samples: Any) -> list[int]:
        stored = self._arrays[key]
        rows = samples[0] if isinstance(samples, tuple) and samples else samples
        rows, count = slice(None) if rows is ... else rows, stored.shape[0]
        numbers = np.arange(*rows.indices(count)) if isinstance(rows, slice) else np.ravel(rows)
        numbers = np.flatnonzero(numbers) if numbers.dtype == bool else numbers.astype(int) % count
        return list(np.unique(numbers // stored.chunks[0]).tolist())

    def _file(self, key: str, chunk: int) -> Path:
        stored = self._arrays[key]
        name: str = stored.metadata.encode_chunk_key((chunk, *[0] * (stored.ndim - 1)))
        return self.path / key / name

    def _is_whole(self, key: str, chunk: int) -> bool:
        """Numbers are not compressed, so the size of their files is known."""
        stored = self._arrays[key]
        is_numeric = stored.dtype.kind in "biufc"
        size: int = math.prod(stored.chunks) * stored.dtype.itemsize * is_numeric
        try:
            return self._file(key, chunk).stat().st_size >= size + _CHECKSUM_BYTES
        except FileNotFoundError:
            return False

    def _is_lost(self, key: str, chunk: int) -> bool:
        """Whether a file that the status vouches for is not whole."""
        if self._is_whole(key, chunk):
            return False
        if key.partition("/")[0] == SHARED_FIELD:
            return True
        status = self.array("status", self.span(chunk))
        is_vouched = (status != PENDING if key in ("cause", "name") else status == DONE).any()
        return bool(is_vouched) and not self._is_whole(key, chunk)  # a run may just have written it

    def _lost_chunks(self, status: Array) -> list[int]:
        keys = [key for key in self._arrays if key.partition("/")[0] != SHARED_FIELD]
        begun = np.unique(np.flatnonzero(status != PENDING) // self.chunk_size).tolist()
        with reading(self.path):
            return [chunk for chunk in begun if any(self._is_lost(key, chunk) for key in keys)]

    @property
    def status(self) -> Array:
        """For each sample: 0 pending, 1 done, 2 failed, 3 skipped. Lost chunks are pending."""
        status = self.array("status")
        for chunk in self._lost_chunks(status):
            status[self.span(chunk)] = PENDING
        return status

    def counts(self) -> dict[str, int]:
        return status_counts(self.status)

    def failures(self, most: int | None = None) -> dict[int, str]:
        """The cause of each failed sample, or of the first few."""
        failed = np.flatnonzero(self.array("status") == FAILED)[:most]
        causes = self.array("cause", failed).tolist() if failed.size else []
        return dict(zip(failed.tolist(), causes, strict=True))

    def names(self, samples: Sequence[int] | Array) -> list[str]:
        """Where the input has these samples: each one's row, or its file in a folder."""
        chosen = np.asarray(samples, int)
        is_stored = "name" in self._arrays and chosen.size
        stored = self.array("name", chosen).tolist() if is_stored else [""] * len(chosen)
        return [name or str(number) for name, number in zip(stored, chosen, strict=True)]

    def devices(self, samples: Any = slice(None)) -> str:
        """Where the samples were explained, such as "cpu" or "cpu, cuda:0"."""
        return ", ".join(sorted(set(self.array("device", samples).tolist()) - {""}))

    def span(self, chunk: int) -> slice:
        return slice(chunk * self.chunk_size, min((chunk + 1) * self.chunk_size, len(self)))

    def read(self, samples: int | slice | Sequence[int] | Array = slice(None)) -> Explanation:
        """These samples, in memory. Each must be done."""
        try:
            chosen = np.atleast_1d(np.arange(len(self))[samples])
        except IndexError:
            chosen = np.zeros(0, int)
        if chosen.ndim != 1 or not chosen.size:
            raise InputError(f"the samples to read must be among 0 to {len(self) - 1}")
        for number in chosen[self.array("status", chosen) != DONE]:
            cause = self.array("cause", [number])[0] or "it is still pending"
            raise InputError(f"sample {number} of {self.path} has no explanation: {cause}")
        return self.explanation(chosen)

    def chunks(self) -> Iterator[tuple[Array, Explanation]]:
        """The samples that are done now, a chunk at a time, with their numbers."""
        for numbers in self.by_chunk(np.flatnonzero(self.array("status") == DONE)):
            yield numbers, self.explanation(numbers)

    def by_chunk(self, numbers: Array) -> list[Array]:
        cuts = np.flatnonzero(np.diff(numbers // self.chunk_size)) + 1
        return np.split(numbers, cuts) if numbers.size else []

    def explanation(self, numbers: Array) -> Explanation:
        """`read`, for samples that are known to be done."""
        rows = as_key(numbers) if (np.diff(numbers) > 0).all() else numbers
        found: dict[str, Any] = {}
        for key in (key for key in self._arrays if key not in _BOOKKEEPING):
            name, slash, _ = key.partition("/")
            values = self.array(key, ... if name == SHARED_FIELD else rows)
            if slash:
                found.setdefault(name, {})[self._arrays[key].attrs["input"]] = values
            else:
                found[name] = values
        if "legend" in self.attributes:
            found["legend"] = Legend.from_json(self.attributes["legend"])
        return Explanation(**found, method=self.attributes["method"], device=self.devices(rows))


@dataclass(frozen=True)
class Outcome:
    """Some of a chunk's samples by number, with their arrays, and why others have none."""

    chunk: int
    results: Sequence[tuple[Array, Mapping[str, Array]]]
    causes: Mapping[int, str]
    names: Sequence[str] = ()  # of all its samples
    skipped: Mapping[int, str] = field(default_factory=dict)  # with nothing to explain, and why


class StoreWriter(Store):
    def __init__(self, lease: Lease) -> None:
        lease.check()
        self._lease = lease
        super().__init__(lease.path)

    def _put(self, key: str, chunk: int, block: Array) -> None:
        """Zarr only encodes: its own writes do not wait for the disk, and know of no other run."""
        files: dict[str, Any] = {}
        place, metadata = StorePath(MemoryStore(files), key), self._arrays[key].metadata
        in_memory = zarr.Array(zarr.AsyncArray(metadata, place, {"write_empty_chunks": True}))
        in_memory[self.span(chunk)] = block
        for name, contents in files.items():
            self._lease.write(name, contents.as_numpy_array().data)

    def reopen_lost_chunks(self) -> None:
        """Marks as pending each chunk that lost a file."""
        for chunk in self._lost_chunks(self.array("status")):
            self._put("status", chunk, self._blank("status", chunk))

    def unfinished_chunks(self) -> dict[int, int]:
        """How many samples of each are pending or failed."""
        left = np.flatnonzero(np.isin(self.array("status"), (PENDING, FAILED)))
        chunks, counts = np.unique_counts(left // self.chunk_size)
        return dict(zip(chunks.tolist(), counts.tolist(), strict=True))

    def check_fits(self, arrays: Mapping[str, Array]) -> None:
        for key, array in arrays.items():
            wanted = self._arrays[key].shape[1:] if key in self._arrays else None
            if array.shape[1:] != wanted:
                raise InputError(
                    f"its {key} have shape {array.shape[1:]}, and those of the store {wanted}"
                )
            stored = self._arrays[key].dtype
            if array.dtype.kind in "fc" and not np.can_cast(array.dtype, stored):
                raise InputError(
                    f"its {key} need {array.dtype}, and the store holds {stored}; "
                    "explain it into another store, with the dtype float64"
                )

    def write(self, outcome: Outcome) -> None:
        chunk, span, results = outcome.chunk, self.span(outcome.chunk), outcome.results
        status = self.array("status", span)
        for key in results[0][1] if results else ():
            if len(results[0][0]) == len(status):
                block = results[0][1][key]
            else:
                block = self._blank(key, chunk)
                if (is_done := status == DONE).any():
                    block[is_done] = self.array(key, span)[is_done]
                for numbers, arrays in results:
                    block[numbers - span.start] = arrays[key]
            self._put(key, chunk, block)
        for numbers, _ in results:
            status[numbers - span.start] = DONE
        causes, names = self._blank("cause", chunk), self._blank("cause", chunk)
        for code, own in ((FAILED, outcome.causes), (SKIPPED, outcome.skipped)):
            for number, cause in own.items():
                status[number - span.start], causes[number - span.start] = code, cause
        names[: len(outcome.names)] = outcome.names
        self._put("cause", chunk, causes)
        if "name" in self._arrays:  # a store of version 1 may have none
            self._put("name", chunk, names)
        self._put("status", chunk, status)  # last, so that it vouches for all the rest

    def _blank(self, key: str, chunk: int) -> Array:
        stored, span = self._arrays[key], self.span(chunk)
        return np.full((span.stop - span.start, *stored.shape[1:]), stored.fill_value, stored.dtype)
