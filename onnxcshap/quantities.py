"""Numbers with units, as users type them: 1.3s, 2.4-2.6s, 0-4kHz. Imports no NumPy."""

from __future__ import annotations

import math
import re

_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)"
_UNIT = r" ?(?:([nuµμmkKMG]?)(s|[Hh]z))"
_SPAN = re.compile(f"{_NUMBER}{_UNIT}?(?:[-–]{_NUMBER}{_UNIT}?)?")
_FACTORS = {"n": 1e-9, "m": 1e-3, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_FACTORS |= dict.fromkeys("uµμ", 1e-6)


def read_span(text: str) -> tuple[float, float, str] | None:
    """The two ends and "s", "Hz" or "". One number is both ends. None if it is no such text."""
    if not (match := _SPAN.fullmatch(text.strip())):
        return None
    first, second = match.groups()[:3], match.groups()[3:]
    second = second if second[0] else first
    units = [(own if own[2] else other)[1:] for own, other in ((first, second), (second, first))]
    low, high = (
        float(end[0]) * _FACTORS.get(prefix, 1)
        for end, (prefix, _) in zip((first, second), units, strict=True)
    )
    unit, other = ((base or "").replace("hz", "Hz") for _, base in units)
    return (low, high, unit) if unit == other and math.isfinite(low + high) else None


def read_quantity(text: str, unit: str) -> float | None:
    """One number in this unit, which may have a prefix."""
    span = read_span(text)
    return span[0] if span and span[0] == span[1] and span[2] == unit else None


def read_hertz(text: str) -> float | None:
    """The unit may be left out, as in 16000, 16k or 2.4MHz."""
    return read_quantity(text if text.lower().endswith("hz") else f"{text}Hz", "Hz")
