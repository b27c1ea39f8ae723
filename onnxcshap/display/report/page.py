"""One self-contained HTML page for an explanation. See docs/report.md.

Users' text reaches the page only as JSON, and the page's script shows it only as text.
"""

import base64
import hashlib
import html
import json
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from onnxcshap.display.labels import printable
from onnxcshap.display.plots import captions
from onnxcshap.display.plots.view import Names, views_of
from onnxcshap.display.report.contents import Contents, Sample
from onnxcshap.errors import InputError
from onnxcshap.explanation import Explanation, by_input
from onnxcshap.plumbing.files import StrPath, atomic_write

MAX_BYTES = 32_000_000  # of the numbers and names, without the script
NOTEBOOK_BYTES = 2_000_000
MAX_EXPLANATIONS = 5000  # samples × targets
_DATA_BYTES = 16 / 3  # for a complex feature: two half-precision numbers, in base64
_SCRIPTS = ("numbers.js", "axes.js", "panel.js", "drawings.js", "tables.js", "page.js")


def check_report_name(path: StrPath) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {path}: a report's name must end in .html")


def write_report(
    e: Explanation, path: StrPath, names: Names, kind: str | None, note: str | None
) -> None:
    check_report_name(path)
    text = page(e, names, kind, note, MAX_BYTES)
    with atomic_write(path) as file:
        file.write(text.encode())


def notebook_view(e: Explanation) -> str | None:
    """The page in a frame, which keeps its script and style apart from the notebook's."""
    try:
        inner = html.escape(page(e, Names(), None, None, NOTEBOOK_BYTES), quote=False)
    except InputError:
        return None  # the notebook then shows the plain text
    return (
        '<iframe title="explanation" sandbox="allow-scripts" '
        f"""srcdoc='{inner.replace("'", "&#39;")}' """  # JSON has many more double quotes
        'style="width:100%;height:720px;border:0"></iframe>'
    )


def page(e: Explanation, names: Names, kind: str | None, note: str | None, most: int) -> str:
    """The first samples and targets that fit in `most` bytes."""
    names = names.completed(e)
    for contents in _ever_coarser(e, names, kind, most):
        inputs = list(contents.inputs())
        if samples := _fitting(contents, most - len(_json(inputs))):
            break
    else:
        raise InputError(f"one sample has too many channels or bars for a report of {most:,} bytes")
    shown = len(samples), len(samples[0]) - 1
    overview = {
        "title": captions.headline(e, e.method),
        "setting": captions.setting(e),
        "notes": [*[printable(note or "")] * bool(note), *_cuts(contents, shown)],
        "inputs": inputs,
        "samples": [names.of_sample(e, sample) for sample in range(len(samples))],
    }
    script = "\n".join(map(asset, _SCRIPTS))
    return "\n".join(
        [
            *page_head(asset("page.css"), script),
            "<body>\n<noscript>This report needs JavaScript.</noscript>",
            _block("contents", _json(overview)),
            *(_block(f"sample{n}", f"[{','.join(own)}]") for n, own in enumerate(samples)),
            f"<script>{script}</script>\n</body>\n</html>\n",
        ]
    )


def _ever_coarser(e: Explanation, names: Names, kind: str | None, most: int) -> Iterator[Contents]:
    views = views_of(e, kind, names.channels)
    outputs = () if e.model_outputs is None else e.model_outputs.shape[1:]
    side = max([*outputs, *(length for view in views for length in view.planes_shape[1:])])
    contents = Contents(e, names, views, with_data=True, side=side)
    if _DATA_BYTES * sum(data[0].size for data in by_input(e.data).values()) < most / 2:
        yield contents
    bars = [view.planes_shape[2] for view in views if view.kind == "bars"]
    while side >= max(bars, default=1):  # neighbouring bars have nothing in common
        yield replace(contents, with_data=False, side=side)
        side = min(side - 1, -(-side // 2))


def _fitting(contents: Contents, room: int) -> list[list[str]]:
    """For each sample, what its targets share and then each of them. All have as many."""
    found: list[list[str]] = []
    samples, targets = contents.e.outputs.shape
    for number in range(samples):
        sample, own = Sample(contents, number), list[str]()
        shared = _json(sample.shared)
        room -= len(shared)
        for column in range(min(targets, MAX_EXPLANATIONS - number * targets)):
            text = _json(sample.target(column))
            if (room := room - len(text)) < 0:
                break
            own.append(text)
        if not own or (found and len(own) < targets):
            break
        found.append([shared, *own])
        if len(own) < targets:
            break
    return found


def _cuts(contents: Contents, shown: tuple[int, int]) -> Iterator[str]:
    counts = zip(shown, contents.e.outputs.shape, ("samples", "targets"), strict=True)
    cuts = [f"the first {n:,} of {of:,} {noun}" for n, of, noun in counts if n < of]
    if any(map(contents.is_pooled, contents.views)):
        cuts.append("sums over neighbouring features")
    if not contents.with_data:
        cuts.append("one picture of the input, without each channel's values")
    if cuts:
        yield f"To stay small, this page has {' and '.join(cuts)}."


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


def _json(document: Any) -> str:
    # Without any "<", no text can end the block or open a comment.
    return json.dumps(document, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _block(name: str, text: str) -> str:
    return f'<script type="application/json" id="{name}">{text}</script>'


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
