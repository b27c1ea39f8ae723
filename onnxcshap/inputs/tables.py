"""pandas' DataFrames, whose columns go by their names."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model
from onnxcshap.inputs.shapes import example_dims
from onnxcshap.plumbing.arrays import Array

Columns = tuple[str, ...]


def as_table(value: Any) -> Any:
    """A DataFrame, or None for anything else. A Series with named entries is one row."""
    pandas = sys.modules.get("pandas")  # nothing is a DataFrame until the user has imported it
    if pandas is None or not isinstance(value, pandas.DataFrame | pandas.Series):
        return None
    if value.ndim == 2:
        return value
    is_row = all(isinstance(label, str) for label in value.index)
    return value.to_frame().T.infer_objects() if is_row else None


def by_input(model: Model, data: Any) -> Any:
    """A table whose columns are named as a model's several inputs, as a dict. Else the data."""
    table, ports = as_table(data), {port.name: port for port in model.inputs}
    if table is None or len(ports) == 1 or not set(table.columns) <= ports.keys():
        return data
    arrays = {name: numbers(table[[name]], "the table") for name in table.columns}
    return {n: a if example_dims(model, ports[n]) else a[:, 0] for n, a in arrays.items()}


def numbers(table: Any, what: str, may_lack: bool = True) -> Array:
    """As (rows, columns). Columns may be of different types, bool and nullable ones among them."""
    arrays = []
    for name, column in table.items():
        if (missing := np.flatnonzero(column.isna())).size:
            if not may_lack:
                raise InputError(f"{what} lacks a value in row {missing[0]} of the column {name!r}")
            if getattr(column.dtype, "numpy_dtype", column.dtype).kind in "biu":  # a nullable one
                column = column.astype(float)
        arrays.append(np.asarray(column.to_numpy(getattr(column.dtype, "numpy_dtype", None))))
        if arrays[-1].dtype.kind not in "biufc":
            raise InputError(f"the column {name!r} of {what} must hold numbers, not {column.dtype}")
    return np.stack(arrays, 1) if arrays else np.empty(table.shape)


def _are_numbered(columns: Sequence[str]) -> bool:
    return list(columns) == [str(i) for i in range(len(columns))]


def in_order(table: Any, wanted: Columns | None, what: str) -> tuple[Any, Columns]:
    """The table with its columns in the background's order, and their names."""
    own = tuple(map(str, table.columns))
    if wanted is None or own == wanted:
        return table, own
    if sorted(own) == sorted(wanted) and len(set(own)) == len(own):
        return table.iloc[:, [own.index(name) for name in wanted]], wanted
    if len(own) == len(wanted) and (_are_numbered(own) or _are_numbered(wanted)):
        return table, wanted if _are_numbered(own) else own
    raise InputError(f"{what} has the columns {list(own)}, but the background has {list(wanted)}")


def named(columns: Mapping[str, Columns]) -> dict[str, Columns]:
    """Without those that have only pandas' own numbers."""
    return {name: own for name, own in columns.items() if not _are_numbered(own)}


def by_position(inputs: Any, background: Any) -> tuple[Any, Any]:
    """Both with each table as an array, and the inputs' columns in the background's order."""
    if isinstance(inputs, Mapping):
        given = dict(background) if isinstance(background, Mapping) else {}
        pairs = {name: by_position(each, given.get(name)) for name, each in inputs.items()}
        given |= {name: pair[1] for name, pair in pairs.items() if name in given}
        return {name: pair[0] for name, pair in pairs.items()}, given or background
    columns = None
    if (table := as_table(background)) is not None:
        columns, background = tuple(map(str, table.columns)), numbers(table, "the background")
    if (table := as_table(inputs)) is not None:
        inputs = numbers(in_order(table, columns, "the input")[0], "the input")
    return inputs, background
