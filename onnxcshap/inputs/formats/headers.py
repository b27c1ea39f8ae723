"""Raw files that a .hdr file describes: ENVI's, ESRI's and BART's, and NIfTI's pairs."""

import codecs
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import gdal
from onnxcshap.inputs.formats.nifti import open_nifti
from onnxcshap.inputs.formats.recordings import RAW_TYPES, sample_type
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Stored
from onnxcshap.plumbing.companions import described_by, header_of

_BYTES_LOOKED_AT = 2**16
_BART_SIZES = re.compile(rb"^# Dimensions[ \t\r]*\n((?:[ \t]*\d{1,18}\b)+)[ \t\r]*$", re.MULTILINE)
_BART_COILS = 3
_ESRI = re.compile(rb"^\s*NROWS\s+\d", re.MULTILINE | re.IGNORECASE)
_NIFTI_STARTS = [size.to_bytes(4, order) for size in (348, 540) for order in ("little", "big")]
_ENVI_FIELDS = ("byte order", "data type", "file compression", "header offset", "interleave")
_INTERLEAVES = ("bsq", "bil", "bip")


def _start(header: Path) -> bytes:
    with header.open("rb") as file:
        return file.read(_BYTES_LOOKED_AT)


def opener_for(path: Path) -> Callable[[Source], Contents] | None:
    """What reads a raw file by the header beside it. None if it has none of a known kind."""
    header = header_of(path)
    start = _start(header) if header else b""
    if start.removeprefix(codecs.BOM_UTF8).startswith(b"ENVI"):
        return open_envi
    if _BART_SIZES.search(start):
        return open_bart
    if start[:4] in _NIFTI_STARTS:
        return open_nifti
    return _open_esri if _ESRI.search(start) else None


def open_header(source: Source) -> Contents:
    found = described_by(source.path)
    if len(found) != 1:
        names = " or ".join(path.name for path in found)
        problem = f"it may describe {names}" if found else "no data of its name lies beside it"
        raise InputError(f"{problem}; give the file of data, whose header is then read")
    if header_of(found[0]) != source.path:
        raise InputError(f"{found[0].name} has another header, {header_of(found[0])}")
    if opener := opener_for(found[0]):
        return opener(replace(source, path=found[0]))
    raise InputError("it is not a header of ENVI, ESRI, BART or NIfTI")


def check_type(source: Source, dtype: np.dtype[Any], header: Path | None) -> None:
    """A type that the user or the suffix states must be the header's."""
    stated = source.options.get("type") or RAW_TYPES.get(source.path.suffix.lower())
    if stated is None:
        return
    is_complex = dtype.kind == "c"
    part = np.empty(0, dtype).real.dtype
    if sample_type(stated) != (is_complex, part):
        order = "" if part.itemsize == 1 else "_be" if part.str[0] == ">" else "_le"
        own = f"{'rc'[is_complex]}{part.kind}{8 * part.itemsize}{order}"
        raise InputError(f"its header {header} gives the type {own}, and not {stated}")


def check_size(path: Path, size: int, header: Path | None, may_be_longer: bool = False) -> None:
    found = path.stat().st_size
    if found < size or (found > size and not may_be_longer):
        raise InputError(f"{path.name} has {found:,} bytes, and {header} describes {size:,}")


def _raw_raster(
    source: Source, dataset: Any, names: list[str], is_big_endian: bool, offset: int | None
) -> Contents:
    """GDAL would read zeros past the end of the file. `offset` is None if it is compressed."""
    stored, dtype = gdal.described(dataset, source, names), gdal.sample_type(dataset)
    header = header_of(source.path)
    check_type(source, dtype.newbyteorder(">" if is_big_endian else "<"), header)
    if offset is not None:
        check_size(source.path, offset + math.prod(stored.shape) * dtype.itemsize, header, True)
    return {"": lambda: stored}


def _text(source: Source) -> tuple[Path, str]:
    header = header_of(source.path)
    assert header
    return header, header.read_text("utf-8", "replace")


def _field(text: str, name: str) -> str | None:
    found: list[str] = re.findall(rf"(?im)^[ \t]*{name}[ \t=]+(\S+)", text)
    return found[-1].lower() if found else None


def open_envi(source: Source) -> Contents:
    header, text = _text(source)
    if text.startswith("\ufeff"):
        raise InputError(f"{header} starts with a byte order mark; save it without one")
    # GDAL would pass over such a line, and not say so.
    if indented := re.search(rf"(?im)^ *\t[ \t]*({'|'.join(_ENVI_FIELDS)})\s*=", text):
        raise InputError(f"in {header}, '{indented[1]}' must start a line, with no tabs")
    fields = {name: _field(text, name) for name in _ENVI_FIELDS}
    # GDAL's own names have the wavelengths added.
    listed = re.search(r"(?im)^\s*band names\s*=\s*\{([^}]*)\}", text)
    names = [name.strip() for name in listed[1].split(",")] if listed else []
    with gdal.opened(source.path, "ENVI") as dataset:
        # GDAL has a default for each of these, where a wrong guess would go unnoticed.
        allowed = {"interleave": _INTERLEAVES, "byte order": ("0", "1")}
        matters = dataset.count > 1, gdal.sample_type(dataset).itemsize > 1
        for (name, values), is_needed in zip(allowed.items(), matters, strict=True):
            if is_needed and fields[name] not in values:
                lines = " or ".join(f"'{name} = {value}'" for value in values)
                raise InputError(f"{header} needs a line {lines}")
        if not fields["data type"]:
            raise InputError(f"{header} needs a line such as 'data type = 4', which is float32")
        is_packed = fields["file compression"] not in (None, "0")
        offset = None if is_packed else int(fields["header offset"] or 0)
        return _raw_raster(source, dataset, names, fields["byte order"] == "1", offset)


def _open_esri(source: Source) -> Contents:
    text = _text(source)[1]
    is_big_endian = (_field(text, "byteorder") or "m")[0] not in "il"
    with gdal.opened(source.path, "EHdr") as dataset:
        return _raw_raster(source, dataset, [], is_big_endian, int(_field(text, "skipbytes") or 0))


def open_bart(source: Source) -> Contents:
    """With the shape that BART's own `readcfl` gives: no axes of length 1 at the end."""
    header = header_of(source.path)
    sizes = _BART_SIZES.search(_start(header)) if header else None
    if sizes is None:
        name = source.path.with_suffix(".hdr").name
        raise InputError(f"its sizes are in {name}, which {'has none' if header else 'is missing'}")
    shape, dtype = [int(size) for size in sizes[1].split()], np.dtype("<c8")
    while len(shape) > 1 and shape[-1] == 1:
        shape.pop()
    check_type(source, dtype, header)
    check_size(source.path, math.prod(shape) * dtype.itemsize, header)
    stored = Stored.of(np.memmap(source.path, dtype, "r", 0, tuple(shape), "F"), "volume")
    return {"": lambda: replace(stored, coil_axis=_BART_COILS)}
