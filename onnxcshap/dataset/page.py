"""A summary as one HTML page. It has no script, and users' text reaches it escaped."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files

from onnxcshap.dataset.summary import DatasetSummary
from onnxcshap.dataset.tables import Table, headline, notes, tables
from onnxcshap.display.labels import printable
from onnxcshap.display.report.page import check_report_name, page_head
from onnxcshap.plumbing.files import StrPath, atomic_write

_STYLE = """img { max-width: 100%; } th { padding-right: 16px; color: #57606a; text-align: left; }
td:last-child { text-align: left; } th { font-weight: 400; }"""


def _table(table: Table) -> Iterator[str]:
    yield f"<table><caption>{escape(table.title)}</caption>"
    for number, row in enumerate(table.rows):
        tag = "td" if number else "th"
        yield f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"
    yield "</table>"


def write_page(summary: DatasetSummary, path: StrPath, class_names: Sequence[str] | None) -> None:
    check_report_name(path)
    picture = io.BytesIO()
    summary.plot(class_names=class_names).savefig(picture, format="png", dpi=110)
    origin = [
        [printable(name), printable(value if isinstance(value, str) else json.dumps(value))]
        for name, value in summary.store.attributes["origin"].items()
        if value not in (None, [])
    ]
    shown = [*tables(summary, class_names), Table("What it came from", [["", "value"], *origin])]
    style = files("onnxcshap.display.report").joinpath("page.css").read_text("utf-8") + _STYLE
    lines = [
        *page_head(style),
        f"<body>\n<h1>{escape(headline(summary))}</h1>",
        *(f'<p class="note">{escape(note)}</p>' for note in notes(summary)),
        '<div class="tables">',
        *(line for table in shown for line in _table(table)),
        '</div>\n<img alt="The mean contributions of each class, and the most unusual samples" '
        f'src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">',
        "</body>\n</html>\n",
    ]
    with atomic_write(path) as file:
        file.write("\n".join(lines).encode())
