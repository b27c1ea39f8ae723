"""The files that targets name: masks, labels and weights. No model says how to read them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import pictures
from onnxcshap.inputs.formats.axes import arranged
from onnxcshap.inputs.formats.faults import listed, reading
from onnxcshap.inputs.formats.grid import as_labels
from onnxcshap.inputs.formats.numpy_files import native
from onnxcshap.inputs.formats.openers import contents_of, opener_of
from onnxcshap.inputs.formats.readers import SELECTION, array_in, selected
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Stored
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath


def _opened(source: Source) -> Stored:
    if opener_of(source.path) is pictures.open_picture:
        return pictures.as_map(source)
    contents = contents_of(replace(source, options={"scale": "none"}))
    names = list(contents)
    if len(names) > 1 and not source.name:
        raise InputError(f"it holds several arrays, {listed(names)}, and a target needs one")
    return array_in(contents, source.name or names[0])


def _values(stored: Stored, source: Source) -> Array:
    """A volume's samples are its slices, as they are for the input."""
    if source.options.keys() & {"samples", *SELECTION}:
        usual = {"samples": "last"} if stored.kind == "volume" else {}
        source = replace(source, options=usual | {**source.options})
        return selected({"": arranged(stored, source, None, None)}, source)[""][:]
    values = native(stored.read(()))
    return values if stored.kind == "array" else np.atleast_1d(values.squeeze())


def read_map(path: StrPath, is_labels: bool = False) -> Array:
    """Where the file has no data, labels are negative, and anything else is 0."""
    source = Source.parse(path)
    with reading(source.path):
        source.check_options([*["from"] * is_labels, "samples", *SELECTION])
        stored, first = _opened(source), source.choice("from", ["0", "1"])
        values = _values(stored, source)
        if stored.kind == "volume" and not values.imag.any():  # BART has only complex numbers
            values = values.real
        gaps = values == stored.no_data if stored.no_data is not None else False
        if not is_labels:
            return np.where(gaps | np.isnan(values), 0, values) if stored.no_data else values
        if stored.no_data == 0 and not first:
            choices = {"from=1": "the label 1 is class 0", "from=0": "the label 1 is class 1"}
            raise source.needs("its label 0 means no data", choices)
        return as_labels(np.where(gaps, np.nan, values)) - int(first or 0)
