"""Which reader a file needs, and which files of a folder are read."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import (
    containers,
    csv_files,
    headers,
    nifti,
    pictures,
    polsarpro,
    recordings,
    tiff,
)
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents
from onnxcshap.plumbing.companions import described_by, with_companions
from onnxcshap.plumbing.files import StrPath

_TEXT = (".csv", ".tsv")
OPENERS: dict[str, Callable[[Source], Contents]] = {
    **dict.fromkeys([".npy", ".npz"], containers.open_npy),
    ".mat": containers.open_matlab,
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5", ".nc"], containers.open_hdf5),
    ".pb": containers.open_tensor,
    **dict.fromkeys([".sigmf", ".sigmf-meta", ".sigmf-data"], recordings.open_sigmf),
    **dict.fromkeys([".iq", ".bin", ".dat", ".raw", *recordings.RAW_TYPES], recordings.open_raw),
    **dict.fromkeys([".wav", ".flac"], recordings.open_wav),
    **dict.fromkeys([".png", ".jpg", ".jpeg"], pictures.open_picture),
    **dict.fromkeys([".tif", ".tiff"], tiff.open_tiff),
    **dict.fromkeys([".nii", ".nii.gz"], nifti.open_nifti),
    **dict.fromkeys(_TEXT, csv_files.open_csv),
    ".cfl": headers.open_bart,
    ".hdr": headers.open_header,
}
_SUFFIXES_IN_FOLDERS = OPENERS.keys() - {".sigmf-data", ".hdr"}  # each is read with another file


def is_folder(path: Path) -> bool:
    """Of several files' samples. PolSARpro's is read as one file."""
    return path.is_dir() and not polsarpro.elements_in(path)


def suffix_of(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def opener_of(path: Path) -> Callable[[Source], Contents] | None:
    """By the file's name. What describes a raw file comes before that."""
    if path.is_dir():
        return polsarpro.open_polsarpro
    opener = OPENERS.get(suffix_of(path))
    if opener not in (None, recordings.open_raw):
        return opener
    return headers.opener_for(path) or (
        polsarpro.open_element if polsarpro.is_element(path) else opener
    )


def contents_of(source: Source) -> Contents:
    if contents := _opened(source):
        return contents
    raise InputError("it holds no arrays of numbers")


def _opened(source: Source) -> Contents:
    opener, suffix = opener_of(source.path), suffix_of(source.path)
    if "type" in source.options and suffix in _TEXT:
        return recordings.open_raw(source)  # which refuses it, if it is text
    is_raw = suffix in (".cfl", ".hdr") or OPENERS.get(suffix) in (None, recordings.open_raw)
    if "type" in source.options and (not is_raw or source.path.is_dir()):
        what = "PolSARpro folder" if source.path.is_dir() else f"{suffix} file"
        raise InputError(f"type= is for raw samples, and a {what} states its own")
    if opener or "type" in source.options:
        return (opener or recordings.open_raw)(source)
    try:
        return containers.open_npy(source)
    except InputError as error:
        raise InputError(
            f"{error}. Other formats are known by their names, which end in {' '.join(OPENERS)}"
        ) from error


def files_in(root: Path) -> list[Path]:
    """The readable files at any depth that are not hidden, with 2.png before 10.png.

    A PolSARpro folder counts as one file. Text beside other formats is taken for their labels.
    """
    found = []
    for folder, folders, names in os.walk(root):
        folders[:] = [each for each in folders if not each.startswith(".")]
        if polsarpro.elements_in(Path(folder), names):
            found.append(Path(folder))
            folders.clear()  # they hold the same scene as other matrices
            continue
        paths = [Path(folder, each) for each in names if not each.startswith(".")]
        headed = {data for p in paths if suffix_of(p) == ".hdr" for data in described_by(p)}
        found += [
            path for path in paths if suffix_of(path) in _SUFFIXES_IN_FOLDERS or path in headed
        ]
    found = [path for path in found if suffix_of(path) not in _TEXT] or found
    return sorted(
        found, key=lambda p: re.sub(r"\d+", lambda digits: digits[0].zfill(20), p.as_posix())
    )


def named_as(files: Sequence[Path], inputs: Sequence[str]) -> dict[str, Path]:
    """The file of each input, if the files have just those names."""
    stems = [path.name[: -len(suffix_of(path)) or None] for path in files]
    return dict(zip(stems, files, strict=True)) if sorted(stems) == sorted(inputs) else {}


def files_read(text: StrPath) -> list[Path]:
    """All that `open_data` may read, with headers and other companions."""
    source = Source.parse(text)
    files = [
        each
        for path in (files_in(source.path) if source.path.is_dir() else [source.path])
        for each in (polsarpro.elements_in(path) if path.is_dir() else [path])
    ]
    return list(dict.fromkeys(each for path in files for each in with_companions(path)))
