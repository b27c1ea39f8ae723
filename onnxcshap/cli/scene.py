"""`onnxcshap scene`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onnxcshap.cli import dataset
from onnxcshap.cli.options import add_explainer_options, add_options, positive_integer
from onnxcshap.cli.pictures import check_picture_files, names_in
from onnxcshap.display.labels import printable
from onnxcshap.errors import InputError

if TYPE_CHECKING:
    from onnxcshap.dataset.scene import SceneMaps
    from onnxcshap.dataset.store import Store

PURPOSE = "slide a patch classifier over a scene, and map its classes and what drives them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(
        parser, "input", help="a raster, or a PolSARpro folder", metavar="SCENE", required=True
    )
    between = "pixels between patches (default: 1)"
    parser.add_argument("--spacing", type=positive_integer, metavar="N", help=between)
    add_options(parser, "target", help="as for explain (default: each patch's predicted class)")
    add_explainer_options(parser)
    add = (group := parser.add_argument_group("what is written")).add_argument
    add("-o", "--output", type=Path, metavar="OUT.zarr", required=True, help="the patches' store")
    add("--maps", type=Path, metavar="M.tif", help="the maps, as a GeoTIFF or a .npz file")
    add("--class-names", type=names_in, metavar="N", help="a,b,c or a file with a name a line")
    add_options(group, "plot", "json", "quiet")
    dataset.add_store_options(parser)


def _lines(maps: SceneMaps, class_names: list[str] | None) -> Iterator[str]:
    """For each class: its share of the patches, and their mean margin and strongest channels."""
    import numpy as np

    grid = maps.grid
    patch = f"{grid.height}×{grid.width}"
    yield f"{grid.rows:,}×{grid.columns:,} patches of {patch}, {grid.spacing} apart"
    by = ", by predicted class" * (has_classes := maps.legend.has_classes)
    yield f"mean contributions to {printable(maps.target_names[0])}{by}:"
    for number in np.unique(maps.classes[maps.classes >= 0]).tolist():
        own = maps.classes == number
        means = maps.contributions[own][..., 0].mean(0)
        top = [f"{maps.channel_names[i]} {means[i]:+.3g}" for i in np.argsort(-abs(means))[:3]]
        name = class_names[number] if class_names else f"class {number}"
        name, word = (name if maps.legend.output else "all"), "margin" if has_classes else "output"
        share = f"{own.mean():.1%} of patches, {word} {maps.margin[own].mean():.3g}"
        yield printable(f"  {name}: {share}; {', '.join(top)}")


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.dataset.scene import check_maps_name, in_patches, scene_maps
    from onnxcshap.plumbing.files import check_not_source, check_writable

    if arguments.output.suffix.lower() != ".zarr":
        raise InputError(f"cannot write {arguments.output}: the store's name must end in .zarr")
    sources = {role: getattr(arguments, role) for role in ("model", "input", "background")}
    check_picture_files(arguments, **sources)
    if arguments.maps:
        check_maps_name(arguments.maps)
        check_writable(arguments.maps)
        check_not_source(arguments.maps, **sources)
    arguments.input = in_patches(arguments.input, arguments.spacing)

    def finish(store: Store) -> list[str]:
        maps = scene_maps(store)
        if arguments.maps:
            maps.save(arguments.maps)
        if arguments.plot:
            maps.plot(arguments.plot, class_names=arguments.class_names)
        return list(_lines(maps, arguments.class_names))

    return dataset.run(arguments, finish, ("output", "maps", "plot"))
