"""What a store came from, as plain JSON: all that decides its numbers, and nothing else."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import ModelSource, read_model

_LISTED = 16  # whole numbers; more are recorded by their digest


def _pieces(message: Message) -> Iterator[bytes]:
    """In pieces, because protobuf cannot serialise more than 2 GB at once."""
    for field, value in message.ListFields():
        yield field.name.encode()
        if field.name == "graph":
            yield from _pieces(value)
            continue
        for item in [value] if isinstance(value, Message | str | int) else value:
            if isinstance(item, Message):
                yield item.SerializeToString(deterministic=True)
            else:
                yield str(item).encode()


def digest_of_model(model: ModelSource) -> str:
    """With its external weights."""
    digest = hashlib.sha256()
    for piece in _pieces(read_model(model)):
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return f"sha256:{digest.hexdigest()}"


def described(value: Any) -> Any:
    """An option or a target, as JSON that is equal for equal values."""
    if value is None or isinstance(value, str):
        return value
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: described(vars(value))}
    if isinstance(value, Mapping):
        return {str(name): described(each) for name, each in value.items()}
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        return list(map(described, value))
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return array.astype(str).tolist()
    if array.size <= _LISTED and array.dtype.kind != "c":
        return array.tolist()
    numbers = repr(array.shape).encode() + array.astype("<c16").tobytes()
    return f"sha256:{hashlib.sha256(numbers).hexdigest()}"


def _difference(name: str, stored: Any, ours: Any) -> str:
    before, now = (json.dumps(each, ensure_ascii=False) for each in (stored, ours))
    return name if "sha256:" in before + now else f"{name} ({before}, now {now})"


def check_same_origin(path: Path, stored: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    # Another method has other options, which would only bury the cause.
    is_same_method = stored.get("method") == ours["method"]
    differences = [
        _difference(name, stored.get(name), ours.get(name))
        for name in {**ours, **stored}
        if stored.get(name) != ours.get(name)
        and (is_same_method or (name in stored and name in ours))
    ]
    if differences:
        raise InputError(
            f"{path} was begun by a run that differs from this one in: {', '.join(differences)}. "
            "Repeat that run to resume it, or write to another store"
        )
