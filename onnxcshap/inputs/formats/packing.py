"""The attributes by which netCDF packs a variable and marks its gaps, read as netCDF4 does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.stored import Key, Stored
from onnxcshap.plumbing.arrays import Array

# What netCDF leaves where nothing was written. Bytes have none: all their values may be data.
_DEFAULT_FILL = {
    "i2": -(2**15) + 1,
    "i4": -(2**31) + 1,
    "i8": -(2**63) + 2,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
    **dict.fromkeys(["f4", "f8"], 9.969209968386869e36),
}


def _stored_values(dataset: Any, attribute: str) -> Array:
    """None, if the variable's type cannot hold them: they then speak of something else."""
    given = np.ravel(dataset.attrs.get(attribute, ()))
    if given.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            if np.array_equal(cast := given.astype(dataset.dtype), given, equal_nan=True):
                return cast
    return np.zeros(0, dataset.dtype)


def _factor(dataset: Any, attribute: str) -> Array | None:
    if attribute not in dataset.attrs:
        return None
    given = np.ravel(dataset.attrs[attribute])
    if given.size != 1 or given.dtype.kind not in "iuf":
        raise InputError(f"its {attribute} is not one number")
    return given if given.dtype.kind == "f" else given.astype(float)


def _as_meant(dataset: Any) -> np.dtype[Any]:
    """The classic format has no unsigned types, so an attribute stands in for them."""
    dtype: np.dtype[Any] = dataset.dtype
    is_unsigned = np.bytes_(dataset.attrs.get("_Unsigned", "")).lower() == b"true"
    return np.dtype(dtype.str.replace("i", "u")) if is_unsigned else dtype


def unpacked(stored: Stored, dataset: Any, is_netcdf: bool) -> Stored:
    """The values that an HDF5 dataset stands for. A gap is an error once it is read."""
    if dataset.dtype.kind not in "iuf":
        return stored
    dtype = _as_meant(dataset)
    scale, offset = _factor(dataset, "scale_factor"), _factor(dataset, "add_offset")
    fill, missing, least, most, both = (
        _stored_values(dataset, name).astype(dtype)
        for name in ("_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")
    )
    if is_netcdf and not fill.size and dtype == dataset.dtype and dtype.str[1:] in _DEFAULT_FILL:
        fill = np.array([_DEFAULT_FILL[dtype.str[1:]]], dtype)
    least, most = (both[:1], both[1:]) if both.size == 2 else (least[:1], most[:1])
    gaps = [
        *((np.equal, value, "its fill value") for value in fill),
        *((np.equal, value, "its missing_value") for value in missing),
        *((np.less, value, "a value below its least valid one,") for value in least),
        *((np.greater, value, "a value above its greatest valid one,") for value in most),
    ]

    def read(key: tuple[Key, ...]) -> Array:
        values = np.asarray(stored.read(key), dataset.dtype).view(dtype)
        for compare, value, meaning in gaps:
            if compare(values, value).any():
                raise InputError(f"it has masked values: it holds {meaning} {value:g}")
        values = values if scale is None else values * scale[0]
        return np.asarray(values if offset is None else values + offset[0])

    return replace(stored, read=read)
