"""Wording that the terminal and the pictures share."""

import math

PLOT_KINDS = (
    "image",
    "spectrogram",
    "iq",
    "spectrum",
    "series",
    "bars",
    "groups",
    "magnitude-phase",
)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def target_label(index: int, name: str | None = None) -> str:
    """Name a column of `Explanation.targets`, which alone cannot show a difference."""
    return name or ("weighted output" if index < 0 else f"target {index}")


def json_number(number: complex) -> object:
    """JSON has no complex numbers, no NaN and no infinity."""
    if isinstance(number, int | float):
        return number if math.isfinite(number) else None
    return {"real": json_number(number.real), "imag": json_number(number.imag)}
