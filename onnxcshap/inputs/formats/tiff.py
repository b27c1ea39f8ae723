"""TIFF and GeoTIFF. One page is a raster, and several are an array with the pages in front."""

import json
import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import gdal
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Key, Stored, whole_key
from onnxcshap.plumbing.arrays import Array

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PICTURE_SCALES = (255, 65535)


def open_tiff(source: Source) -> Contents:
    with source.path.open("rb") as file:
        if file.read(4) not in _MAGIC:
            raise InputError("it is not a TIFF file")
    with gdal.opened(source.path, "GTiff") as dataset:
        first = _page_of(dataset, source, 0)
        listed = dataset.tags(ns="SUBDATASETS")
        # Overviews and masks are pages too, and are not listed.
        found = (re.match(r"GTIFF_DIR:(\d+):", text) for text in listed.values())
        pages = sorted(int(each[1]) - 1 for each in found if each)
        if len(pages) < 2:
            return {"": lambda: first}
        sizes = {text.partition(" (")[2] for key, text in listed.items() if key.endswith("DESC")}
        if len(sizes) > 1:
            return {f"page{n}": partial(_page, source, page) for n, page in enumerate(pages, 1)}
        is_planar = dataset.tags(ns="IMAGE_STRUCTURE").get("INTERLEAVE") == "BAND"
        description = dataset.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
    return {"": partial(_stack, source, first, pages, is_planar, description)}


def _page_of(dataset: Any, source: Source, page: int) -> Stored:
    stored = gdal.described(dataset, source, dataset.descriptions, page)
    return replace(stored, default_scale=None) if stored.full_scale in _PICTURE_SCALES else stored


def _page(source: Source, page: int) -> Stored:
    with gdal.opened(source.path, "GTiff", page) as dataset:
        return _page_of(dataset, source, page)


def _page_grid(pages: list[int], shape: tuple[int, ...], description: str) -> Array:
    """The tifffile package saves an array of more axes as pages, and notes its shape."""
    noted = re.match(r'\{"shape": (\[\d+(, \d+)*\])', description)
    whole = tuple(json.loads(noted[1])) if noted else ()
    leading = whole[: -len(shape)]
    is_usable = whole[-len(shape) :] == shape and math.prod(leading) == len(pages)
    return np.reshape(pages, leading if is_usable else -1)


def _stack(
    source: Source, first: Stored, pages: list[int], is_planar: bool, description: str
) -> Stored:
    has_bands = first.shape[2] > 1
    order = (0, 1) if not has_bands else (2, 0, 1) if is_planar else (0, 1, 2)
    shape = tuple(first.shape[axis] for axis in order)
    grid = _page_grid(pages, shape, description)

    def read(key: tuple[Key, ...]) -> Array:
        key = whole_key(key, grid.ndim + len(shape))
        numbers, within = grid[key[: grid.ndim]], key[grid.ndim :]
        window = tuple(within[order.index(axis)] for axis in range(len(order)))
        blocks = np.stack([_page(source, int(number)).read(window) for number in numbers.flat])
        blocks = blocks.transpose(0, *np.add(order, 1)) if has_bands else blocks[..., 0]
        return blocks.reshape(*numbers.shape, *blocks.shape[1:])

    return replace(first, shape=(*grid.shape, *shape), read=read, kind="pages", channel_names=())
