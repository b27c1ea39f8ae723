"""The options of `explain` that draw: `--plot`'s details, `--compare` and `--report`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxcshap.display.labels import PLOT_KINDS
from onnxcshap.errors import InputError

if TYPE_CHECKING:
    from onnxcshap.explanation import Explanation


def add_report_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    add = (group := parser.add_argument_group("what is drawn")).add_argument
    add("--report", type=Path, metavar="R.html", help="write one self-contained page")
    add(
        "--plot-kind",
        choices=PLOT_KINDS,
        metavar="K",
        help=f"{', '.join(PLOT_KINDS)} (default: from the data)",
    )
    for noun in ("class", "channel"):
        add(
            f"--{noun}-names", type=names_in, metavar="N", help="a,b,c or a file with a name a line"
        )
    return group


def add_picture_options(parser: argparse.ArgumentParser) -> None:
    add = add_report_options(parser).add_argument
    add(
        "--plot-samples",
        type=_indices,
        metavar="I,J",
        help="default: the first few, or all in a timeline",
    )
    add(
        "--plot-channels",
        type=lambda text: text if text == "sum" else _indices(text),
        metavar="I,J",
        help="or sum (default: each of up to four, and their totals)",
    )
    add("--plot-parts", action="store_true", help="a complex output's real and imaginary parts")
    add("--plot-whole", action="store_true", help="do not zoom to where the contributions are")
    add("--compare", type=_items, default=[], metavar="M,N", help="also plot these methods")


def check_picture_files(arguments: argparse.Namespace, **sources: Path | None) -> None:
    """Refuses a plot or a report that cannot be written, or would overwrite one of `sources`."""
    from onnxcshap.plumbing.files import check_not_source, check_writable

    report = getattr(arguments, "report", None)
    for path in filter(None, (arguments.plot, report)):
        check_writable(path)
        check_not_source(path, **sources)
    if arguments.plot:
        from onnxcshap.display.plots.sheet import picture_format

        picture_format(arguments.plot)
    if report:
        from onnxcshap.display.report.page import check_report_name

        check_report_name(report)


def check_pictures(arguments: argparse.Namespace) -> None:
    for option in ("compare", "plot_samples", "plot_channels", "plot_parts", "plot_whole"):
        if getattr(arguments, option) and not arguments.plot:
            raise InputError(f"--{option.replace('_', '-')} needs --plot")


def compared_arguments(arguments: argparse.Namespace) -> list[argparse.Namespace]:
    """The arguments for each of `--compare`'s methods, which run with their default options."""
    from onnxcshap.options import OPTIONS

    defaults = vars(arguments) | dict.fromkeys(OPTIONS) | {"split": "real-first"}
    return [argparse.Namespace(**defaults | {"method": method}) for method in arguments.compare]


def draw(
    arguments: argparse.Namespace,
    explanations: Sequence[Explanation],
    sample_names: Sequence[str] | None,
    note: str | None,
) -> None:
    """The report shows the first explanation, and the plot all."""
    shared = {
        "kind": arguments.plot_kind,
        "class_names": arguments.class_names,
        "channel_names": arguments.channel_names,
        "sample_names": sample_names,
        "note": note,
    }
    if arguments.report:
        explanations[0].report(arguments.report, **shared)
    if arguments.plot:
        from onnxcshap.display.plots.figure import compare

        chosen = {"samples": arguments.plot_samples, "channels": arguments.plot_channels}
        chosen |= {"parts": arguments.plot_parts, "zoom": not arguments.plot_whole}
        compare(explanations, arguments.plot, **shared | chosen)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _indices(text: str) -> list[int]:
    if not all(item.isdecimal() and len(item) < 19 for item in _items(text)):
        raise argparse.ArgumentTypeError(f"expected indices such as 0,3,7, not {text!r}")
    return [int(item) for item in _items(text)]


def names_in(text: str) -> list[str]:
    if not os.path.isfile(text):
        return _items(text)
    try:
        lines = Path(text).read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{text} is not UTF-8 text") from None
    if names := [line.strip() for line in lines if line.strip()]:
        return names
    raise argparse.ArgumentTypeError(f"{text} holds no names")
