"""An output that is a map over its input takes that input's rows, columns and slices."""

from __future__ import annotations

from onnxcshap.legend import CHANNEL, COLUMN, ROW, SLICE, SPATIAL, Axes, Axis, shape_of


def with_volume(inputs: Axes, output: Axes) -> Axes:
    """Names three axes of an input, if the output has channels over just those."""
    long, lengths = [place for place, a in enumerate(inputs) if a.length > 1], shape_of(output)
    if len(lengths) != 4 or len(long) not in (3, 4) or any(a.unit or a.labels for a in inputs):
        return inputs
    if any(axis.name == SLICE for axis in inputs):
        return inputs
    for places, own in ((long[-3:], lengths[1:]), (long[:3], lengths[:3])):
        if shape_of(tuple(inputs[place] for place in places)) == own:
            names = dict.fromkeys(long, CHANNEL) | dict(
                zip(places, (SLICE, ROW, COLUMN), strict=True)
            )
            return tuple(Axis(axis.length, names.get(n, "")) for n, axis in enumerate(inputs))
    return inputs


def laid_over(inputs: Axes, output: Axes) -> Axes:
    """Its one other axis, at either end, holds channels. Another size stays as it is."""
    spatial = tuple(axis for axis in inputs if axis.name in SPATIAL and axis.length > 1)
    lengths, more = shape_of(output), len(output) - len(spatial)
    if len(spatial) < 2 or more not in (0, 1):
        return output
    first, last = (Axis(lengths[end], CHANNEL) for end in (0, -1))
    ways = [(*[first] * more, *spatial), (*spatial, *[last] * more)]
    ways = ways[::-1] if inputs[-1].name == CHANNEL else ways
    return next((way for way in ways if shape_of(way) == lengths), output)
