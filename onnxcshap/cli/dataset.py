"""`onnxcshap explain -o OUT.zarr`."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from onnxcshap.cli import summarize
from onnxcshap.cli.options import (
    DRY_RUN,
    background_of,
    build_explainer,
    default_inputs,
    explainer_options,
    positive_integer,
)
from onnxcshap.cli.terminal import progress_bar, show
from onnxcshap.display.labels import counted
from onnxcshap.errors import InputError

if TYPE_CHECKING:
    from onnxcshap.dataset.store import Store

_ONLY_FOR_STORES = ("chunk_size", "ray", "workers")
_NOT_FOR_STORES = ("graph", "compare", "plot_samples", "plot_channels")
_CAUSES_SHOWN, _CAUSES_IN_JSON = 5, 1000


def add_store_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a whole data set", "With -o OUT.zarr, the same command resumes. See docs/datasets.md."
    )
    add = group.add_argument
    add("--chunk-size", type=positive_integer, metavar="N", help="samples in a unit of work")
    add("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT, or on a local one")
    add(
        "--workers",
        type=positive_integer,
        metavar="N",
        help="the most Ray workers (default: one for each GPU, or else for each core)",
    )


def check_store_options(arguments: argparse.Namespace) -> bool:
    """Returns whether the output is a store."""
    to_store = bool(arguments.output) and arguments.output.suffix.lower() == ".zarr"
    for name in _NOT_FOR_STORES if to_store else _ONLY_FOR_STORES:
        if getattr(arguments, name):
            relation = "does not go with" if to_store else "needs"
            raise InputError(f"--{name.replace('_', '-')} {relation} -o OUT.zarr")
    return to_store


def _bar_on_first_use(bars: ExitStack, quiet: bool, work: str) -> Callable[[int, int], None]:
    """It replaces the bar before it, and its time left counts no earlier step."""
    made: list[Callable[[int, int], None]] = []

    def progress(done: int, total: int) -> None:
        if not made:
            bars.close()
            made.append(bars.enter_context(progress_bar(quiet, work, "samples")))
        made[0](done, total)

    return progress


def _draw_summary(arguments: argparse.Namespace, store: Store) -> list[str]:
    if arguments.plot or arguments.report:
        summarize.summary_of(store, arguments)
    return []


def run(
    arguments: argparse.Namespace,
    finish: Callable[[Store], list[str]] | None = None,
    written: Sequence[str] = ("output", "plot", "report"),
) -> int:
    """`finish` writes the other files that are `written`, and returns lines for people."""
    from onnxcshap.dataset.run import explain_dataset
    from onnxcshap.inputs.target_text import read_targets

    start, inputs, note = time.perf_counter(), arguments.input, None
    if inputs is None:
        explainer = build_explainer(argparse.Namespace(**vars(arguments) | {"device": "cpu"}))
        inputs, note = default_inputs(arguments.model, explainer.input_names, explainer.probe)
        del explainer
    with ExitStack() as bars:
        store = explain_dataset(
            arguments.model,
            inputs,
            arguments.output,
            background_of(arguments),
            targets=read_targets(arguments.target, arguments.class_names),
            chunk_size=arguments.chunk_size,
            ray=arguments.ray,
            workers=arguments.workers,
            progress=_bar_on_first_use(bars, arguments.quiet, "explaining"),
            reading_progress=_bar_on_first_use(bars, arguments.quiet, "reading"),
            **explainer_options(arguments),
        )
    seconds = time.perf_counter() - start
    counts, failures = store.counts(), store.failures(_CAUSES_IN_JSON)
    listed = [
        {"sample": number, "name": name, "cause": failures[number]}
        for number, name in zip(failures, store.names(list(failures)), strict=True)
    ]
    lines = finish(store) if finish else _draw_summary(arguments, store)

    if note:
        show([note], sys.stderr if arguments.json or arguments.quiet else sys.stdout)
    method, device = store.attributes["method"], store.devices()
    paths = {name: getattr(arguments, name) for name in written}
    if arguments.json:
        document = {"method": method, "device": device, "seconds": seconds, **counts}
        document |= {name: path and str(path) for name, path in paths.items()}
        show([json.dumps(document | {"dry_run": note == DRY_RUN, "failures": listed})], sys.stdout)
    elif not arguments.quiet:
        done = f"{counts['done']:,} of {counted(len(store), 'sample')} done"
        if skipped := counts.get("skipped"):
            done += f", and {skipped:,} skipped for having no data or no label"
        wrote = [f"wrote {path}" for path in paths.values() if path]
        show(
            [*lines, f"{method} on {device}: {done}; this run took {seconds:.1f} s", *wrote],
            sys.stdout,
        )
    if failures:
        causes = [f"  sample {each['name']}: {each['cause']}" for each in listed]
        heading = f"{counted(counts['failed'], 'sample')} failed; the array 'cause' has each reason"
        show([heading, *causes[:_CAUSES_SHOWN]], sys.stderr)
    return 1 if failures else 0
