"""Reading the files that a user gives as inputs, backgrounds and targets. See docs/formats.md."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import (
    csv_files,
    fastmri,
    rasters,
    recordings,
)
from onnxcshap.inputs.formats.axes import arranged
from onnxcshap.inputs.formats.faults import listed, reading
from onnxcshap.inputs.formats.folders import chained
from onnxcshap.inputs.formats.frames import framed
from onnxcshap.inputs.formats.model_zoo import read_test_sets, zoo_sets_in
from onnxcshap.inputs.formats.openers import (
    OPENERS,
    contents_of,
    files_in,
    is_folder,
    named_as,
    opener_of,
)
from onnxcshap.inputs.formats.rasters import RASTER_OPTIONS
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import OWN_SCALE, Contents, Key, Rows, Stored, with_gaps
from onnxcshap.inputs.formats.tracks import STFT_OPTIONS
from onnxcshap.inputs.formats.wanted import Wanted
from onnxcshap.plumbing.arrays import Array, Arrays
from onnxcshap.plumbing.files import StrPath

SELECTION = ("only", "take", "seed")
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
        if is_folder(source.path):
            found = _open_folder(source, wanted, name, keep_unreadable)
        else:
            found = _open_file(source, wanted, name)
        found = selected(found, source)
    return found.get("") or found


def _open_file(source: Source, wanted: Wanted | None, name: str | None) -> dict[str, Rows]:
    """The file's samples by input name. An array that is for no input in particular is ""."""
    with reading(source.path):
        contents = contents_of(source)
        inputs = wanted.names if wanted and not name else []
        renamed = {key: value for key, value in source.options.items() if key in inputs}
        is_fastmri = _is_fastmri(contents)
        usual = {}
        if is_fastmri and wanted and not source.name:
            usual = fastmri.arrays_for(inputs, contents, name)
        columns = ["fields"] * (opener_of(source.path) is csv_files.open_csv)
        found = {}
        for key, chosen in (renamed or usual or _chosen(contents, source, wanted, name)).items():
            stored = array_in(contents, chosen)
            fill = ["fill"] * (stored.kind not in ("picture", "recording"))
            source.check_options([*_OPTIONS[stored.kind], *fill, *columns, *SELECTION, *renamed])
            own = {option: text for option, text in source.options.items() if option not in renamed}
            found[key] = _samples(stored, replace(source, options=own), wanted, key or name)
        return fastmri.for_each_slice(found) if is_fastmri and wanted else found


def _is_fastmri(contents: Contents) -> bool:
    has_kspace = fastmri.KSPACE in contents and len(contents) > 1
    return has_kspace and contents[fastmri.KSPACE]().kind == "slices"


def array_in(contents: Contents, name: str) -> Stored:
    opener = contents.get(name) or contents.get(name.lstrip("/"))
    if opener is None:
        raise InputError(f"it has no array {name!r}, only {listed(list(contents))}")
    stored = opener()
    if not all(stored.shape):
        raise InputError(f"its array is empty: it has shape {stored.shape}")
    return stored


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
    problem = f"it holds several arrays: {listed(names)}"
    if not several:
        raise source.needs(problem, {names[0]: "or another of these"})
    example = ",".join(f"{each}={each if each in names else 'NAME'}" for each in wanted.names)
    raise source.needs(problem, {example: "an array for each input", names[0]: "if it is complex"})


def _samples(stored: Stored, source: Source, wanted: Wanted | None, name: str | None) -> Rows:
    # Without a model, a raster's whole numbers are a mask's or a map's.
    as_stored = wanted.takes_integers(name) if wanted else stored.kind in ("raster", "pages")
    stored = _filled(_scaled(with_gaps(stored) if wanted else stored, source, as_stored), source)
    if stored.kind == "raster" or source.options.keys() & set(RASTER_OPTIONS):
        rows = rasters.fitted(stored, source, wanted, name)
    else:
        rows = (framed if stored.kind == "recording" else arranged)(stored, source, wanted, name)

    def fetch(indices: Array) -> Array:
        with reading(source.path):
            values = rows.fetch(indices)
            if wanted and stored.no_data and np.isnan(values).any():
                raise source.needs("it has pixels with no data", {"fill=0": "or another value"})
            return values

    return replace(rows, fetch=fetch)


def _filled(stored: Stored, source: Source) -> Stored:
    if (text := source.options.get("fill")) is None:
        return stored
    try:
        value = float(text)
    except ValueError:
        raise InputError(f"fill= takes a number, not {text!r}") from None

    def read(key: tuple[Key, ...]) -> Array:
        values = stored.read(key)
        return np.where(np.isnan(values), value, values)

    return replace(stored, read=read)


def _scaled(stored: Stored, source: Source, for_integers: bool) -> Stored:
    usual = "none" if for_integers or not stored.full_scale else stored.default_scale
    scale = source.options.get("scale", usual)
    if scale is None:
        raise source.needs(
            "it holds whole numbers, and the model may expect them scaled",
            {"scale=unit": f"divided by {stored.full_scale}", "scale=none": "as they are"},
        )
    is_applied = scale == OWN_SCALE and stored.kind in ("raster", "pages")
    if (
        is_applied
        or scale == "none"
        or (scale == "unit" and not stored.full_scale and stored.kind == "recording")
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


def selected(found: Mapping[str, Rows], source: Source) -> dict[str, Rows]:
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
    files = files_in(source.path)
    if not files:
        raise InputError(f"the directory holds no file that ends in {' '.join(OPENERS)}")
    if wanted and not name and (named := named_as(files, wanted.names)):
        return {key: _open_file(source.member(p), wanted, key)[""] for key, p in named.items()}
    return chained(
        source.path,
        files,
        lambda path: _open_file(source.member(path), wanted, name),
        keep_unreadable,
    )


def cut_like(text: StrPath, other: StrPath) -> str:
    """A recording that has no options for its frames, with those of another."""
    source, model = Source.parse(text), Source.parse(other)
    openers = recordings.open_sigmf, recordings.open_raw, recordings.open_wav, csv_files.open_csv
    is_recording = all(
        opener_of(path) in openers for path in files_in(source.path) or [source.path]
    )
    if not is_recording or source.options.keys() & set(CUTTING_OPTIONS):
        return os.fspath(text)
    shared = {key: value for key, value in model.options.items() if key in CUTTING_OPTIONS}
    items = [*filter(None, [source.name]), *map("=".join, (shared | {**source.options}).items())]
    return f"{source.path}:{','.join(items)}" if items else os.fspath(text)
