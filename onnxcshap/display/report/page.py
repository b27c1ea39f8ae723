"""One self-contained HTML page for an explanation. See docs/pictures.md.

Users' text reaches the page only as JSON, and the page's script shows it only as text.
"""

import base64
import hashlib
import html
import json
import math
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from onnxcshap.display.labels import printable
from onnxcshap.display.plots.view import Names, View, group_labels, real_parts, shares, views_of
from onnxcshap.display.trust import assessment
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.files import StrPath, atomic_write

MAX_NUMBERS = 12_000_000  # 32 MB
NOTEBOOK_NUMBERS = 750_000  # 2 MB
_NUMBERS_PER_TITLE = 100  # the room that a target's title, totals and scales take
_LARGEST_HALF = 2.0**15


def check_report_name(path: StrPath) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {path}: a report's name must end in .html")


def write_report(
    e: Explanation, path: StrPath, names: Names, kind: str | None, note: str | None
) -> None:
    check_report_name(path)
    text = page(e, names, kind, note, MAX_NUMBERS)
    with atomic_write(path) as file:
        file.write(text.encode())


def notebook_view(e: Explanation) -> str | None:
    """The page in a frame, which keeps its script and style apart from the notebook's."""
    if sum(_numbers(e, views_of(e, None, None))) > MAX_NUMBERS // 4:
        return None  # the notebook then shows the plain text
    inner = html.escape(page(e, Names(), None, None, NOTEBOOK_NUMBERS))
    return (
        f'<iframe title="explanation" sandbox="allow-scripts" srcdoc="{inner}" '
        'style="width:100%;height:720px;border:0"></iframe>'
    )


def page(e: Explanation, names: Names, kind: str | None, note: str | None, most: int) -> str:
    """The first samples and targets that fit in `most` numbers, and at least one of each."""
    views = views_of(e, kind, names.channels)
    per_sample, per_target = _numbers(e, views)
    all_samples, all_targets = e.outputs.shape
    targets = min(all_targets, max(1, (most - per_sample) // per_target))
    samples = min(all_samples, max(1, most // (per_sample + targets * per_target)))
    counts = {"samples": (samples, all_samples), "targets": (targets, all_targets)}
    cuts = " and ".join(f"{n:,} of {of:,} {noun}" for noun, (n, of) in counts.items() if n < of)
    notes = [note and printable(note), cuts and f"To stay small, this page has the first {cuts}."]
    contents = {
        "title": f"{printable(e.method)} contributions",
        "notes": list(filter(None, notes)),
        "quantities": [f"contribution{title}" for title in _quantities(e, views[0])],
        "inputs": [_described(view) for view in views],
        "groups": group_labels(e, names.channels),
        "samples": [names.of_sample(e, sample) for sample in range(samples)],
    }
    script, style = asset("page.js"), asset("page.css")
    return "\n".join(
        [
            *page_head(style, script),
            "<body>\n<noscript>This report needs JavaScript.</noscript>",
            _block("contents", contents),
            *(_block(f"sample{s}", _sample(e, views, names, s, targets)) for s in range(samples)),
            f"<script>{script}</script>\n</body>\n</html>\n",
        ]
    )


def asset(name: str) -> str:
    return files("onnxcshap.display.report").joinpath(name).read_text("utf-8")


def page_head(style: str, script: str = "") -> list[str]:
    """It lets the page run only this style and script, and load nothing."""
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>onnxcshap</title>\n<link rel="icon" href="data:,">\n<style>{style}</style>',
    ]


def _quantities(e: Explanation, view: View) -> dict[str, Array]:
    return {
        share + part: array
        for share, values in shares(e, view.name).items()
        for part, array in real_parts(values).items()
    }


def _numbers(e: Explanation, views: Sequence[View]) -> tuple[int, int]:
    """How many a sample needs for its input, and for each of its targets."""
    features = sum(math.prod(view.shape) for view in views)
    groups = 0 if e.group_values is None else 2 * e.group_values.shape[1]
    return 2 * features, features * len(_quantities(e, views[0])) + groups + _NUMBERS_PER_TITLE


def _described(view: View) -> dict[str, Any]:
    return {
        "name": printable(view.name),
        "kind": view.kind,
        "shape": view.shape,
        "order": view.order,
        "planes": view.planes_shape,
        "labels": view.labels,
        "decibels": view.in_decibels,
    }


def _sample(
    e: Explanation, views: Sequence[View], names: Names, sample: int, targets: int
) -> dict[str, Any]:
    def inputs() -> Iterator[dict[str, Any]]:
        for view in views:
            data = view.planes(by_input(e.data)[view.name][sample])
            quantities = _quantities(e, view).values()
            yield {
                "data": [_packed(part) for part in real_parts(data).values()],
                "values": [
                    [_packed(view.planes(values[sample, ..., column])) for values in quantities]
                    for column in range(targets)
                ],
            }

    def target(column: int) -> dict[str, Any]:
        at = sample, column
        groups = {} if e.group_values is None else real_parts(e.group_values[sample, :, column])
        return {
            "name": names.of_target(e, *at),
            "totals": f"output {e.outputs[at]:.4g}, base value {e.base_values[at]:.4g}, "
            f"residual {abs(e.residual[at]):.1e}",
            "trust": " ".join(f"{line[0].upper()}{line[1:]}." for line in assessment(e, *at)),
            "groups": [_packed(part) for part in groups.values()],
        }

    return {"targets": [target(column) for column in range(targets)], "inputs": list(inputs())}


def _packed(values: Array) -> tuple[float, str]:
    """A factor and half-precision numbers: three digits, down to 1e-9 of the largest."""
    largest = float(np.abs(values).max(where=np.isfinite(values), initial=0))
    if not largest and not values.any():
        return 0.0, ""
    factor = (largest or 1.0) / _LARGEST_HALF
    return factor, base64.b64encode((values / np.float64(factor)).astype("<f2").tobytes()).decode()


def _block(name: str, document: Any) -> str:
    # Without any "<", no text can end the block or open a comment.
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>'


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
