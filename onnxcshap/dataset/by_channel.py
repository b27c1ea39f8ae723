"""What a scene's store keeps of each patch: a value for each channel. Whole patches overlap, and
would take a hundred times the scene's own room."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation
from onnxcshap.inputs.formats.grid import Grid
from onnxcshap.legend import CHANNEL, Axis
from onnxcshap.plumbing.arrays import Array


def by_channel(e: Explanation, grid: Grid) -> Explanation:
    """`data` is the centre pixel's."""
    pixels = grid.height * grid.width
    if isinstance(e.values, dict) or isinstance(e.data, dict) or e.data[0].size % pixels:
        raise InputError("a scene is explained by the channels of one input, and not at a layer")
    assert e.legend
    if len(e.legend.output) > 1 and not e.legend.targets:
        raise InputError(
            "the model gives a map for each patch; choose a part of it with a target such as "
            f"row={grid.height // 2},column={grid.width // 2}, "
            "or explain one patch with FILE:at=ROWxCOLUMN"
        )
    channels = e.data[0].size // pixels

    def planes(array: Array) -> Array:
        """(samples, channels, pixels, targets or 1)."""
        if grid.channels_first:
            return array.reshape(len(array), channels, pixels, -1)
        return array.reshape(len(array), pixels, channels, -1).swapaxes(1, 2)

    def summed(array: Any) -> Any:
        return None if array is None else np.einsum("scpt->sct", planes(array))

    labels = grid.channel_names if len(grid.channel_names) == channels else ()
    # Whatever the last layer suggests, one list of outputs for a patch holds its classes.
    legend = replace(e.legend, has_classes=len(e.legend.output) == 1)
    return replace(
        e,
        values=(values := summed(e.values)),
        parts={next(iter(e.parts)): values},
        data=planes(e.data)[:, :, grid.height // 2 * grid.width + grid.width // 2, 0].copy(),
        magnitude=summed(e.magnitude),
        phase=summed(e.phase),
        model_outputs=None if e.legend.targets else e.model_outputs,
        regions=None,
        groups=None,
        group_values=None,
        standard_errors=None,
        legend=replace(legend, features={"": (Axis(channels, CHANNEL, labels=labels),)}),
    )


def joined(blocks: Sequence[Explanation]) -> Explanation:
    """Of what `by_channel` gives."""
    names = [
        f.name for f in fields(blocks[0]) if isinstance(getattr(blocks[0], f.name), np.ndarray)
    ]
    arrays: dict[str, Any] = {n: np.concatenate([getattr(e, n) for e in blocks]) for n in names}
    return replace(blocks[0], **arrays, parts=dict.fromkeys(blocks[0].parts, arrays["values"]))
