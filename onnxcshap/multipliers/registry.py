"""The table of multiplier rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from onnxcshap.errors import InputError, choice
from onnxcshap.graph.node import ZERO, Node, ancestors
from onnxcshap.graph.primitives import Step, StepKind, rules_of


@dataclass(frozen=True)
class Settings:
    method: str  # the set of rules
    split: str
    epsilon: float  # of the number type
    own: Mapping[tuple[str, str], Rule] = field(default_factory=dict)  # ahead of `RULES`

    def rule_for(self, step: str) -> Rule | None:
        sets = self.method, _FALLS_BACK_ON.get(self.method, self.method)
        keys = [(each, name) for name in (step, ANY_STEP) for each in sets]
        return next(filter(None, (self.own.get(key) or RULES.get(key) for key in keys)), None)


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
GivenRules = Mapping[Any, Rule]  # by a step's name, or by (method, step)
R = TypeVar("R", bound=Rule)

RULES: dict[tuple[str, str], Rule] = {}
ANY_STEP = "*"  # an elementwise step that has no rule under its own name
_FALLS_BACK_ON = {"deeplift": "deepcshap", "lrp": "gradient"}


def own_rules(given: GivenRules | None) -> dict[tuple[str, str], Rule]:
    """One explainer's rules, by set and step. A step's name alone is for DeepCSHAP."""
    sets = ("deepcshap", "gradient", *_FALLS_BACK_ON)
    if not isinstance(given or {}, Mapping):
        raise InputError("give the rules as a dict of functions, by the names of their steps")
    own = {("deepcshap", k) if isinstance(k, str) else k: v for k, v in (given or {}).items()}
    for key, function in own.items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise InputError(f"the rule {key!r} must be a function, under STEP or (METHOD, STEP)")
        choice("method for a rule", key[0], sets)
    return own


def rule(*steps: str, method: str = "deepcshap") -> Callable[[R], R]:
    """Registers a method's rule for the steps of these names, for the whole process."""

    def register(function: R) -> R:
        for step in steps:
            RULES[method, step] = function
        return function

    return register


def check_steps(own: Iterable[tuple[str, str]], output: Node) -> None:
    """A rule under a misspelt name would otherwise go unused in silence."""
    for _, name in own:
        names = [*StepKind, *[step for _, step in RULES], *rules_of(ancestors([output]))]
        choice("step for a rule", name, list(dict.fromkeys(map(str, names))))
