"""Reading the files that a user gives as inputs, backgrounds and targets. See docs/formats.md."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import (
    containers,
    headers,
    nifti,
    pictures,
    polsarpro,
    rasters,
    recordings,
    tiff,
)
from onnxcshap.inputs.formats.axes import arranged
from onnxcshap.inputs.formats.faults import ReadError, reading
from onnxcshap.inputs.formats.frames import framed
from onnxcshap.inputs.formats.model_zoo import read_test_sets, zoo_sets_in
from onnxcshap.inputs.formats.numpy_files import native
from onnxcshap.inputs.formats.rasters import RASTER_OPTIONS
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Key, Rows, Stored
from onnxcshap.inputs.formats.timing import Timing
from onnxcshap.inputs.formats.tracks import STFT_OPTIONS
from onnxcshap.inputs.formats.wanted import Wanted, shown
from onnxcshap.legend import CHANNEL, Axes, named
from onnxcshap.plumbing.arrays import Array, Arrays
from onnxcshap.plumbing.companions import described_by, with_companions
from onnxcshap.plumbing.files import StrPath

_OPENERS: dict[str, Callable[[Source], Contents]] = {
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
    ".cfl": headers.open_bart,
    ".hdr": headers.open_header,
}
_SUFFIXES_IN_FOLDERS = _OPENERS.keys() - {".sigmf-data", ".hdr"}  # each is read with another file
_SELECTION = ("only", "take", "seed")
CUTTING_OPTIONS = ("frame", "hop", "stft", *STFT_OPTIONS)
_CROPPING = tuple(option for option in RASTER_OPTIONS if option != "band_axis")
_OPTIONS = {
    **dict.fromkeys(
        ["array", "slices"], ("samples", "channels", "fields", "scale", *RASTER_OPTIONS)
    ),
    **dict.fromkeys(["matlab", "pages"], ("samples", "channels", "scale", *RASTER_OPTIONS)),
    "volume": ("samples", "channels", "scale", "type", *RASTER_OPTIONS),
    "picture": ("colour", "channels", "scale", *_CROPPING),
    "raster": ("channels", "scale", "type", *_CROPPING),
    "recording": (
        *("type", "rate", "centre", "start", "stop", "annotation", "stereo", "channels", "scale"),
        *CUTTING_OPTIONS,
    ),
}
_NAMES_LISTED = 20


def read_data(path: StrPath, wanted: Wanted | None = None, name: str | None = None) -> Arrays:
    """Read an array of numbers, or a dict of them by name. The arguments are `open_data`'s."""
    opened = open_data(path, wanted, name)
    if isinstance(opened, dict):
        return {key: rows[:] for key, rows in opened.items()}
    return opened[:]


def open_data(
    path: StrPath,
    wanted: Wanted | None = None,
    name: str | None = None,
    keep_unreadable: bool = False,
) -> Rows | dict[str, Rows]:
    """Open `FILE[:NAME][,OPTION=VALUE...]` or a folder, and read no samples yet.

    Args:
        wanted: the model to fit the samples to. Without one, arrays come as they are stored.
        name: the model's input that the file is for, if it is for only one.
        keep_unreadable: a file of a folder that does not open is one sample, which fails when read.
    """
    source = Source.parse(path)
    with reading(source.path):
        if _is_folder(source.path):
            found = _open_folder(source, wanted, name, keep_unreadable)
        else:
            found = _open_file(source, wanted, name)
        found = _selected(found, source)
    return found.get("") or found


def open_raster(
    path: StrPath, channels: int | None = None, is_complex: bool | None = None
) -> Stored:
    """Open the one scene of `FILE[:NAME][,OPTION=VALUE...]`, as (rows, columns, channels).

    `read((rows, columns))` takes two slices, and reads only those where the format allows it.

    Args:
        channels: how many the model takes, if that is known.
        is_complex: whether it takes complex ones. Real ones then get an imaginary part of zero.
    """
    source = Source.parse(path)
    with reading(source.path):
        if _is_folder(source.path):
            raise InputError("it is not one scene: a file, or a PolSARpro folder of S2, T3 or C3")
        contents = _contents(source)
        if len(contents) > 1 and not source.name:
            problem = f"it holds several arrays: {_listed(list(contents))}"
            raise source.needs(problem, {next(iter(contents)): "or another of these"})
        stored = _array(contents, source.name or next(iter(contents)))
        unused = ("at", "samples", "channels")
        source.check_options([each for each in _OPTIONS[stored.kind] if each not in unused])
        scene = rasters.as_scene(_scaled(stored, source, False), source, channels, is_complex)

    def read(key: tuple[Key, ...]) -> Array:
        with reading(source.path):
            return native(scene.read(key))

    return replace(scene, read=read)


def _is_folder(path: Path) -> bool:
    """Of several files' samples. PolSARpro's is read as one file."""
    return path.is_dir() and not polsarpro.elements_in(path)


def _open_file(source: Source, wanted: Wanted | None, name: str | None) -> dict[str, Rows]:
    """The file's samples by input name. An array that is for no input in particular is ""."""
    with reading(source.path):
        contents = _contents(source)
        inputs = wanted.names if wanted and not name else []
        renamed = {key: value for key, value in source.options.items() if key in inputs}
        found = {}
        for key, chosen in (renamed or _chosen(contents, source, wanted, name)).items():
            stored = _array(contents, chosen)
            source.check_options([*_OPTIONS[stored.kind], *_SELECTION, *renamed])
            own = {option: text for option, text in source.options.items() if option not in renamed}
            found[key] = _samples(stored, replace(source, options=own), wanted, key or name)
        return found


def _array(contents: Contents, name: str) -> Stored:
    opener = contents.get(name) or contents.get(name.lstrip("/"))
    if opener is None:
        raise InputError(f"it has no array {name!r}, only {_listed(list(contents))}")
    stored = opener()
    if not all(stored.shape):
        raise InputError(f"its array is empty: it has shape {stored.shape}")
    return stored


def _suffix(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def _opener(path: Path) -> Callable[[Source], Contents] | None:
    """By the file's name. What describes a raw file comes before that."""
    if path.is_dir():
        return polsarpro.open_polsarpro
    opener = _OPENERS.get(_suffix(path))
    if opener not in (None, recordings.open_raw):
        return opener
    return headers.opener_for(path) or (
        polsarpro.open_element if polsarpro.is_element(path) else opener
    )


def _contents(source: Source) -> Contents:
    if contents := _opened(source):
        return contents
    raise InputError("it holds no arrays of numbers")


def _opened(source: Source) -> Contents:
    opener, suffix = _opener(source.path), _suffix(source.path)
    is_raw = suffix in (".cfl", ".hdr") or _OPENERS.get(suffix) in (None, recordings.open_raw)
    if "type" in source.options and (not is_raw or source.path.is_dir()):
        what = "PolSARpro folder" if source.path.is_dir() else f"{suffix} file"
        raise InputError(f"type= is for raw samples, and a {what} states its own")
    if opener or "type" in source.options:
        return (opener or recordings.open_raw)(source)
    try:
        return containers.open_npy(source)
    except InputError as error:
        raise InputError(
            f"{error}. Other formats are known by their names, which end in {' '.join(_OPENERS)}"
        ) from error


def _chosen(
    contents: Contents, source: Source, wanted: Wanted | None, name: str | None
) -> dict[str, str]:
    """The array for each input."""
    names = list(contents)
    several = wanted.names if wanted and not name and len(wanted.names) > 1 else []
    if source.name:
        return {source.name if source.name in several else "": source.name}
    if wanted is None or set(names) <= set(several):
        return {each: each for each in names}
    if len(names) == 1 or name in names:
        return {"": name if name in names else names[0]}
    problem = f"it holds several arrays: {_listed(names)}"
    if not several:
        raise source.needs(problem, {names[0]: "or another of these"})
    example = ",".join(f"{each}={each if each in names else 'NAME'}" for each in wanted.names)
    raise source.needs(problem, {example: "an array for each input", names[0]: "if it is complex"})


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(name or "a nameless one" for name in names[:_NAMES_LISTED]) + more


def _samples(stored: Stored, source: Source, wanted: Wanted | None, name: str | None) -> Rows:
    # Without a model, a raster's whole numbers are a mask's or a map's.
    as_stored = wanted.takes_integers(name) if wanted else stored.kind in ("raster", "pages")
    stored = _scaled(stored, source, as_stored)
    if stored.kind == "raster" or source.options.keys() & set(RASTER_OPTIONS):
        rows = rasters.fitted(stored, source, wanted, name)
    else:
        rows = (framed if stored.kind == "recording" else arranged)(stored, source, wanted, name)

    def fetch(indices: Array) -> Array:
        with reading(source.path):
            return rows.fetch(indices)

    return replace(rows, fetch=fetch)


def _scaled(stored: Stored, source: Source, for_integers: bool) -> Stored:
    usual = "none" if for_integers or not stored.full_scale else stored.default_scale
    scale = source.options.get("scale", usual)
    if scale is None:
        raise source.needs(
            "it holds whole numbers, and the model may expect them scaled",
            {"scale=unit": f"divided by {stored.full_scale}", "scale=none": "as they are"},
        )
    if scale == "none" or (
        scale == "unit" and not stored.full_scale and stored.kind == "recording"
    ):
        return stored
    try:
        factor = Fraction(1, stored.full_scale or 0) if scale == "unit" else Fraction(scale)
        above, below = float(factor.numerator), float(factor.denominator)
    except (ValueError, ArithmeticError):
        words = "unit, none" if stored.full_scale else "none"
        raise InputError(
            f"scale= takes {words} or a factor such as 1/2048, not {scale!r}"
        ) from None

    def read(key: tuple[Key, ...]) -> Array:
        return stored.read(key) * above / below

    return replace(stored, read=read)


def _selected(found: Mapping[str, Rows], source: Source) -> dict[str, Rows]:
    """Keeps the same samples of every input. One with a sole sample serves them all."""
    count = max(map(len, found.values()))
    only, take = source.options.get("only"), source.number("take")
    if only is None and take is None:
        return dict(found)
    if any(len(rows) not in (1, count) for rows in found.values()):
        counts = {name: len(rows) for name, rows in found.items()}
        raise InputError(f"its arrays have different numbers of samples: {counts}")
    span = source.span("only", count)
    first, length = span.start, len(span)
    rng = np.random.default_rng(source.number("seed", least=0) or 0)
    kept = first + np.sort(rng.choice(length, min(take or length, length), replace=False))
    return {name: r.subset(kept) if len(r) == count else r for name, r in found.items()}


def _open_folder(
    source: Source, wanted: Wanted | None, name: str | None, keep_unreadable: bool
) -> dict[str, Rows]:
    if wanted and not name and (sets := zoo_sets_in(source.path)):
        arrays = read_test_sets(sets, wanted.names)
        return {key: Rows(len(array), array.__getitem__) for key, array in arrays.items()}
    files = files_in(source)
    if not files:
        raise InputError(f"the directory holds no file that ends in {' '.join(_OPENERS)}")
    stems = [path.name[: -len(_suffix(path)) or None] for path in files]
    if wanted and not name and sorted(stems) == sorted(wanted.names):
        members = zip(stems, map(source.member, files), strict=True)
        return {stem: _open_file(member, wanted, stem)[""] for stem, member in members}

    # Files are opened again when they are read, as there may be more than can stay open.
    def opened(number: int) -> dict[str, Rows]:
        return _open_file(source.member(files[number]), wanted, name)

    readable, faults, timings = {}, {}, {}
    axes: dict[str, dict[Path, Axes]] = {}
    for number in range(len(files)):
        try:
            found = opened(number)
            readable[number] = {key: len(rows) for key, rows in found.items()}
            timings[files[number].name] = next(iter(found.values())).timing
            for key, rows in found.items():
                axes.setdefault(key, {})[files[number]] = rows.axes
        except ReadError as error:
            if not keep_unreadable:
                raise
            faults[number] = str(error)
    if not readable:
        raise ReadError(faults[0])
    first = min(readable)
    counts = [readable.get(n) or dict.fromkeys(readable[first], 1) for n in range(len(files))]
    for path, each in zip(files, counts, strict=True):
        if each.keys() != readable[first].keys():
            raise InputError(f"{path.name} and {files[first].name} hold arrays of different names")

    def chained(key: str) -> Rows:
        starts = np.cumsum([0, *(each[key] for each in counts)])

        def fetch(indices: Array) -> Array:
            numbers, cuts = np.unique(np.searchsorted(starts, indices, "right") - 1, True)
            for number in filter(faults.__contains__, numbers):
                raise ReadError(faults[number])
            runs = zip(numbers, np.split(indices, cuts[1:]), strict=True)
            blocks = [opened(number)[key].fetch(run - starts[number]) for number, run in runs]
            for number, block in zip(numbers, blocks, strict=True):
                if block.shape[1:] != blocks[0].shape[1:]:
                    raise InputError(
                        f"{files[number]} has samples of shape {shown(block.shape[1:])}, and "
                        f"{files[numbers[0]]} of {shown(blocks[0].shape[1:])}"
                    )
            return np.concatenate(blocks)

        def sample_name(index: int) -> str:
            number = int(np.searchsorted(starts, index, "right")) - 1
            row = f"[{index - starts[number]}]" * (counts[number][key] > 1)
            return f"{files[number].relative_to(source.path)}{row}"

        timing, known = _common_timing(timings), _common_axes(axes[key])
        return Rows(int(starts[-1]), fetch, sample_name, timing, axes=known)

    return {key: chained(key) for key in counts[0]}


def _common_axes(by_file: Mapping[Path, Axes]) -> Axes:
    """Of a folder's rasters. Some name each band after its file or its date, which is no fault."""

    def labels(axes: Axes) -> tuple[str, ...]:
        return channels.labels if (channels := named(axes, CHANNEL)) else ()

    (path, first), *others = by_file.items()
    for other, axes in others:
        is_reordered = sorted(labels(axes)) == sorted(labels(first))
        if labels(axes) != labels(first) and (is_reordered or (path.is_dir() and other.is_dir())):
            raise InputError(
                f"{path} has the channels {_listed(labels(first))}, and {other} "
                f"{_listed(labels(axes))}; give one of them, or add bands= with their names"
            )
    forms = {(*(axis.name for axis in axes), labels(axes)) for axes in by_file.values()}
    return first if len(forms) == 1 else ()


def _common_timing(by_file: Mapping[str, Timing | None]) -> Timing | None:
    """What a folder's recordings share. Each has its own annotations, so those are left out."""
    known = {name: timing for name, timing in by_file.items() if timing}
    if len(known) < len(by_file):
        return None
    (name, first), centres = next(iter(known.items())), {t.clock.centre for t in known.values()}
    for other, timing in known.items():
        if (rate := timing.clock.rate) and first.clock.rate not in (None, rate):
            raise InputError(
                f"{name} has a sample rate of {first.clock.rate:,.12g} Hz, and {other} of "
                f"{rate:,.12g} Hz; resample one of them"
            )
    centre = first.clock.centre if len(centres) == 1 else None
    is_one_start = all(timing.first == first.first for timing in known.values())
    clock = replace(first.clock, centre=centre, annotations=())
    return replace(first, clock=clock, first=first.first * is_one_start)


def cut_like(text: StrPath, other: StrPath) -> str:
    """A recording that has no options for its frames, with those of another."""
    source, model = Source.parse(text), Source.parse(other)
    openers = recordings.open_sigmf, recordings.open_raw, recordings.open_wav
    is_recording = all(_opener(path) in openers for path in files_in(source) or [source.path])
    if not is_recording or source.options.keys() & set(CUTTING_OPTIONS):
        return os.fspath(text)
    shared = {key: value for key, value in model.options.items() if key in CUTTING_OPTIONS}
    items = [*filter(None, [source.name]), *map("=".join, (shared | {**source.options}).items())]
    return f"{source.path}:{','.join(items)}" if items else os.fspath(text)


def files_in(source: Source) -> list[Path]:
    """The readable files at any depth that are not hidden, with 2.png before 10.png.

    A PolSARpro folder counts as one file.
    """
    found = []
    for folder, folders, names in os.walk(source.path):
        folders[:] = [each for each in folders if not each.startswith(".")]
        if polsarpro.elements_in(Path(folder), names):
            found.append(Path(folder))
            folders.clear()  # they hold the same scene as other matrices
            continue
        paths = [Path(folder, each) for each in names if not each.startswith(".")]
        headed = {data for p in paths if _suffix(p) == ".hdr" for data in described_by(p)}
        found += [path for path in paths if _suffix(path) in _SUFFIXES_IN_FOLDERS or path in headed]
    return sorted(found, key=lambda p: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(p)))


def files_read(text: StrPath) -> list[Path]:
    """All that `open_data` may read, with headers and other companions."""
    source = Source.parse(text)
    files = [
        each
        for path in (files_in(source) if source.path.is_dir() else [source.path])
        for each in (polsarpro.elements_in(path) if path.is_dir() else [path])
    ]
    return list(dict.fromkeys(each for path in files for each in with_companions(path)))
