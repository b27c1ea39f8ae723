"""Recordings as text, as programs and spreadsheets save them."""

import os
from pathlib import Path

import numpy as np
import pytest
from test_formats import IQ, magnitudes, read

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.readers import cut_like, read_data

MODEL = magnitudes(12, 2, axis=-1)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(line, header="", samples=IQ):
    values = enumerate(samples.ravel().tolist())
    return header + "".join(line.format(n=n, i=z.real, q=z.imag, z=z) + "\n" for n, z in values)


TEXTS = {
    "plain": text_of("{i},{q}"),
    "named": text_of("{q}, {i}", "Q,I\n"),
    "pandas": text_of("{n},{i},{q}", ",real,imag\n"),
    "numpy": text_of("{i:.18e} {q:.18e}", "# I Q\n"),
    "literals": text_of(" ({i:.18e}{q:+.18e}j)"),
    "indexed literals": text_of("{n},{z}", ",0\n"),
    "matlab": text_of("{i} + {q}i").replace("+ -", "- "),
    "quoted": text_of('"{i}","{q}"', '"i","q"\n'),
    "tabs": text_of("{i}\t{q}\t") + "\t\t\n\n",
    "decimal commas": text_of("{i};{q}").replace(".", ","),
    "units": text_of("{n},{i},{q}", "Time,I,Q\ns,V,V\n"),
    "notes": text_of(",{i},{q},a note", ",I,Q,note\n"),
    "dates": text_of("2024-01-02 03:04:{n:02},{i},{q}", "time,In-phase,Quadrature\n"),
    "settings": text_of("{i},{q}", "Capture 7\nSample rate,2.4e6\nRange,1,2\n\nI (V),Q (V)\n"),
}


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize(
    "encoding, end", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_every_form_gives_the_samples(form, encoding, end):
    Path("x.csv").write_text(TEXTS[form], encoding, newline=end)
    np.testing.assert_array_equal(read("x.csv", MODEL), IQ)


@pytest.mark.parametrize(
    "text, message",
    [
        (text_of("{n},{i},{q}"), r"which of its 3 columns to read; add fields=2\+3"),
        (text_of("{n},{i}"), "which of its 2 columns"),
        (text_of("{i},{q}", "magnitude,phase\n"), r"columns \(magnitude, phase\)"),
        (text_of("{i},{q}") + "0.5\n", "line 37 does not have 2 columns"),
        (text_of("{i},{q}", "I,Q\n") + "0.5,n/a\n", "line 38 has 'n/a', which is no number"),
        (text_of("{i},{q}", "I,Q\n0.5,n/a\n"), "line 2 has 'n/a'"),
        (text_of("{i},{q}", "I,Q\n0.5,\n"), "line 2"),
        (text_of("{i},{q}", "0.5,\n"), "line 1 has ''"),
        (text_of("{i},{q}", "#N/A,0.5\n"), "line 1 has '#N/A'"),
        (text_of("{i},{q}") + "(0.5),0.5\n", r"'\(0.5\)', which is no number"),
        ("1.234;-2.048\n12;5\n", "may part thousands"),
        ("1,234;-2,048\n12;5\n", "the mark in '1,234' may part thousands or decimals"),
        (text_of("{i},", "I,Q\n"), "line 2 has ''"),
        (text_of("{n},{i},{q}", "I,Q\n"), "which of its 3 columns"),
        ("I,Q\n", "no lines of numbers"),
    ],
)
def test_what_is_unclear_is_refused(text, message):
    Path("x.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_data("x.csv")


def test_one_real_column_with_decimal_commas():
    Path("x.csv").write_text("1,5\n-0,25\n3\n")
    np.testing.assert_array_equal(read_data("x.csv"), [[1.5, -0.25, 3]])


def test_options_and_folders():
    Path("x.csv").write_text(text_of("{n},{q},{i}", "n,b,a\n"))
    for fields in ("a+b", "3+2"):
        found = read(f"x.csv:fields={fields},hop=24,scale=2,rate=1MHz", MODEL)
        np.testing.assert_array_equal(found, 2 * IQ[::2])
    assert cut_like("x.csv", "x.csv:hop=24") == "x.csv:hop=24"
    os.mkdir("set")
    for number, sample in enumerate(IQ):
        Path(f"set/{number}.csv").write_text(text_of("{i},{q}", samples=sample))
    np.testing.assert_array_equal(read("set", MODEL), IQ)
    np.save("set/all.npy", IQ[::-1])  # beside which text is taken for labels
    np.testing.assert_array_equal(read("set", MODEL), IQ[::-1])
