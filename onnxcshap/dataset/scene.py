"""A patch classifier slid over a scene, and the maps of its store. See docs/scenes.md."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcshap.dataset.run import explain_dataset
from onnxcshap.dataset.store import Store
from onnxcshap.display.plots.view import Names
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.frontend.model import ModelSource
from onnxcshap.inputs.formats.grid import Grid
from onnxcshap.inputs.formats.source import Source
from onnxcshap.legend import Legend
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath, atomic_write
from onnxcshap.regions import PREDICTED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAP_SUFFIXES = (".tif", ".tiff", ".npz")


@dataclass(frozen=True, repr=False, eq=False)
class SceneMaps:
    """An entry for each patch, as (rows, columns, ...). NaN, or class −1, where there is none.

    Attributes:
        classes, margin: the top class, and its output less the next one's. With no list of
            classes, the first target's class or else 0, and its output.
        outputs, base_values: (rows, columns, targets).
        contributions: (rows, columns, channels, targets). A complex target's are taken along its
            output's own direction.
        pixels: (rows, columns, channels), the scene at each patch's centre.
    """

    store: Store
    grid: Grid
    legend: Legend
    classes: Array
    margin: Array
    outputs: Array
    base_values: Array
    contributions: Array
    pixels: Array
    target_names: tuple[str, ...]

    def __repr__(self) -> str:
        return f"SceneMaps({self.grid.rows}×{self.grid.columns}, spacing={self.grid.spacing})"

    @property
    def channel_names(self) -> Sequence[str]:
        (axis,) = self.legend.features[""]
        return axis.labels or [f"channel {number}" for number in range(axis.length)]

    def bands(self) -> dict[str, Array]:
        """Every map, by the name that a GeoTIFF gives its band."""
        found = {"class": np.where(self.classes < 0, np.nan, self.classes), "margin": self.margin}
        for column, target in enumerate(self.target_names):
            of = f" to {target}" * (len(self.target_names) > 1)
            for number, name in enumerate(self.channel_names):
                found[f"contribution of {name}{of}"] = self.contributions[:, :, number, column]
        return found

    def save(self, path: StrPath) -> None:
        """Write a GeoTIFF, or a .npz file with the attributes and the patches' centres."""
        check_maps_name(path)
        if Path(path).suffix.lower() == ".npz":
            arrays = {name: a for name, a in vars(self).items() if isinstance(a, np.ndarray)}
            arrays |= dict(zip(("rows", "columns"), self.grid.centres(), strict=True))
            with atomic_write(path) as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
            return
        from onnxcshap.inputs.formats.gdal import write_geotiff  # slow to import

        bands = self.bands()
        stacked = np.stack(list(bands.values()), -1, dtype=np.float32)
        write_geotiff(path, stacked, list(bands), self.grid.georeference)

    def plot(
        self, path: StrPath | None = None, *, class_names: Sequence[str] | None = None
    ) -> Figure:
        """Draw the scene and its maps, and save that if `path` is given."""
        from onnxcshap.dataset.scene_picture import scene_figure  # matplotlib is slow to import

        return scene_figure(self, path, class_names)


def check_maps_name(path: StrPath) -> None:
    if Path(path).suffix.lower() not in MAP_SUFFIXES:
        raise InputError(
            f"cannot write {path}: the maps' name must end in {', '.join(MAP_SUFFIXES)}"
        )


def _entries(e: Explanation) -> dict[str, Array]:
    turn = (
        np.exp(-1j * np.angle(e.outputs))
        if np.iscomplexobj(e.outputs)
        else np.ones(e.outputs.shape, "f")
    )
    outputs = (e.outputs * turn).real
    if e.legend and e.legend.has_classes and e.model_outputs is not None:
        scores = e.model_outputs.reshape(len(outputs), -1)
        scores = np.sort(abs(scores) if np.iscomplexobj(scores) else scores, 1)
        classes, margin = e.predictions, scores[:, -1] - scores[:, -2]
    else:
        classes = np.zeros(len(outputs), int) if e.classes is None else e.classes[:, 0]
        margin = outputs[:, 0]
    return {
        "classes": classes,
        "margin": margin,
        "outputs": outputs,
        "base_values": (e.base_values * turn).real,
        "contributions": (by_input(e.values)[""] * turn[:, None]).real,
        "pixels": by_input(e.data)[""],
    }


def _target_names(store: Store, e: Explanation) -> tuple[str, ...]:
    asked, columns = store.attributes["origin"]["targets"], range(e.targets.shape[1])
    if asked is None:
        return ("the predicted class" if e.legend and e.legend.has_classes else "the output",)
    if e.legend and e.legend.targets:
        return tuple(mark.label for mark in e.legend.targets)
    if "Region" in asked:
        names = Names().completed(e)
        terms = (
            names.of_class(term)
            if isinstance(term, int)
            else "the predicted class"
            if term == PREDICTED
            else "each patch's label"
            for term in asked["Region"]["classes"]
        )
        return (" minus ".join(terms),)
    if not (isinstance(asked, list) or asked == "all" or "Difference" in asked):
        return tuple(f"each patch's own target {column + 1}" for column in columns)
    return tuple(Names().completed(e).of_target(e, 0, column) for column in columns)


def scene_maps(store: Store | StrPath) -> SceneMaps:
    """The maps of a scene's store, finished or not."""
    store = store if isinstance(store, Store) else Store(store)
    if not (stored := store.attributes.get("origin", {}).get("scene")):
        raise InputError(f"{store.path} is not the store of a scene")
    grid, maps, example = Grid.from_json(stored), dict[str, Array](), None
    for numbers, example in store.chunks():
        for name, found in _entries(example).items():
            if name not in maps:
                blank = -1 if name == "classes" else np.nan
                maps[name] = np.full((len(store), *found.shape[1:]), blank, found.dtype)
            maps[name][numbers] = found
    if example is None or example.legend is None:
        raise InputError(f"{store.path} has no finished patch")
    shaped = {name: a.reshape(grid.rows, grid.columns, *a.shape[1:]) for name, a in maps.items()}
    return SceneMaps(
        store, grid, example.legend, target_names=_target_names(store, example), **shaped
    )


def in_patches(scene: StrPath, spacing: int | None) -> str:
    """The scene's name, with the option that reads it as patches."""
    source = Source.parse(scene)
    options = {"spacing": "1", **source.options} | (
        {} if spacing is None else {"spacing": str(spacing)}
    )
    items = [*filter(None, [source.name]), *map("=".join, options.items())]
    return f"{os.fspath(source.path)}:{','.join(items)}"


def explain_scene(
    model: ModelSource,
    scene: StrPath,
    path: StrPath,
    background: Any = None,
    *,
    spacing: int | None = None,
    **options: Any,
) -> SceneMaps:
    """Explain every whole patch of a scene into the store at `path`, or resume doing so.

    Args:
        scene: a file of one raster, or a PolSARpro folder, with any of its options.
        spacing: the pixels between patches; by default 1.
        options: those of `explain_dataset`.
    """
    if not isinstance(scene, str | os.PathLike):
        raise InputError("a scene is given as a file; save an array with numpy.save")
    return scene_maps(
        explain_dataset(model, in_patches(scene, spacing), path, background, **options)
    )
