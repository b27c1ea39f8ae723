"""A summary as one HTML page. It has no script, and users' text reaches it escaped."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Iterator, Sequence
from html import escape

from onnxcshap.dataset.picture import summary_figure
from onnxcshap.dataset.summary import DatasetSummary
from onnxcshap.dataset.tables import Table, headline, notes, tables
from onnxcshap.display.labels import printable
from onnxcshap.display.report.page import asset, check_report_name, page_head
from onnxcshap.plumbing.files import StrPath, atomic_write

_DOTS_PER_INCH = 144
_SHADES = 8  # of red and of blue. They are classes, as the page's policy forbids inline styles.
_STYLE = """.wide { max-width: 100%; margin-top: 12px; overflow-x: auto; }
.wide p { max-width: 42em; } img { max-width: max(100%, 1000px); }
table { width: auto; table-layout: auto; } th { color: #57606a; font-weight: 400; }
td, th, .number { padding: 2px 8px; } .number { width: auto; white-space: nowrap; }
.words { text-align: left; white-space: normal; } .words:last-child { overflow-wrap: anywhere; }
""" + "".join(
    f".shade{n} {{background: rgb({'214 96 77' if n > 0 else '67 147 195'} / {abs(n) / _SHADES})}}"
    for n in range(-_SHADES, _SHADES + 1)
)


def _table(table: Table) -> Iterator[str]:
    yield f'<div class="wide" tabindex="0"><table><caption>{escape(table.title)}</caption>'
    for row, texts in enumerate(table.rows):
        tag, cells = "td" if row else "th", []
        for column, text in enumerate(texts):
            style = "words" if column < table.words else "number"
            if table.shades is not None and row and column >= table.words:
                style += f" shade{round(_SHADES * table.shades[row - 1, column - table.words])}"
            cells.append(f'<{tag} class="{style}">{escape(text)}</{tag}>')
        yield f"<tr>{''.join(cells)}</tr>"
    note = table.note if table.shades is None else "Each row's colours have their own scale."
    yield f'</table><p class="aside">{escape(note)}</p></div>'


def write_page(summary: DatasetSummary, path: StrPath, class_names: Sequence[str] | None) -> None:
    check_report_name(path)
    picture = io.BytesIO()
    figure = summary_figure(summary, None, class_names, with_tables=False)
    figure.savefig(picture, format="png", dpi=_DOTS_PER_INCH)
    origin = [
        [printable(name), printable(value if isinstance(value, str) else json.dumps(value))]
        for name, value in summary.store.attributes["origin"].items()
        if value not in (None, [])
    ]
    first, *rest = tables(summary, class_names)
    rest.append(Table("What it came from", [["", "value"], *origin], words=2))
    style = asset("page.css") + _STYLE
    lines = [
        *page_head(style),
        f"<body>\n<h1>{escape(headline(summary))}</h1>",
        *(f'<p class="aside">{escape(note)}</p>' for note in notes(summary)),
        *_table(first),
        '<div class="wide"><img alt="The mean contributions, and the most unusual samples" '
        f'width="{figure.get_figwidth() * 96:.0f}" '  # CSS pixels
        f'src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"></div>',
        '<div class="tables">',
        *(line for table in rest for line in _table(table)),
        "</div>",
        "</body>\n</html>\n",
    ]
    with atomic_write(path) as file:
        file.write("\n".join(lines).encode())
