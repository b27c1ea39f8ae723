"""The result of explaining some samples, and its .npz file (see docs/formats.md)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import reading
from onnxcshap.inputs.formats.numpy_files import read_numpy
from onnxcshap.legend import Legend
from onnxcshap.plumbing.arrays import Array, Arrays, as_array
from onnxcshap.plumbing.files import StrPath, atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from onnxcshap.display.plots.figure import PlotOptions

FORMAT_VERSION = 1


@dataclass(kw_only=True, repr=False, eq=False)
class Explanation:
    """What each feature of each sample contributes to each explained output.

    Attributes:
        values: (samples, *features, targets), one value per complex feature. A dict by name
            where the model has several separate inputs. Complex if the output is.
        parts: by ONNX input name, the contributions of the real and imaginary parts, in the
            slots where the model keeps those parts.
        outputs: (samples, targets), f(x).
        base_values: (samples, targets), the mean of f over the background.
        targets: (samples, targets), the flat index explained: the first class of a
            difference, and -1 for weights.
        residual: (samples, targets), the sum of the values less (outputs - base_values).
        data: the explained inputs as features: like `values`, without the target axis.
        predictions: (samples,), the flat index of each sample's top output.
        method: the attribution method.
        device: where the values were computed, such as "cpu" or "cuda:0".

    These are None unless the method or an option gives them:
        groups: the number of each feature's group, in the features' shape.
        group_values: (samples, groups, targets).
        standard_errors: of a sampled estimate, or with `check` over the references;
            like `group_values` if any, else like `values`.
        absorbed: (samples, targets), the relevance that LRP does not bring back to the features.
        magnitude, phase: like `values`, which they sum to.
        refined: (samples,), whether DeepCSHAP's first values were absurd, and were redone.
        distance: (samples, targets), the estimated relative L2 distance from the Shapley values.
        subtracted: (samples, targets), the second class of a difference.
        feature_names: the columns, if the features came as a table.
        legend: what the axes and the targets mean, in seconds and hertz where those are known.
        model_outputs: (samples, *legend.output), the whole output, unless it is a list of classes.
        regions: (samples, *positions, targets), the part of a map that a weighted target reads.
        classes: (samples, targets), the class that a region of a map is explained for.
        starts: (samples,), when each begins in the recording that it was cut from.
    """

    values: Arrays
    parts: dict[str, Array]
    outputs: Array
    base_values: Array
    targets: Array
    residual: Array
    data: Arrays
    predictions: Array
    method: str
    device: str
    groups: Arrays | None = None
    group_values: Array | None = None
    standard_errors: Arrays | None = None
    absorbed: Array | None = None
    magnitude: Arrays | None = None
    phase: Arrays | None = None
    refined: Array | None = None
    distance: Array | None = None
    subtracted: Array | None = None
    feature_names: list[str] | None = None
    legend: Legend | None = None
    model_outputs: Array | None = None
    regions: Array | None = None
    classes: Array | None = None
    starts: Array | None = None

    def __repr__(self) -> str:
        values = self.values
        shape = (
            {name: array.shape for name, array in values.items()}
            if isinstance(values, dict)
            else values.shape
        )
        return f"Explanation(values={shape}, method={self.method!r}, device={self.device!r})"

    def with_arrays(self, change: Callable[[Array], Array]) -> Explanation:
        """A copy with `change` applied to each array."""

        def changed(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: change(array) for name, array in value.items()}
            return (
                value if value is None or isinstance(value, str | list | Legend) else change(value)
            )

        return replace(self, **{f.name: changed(getattr(self, f.name)) for f in fields(self)})

    def to_numpy(self) -> Explanation:
        """The same, with any arrays that are on a GPU brought to the host."""
        return self.with_arrays(as_array)

    def save(self, path: StrPath) -> None:
        """Write a .npz file to exactly `path`, atomically."""
        save_fields(self.to_numpy(), path)

    @classmethod
    def load(cls, path: StrPath) -> Explanation:
        """Read a file that `save` wrote, in this version or an earlier one."""
        stored: dict[str, Any] = {}
        dicts: dict[str, dict[str, Array]] = {}
        for key, array in _read_result_file(path).items():
            field_name, slash, input_name = key.partition("/")
            if slash:
                dicts.setdefault(field_name, {})[input_name] = array
            else:
                stored[key] = array.tolist() if array.dtype.kind == "U" else array
        stored |= dicts
        if "legend" in stored:
            with reading(path, KeyError, TypeError):
                stored["legend"] = Legend.from_json(stored["legend"])
        names = [f.name for f in fields(cls) if f.default is not None or f.name in stored]
        if missing := [name for name in names if name not in stored]:
            raise InputError(f"{path} is not a whole result file: it lacks {', '.join(missing)}")
        return cls(**{name: stored[name] for name in names})

    def plot(self, path: StrPath | None = None, **options: Unpack[PlotOptions]) -> Figure:
        """Draw each input beside its signed contributions, and save that if `path` is given.

        The options are in docs/pictures.md.
        """
        from onnxcshap.display.plots.figure import compare  # matplotlib is slow to import

        return compare([self], path, **options)

    def report(
        self,
        path: StrPath,
        *,
        kind: str | None = None,
        class_names: Sequence[str] | None = None,
        channel_names: Sequence[str] | None = None,
        target_name: str | None = None,
        sample_names: Sequence[str] | None = None,
        note: str | None = None,
    ) -> None:
        """Write one self-contained, interactive HTML page. The options are those of `plot`."""
        from onnxcshap.display.plots.view import Names
        from onnxcshap.display.report.page import write_report

        write_report(
            self.to_numpy(),
            path,
            Names(class_names, channel_names, target_name, sample_names),
            kind,
            note,
        )

    def _repr_html_(self) -> str | None:
        from onnxcshap.display.report.page import notebook_view

        return notebook_view(self.to_numpy())

    def to_xarray(self) -> Any:
        """An `xarray.Dataset`, with named dimensions and coordinates where those are known."""
        from onnxcshap.display.labelled import to_xarray

        return to_xarray(self.to_numpy())

    def to_shap(self, *, flat: bool = False, class_names: Sequence[str] | None = None) -> Any:
        """A `shap.Explanation`: images with channels last, or else (samples, features, targets)."""
        from onnxcshap.display.plots.for_shap import to_shap

        return to_shap(self.to_numpy(), flat, class_names)


def save_fields(result: Any, path: StrPath) -> None:
    """Write the fields of a dataclass that are not None. A dict gives an array for each name."""
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for field in fields(result):
        value = getattr(result, field.name)
        if isinstance(value, dict):
            arrays |= {f"{field.name}/{name}": array for name, array in value.items()}
        elif isinstance(value, Legend):
            arrays[field.name] = value.as_json()
        elif value is not None:
            arrays[field.name] = value
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def by_input(arrays: Arrays) -> dict[str, Array]:
    """Give `values` or `data` as a dict in every case. A sole input has the name ""."""
    return arrays if isinstance(arrays, dict) else {"": arrays}


def _read_result_file(path: StrPath) -> dict[str, Array]:
    arrays = by_input(read_numpy(path))
    version = arrays.get("format_version")
    if version is None or version.shape != () or version.dtype.kind not in "iu":
        raise InputError(f"{path} is not an onnxcshap result file: it has no format_version")
    check_format_version(path, int(version), FORMAT_VERSION)
    return arrays


def check_format_version(path: StrPath, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this onnxcshap reads up to "
            f"{newest}; upgrade onnxcshap"
        )
