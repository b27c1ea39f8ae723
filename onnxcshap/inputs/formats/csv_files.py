"""Recordings as text: a line for each sample, with I and Q in two columns or as one number."""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import reading
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import PART_NAMES, Contents, Stored, joined
from onnxcshap.plumbing.arrays import Array

_MOST_BYTES = 2**26
_DELIMITERS = ("\t", ";", ",", "|", " ")  # a comma may be a decimal mark beside those before it
_LINES_LOOKED_AT = 200
_COLUMNS_LISTED = 8
_BLANKS = " \t,;|\"'"
_PART_NAMES = (*PART_NAMES, ("inphase", "quadrature"))
_COUNTERS = {"", "t", "time", "timestamp", "index", "n", "sample", "unnamed"}
_SPELLINGS = str.maketrans({",": ".", "−": "-", "i": "j", "J": "j", " ": None, "\xa0": None})
_NO_PAIR = re.compile(r"-0,\d+|-?\d+,0\d+")  # of whole numbers, so one with a decimal comma
_COMMENT = re.compile(r"\s*[#%](?!N/A|[A-Z/0]+[!?])")  # and not a spreadsheet's error
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")


def _number(cell: str) -> complex | None:
    """As Python, NumPy, MATLAB and spreadsheets write one."""
    text = cell.strip("\"' ").translate(_SPELLINGS).replace("+-", "-").replace("jnf", "inf")
    # A column may be named i, and a spreadsheet's (0.5) is negative.
    if text in ("j", "+j", "-j") or (text.startswith("(") and "j" not in text):
        return None
    try:
        return complex(text)
    except ValueError:
        return None


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _delimiter(line: str) -> str | None:
    """That of a line of samples. None for other lines, which have text or too few numbers."""
    for delimiter in _DELIMITERS:
        cells = _cells(line, delimiter)
        is_number = [_number(cell) is not None for cell in cells]
        if sum(is_number) > 1 and (delimiter != " " or all(is_number)):
            return delimiter
    if _number(line.strip(_BLANKS)) is None:
        return None
    return next((mark for mark in ",;" if line.rstrip().endswith(mark)), "\t")


@dataclass(frozen=True)
class _Table:
    names: list[str]  # from the header, or empty
    lines: list[tuple[int, str]]  # of samples, each with its number in the file
    delimiter: str
    width: int

    def column_cells(self, places: Sequence[int], count: int | None = None) -> list[list[str]]:
        columns: list[list[str]] = [[] for _ in places]
        texts = (text.strip(" ") for _, text in self.lines)
        rows = csv.reader(texts, delimiter=self.delimiter, skipinitialspace=True)
        for (number, text), cells in islice(zip(self.lines, rows, strict=False), count):
            if len(cells) < self.width or any(map(str.strip, cells[self.width :])):
                raise InputError(
                    f"line {number:,} does not have {self.width} columns: {text[:60]!r}"
                )
            for column, place in zip(columns, places, strict=True):
                column.append(cells[place])
        return columns

    def plain_numbers(self) -> Array | None:
        """All columns, if each cell is a real number with a decimal point. It is far quicker."""
        if self.delimiter == ";":  # where a point may part thousands
            return None
        texts, delimiter = (text for _, text in self.lines), self.delimiter.strip(" ") or None
        try:
            values = np.loadtxt(texts, delimiter=delimiter, comments=None, ndmin=2)
        except ValueError:
            return None
        return values if values.shape[1] == self.width else None

    def numbers(self, cells: Sequence[str]) -> Array:
        """Complex if any is written so."""
        try:
            values = np.array(cells, float)
        except ValueError:
            found = list(map(_number, cells))
            if None in found:
                place = found.index(None)
                raise InputError(
                    f"line {self.lines[place][0]:,} has {cells[place][:40]!r}, which is no number"
                ) from None
            values = np.array(found)
            is_complex = any(cell.rstrip(")\"' ").endswith(("i", "j", "J")) for cell in cells)
            values = values if is_complex else values.real
        return values


def _lines(source: Source) -> list[tuple[int, str]]:
    """Without those that are empty."""
    if (size := source.path.stat().st_size) > _MOST_BYTES:
        raise InputError(
            f"its {size:,} bytes are past the limit of {_MOST_BYTES:,} for text; save it as raw "
            "samples, or as a .npy file"
        )
    data = source.path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = data.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip(_BLANKS + "\x1a")]


def _layout(texts: Sequence[str]) -> tuple[str, int]:
    """The delimiter and the number of columns that most of these lines have."""
    found = [(mark, len(_cells(text, mark))) for text in texts if (mark := _delimiter(text))]
    if not found:
        raise InputError("it has no lines of numbers, such as 0.5,-0.25 or 0.5-0.25j")
    layout = Counter(reversed(found)).most_common(1)[0][0]
    is_one_column = layout == (",", 2) and any(map(_NO_PAIR.fullmatch, texts))
    return ("\t", 1) if is_one_column else layout


def _table(source: Source) -> _Table:
    """Titles and an instrument's settings may come first, then the columns' names and units."""
    lines = _lines(source)
    texts = [text for _, text in lines[:_LINES_LOOKED_AT]]
    delimiter, width = _layout(texts)
    names: list[str] = []
    rows = [[cell.strip() for cell in _cells(text.lstrip("#% "), delimiter)] for text in texts]
    header = next((place for place, cells in enumerate(rows) if _pair_in(cells)), 0)
    width = max(width, len(rows[header]) * bool(_pair_in(rows[header])))  # with empty columns
    for place, text in enumerate(texts[header:], header):
        cells = rows[place] or [""]
        is_number, is_whole = [_number(cell) is not None for cell in cells], len(cells) == width
        is_dated = is_whole and cells[0][:1].isdigit() and is_number[-1]
        # A first sample with a fault must not pass for a header, though pandas names columns 0, 1.
        is_last = _delimiter("".join(texts[place + 1 : place + 2])) is not None
        is_faulty = any(is_number) and (_pair_in(names) or (is_whole and is_last and "." in text))
        if (is_number[0] or is_dated or is_faulty) and not _COMMENT.match(text):
            return _Table(names, lines[place:], delimiter, width)
        if not _pair_in(names):
            names = cells if is_whole else []
    raise InputError("it has no header that names I and Q, and no line that starts with a number")


def _pair_in(names: Sequence[str]) -> list[int]:
    """The places of I and Q, if the names show them."""
    plain = list(map(_plain, names))
    pairs = (pair for pair in _PART_NAMES if all(plain.count(name) == 1 for name in pair))
    return list(map(plain.index, next(pairs, ())))


def _plain(name: str) -> str:
    """Such as "i" of "I (V)", and "inphase" of "In-phase"."""
    return re.sub(r"[(\[].*|[\W\d_]|(?<=.)(part|data|values?)$", "", name.lower())


def _stated_places(table: _Table, text: str) -> list[int]:
    words = [str(number) for number in range(1, table.width + 1)]
    known = {word: place for each in (words, table.names) for place, word in enumerate(each)}
    stated = text.split("+")
    if len(stated) > 2 or not set(stated) <= known.keys():
        names = f"{', '.join(table.names[:_COLUMNS_LISTED])}, or " * bool(table.names)
        raise InputError(
            f"fields= takes one column, or those of I and Q joined by +: {names}numbers from 1 to "
            f"{table.width}"
        )
    return [known[word] for word in stated]


def _counts(values: Array) -> bool:
    """Whether a column looks like times or an index."""
    steps = np.diff(values.real)
    return len(steps) > 1 and bool((steps > 0).all() and np.ptp(steps) <= 0.1 * steps.min())


def _places(table: _Table, source: Source) -> list[int]:
    """The column of the samples, or those of I and Q."""
    if "fields" in source.options:
        return _stated_places(table, source.options["fields"])
    if pair := _pair_in(table.names):
        return pair
    names = [name if name.isdecimal() else _plain(name) for name in table.names]
    places = [n for n in range(table.width) if not names or names[n] not in _COUNTERS]
    if len(places) == 1 or table.width == 1:
        return places or [0]
    if not names and table.width == 2:
        first, second = map(table.numbers, table.column_cells(places, _LINES_LOOKED_AT))
        if not (_counts(first) or np.iscomplexobj(first) or np.iscomplexobj(second)):
            return places
    real, imaginary = table.width - 1, table.width
    choices = {f"fields={real}+{imaginary}": "I, then Q", f"fields={imaginary}": "one column"}
    listed = f" ({', '.join(table.names[:_COLUMNS_LISTED])})" * bool(names)
    raise source.needs(
        f"it does not show which of its {table.width:,} columns{listed} to read", choices
    )


def _check_marks(columns: Sequence[Sequence[str]], delimiter: str) -> None:
    """Among whole numbers 1,234 may be a thousand and more, and so may 1.234 between semicolons."""
    commas, points = ([cell for cells in columns for cell in cells if m in cell] for m in ",.")
    marked = commas or (points if delimiter == ";" else [])
    if (commas and points) or (marked and all(map(_THOUSANDS.fullmatch, marked))):
        raise InputError(
            f"the mark in {marked[0].strip()[:40]!r} may part thousands or decimals; save the "
            "numbers with commas between them, and with no mark but a decimal point"
        )


def open_csv(source: Source) -> Contents:
    with reading(source.path, csv.Error):
        table = _table(source)
        places = _places(table, source)
        if (plain := table.plain_numbers()) is not None:
            parts = [plain[:, place] for place in places]
        else:
            columns = table.column_cells(places)
            _check_marks(columns, table.delimiter)
            parts = list(map(table.numbers, columns))
    if len(parts) == 2 and any(map(np.iscomplexobj, parts)):
        raise InputError("its columns of I and Q hold complex numbers; add fields= with one column")
    values = joined(parts[0], parts[1]) if len(parts) == 2 else parts[0]
    return {"": lambda: Stored.of(values[:, None], "recording")}
