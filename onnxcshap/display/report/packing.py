"""Arrays and axes as JSON, for numbers.js to read back."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcshap.display.plots.captions import Ruler
from onnxcshap.display.plots.grid import Grid, ends, largest
from onnxcshap.legend import FREQUENCY, TIME, Axis, prefixed
from onnxcshap.plumbing.arrays import Array

Json = dict[str, Any]
EXACT, ROUGH, BYTES = "f4", "f2", "u1"
_HALF_POWER = 15


def packed(planes: Array | Sequence[Array], kind: str) -> Json:
    """(planes, rows, columns), less the rows and columns of zeros around them.

    The factor is a power of two, so float32 keeps every bit. Half precision has three digits, down
    to 1e-9 of the largest.
    """
    planes = np.asarray(planes)
    is_used = np.asarray(planes.any(0))
    rows, columns = (np.flatnonzero(is_used.any(axis)) for axis in (1, 0))
    box = [rows[0], rows[-1] + 1, columns[0], columns[-1] + 1] if rows.size else [0] * 4
    kept, power = planes[:, box[0] : box[1], box[2] : box[3]], 0
    if kind != BYTES and kept.size:
        power = max(int(np.frexp(largest([kept]))[1]) - _HALF_POWER, -1000)
        kept = np.ldexp(kept.astype(np.result_type(kept, np.float32), copy=False), -power)
    text = base64.b64encode(kept.astype(f"<{kind}").tobytes()).decode()
    return {
        "kind": kind,
        "power": power,
        "shape": planes.shape,
        "box": [*map(int, box)],
        "text": text,
    }


def described_axis(axis: Axis, whole: Axis | None = None, owner: str = "") -> Json:
    """Panels whose axes have the same key zoom together. `whole` is the axis before pooling."""
    span = ends(whole or axis)
    ruler = Ruler.of(axis, span)
    is_physical = axis.unit and axis.name in (TIME, FREQUENCY)
    return {
        "key": axis.name if is_physical else owner + axis.name,
        "length": axis.length,
        "start": axis.start,
        "step": axis.step,
        "grain": (whole or axis).step,
        "ends": span,
        "title": ruler.title,
        "factor": ruler.factor,
        "unit": prefixed(axis.unit, ruler.factor)[0],
        "finer": prefixed(axis.unit, ruler.factor / 1000),
    }


def described_axes(grid: Grid, whole: Grid, owner: str = "") -> Json:
    rows, columns = map(described_axis, grid.axes, whole.axes, [owner] * 2)
    if rows["key"] == columns["key"]:  # neither has a name
        rows["key"] += "rows"
    return {"rows": rows, "columns": columns}
