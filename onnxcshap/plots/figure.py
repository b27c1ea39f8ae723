"""The picture of an explanation: a row for each sample and input, a column for each target.

It uses no pyplot, so it needs no display and leaves no global state.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from onnxcshap.data.numpy_files import Array
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.files import StrPath, atomic_write
from onnxcshap.labels import printable, target_label
from onnxcshap.plots.panels import panel_for

MAX_SHOWN = 4  # of samples, of targets and of inputs
FORMATS = ("png", "jpg", "jpeg", "pdf", "svg")
PANEL_INCHES = 2.9
COLOURS = "RdBu_r"  # ColorBrewer's red and blue, which colour-blind readers can tell apart


def draw(e: Explanation, target_name: str | None, note: str | None) -> Figure:
    values, data = by_input(e.values), by_input(e.data)
    samples, targets = e.outputs.shape
    rows = list(product(range(samples)[:MAX_SHOWN], list(values)[:MAX_SHOWN]))
    shown_targets = range(targets)[:MAX_SHOWN]
    is_complex = any(map(np.iscomplexobj, values.values()))
    parts = {", real part": np.real, ", imaginary part": np.imag} if is_complex else {"": np.real}
    columns = 1 + len(shown_targets) * len(parts)

    size = PANEL_INCHES * columns + 1.2, PANEL_INCHES * len(rows) + 0.6
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for axes, (sample, name) in zip(grid, rows, strict=True):
        maps = [
            (
                printable(target_label(e.targets[sample, column], target_name)) + part_name,
                part(values[name][sample, ..., column]),
            )
            for column, (part_name, part) in product(shown_targets, parts.items())
        ]
        heading = f"sample {sample}: prediction {e.predictions[sample]}"
        _draw_row(figure, list(axes), heading, name, data[name][sample], maps)

    counts = {"samples": samples, "targets": targets, "inputs": len(values)}
    cuts = [f"{MAX_SHOWN} of {n:,} {noun}" for noun, n in counts.items() if n > MAX_SHOWN]
    lines = [f"{e.method} contributions", cuts and f"showing {', '.join(cuts)}", note]
    title = "\n".join(printable(str(line)) for line in lines if line)
    figure.suptitle(title, fontsize="medium", parse_math=False)
    return figure


def picture_format(path: StrPath) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        choices = ", ".join(f".{each}" for each in FORMATS)
        raise InputError(f"cannot draw {path}: a picture's name must end in one of {choices}")
    return suffix


def save(figure: Figure, path: StrPath) -> None:
    chosen = picture_format(path)
    with atomic_write(path) as file:
        figure.savefig(file, format=chosen, dpi=130)


def _draw_row(
    figure: Figure,
    axes: Sequence[Axes],
    heading: str,
    input_name: str,
    data: Array,
    maps: Sequence[tuple[str, Array]],
) -> None:
    """Draw one input and its titled maps. They share a colour scale, so that they compare."""
    panel = panel_for(data.shape)
    label = printable(input_name) or "input"
    if np.iscomplexobj(data):
        data, label = np.abs(data), f"magnitude of {label}"
    panel.draw_input(axes[0], data.astype(float))
    _set_title(axes[0], heading, label, panel.remark)

    arranged = np.stack([panel.arrange(np.asarray(values, float)) for _, values in maps])
    # Without a range, zeros would take the colour of the scale's lower end.
    limit = np.abs(arranged).max(where=np.isfinite(arranged), initial=0) or 1.0
    scale = ScalarMappable(Normalize(-limit, limit), COLOURS)
    for each, (title, _), values in zip(axes[1:], maps, arranged, strict=True):
        panel.draw_values(each, values, scale)
        _set_title(each, title, panel.remark)
    figure.colorbar(scale, ax=axes[-1], label="contribution")


def _set_title(axes: Axes, *lines: str) -> None:
    axes.set_title("\n".join(filter(None, lines)), fontsize="medium", parse_math=False)
