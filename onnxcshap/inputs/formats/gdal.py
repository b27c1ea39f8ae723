"""Opening rasters through rasterio, and writing a GeoTIFF."""

from __future__ import annotations

import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import library
from onnxcshap.inputs.formats.georeference import Georeference
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import OWN_SCALE, Key, Stored, raster, whole_key, with_gaps
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath, atomic_write

_SETTINGS = {
    "GDAL_CACHEMAX": 2**26,  # bytes; the default is a share of all memory
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # or each file of a folder would list all the others
}
_ROWS_WRITTEN_AT_ONCE = 256
_UNNAMED = re.compile(r"(Band \d+)?")


@contextmanager
def _rasterio() -> Iterator[Any]:
    rasterio = library("rasterio")
    with warnings.catch_warnings(), rasterio.Env(**_SETTINGS):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield rasterio


@contextmanager
def opened(path: StrPath, driver: str, page: int | None = None) -> Iterator[Any]:
    """Only with this driver, as others would follow a file's links to further files and hosts."""
    name = f"GTIFF_DIR:{page + 1}:" if page else ""
    with _rasterio() as rasterio:
        try:
            with rasterio.open(name + os.path.abspath(path), driver=driver) as dataset:
                yield dataset
        except rasterio.errors.RasterioError as error:
            raise InputError(f"it is truncated or damaged ({error.__cause__ or error})") from error
        except UnicodeEncodeError as error:
            raise InputError("its path is not UTF-8, which GDAL needs; rename it") from error


def sample_type(dataset: Any) -> np.dtype[Any]:
    """Of the values that are read."""
    return np.dtype(str(dataset.dtypes[0]).replace("complex_int16", "complex64"))


def _georeference(dataset: Any) -> Georeference | None:
    if not dataset.transform.is_identity:
        return Georeference(dataset.crs.to_wkt() if dataset.crs else "", dataset.transform[:6])
    points, crs = dataset.gcps
    places = tuple((each.row, each.col, each.x, each.y, each.z or 0.0) for each in points)
    return Georeference(crs.to_wkt() if crs else "", points=places) if points else None


def _calibrated(stored: Stored, dataset: Any, source: Source) -> Stored:
    """rasterio reads the numbers as stored, and QGIS scales them, so a model may expect either."""
    # GDAL passes over this field of ENVI's, which the spectral package divides by.
    divisor = float(dataset.tags(ns="ENVI").get("reflectance_scale_factor", 1)) or 1
    gains, offsets = np.divide(dataset.scales, divisor), np.divide(dataset.offsets, divisor)
    if not (changed := np.flatnonzero((gains != 1) | (offsets != 0))).size:
        return stored
    if "scale" not in source.options:
        band = changed[0]
        meant = f"band {band + 1} is times {gains[band]:g}, plus {offsets[band]:g}"
        problem = "its bands have scales or offsets, and the model may expect them applied"
        raise source.needs(problem, {f"scale={OWN_SCALE}": meant, "scale=none": "as stored"})
    if source.options["scale"] != OWN_SCALE:
        return stored
    counts = with_gaps(stored)

    def read(key: tuple[Key, ...]) -> Array:
        bands = whole_key(key, 3)[2]
        return np.asarray(counts.read(key) * gains[bands] + offsets[bands])

    return replace(stored, read=read, full_scale=None, no_data=stored.no_data and np.nan)


def described(
    dataset: Any, source: Source, names: Sequence[str | None], page: int | None = None
) -> Stored:
    """The file is opened again for each read, which any thread or process may then do."""
    path, driver, dtype = source.path, dataset.driver, sample_type(dataset)
    has_mask = [flag.name for flag in dataset.mask_flag_enums[0]] == ["per_dataset"]

    def read(rows: slice, columns: slice, channels: list[int]) -> Array:
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        with opened(path, driver, page) as again:
            planes: Array = again.read([1 + each for each in channels], window=window)
            if has_mask:
                planes = np.where(again.read_masks(1, window=window), planes, np.float32("nan"))
        return np.moveaxis(planes, 0, -1)

    own = tuple(name or "" for name in names)
    is_named = len(own) == dataset.count and not all(map(_UNNAMED.fullmatch, own))
    full_scale = 2**15 if dataset.dtypes[0] == "complex_int16" else None
    if dtype.kind in "iu":
        full_scale = int(np.iinfo(dtype).max) + (dtype.kind == "i")
    stored = raster(
        (dataset.height, dataset.width, dataset.count),
        dtype.kind == "c",
        read,
        full_scale=full_scale,
        channel_names=own if is_named else (),
        georeference=_georeference(dataset),
        no_data=dataset.nodata or (np.nan if has_mask else dataset.nodata),
    )
    return _calibrated(stored, dataset, source)


def _placed(rasterio: Any, georeference: Georeference | None) -> dict[str, Any]:
    if georeference is None:
        return {}
    crs = rasterio.CRS.from_wkt(georeference.crs) if georeference.crs else rasterio.CRS()
    if georeference.transform:
        return {"crs": crs, "transform": rasterio.Affine(*georeference.transform)}
    point = library("rasterio.control").GroundControlPoint
    return {"crs": crs, "gcps": [point(*each) for each in georeference.points]}


def write_geotiff(
    path: StrPath,
    array: Array,
    band_names: Sequence[str] = (),
    georeference: Georeference | None = None,
) -> None:
    """Write an array of (rows, columns, bands), compressed. NaN is marked as no data."""
    rows, columns, bands = array.shape
    dtype = {"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype.name)
    profile = {
        **{"driver": "GTiff", "height": rows, "width": columns, "count": bands, "dtype": dtype},
        **{"compress": "deflate", "photometric": "minisblack", "bigtiff": "if_safer"},
        "nodata": np.nan if array.dtype.kind == "f" else None,
    }
    # Through memory, as GDAL does not report every failure to write to a disk.
    with _rasterio() as rasterio, rasterio.MemoryFile() as memory:
        with memory.open(**profile, **_placed(rasterio, georeference)) as dataset:
            if band_names:
                dataset.descriptions = tuple(band_names)
            for top in range(0, rows, _ROWS_WRITTEN_AT_ONCE):
                block = np.asarray(array[top : top + _ROWS_WRITTEN_AT_ONCE], dtype)
                window = (top, top + len(block)), (0, columns)
                dataset.write(np.moveaxis(block, -1, 0), window=window)
        with atomic_write(path) as file:
            shutil.copyfileobj(memory, file)
