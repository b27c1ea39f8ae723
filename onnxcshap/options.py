"""The options that decide the values. The command line reads this, so it imports no NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from onnxcshap.errors import InputError

SPLITS = ("real-first", "symmetric")


@dataclass(frozen=True)
class Options:
    """Checked, and with the method's own defaults. `OPTIONS` describes those from `reduce` on."""

    split: str = SPLITS[0]
    groups: Any = None  # in any form that `Features` takes
    layer: Sequence[str] = ()
    rules: Mapping[tuple[str, str], Callable[..., Any]] = field(default_factory=dict)
    reduce: Literal["sum", "abs"] = "sum"
    baseline: Literal["each", "mean"] = "each"
    steps: int = 50
    samples: int | None = None
    seed: int = 0
    epsilon: float = 1e-6
    alpha: float = 2
    beta: float = 1
    patch: int | Sequence[int] | None = None
    stride: int | Sequence[int] | None = None
    kernel_width: float = 0.25
    polar: bool = False
    refine: int = 0  # backward passes for each sample and target
    guard: bool = True
    check: bool = False


@dataclass(frozen=True)
class Option:
    """How one that only some methods take is checked, and read from the command line."""

    purpose: str
    expected: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any] | None = str  # from the command line; None for a switch


def _is_whole(value: Any, least: int, most: float = 2**31) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
    )


def _whole(purpose: str, least: int, most: int = 2**31) -> Option:
    expected = f"a whole number from {least} to {most:,}"
    return Option(purpose, expected, lambda value: _is_whole(value, least, most), int)


def _number(purpose: str, least: float) -> Option:
    def accepts(value: Any) -> bool:
        return isinstance(value, Real) and least <= float(value) < math.inf

    return Option(purpose, f"a finite number of at least {least:g}", accepts, float)


def _one_of(purpose: str, *choices: str) -> Option:
    expected = " or ".join(map(repr, choices))
    return Option(
        f"{purpose}: {expected}",
        expected,
        lambda value: isinstance(value, str) and value in choices,
    )


def _switch(purpose: str) -> Option:
    return Option(purpose, "True or False", lambda value: isinstance(value, bool), None)


def sizes(text: str) -> int | tuple[int, ...]:
    return tuple(map(int, text.split(","))) if "," in text else int(text)


def _sizes(purpose: str) -> Option:
    def accepts(value: Any) -> bool:
        each = value if isinstance(value, Sequence) and len(value) else [value]
        return all(_is_whole(size, 1) for size in each)

    return Option(purpose, "a positive whole number, or one for each axis", accepts, sizes)


OPTIONS = {
    "reduce": _one_of("how a complex feature's two parts become one value", "sum", "abs"),
    "baseline": _one_of("average over each reference, or use their mean alone", "each", "mean"),
    "steps": _whole("points on each path", 1, 4096),
    "samples": _whole("points, orders or coalitions to draw", 2),
    "seed": _whole("the seed of the draws", 0, 2**63),
    "epsilon": _number("LRP's stabiliser", 0),
    "alpha": _number("LRP's weight of the positive terms", 1),
    "beta": _number("LRP's weight of the negative terms: alpha less 1", 0),
    "patch": _sizes("the size of an occluded patch, such as 4 or 8,2"),
    "stride": _sizes("the step between patches"),
    "kernel_width": _number("the width of LIME's kernel", 0.01),
    "polar": _switch("split each value between magnitude and phase"),
    "refine": _whole(
        "come closer to the Shapley values, in about N backward passes (256 if N is left out)",
        0,
        2**24,
    ),
    "guard": _switch("redo a sample whose values overstate the model's response (default: on)"),
    "check": _switch(
        "estimate the distance from the Shapley values, and standard errors, for every sample "
        "(default: for those that are shown)"
    ),
}


def check_option(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    if not option.accepts(value):
        raise InputError(f"{name} must be {option.expected}, not {value!r}")
    return int(value) if option.parse in (int, sizes) and isinstance(value, Integral) else value
