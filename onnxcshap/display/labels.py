"""Wording that the terminal and the pictures share."""

import math
import unicodedata

PLOT_KINDS = (
    "image",
    "spectrogram",
    "iq",
    "spectrum",
    "series",
    "timeline",
    "bars",
    "groups",
    "magnitude-phase",
)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal."""
    return "".join(c if _is_text(c) else c.encode("unicode_escape").decode() for c in text)


def _is_text(character: str) -> bool:
    """Python counts no-break spaces as unprintable, and the joiners that Persian spells with."""
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in "\u200c\u200d"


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
