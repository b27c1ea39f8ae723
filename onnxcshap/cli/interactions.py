"""`onnxcshap interactions`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from onnxcshap.cli import explain
from onnxcshap.cli.options import (
    DRY_RUN,
    RUNNING,
    add_model_options,
    add_options,
    default_inputs,
    passed_on,
    positive_integer,
    read_groups,
)
from onnxcshap.cli.terminal import progress_bar, show
from onnxcshap.display.labels import counted, target_label

if TYPE_CHECKING:
    from onnxcshap.taylor.result import Interactions

_SHOWN = 3  # samples and targets

PURPOSE = "split a change in the output into single features' terms and their interactions"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "input", "target")
    add_model_options(parser)
    add = (group := parser.add_argument_group("how it is split")).add_argument
    add_options(group, "background", "groups", "baseline")
    add("--order", type=positive_integer, metavar="K", help="also give the Shapley-Taylor index")
    add("--second-order", action="store_true", help="expand, even with 20 players or fewer")
    add("--top", type=positive_integer, default=10, metavar="N", help="terms to list (default: 10)")
    add_options(group := parser.add_argument_group("how it runs"), "device")
    add_options(group, "dtype", default="float64", help="default: float64")
    add_options(group, *RUNNING[2:])
    explain.add_output_options(parser, "the terms")


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.inputs.intake import Intake
    from onnxcshap.inputs.target_text import read_targets
    from onnxcshap.targets import Difference
    from onnxcshap.taylor.expansion import interactions

    explain.check_destinations(arguments)
    targets = read_targets(arguments.target)
    is_difference = isinstance(targets, Difference)
    target_name = f"target {targets.first} minus {targets.second}" if is_difference else None
    inputs, note = arguments.input, None
    if inputs is None:
        intake = Intake(arguments.model, **passed_on(arguments))
        intake.background(arguments.background)  # whose sizes the probe takes
        inputs, note = default_inputs(arguments.model, intake.names, intake.probe)
    with progress_bar(arguments.quiet) as progress:
        found = interactions(
            arguments.model,
            inputs,
            arguments.background,
            targets,
            groups=read_groups(arguments.groups),
            exact=False if arguments.second_order else True if arguments.order else None,
            baseline=arguments.baseline or "each",
            progress=progress,
            **passed_on(arguments, *RUNNING),
        )
    samples = _report(found, arguments.order, arguments.top, target_name)
    if arguments.output:
        found.save(arguments.output)
    if arguments.plot:
        found.plot(arguments.plot, target_name=target_name)
    if note:
        show([note], sys.stderr if arguments.json or arguments.quiet else sys.stdout)
    if arguments.json:
        head = {"players": found.players, "exact": found.is_exact, "device": found.device}
        document = head | {"dry_run": note == DRY_RUN, "samples": samples}
        show([json.dumps(document, default=lambda z: {"real": z.real, "imag": z.imag})], sys.stdout)
    elif not arguments.quiet:
        written = [f"wrote {path}" for path in (arguments.output, arguments.plot) if path]
        show([*_lines(found, samples), *written], sys.stdout)
    return 0


def _listed(terms: Mapping[tuple[int, ...], complex], most: int) -> list[dict[str, Any]]:
    largest = sorted(terms.items(), key=lambda term: -abs(term[1]))[:most]
    return [{"players": players, "value": value} for players, value in largest]


def _report(
    found: Interactions, order: int | None, most: int, target_name: str | None
) -> list[dict[str, Any]]:
    index = found.shapley_taylor(order) if order else {}
    remainder, total = found.remainder, found.interaction_total

    def target(sample: int, column: int) -> dict[str, Any]:
        at = sample, column
        return {
            "target": found.targets[at].item(),
            "label": target_label(found.targets[at], target_name),
            "output": found.outputs[at].item(),
            "base_value": found.base_values[at].item(),
            "first_order": found.first_order[sample, :, column].tolist(),
            "independent": found.independent[sample, :, column].tolist(),
            "interaction_total": total[at].item(),
            "remainder": remainder[at].item(),
            "interactions": _listed(found.terms(sample, column, most), most),
            "shapley_taylor": _listed({s: v[at].item() for s, v in index.items()}, most),
        }

    samples, columns = map(range, found.outputs.shape)
    return [{"targets": [target(sample, column) for column in columns]} for sample in samples]


def _lines(found: Interactions, samples: list[dict[str, Any]]) -> Iterator[str]:
    for number, sample in enumerate(samples[:_SHOWN]):
        for t in sample["targets"][:_SHOWN]:
            yield (
                f"sample {number}, {t['label']}: "
                f"output {t['output']:.4g}, base value {t['base_value']:.4g}"
            )
            yield (
                f"  first-order {sum(t['first_order']):+.4g}, "
                f"independent {sum(t['independent']):+.4g}, "
                f"interactions {t['interaction_total']:+.4g}, remainder {t['remainder']:+.2g}"
            )
            for name, key in (("I", "interactions"), ("Shapley-Taylor ", "shapley_taylor")):
                for term in t[key]:
                    yield f"  {name}{{{', '.join(map(str, term['players']))}}} {term['value']:+.4g}"
    count, targets = found.outputs.shape
    yield (
        f"{'exact' if found.is_exact else 'second-order'} terms of "
        f"{counted(found.players, 'player')} on {found.device}: "
        f"{counted(count, 'sample')}, {counted(targets, 'target')}"
    )
