"""The table of multiplier rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnxcshap.graph.node import ZERO, Node
from onnxcshap.graph.primitives import Step

SPLITS = ("real-first", "symmetric")


@dataclass(frozen=True)
class Settings:
    method: str  # the set of rules
    split: str
    epsilon: float  # of the number type


@dataclass(frozen=True)
class Site:
    """A step between a sample and a reference. Each list has a node for each argument or result."""

    step: Step
    x: Sequence[Node]
    r: Sequence[Node]
    dx: Sequence[Node]  # the differences; ZERO for an argument that is held still
    fx: Sequence[Node]
    fr: Sequence[Node]
    settings: Settings

    def orders(self, symmetric: bool = False) -> list[list[int]]:
        """The orders in which the arguments go from r to x. A rule averages over them."""
        moving = [i for i, difference in enumerate(self.dx) if difference is not ZERO]
        both = len(moving) > 1 and (symmetric or self.settings.split == "symmetric")
        return [moving, moving[::-1]] if both else [moving]


def legs(
    x: Sequence[Node], r: Sequence[Node], order: Sequence[int]
) -> Iterator[tuple[int, list[Node], list[Node]]]:
    """The path from r to x that moves one part at a time: each part, with its start and end."""
    start = list(r)
    for part in order:
        end = list(x) if part == order[-1] else [*start[:part], x[part], *start[part + 1 :]]
        yield part, start, end
        start = end


# Gives the differences of a step's results, as a linear map of `site.dx`.
Rule = Callable[[Site], Sequence[Node]]
R = TypeVar("R", bound=Rule)

RULES: dict[tuple[str, str], Rule] = {}
ANY_STEP = "*"  # an elementwise step that has no rule under its own name
_FALLS_BACK_ON = {"deeplift": "deepcshap", "lrp": "gradient"}


def find_rule(method: str, step: str) -> Rule | None:
    sets = method, _FALLS_BACK_ON.get(method, method)
    keys = [(each, name) for name in (step, ANY_STEP) for each in sets]
    return next((RULES[key] for key in keys if key in RULES), None)


def rule(*steps: str, method: str = "deepcshap") -> Callable[[R], R]:
    """Registers a method's rule for the steps of these names."""

    def register(function: R) -> R:
        for step in steps:
            RULES[method, step] = function
        return function

    return register
