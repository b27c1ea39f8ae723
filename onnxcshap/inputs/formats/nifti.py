"""NIfTI volumes as nibabel reads them: scaled, with their axes as stored."""

import gzip

import numpy as np

from onnxcshap.inputs.formats.faults import library, reading
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Key, Stored, check_numbers, in_window
from onnxcshap.plumbing.arrays import Array


def open_nifti(source: Source) -> Contents:
    nibabel = library("nibabel")
    damage = (
        nibabel.filebasedimages.ImageFileError,
        nibabel.spatialimages.HeaderDataError,
        gzip.BadGzipFile,
    )
    with reading(source.path, *damage), nibabel.imageglobals.LoggingOutputSuppressor():
        proxy = nibabel.load(source.path, mmap=False).dataobj
    check_numbers(proxy.dtype)

    def read(key: tuple[Key, ...]) -> Array:
        return in_window(key, proxy.shape, lambda window: np.asarray(proxy[window]))

    stored = Stored(proxy.shape, proxy.dtype.kind == "c", read, "volume")
    return {"": lambda: stored}
