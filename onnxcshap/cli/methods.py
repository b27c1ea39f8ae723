"""`onnxcshap methods`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from onnxcshap.cli.options import add_options
from onnxcshap.cli.terminal import show

_HEADINGS = (
    "method",
    "expands at",
    "α",
    "γ",
    "c, members",
    "c, outsider",
    "principle 1",
    "principle 2",
)
_LEGEND = [
    "Measured just now on probe networks: a = α·(first-order term) + γ·(independent terms)",
    "+ Σ c·(interactions). The two members bring 3 and 1 to their interaction.",
    "Principle 1: a feature gets its own terms, and part of its own interactions only.",
    "Principle 2: an interaction is shared out in full among its members.",
    "A dash: the values are no weighted sum of these terms.",
]

PURPOSE = "list the attribution methods, and measure how fairly each shares out a model's terms"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "json")


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "holds" if value else "fails"
    if isinstance(value, tuple):
        return ", ".join(map(_cell, value))
    return "-" if value is None else value if isinstance(value, str) else f"{value:g}"


def run(arguments: argparse.Namespace) -> int:
    from onnxcshap.methods.table import METHODS
    from onnxcshap.taylor.coefficients import measure

    rows = [
        {
            "method": found.method,
            "expands_at": "input" if found.at_input else "baseline",
            "alpha": found.alpha,
            "gamma": found.gamma,
            "c_members": found.members,
            "c_outsider": found.outsider,
            "principle_1": found.keeps_own_terms,
            "principle_2": found.shares_interactions,
        }
        for found in map(measure, METHODS)
    ]
    if arguments.json:
        more = [{"local_accuracy": m.sums, "options": m.options} for m in METHODS.values()]
        methods = [{**row, **extra} for row, extra in zip(rows, more, strict=True)]
        show([json.dumps({"methods": methods})], sys.stdout)
        return 0
    table = [list(_HEADINGS), *[list(map(_cell, row.values())) for row in rows]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    show(
        [*["  ".join(map(str.ljust, line, widths)).rstrip() for line in table], "", *_LEGEND],
        sys.stdout,
    )
    return 0
