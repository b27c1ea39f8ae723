"""fastMRI's HDF5 files: k-space of (slices, coils, rows, columns), and what goes with it."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnxcshap.inputs.formats.stored import Rows

KSPACE, MASK = "kspace", "mask"
SLICED = (KSPACE, "reconstruction_rss", "reconstruction_esc")
_HEADER = "ismrmrd_header"


def is_fastmri(names: Collection[str]) -> bool:
    """From the names of a file's datasets, with those of text."""
    return KSPACE in names and any(name in names for name in (_HEADER, *SLICED[1:]))


def arrays_for(inputs: Sequence[str], names: Collection[str], sole: str | None) -> dict[str, str]:
    """Each input gets the array of its name. The k-space goes to the one that is left, if any.

    `sole` is the input that the file is for, if it is for only one.
    """
    if len(inputs) < 2:
        name = sole or inputs[0]
        return {} if name == MASK and MASK not in names else {"": name if name in names else KSPACE}
    found = {name: name for name in inputs if name in names}
    left = [name for name in inputs if name not in names and name != MASK]
    if KSPACE in found or not left:
        return found
    if len(left) == 1:
        return {left[0]: KSPACE} | found
    return {} if found else {"": KSPACE}  # as two inputs may be its parts


def for_each_slice(found: Mapping[str, Rows]) -> dict[str, Rows]:
    """One mask serves all of a file's slices."""
    count = max(map(len, found.values()))
    return {
        name: rows.subset(np.zeros(count, int)) if len(rows) == 1 < count else rows
        for name, rows in found.items()
    }
