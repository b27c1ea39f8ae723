"""The samples of a folder's files, one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.channel_names import channel_names, check_same_channels
from onnxcshap.inputs.formats.faults import ReadError
from onnxcshap.inputs.formats.stored import Rows
from onnxcshap.inputs.formats.timing import Timing
from onnxcshap.inputs.formats.wanted import shown
from onnxcshap.legend import Axes
from onnxcshap.plumbing.arrays import Array


def chained(
    folder: Path,
    files: Sequence[Path],
    opened: Callable[[Path], dict[str, Rows]],
    keep_unreadable: bool,
) -> dict[str, Rows]:
    """Files are opened again when they are read, as there may be more than can stay open."""
    readable, faults, timings = {}, {}, {}
    axes: dict[str, dict[Path, Axes]] = {}
    for number in range(len(files)):
        try:
            found = opened(files[number])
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

    def rows_of(key: str) -> Rows:
        starts = np.cumsum([0, *(each[key] for each in counts)])

        def fetch(indices: Array) -> Array:
            numbers, cuts = np.unique(np.searchsorted(starts, indices, "right") - 1, True)
            for number in filter(faults.__contains__, numbers):
                raise ReadError(faults[number])
            runs = zip(numbers, np.split(indices, cuts[1:]), strict=True)
            blocks = [
                opened(files[number])[key].fetch(run - starts[number]) for number, run in runs
            ]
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
            return f"{files[number].relative_to(folder).as_posix()}{row}"

        timing, known = _common_timing(timings), _common_axes(axes[key])
        return Rows(int(starts[-1]), fetch, sample_name, timing, axes=known)

    return {key: rows_of(key) for key in counts[0]}


def _common_axes(by_file: Mapping[Path, Axes]) -> Axes:
    """Of a folder's rasters."""
    (path, first), *others = by_file.items()
    for other, axes in others:
        check_same_channels({str(path): first, str(other): axes})
    forms = {(*(axis.name for axis in axes), channel_names(axes)) for axes in by_file.values()}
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
