"""The arrays of a store, with their names, dimensions and fill values. See docs/formats.md."""

from __future__ import annotations

import hashlib
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore

from onnxcshap.dataset.folder import CREATOR, SHARED_FIELD
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Array

STORE_VERSION = 3
PENDING, DONE, FAILED, SKIPPED = 0, 1, 2, 3
NO_INDEX = -2  # as -1 is the target of weights
_STATUS_FLAGS = {
    "flag_values": [PENDING, DONE, FAILED, SKIPPED],
    "flag_meanings": "pending done failed skipped",
}
_FEATURE_FIELDS = ("values", "data", "groups", "magnitude", "phase", "standard_errors")
_WITHOUT_TARGETS = ("data", "groups", "predictions", "refined", "model_outputs", "starts")
_STEMS = {"model_outputs": "output", "regions": "position"}
_UNSAFE = re.compile(r"[%/\\\x00-\x1f\x7f]|^\.|^_(?=_)|^z(?=arr\.json$)|^s(?=ample$)|^t(?=arget$)")
_NOT_ON_WINDOWS = re.compile(r'(?i)[<>:"|?*]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$)).')
_LONGEST_NAME = 200  # bytes
_HAS_STRICT_FILES = sys.platform in ("win32", "darwin")


def new_attributes(origin: Mapping[str, Any]) -> dict[str, Any]:
    """A store keeps the names that it began with, on whatever system it is resumed."""
    return {"origin": origin} | ({"portable_names": True} if _HAS_STRICT_FILES else {})


def _escape(found: re.Match[str]) -> str:
    return f"%{ord(found[0]):02X}"


def _node_name(name: str, is_portable: bool = False, has_twin: bool = False) -> str:
    """An input's name, such that a file system, Zarr and xarray all take it as plain text.

    A twin is another name that differs from it only in its capitals.
    """
    escaped = _UNSAFE.sub(_escape, name)
    if is_portable:
        escaped = _NOT_ON_WINDOWS.sub(_escape, escaped)
    if len(escaped.encode()) <= _LONGEST_NAME and not (is_portable and has_twin):
        return escaped
    return f"{escaped[:40]}%%{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _key(e: Explanation, field: str, name: str, attributes: Mapping[str, Any]) -> str:
    has_twin = sum(other.casefold() == name.casefold() for other in e.parts) > 1
    is_portable = attributes.get("portable_names", False)
    return f"{field}/{_node_name(name, is_portable, has_twin)}" if name else field


def _named_arrays(e: Explanation) -> dict[tuple[str, str], Array]:
    """By field and input name."""
    given = {field.name: getattr(e, field.name) for field in fields(e)}
    return {
        (field, name): array
        for field, value in given.items()
        if isinstance(value, dict | np.ndarray)
        for name, array in by_input(value).items()
    }


def sample_arrays(e: Explanation, attributes: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays that have a row for each sample, by their keys in a store of these attributes."""
    found = _named_arrays(e).items()
    arrays = {_key(e, *pair, attributes): a for pair, a in found if pair[0] != SHARED_FIELD}
    return arrays | {"device": np.full(len(e.outputs), e.device, object)}


def _dimensions(e: Explanation, field: str, name: str, rank: int) -> list[str]:
    before = [] if field == SHARED_FIELD else ["sample"]
    after = [] if field in _WITHOUT_TARGETS else ["target"]
    if field == "group_values" or (field == "standard_errors" and e.group_values is not None):
        return [*before, "group", *after]
    stem = "feature" if field in _FEATURE_FIELDS else _STEMS.get(field, "axis")
    stem = f"{_node_name(name)}_" * bool(name) + stem
    return [*before, *(f"{stem}_{n}" for n in range(rank - len(before) - len(after))), *after]


def _fill_value(dtype: np.dtype[Any]) -> complex:
    return {"b": False, "f": np.nan, "c": complex(np.nan, np.nan)}.get(dtype.kind, NO_INDEX)


def empty_store(
    example: Explanation, count: int, chunk_size: int, attributes: Mapping[str, Any]
) -> dict[str, bytes]:
    """The files of a store in which all `count` samples, each like `example`, are pending."""
    files: dict[str, Any] = {}
    memory = MemoryStore(files)
    header = {"creator": CREATOR, "format_version": STORE_VERSION, "method": example.method}
    header |= {"legend": example.legend.as_json()} if example.legend else {}
    root = zarr.create_group(memory, zarr_format=3, attributes=header | dict(attributes))

    def add(key: str, shape: tuple[int, ...], dimensions: list[str], **details: Any) -> Any:
        has_samples = dimensions[:1] == ["sample"]
        return root.create_array(
            key,
            shape=(count, *shape[1:]) if has_samples else shape,
            chunks=(chunk_size, *shape[1:]) if has_samples else shape,
            dimension_names=dimensions,
            chunk_key_encoding={"name": "default", "separator": "."},
            compressors=[Crc32cCodec()],  # contributions are noise to a compressor
            **details,
        )

    for (field, name), array in _named_arrays(example).items():
        made = add(
            _key(example, field, name, attributes),
            array.shape,
            _dimensions(example, field, name, array.ndim),
            dtype=array.dtype,
            fill_value=_fill_value(array.dtype),
            attributes={"input": name} if name else {},
        )
        if field == SHARED_FIELD:
            made[...] = array
    add("status", (), ["sample"], dtype="uint8", fill_value=PENDING, attributes=_STATUS_FLAGS)
    for key in ("cause", "device", "name"):
        add(key, (), ["sample"], dtype=str, fill_value="")
    with warnings.catch_warnings():  # that it is not in the specification; xarray looks for it
        warnings.simplefilter("ignore")
        zarr.consolidate_metadata(memory)
    return {key: buffer.to_bytes() for key, buffer in files.items()}
