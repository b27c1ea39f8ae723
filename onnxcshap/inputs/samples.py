"""Fits users' arrays to a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.frontend.model import Model, Port
from onnxcshap.frontend.tensor import is_integer
from onnxcshap.inputs.formats.grid import Grid
from onnxcshap.inputs.formats.timing import Timing
from onnxcshap.inputs.given import lacking
from onnxcshap.inputs.points import Points
from onnxcshap.inputs.shapes import only_fit
from onnxcshap.inputs.tables import Columns
from onnxcshap.legend import Axes
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.example import Example
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.network import Network, Wrapping


def _as_the_model_sees(array: Array, port: Port, role: str) -> Array:
    """Rounds the data for an input of a narrow floating-point type."""
    if port.dtype.itemsize >= 4 or "float" not in port.dtype.name:
        return array
    with np.errstate(over="ignore"):
        narrowed = array.astype(port.dtype).astype(np.float32)
    if (np.isinf(narrowed) & np.isfinite(array)).any():
        raise InputError(f"{port.name!r} in the {role} has values too large for {port.dtype}")
    return narrowed


def _switch_value(array: Array, port: Port, role: str) -> float:
    if len(values := np.unique(array)) > 1:
        raise InputError(
            f"{port.name!r} chooses the model's branch or sizes, and has several values in the "
            f"{role}: {values[:4].tolist()}; explain each value's samples in a call of their own"
        )
    return float(values[0]) if port.dtype.kind == "f" else int(values[0])


def explained_frames(array: Array, frames: range, role: str) -> Array:
    """One frame of a background serves for all."""
    if array.shape[1] == 1 and role == "background":
        return np.broadcast_to(array, (len(array), len(frames), *array.shape[2:]))
    if array.shape[1] < frames.stop:
        raise InputError(
            f"the {role} has {array.shape[1]:,} frames, and the stream needs {frames.stop:,}; give "
            "a longer one, or shorten the input, as with FILE:stop=2.5s"
        )
    return array[:, frames.start : frames.stop]


@dataclass(frozen=True)
class Samples:
    """Real arrays of shape (count, *example) by input name."""

    arrays: dict[str, Array]
    examples: dict[str, Example]
    hints: tuple[Layout, ...] = ()  # the layouts that only the complex type of the data shows
    columns: Mapping[str, Columns] = field(default_factory=dict)  # of inputs that came as tables
    timing: Timing | None = None  # if they came from a recording
    starts: Array | None = None  # as `Recorded` has them
    axes: Mapping[str, Axes] = field(default_factory=dict)  # of rasters. One given alone is "".
    cut: Grid | None = None  # as `Recorded` has it

    @classmethod
    def of(cls, model: Model, arrays: Mapping[str, Array], role: str) -> Samples:
        fitted, examples = {}, {}
        for port in model.inputs:
            if (array := arrays.get(port.name)) is None:
                continue
            found = only_fit(model, port, array.shape, role)
            example = found.example
            if found.samples:
                array = np.moveaxis(array, found.samples, 0)
            if (
                port.dtype.kind != "f"  # far quicker to ask than the name
                and is_integer(port.dtype)
                and ((array % 1 != 0) | (abs(array.astype(float)) > 2**24)).any()
            ):
                raise InputError(f"{port.name!r} in the {role} must hold whole numbers up to 2^24")
            array = _as_the_model_sees(array, port, role)
            if port.is_switch:
                example = replace(example, value=_switch_value(array, port, role))
            shape = (example.frames, *example.shape) if example.frames else example.shape
            fitted[port.name], examples[port.name] = array.reshape(-1, *shape), example
        return cls(fitted, examples)

    def rows(self, names: Sequence[str], shared: Sequence[str], role: str) -> list[Array]:
        """These inputs as (count, size). One sample of an input in `shared` serves all."""
        if missing := [name for name in names if name not in self.arrays]:
            raise lacking(missing, names, role)
        counts = {name: len(self.arrays[name]) for name in names}
        count = max(counts.values())
        if any(n != count and not (n == 1 and name in shared) for name, n in counts.items()):
            raise InputError(
                f"the arrays of the {role} have different numbers of samples: {counts}"
            )
        flat = [self.arrays[name].reshape(counts[name], -1) for name in names]
        return [a if len(a) == count else np.broadcast_to(a, (count, a.shape[1])) for a in flat]

    def wrapped(self, wrapping: Wrapping | None, role: str) -> Samples:
        """The arrays as a network with this wrapping takes them."""
        if wrapping is None:
            return self
        arrays = dict(self.arrays)
        for name in [name for name, example in self.examples.items() if example.frames]:
            assert wrapping.frames
            arrays[name] = explained_frames(arrays[name], wrapping.frames, role)
        for transform, layouts, names in wrapping.transforms:
            for name in names:
                layout = next((each for each in layouts if each.names[0] == name), None)
                if missing := [n for n in (layout.names if layout else [name]) if n not in arrays]:
                    raise lacking(missing, names, role)
                real, *imaginary = layout.parts(arrays) if layout else [arrays[name]]
                found = transform.forward(sum((1j * p for p in imaginary), real.astype(float)))
                is_complex = found.dtype.kind == "c"
                arrays[name] = np.stack([found.real, found.imag], -1) if is_complex else found
        return replace(self, arrays=arrays)

    def points(self, network: Network) -> Points:
        rows = self.wrapped(network.wrapping, "input").rows(
            list(network.inputs), list(network.fixed), "input"
        )
        return Points(rows[: len(network.explained)], rows[len(network.explained) :])
