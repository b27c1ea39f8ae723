"""A result as an xarray Dataset."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.legend import CHANNEL, COLUMN, ROW, TIME, Axes, Axis, Legend, plain_axes

_BY_FEATURE = ("values", "data", "groups", "magnitude", "phase", "standard_errors")


class _Dimensions:
    """Axes that are the same share a dimension, as an enhancer's input and output do."""

    def __init__(self) -> None:
        self.axes: dict[str, Axis] = {}

    def of(self, axes: Axes, owner: str, stem: str) -> list[str]:
        names: list[str] = []
        for place, axis in enumerate(axes):
            own = "_".join(filter(None, [owner, axis.name or f"{stem}_{place}"]))
            is_free = axis.name not in names and self.axes.get(axis.name, axis) == axis
            names.append(axis.name if axis.name and is_free else own)
            self.axes[names[-1]] = axis
        return names

    def coordinates(self) -> dict[str, Any]:
        return {
            name: (name, axis.coordinates(), {"units": axis.unit})
            if axis.unit
            else np.arange(axis.length) + int(axis.start) * (axis.name in (ROW, COLUMN))
            for name, axis in self.axes.items()
            if axis.name
        }


def to_xarray(e: Explanation) -> Any:
    try:
        import xarray
    except ImportError:
        raise InputError("to_xarray needs xarray: pip install 'onnxcshap[zarr]'") from None
    shapes = {name: plain_axes(data.shape[1:]) for name, data in by_input(e.data).items()}
    legend, dimensions, variables = e.legend or Legend(shapes, ()), _Dimensions(), {}
    features = {
        name: dimensions.of(axes, name, "feature") for name, axes in legend.features.items()
    }
    has_output = e.model_outputs is not None or e.regions is not None
    output = dimensions.of(legend.output, "output", "axis") if has_output else []
    for field in (each.name for each in fields(e) if each.name != "starts"):
        value = getattr(e, field)
        for name, array in by_input(value).items() if isinstance(value, dict | np.ndarray) else ():
            inner = features.get(name, []) if field in _BY_FEATURE else []
            if field == "group_values" or (field == "standard_errors" and e.groups is not None):
                inner = ["group"]
            elif field == "model_outputs":
                inner = output
            elif field == "regions":
                inner = [
                    n for n, axis in zip(output, legend.output, strict=True) if axis.name != CHANNEL
                ]
            elif field == "parts":
                inner = [f"{name}_axis_{place}" for place in range(array.ndim - 2)]
            named = ["sample"] * (field != "groups") + inner + ["target"]
            variables["_".join(filter(None, [field, name]))] = named[: array.ndim], array
    coordinates = dimensions.coordinates()
    if e.starts is not None:
        unit = "s" if legend.sample_rate else "samples"
        coordinates["start" if TIME in coordinates else TIME] = "sample", e.starts, {"units": unit}
    if legend.targets:
        coordinates["label"] = "target", [mark.label for mark in legend.targets]
    if legend.groups:
        coordinates["annotation"] = "group", list(legend.groups)
    known = {"sample_rate": legend.sample_rate, "centre_frequency": legend.centre_frequency}
    attributes: dict[str, Any] = {"method": e.method, "device": e.device}
    attributes |= {name: value for name, value in known.items() if value is not None}
    attributes |= {"legend": legend.as_json()} if e.legend else {}
    return xarray.Dataset(variables, coordinates, attributes)
