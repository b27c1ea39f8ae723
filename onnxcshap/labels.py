"""Wording that the terminal and the pictures share."""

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
