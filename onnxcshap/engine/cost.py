"""Stops a job that would run for too long, before it starts."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Real
from typing import Any

from onnxcshap.engine.forward import Forward
from onnxcshap.errors import InputError

ONE_DAY = 24.0  # hours
_SLOWEST = 1e8  # operations a second; below what any device does, so that most jobs need no timing
_OVERHEAD = 100  # operations' worth of time that an example takes, however small the model


def check_time_limit(hours: Any) -> float:
    if not isinstance(hours, Real) or not float(hours) > 0:
        raise InputError(f"the time limit must be a positive number of hours, not {hours!r}")
    return float(hours)


def _duration(seconds: float) -> str:
    units = {"years": 31_557_600, "days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "seconds")
    return f"{seconds / units[unit]:,.0f} {unit}"


def cheaper_options(options: Collection[str], references: int, has_players: bool) -> list[str]:
    """What makes a method that takes these options do less work."""
    choices = {
        "fewer, larger groups (such as groups='patch:8')": has_players,
        "fewer samples (such as samples=100)": "samples" in options,
        "fewer steps": "steps" in options,
        "a larger patch or stride": "patch" in options,
        "baseline='mean'": "baseline" in options and references > 1,
        "a smaller background": references > 1,
        "fewer inputs or targets in one call": True,
    }
    return [text for text, helps in choices.items() if helps]


def check_cost(
    name: str, forward: Forward, passes: float, hours: float, cheaper: list[str]
) -> None:
    if passes * (forward.work + _OVERHEAD) / _SLOWEST <= 3600 * hours:
        return
    if (seconds := passes * forward.seconds) > 3600 * hours:
        raise InputError(
            f"{name} would take about {_duration(seconds)}: the work of {passes:,.0f} forward "
            f"passes. Use {', or '.join(cheaper)}; or raise the time limit of {hours:g} hours"
        )
