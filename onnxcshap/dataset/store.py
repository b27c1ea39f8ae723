"""Reading a store, and writing a chunk of it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import zarr
from zarr.abc.buffer import Buffer
from zarr.storage import LocalStore

from onnxcshap.dataset.folder import SHARED_FIELD, Lease, is_store
from onnxcshap.dataset.schema import DONE, FAILED, PENDING
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, check_format_version
from onnxcshap.inputs.formats.faults import reading
from onnxcshap.inputs.formats.stored import as_key
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath

_BOOKKEEPING = ("status", "cause", "device")


def status_counts(status: Array) -> dict[str, int]:
    found = np.bincount(status, minlength=3).tolist()
    return {"done": found[DONE], "failed": found[FAILED], "pending": found[PENDING]}


class Store:
    """The explanations of a data set, on disk. It may be read while a run writes it."""

    _is_read_only = True

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        if not is_store(self.path):
            reason = "it is not an onnxcshap store" if os.path.exists(path) else "it does not exist"
            raise InputError(f"cannot read {path}: {reason}")
        with reading(path):
            root = zarr.open_group(self._files(), mode="r" if self._is_read_only else "r+")
            self.attributes = cast(dict[str, Any], root.attrs.asdict())
            check_format_version(path, self.attributes["format_version"])
            self._arrays: dict[str, Any] = {
                key: member.with_config({"write_empty_chunks": True})
                for key, member in sorted(root.members(max_depth=None))
                if isinstance(member, zarr.Array)
            }
            self.chunk_size: int = self._arrays["status"].chunks[0]

    def _files(self) -> LocalStore:
        return LocalStore(self.path, read_only=True)

    def __len__(self) -> int:
        return int(self._arrays["status"].shape[0])

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, {self.counts()})"

    def array(self, key: str, samples: Any = slice(None)) -> Array:
        """Part of one array as it is stored, such as `array("residual", slice(100))`."""
        with reading(self.path / key):
            return np.asarray(self._arrays[key][samples])

    @property
    def status(self) -> Array:
        """For each sample: 0 pending, 1 done, 2 failed."""
        return self.array("status")

    def counts(self) -> dict[str, int]:
        return status_counts(self.status)

    def failures(self, most: int | None = None) -> dict[int, str]:
        """The cause of each failed sample, or of the first few."""
        failed = np.flatnonzero(self.status == FAILED)[:most]
        causes = self.array("cause", failed).tolist() if failed.size else []
        return dict(zip(failed.tolist(), causes, strict=True))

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
        for numbers in self.by_chunk(np.flatnonzero(self.status == DONE)):
            yield numbers, self.explanation(numbers)

    def by_chunk(self, numbers: Array) -> list[Array]:
        cuts = np.flatnonzero(np.diff(numbers // self.chunk_size)) + 1
        return np.split(numbers, cuts) if numbers.size else []

    def explanation(self, numbers: Array) -> Explanation:
        """`read`, for samples that are known to be done."""
        rows = as_key(numbers) if (np.diff(numbers) > 0).all() else numbers
        found: dict[str, Any] = {}
        for key in (key for key in self._arrays if key not in _BOOKKEEPING):
            field, slash, _ = key.partition("/")
            values = self.array(key, ... if field == SHARED_FIELD else rows)
            if slash:
                found.setdefault(field, {})[self._arrays[key].attrs["input"]] = values
            else:
                found[field] = values
        return Explanation(**found, method=self.attributes["method"], device=self.devices(rows))


@dataclass(frozen=True)
class Outcome:
    """Some of a chunk's samples by number, with their arrays, and why others have none."""

    chunk: int
    results: Sequence[tuple[Array, Mapping[str, Array]]]
    causes: Mapping[int, str]


class _LeasedFiles(LocalStore):
    """Zarr's own writes do not wait for the disk, and know nothing of other runs."""

    lease: Lease

    async def set(self, key: str, value: Buffer) -> None:
        self.lease.write(key, value.as_numpy_array().data)


class StoreWriter(Store):
    _is_read_only = False

    def __init__(self, lease: Lease) -> None:
        lease.check()
        self._lease = lease
        super().__init__(lease.path)

    def _files(self) -> LocalStore:
        files = _LeasedFiles(self.path)
        files.lease = self._lease
        return files

    def unfinished_chunks(self) -> dict[int, int]:
        """How many samples of each are pending or failed."""
        chunks, counts = np.unique_counts(np.flatnonzero(self.status != DONE) // self.chunk_size)
        return dict(zip(chunks.tolist(), counts.tolist(), strict=True))

    def check_fits(self, arrays: Mapping[str, Array]) -> None:
        for key, array in arrays.items():
            wanted = self._arrays[key].shape[1:] if key in self._arrays else None
            if array.shape[1:] != wanted:
                raise InputError(
                    f"its {key} have shape {array.shape[1:]}, and those of the store {wanted}"
                )

    def write(self, outcome: Outcome) -> None:
        span, results = self.span(outcome.chunk), outcome.results
        status = self.array("status", span)
        for key in results[0][1] if results else ():
            if len(results[0][0]) == len(status):
                block = results[0][1][key]
            else:
                block = self._blank(key, len(status))
                if (is_done := status == DONE).any():
                    block[is_done] = self.array(key, span)[is_done]
                for numbers, arrays in results:
                    block[numbers - span.start] = arrays[key]
            self._arrays[key][span] = block
        for numbers, _ in results:
            status[numbers - span.start] = DONE
        texts = self._blank("cause", len(status))
        for number, cause in outcome.causes.items():
            status[number - span.start], texts[number - span.start] = FAILED, cause
        self._arrays["cause"][span] = texts
        self._arrays["status"][span] = status  # last, so that it vouches for all the rest

    def _blank(self, key: str, count: int) -> Array:
        stored = self._arrays[key]
        return np.full((count, *stored.shape[1:]), stored.fill_value, stored.dtype)
