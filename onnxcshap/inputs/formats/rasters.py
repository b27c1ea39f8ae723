"""Scenes of rows, columns and channels: cropping one, and fitting it to a model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.axes import arranged
from onnxcshap.inputs.formats.bands import chosen_bands
from onnxcshap.inputs.formats.grid import Grid
from onnxcshap.inputs.formats.patches import patches
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Rows, Stored, raster
from onnxcshap.inputs.formats.wanted import Dims, Wanted, shown
from onnxcshap.plumbing.arrays import Array

RASTER_OPTIONS = ("bands", "band_axis", "row", "column", "at", "spacing", "patch")

Plane = tuple[int | None, int | None]


def _with(stored: Stored, made: Stored) -> Stored:
    return replace(stored, shape=made.shape, read=made.read, kind="raster")


def as_raster(stored: Stored, source: Source) -> Stored:
    """An array of one scene. Its channels are at the shorter end."""
    stated = source.choice("band_axis", ["first", "last"])
    if stored.kind in ("raster", "picture"):
        return replace(stored, kind="raster")
    shape = stored.shape
    long = [axis for axis, length in enumerate(shape) if length > 1 or len(shape) == 2]
    if stored.kind == "recording" or len(long) not in (2, 3):
        raise InputError(
            f"its array of shape {shown(shape)} is not one scene of rows, columns and channels"
        )
    order = list(long)
    if len(long) == 3:
        ends = {"first": long[0], "last": long[2]}
        lengths = sorted(shape[axis] for axis in long)
        shortest = [end for end, axis in ends.items() if shape[axis] < lengths[1]]
        found = [stated] if stated else shortest
        if len(found) != 1:
            choices = {f"band_axis={end}": f"{shape[axis]} channels" for end, axis in ends.items()}
            raise source.needs(f"its shape {shown(shape)} does not show the channels", choices)
        order.append(order.pop(long.index(ends[found[0]])))
    ones = [axis for axis in range(len(shape)) if axis not in order]

    def read(rows: slice, columns: slice, chosen: list[int]) -> Array:
        span = slice(min(chosen), max(chosen) + 1)
        keys = dict(zip(order, (rows, columns, span), strict=False))
        values = stored.read(tuple(keys.get(axis, slice(None)) for axis in range(len(shape))))
        values = values.transpose(*order, *ones)
        values = values.reshape(*values.shape[:2], -1)
        is_run = chosen == list(range(span.start, span.stop))
        return values if is_run else values[..., np.subtract(chosen, span.start)]

    size = (*(shape[axis] for axis in order), 1)[:3]
    return _with(stored, raster(size, stored.is_complex, read))


def _window(stored: Stored, top: int, left: int, height: int, width: int) -> Stored:
    def read(rows: slice, columns: slice, chosen: list[int]) -> Array:
        down = slice(top + rows.start, top + rows.stop)
        return stored.read(
            (down, slice(left + columns.start, left + columns.stop), np.array(chosen))
        )

    made = _with(stored, raster((height, width, stored.shape[2]), stored.is_complex, read))
    place = stored.georeference and stored.georeference.coarser(top, left, 1)
    corner = stored.corner[0] + top, stored.corner[1] + left
    return replace(made, georeference=place, corner=corner)


def cropped(stored: Stored, source: Source) -> Stored:
    """The part that `row=` and `column=` name."""
    if not source.options.keys() & {"row", "column"}:
        return stored
    rows, columns = source.span("row", stored.shape[0]), source.span("column", stored.shape[1])
    return _window(stored, rows.start, columns.start, len(rows), len(columns))


def _planes_of(form: Dims, channels: int, move: str | None) -> Iterator[Plane]:
    """The rows and columns of a model's input, if it has room for these channels."""
    dims = [dim for dim in form if dim != 1]
    if channels == 1 and len(dims) in (0, 2):
        dims = [1, *dims]
    if len(dims) == 1:  # a model of single pixels
        dims += [1, 1]
    if len(dims) != 3:
        return
    ways = {"move": (dims[0], dims[1], dims[2]), "keep": (dims[2], dims[0], dims[1])}
    for way, (count, height, width) in ways.items():
        is_open = count is None and (height is None) == (width is None)
        if (count == channels or is_open) and (move in (None, way) or channels == 1):
            yield height, width
            if channels == 1:
                return


def _planes(stored: Stored, source: Source, wanted: Wanted, name: str | None) -> list[Plane]:
    """The sizes at which the model takes the raster's channels."""
    move, channels = source.choice("channels", ["keep", "move"]), stored.shape[2]
    declared = wanted.forms(name, False)
    # Complex parts could also lie side by side in a row, which would halve a patch.
    sides = {pair for form in declared for pair in zip(form, form[1:], strict=False)} | {(1, 1)}

    def planes(is_complex: bool) -> list[Plane]:
        forms = wanted.forms(name, is_complex)
        if is_complex and len(wanted.names) == 1:  # likewise in a row of any length
            forms = [form for form in forms if form not in declared or not any(form)]
        found = [plane for form in forms for plane in _planes_of(form, channels, move)]
        return [p for p in dict.fromkeys(found) if p in sides or p == stored.shape[:2]]

    if found := planes(stored.is_complex):
        return found
    return planes(True) if not stored.is_complex and wanted.takes_complex(name) else []


def _patch_size(
    stored: Stored, source: Source, planes: list[Plane], option: str
) -> tuple[int, int]:
    if len(planes) > 1:
        choices = {"channels=move": "if they come first", "channels=keep": "if they come last"}
        raise source.needs("the model's shape does not show where it takes channels", choices)
    height, width = planes[0] if planes else (None, None)
    if (stated := source.number("patch")) and height in (None, stated) and width in (None, stated):
        height = width = stated
    elif stated:
        raise InputError(f"patch={stated} is not the model's size, {shown((height, width))}")
    if height is None or width is None:
        problem = f"{option}= needs the patch's size, and the model takes any"
        raise source.needs(problem, {"patch=N": "", "row=A-B,column=C-D": "to crop instead"})
    if height > stored.shape[0] or width > stored.shape[1]:
        raise InputError(f"{_size_text(stored)}, and the model takes {height}×{width}")
    return height, width


def _slid(
    stored: Stored, source: Source, planes: list[Plane], wanted: Wanted | None, name: str | None
) -> Rows:
    """Every whole patch, `spacing=` apart."""
    if "at" in source.options:
        raise InputError("give at= for one patch, or spacing= for all, and not both")
    height, width = _patch_size(stored, source, planes, "spacing")
    spacing, (rows, columns, channels) = source.number("spacing") or 1, stored.shape
    first = replace(_window(stored, 0, 0, height, width), corner=(0, 0))  # stands for all
    # A patch of its channels' numbers shows where the model takes them.
    numbers = np.broadcast_to(np.arange(channels), first.shape)
    order = arranged(replace(first, read=numbers.__getitem__), source, wanted, name)[0].ravel()
    corner = (side // 2 + (1 - spacing) / 2 for side in (height, width))
    grid = Grid(
        *((rows - height) // spacing + 1, (columns - width) // spacing + 1),
        *(height, width, spacing, *stored.corner),
        channels_first=not order[: height * width].any(),
        channel_names=stored.channel_names,
        georeference=stored.georeference
        and stored.georeference.coarser(next(corner), next(corner), spacing),
    )
    return patches(stored, grid, arranged(first, source, wanted, name))


def _patch(stored: Stored, source: Source, planes: list[Plane]) -> Stored:
    """Its centre is the pixel at half its size, rounded down."""
    text = source.options["at"]
    if source.options.keys() & {"row", "column"}:
        raise InputError("give at=, or row= and column=, and not both")
    if not (centre := re.fullmatch(r"(\d{1,18})[x×](\d{1,18})", text)):
        raise InputError(f"at= takes a row and a column, such as 120x45, not {text!r}")
    height, width = _patch_size(stored, source, planes, "at")
    top, left = int(centre[1]) - height // 2, int(centre[2]) - width // 2
    below, beside = stored.shape[0] - height, stored.shape[1] - width
    if not (0 <= top <= below and 0 <= left <= beside):
        raise InputError(
            f"a patch of {height}×{width} at {text} would leave the scene; at= takes rows "
            f"{height // 2}-{height // 2 + below} and columns {width // 2}-{width // 2 + beside}"
        )
    return _window(stored, top, left, height, width)


def _size_text(stored: Stored) -> str:
    return f"it has {stored.shape[0]}×{stored.shape[1]} pixels"


def _check_size(stored: Stored, source: Source, planes: list[Plane]) -> None:
    size = stored.shape[:2]
    if any(all(dim in (None, n) for dim, n in zip(p, size, strict=True)) for p in planes):
        return
    height, width = (dim or own for dim, own in zip(planes[0], size, strict=True))
    problem = f"{_size_text(stored)}, and the model takes {height}×{width}"
    if source.options.keys() & {"row", "column"}:
        raise InputError(f"as cropped, {problem}; a range includes both its ends")
    if height > size[0] or width > size[1]:
        raise InputError(f"{problem}; a raster is never resized")
    choices = {f"at={size[0] // 2}x{size[1] // 2}": "the patch around that row and column"}
    crop = {f"row=0-{height - 1},column=0-{width - 1}": ""}
    raise source.needs(problem, crop if None in planes[0] else choices | crop)


def fitted(stored: Stored, source: Source, wanted: Wanted | None, name: str | None) -> Rows:
    """One sample, or with `spacing=` its patches."""
    whole = as_raster(stored, source)
    stored = cropped(whole, source)
    if wanted is None:
        stored, planes = chosen_bands(stored, source, None, ""), []
    else:
        stored = chosen_bands(
            stored,
            source,
            lambda each: bool(_planes(each, source, wanted, name)),
            str(wanted),
            lambda: wanted.takes_complex(name),
        )
        planes = _planes(stored, source, wanted, name)
    if "spacing" in source.options:
        rows = _slid(stored, source, planes, wanted, name)
        assert rows.grid
        return replace(rows, grid=replace(rows.grid, scene_shape=whole.shape[:2]))
    if "at" in source.options:
        stored = _patch(stored, source, planes)
    elif wanted:
        _check_size(stored, source, planes)
    rows, (height, width, _) = arranged(stored, source, wanted, name), stored.shape
    if (height, width) == whole.shape[:2]:
        return rows
    cut = Grid(1, 1, height, width, 1, *stored.corner, True, (), None, whole.shape[:2])
    return replace(rows, cut=cut)
