"""PolSARpro's folders, which hold a scene as one file for each element of a matrix."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import headers
from onnxcshap.inputs.formats.faults import reading
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Stored, raster, with_gaps
from onnxcshap.inputs.formats.tiff import open_tiff
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.companions import POLSARPRO_CONFIG

_ELEMENT = re.compile(r"(s[12][12]|[TC][1-6][1-6](?:_real|_imag)?)\.(?:bin|img|tiff?)", re.I)
_SCATTERING = {"S11": "HH", "S12": "HV", "S21": "VH", "S22": "VV"}
_DUAL = {"pp1": ("S11", "S21"), "pp2": ("S12", "S22"), "pp3": ("S11", "S22")}


def _config(folder: Path) -> dict[str, str]:
    """Each name is followed by its value, and then by a line of dashes."""
    path = folder / POLSARPRO_CONFIG
    text = path.read_text("utf-8-sig", "replace") if path.is_file() else ""
    found = dict(re.findall(r"(nrow|ncol|polartype)\s+(\w+)", text.lower()))
    return found if all(found.get(size, "").isdecimal() for size in ("nrow", "ncol")) else {}


def elements_in(folder: Path, names: Iterable[str] | None = None) -> list[Path]:
    """The files of the folder's matrix, or none if it is another kind of folder."""
    names = [path.name for path in folder.iterdir()] if names is None else list(names)
    found = sorted(filter(_ELEMENT.fullmatch, names))
    stems = {name.rpartition(".")[0].upper() for name in found}
    # s11.bin may as well be the eleventh of some recordings.
    has_others = any(re.match(r"s(?![12][12]\.)\d+\.", name, re.I) for name in names)
    is_plain = any("_" in stem for stem in stems) or (stems == {*_SCATTERING} and not has_others)
    return [folder / name for name in found] if found and (is_plain or _config(folder)) else []


def is_element(path: Path) -> bool:
    """Whether a config.txt gives the size of this file, as it does of a decomposition's too."""
    return path.suffix.lower() == ".bin" and bool(_config(path.parent))


def open_element(source: Source) -> Contents:
    path, config = source.path, _config(source.path.parent)
    if not config:
        raise InputError(f"it has no ENVI header, and no {POLSARPRO_CONFIG} gives Nrow and Ncol")
    shape = int(config["nrow"]), int(config["ncol"]), 1
    dtype = np.dtype("<c8" if path.stem.upper() in _SCATTERING else "<f4")
    described = path.with_name(POLSARPRO_CONFIG)
    headers.check_type(source, dtype, described)
    headers.check_size(path, shape[0] * shape[1] * dtype.itemsize, described)
    return {"": lambda: Stored.of(np.memmap(path, dtype, "r", 0, shape), "raster")}


def _plane(folder: Source, path: Path, config: dict[str, str]) -> Stored:
    is_tiff = path.suffix.lower().startswith(".tif")
    opener = open_tiff if is_tiff else headers.opener_for(path) or open_element
    with reading(path):
        stored = next(iter(opener(folder.member(path)).values()))()
        is_complex = path.stem.upper() in _SCATTERING
        if stored.kind != "raster" or stored.shape[2] != 1 or stored.is_complex != is_complex:
            raise InputError(f"it must be one band of {'complex' if is_complex else 'real'} values")
        if config and stored.shape[:2] != (size := (int(config["nrow"]), int(config["ncol"]))):
            raise InputError(
                f"its header gives the size {stored.shape[:2]}, and {POLSARPRO_CONFIG} {size}"
            )
    return with_gaps(stored)


def _channels(stems: Iterable[str], config: dict[str, str]) -> dict[str, list[str]]:
    """The files of each channel: one, or its real and imaginary parts."""
    letters = sorted({stem[0] for stem in stems})
    if len(letters) > 1:
        raise InputError(f"it holds the matrices {' and '.join(letters)}; give each its own folder")
    if letters == ["S"]:
        needed = _DUAL.get(config.get("polartype", ""), _SCATTERING)
        return {_SCATTERING[stem]: [stem] for stem in needed}
    size = max(2, *(int(digit) for stem in stems for digit in stem[1:3]))
    size = max(size, 3 * (config.get("polartype") == "full"))
    return {
        name: [name] if row == column else [f"{name}_REAL", f"{name}_IMAG"]
        for row, column in combinations_with_replacement(range(1, size + 1), 2)
        for name in [f"{letters[0]}{row}{column}"]
    }


def open_polsarpro(source: Source) -> Contents:
    files: dict[str, Path] = {}
    for path in elements_in(source.path):
        if (other := files.setdefault(path.stem.upper(), path)) != path:
            raise InputError(f"it holds both {other.name} and {path.name}; move one away")
    config = _config(source.path)
    channels = _channels(files, config)
    stems = [stem for parts in channels.values() for stem in parts]
    if missing := [stem for stem in stems if stem not in files]:
        names = (stem.lower() if stem[0] == "S" else stem.capitalize() for stem in missing)
        raise InputError(f"its matrix lacks the files of {', '.join(names)}")
    planes = {stem: _plane(source, files[stem], config) for stem in stems}
    first, parts = planes[stems[0]], list(channels.values())
    for stem, plane in planes.items():
        if plane.shape != first.shape:
            raise InputError(f"{files[stem].name} and {files[stems[0]].name} differ in size")

    def read(rows: slice, columns: slice, chosen: list[int]) -> Array:
        shape = len(chosen), rows.stop - rows.start, columns.stop - columns.start
        values = np.zeros(shape, np.complex64)
        for target, channel in zip(values, chosen, strict=True):
            whole, *imaginary = (planes[stem].read((rows, columns)) for stem in parts[channel])
            target[:] = whole[..., 0]
            if imaginary:
                target.imag = imaginary[0][..., 0]
        return np.moveaxis(values, 0, -1)

    stored = raster((*first.shape[:2], len(parts)), True, read, channel_names=tuple(channels))
    return {"": lambda: replace(stored, georeference=first.georeference)}
