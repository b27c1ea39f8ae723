"""`onnxcshap summarize`."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from onnxcshap.cli.options import add_options, positive_integer
from onnxcshap.cli.pictures import add_report_options, check_picture_files
from onnxcshap.cli.terminal import progress_bar, show

if TYPE_CHECKING:
    from onnxcshap.dataset.store import Store
    from onnxcshap.dataset.summary import DatasetSummary

_TOP = 10

PURPOSE = "sum up the explanations of a data set: by class, channel and position"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("store", type=Path, metavar="OUT.zarr", help="what explain wrote, finished or not")
    add(
        "--top",
        type=positive_integer,
        default=_TOP,
        metavar="N",
        help="the worst residuals and most unusual samples to list (default: %(default)s)",
    )
    add_options(parser, "json", "quiet")
    add_options(add_report_options(parser), "plot")


def summary_of(store: Store, arguments: argparse.Namespace, top: int = _TOP) -> DatasetSummary:
    """Also writes the plot and the report that were asked for."""
    from onnxcshap.dataset.summary import summarize

    with progress_bar(arguments.quiet, "summing up", "samples") as progress:
        summary = summarize(
            store,
            top=top,
            kind=arguments.plot_kind,
            class_names=arguments.class_names,
            channel_names=arguments.channel_names,
            progress=progress,
        )
    if arguments.plot:
        summary.plot(arguments.plot)
    if arguments.report:
        summary.report(arguments.report)
    return summary


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.dataset.store import Store
    from onnxcshap.dataset.tables import as_document, as_lines

    check_picture_files(arguments)
    summary = summary_of(Store(arguments.store), arguments, arguments.top)
    if arguments.json:
        show([json.dumps(as_document(summary), allow_nan=False)], sys.stdout)
    elif not arguments.quiet:
        show(as_lines(summary), sys.stdout)
    return 0
