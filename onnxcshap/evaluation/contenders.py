"""What is ranked: methods by name with their options, the caller's own, and a random control."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcshap.errors import InputError, choice
from onnxcshap.evaluation.trial import Attribute, Trial
from onnxcshap.methods.table import ALIASES, METHODS
from onnxcshap.options import OPTIONS, SPLITS
from onnxcshap.plumbing.arrays import Array

CONTROL = "random"
# None of these costs more than a few hundred passes a sample, beyond one for each reference.
USUAL = (
    "deepcshap",
    "deeplift",
    "integrated-gradients:baseline=mean",
    "expected-gradients",
    "gradient-x-input",
    "gradient",
    "guided-c",
    "guided-z",
    "lrp-epsilon",
    "gradcam",
    CONTROL,
)

MethodsLike = str | Sequence[str] | Mapping[str, str | Attribute] | None


def parse_method(text: str) -> dict[str, Any]:
    """`Explainer`'s arguments, from `NAME:OPTION=VALUE,...`."""
    name, _, rest = text.partition(":")
    choice("method", name, [*METHODS, *ALIASES])
    options: dict[str, Any] = {}
    # A value may hold commas itself, as in patch=8,2.
    for item in filter(None, re.split(r",(?=[a-z_-]+=)", rest)):
        key, equals, value = item.partition("=")
        key = key.replace("-", "_")
        parse = (key in OPTIONS and OPTIONS[key].parse) or str
        try:
            options[key] = parse(value)
        except ValueError:
            raise InputError(f"{key} must be {OPTIONS[key].expected}, not {value!r}") from None
        if not equals or not value:
            raise InputError(f"write {text!r} as NAME:OPTION=VALUE,OPTION=VALUE")
    method = METHODS[ALIASES.get(name, name)]
    shared = ["groups", "split"] if method.takes_split else ["groups"]
    method.settle({key: value for key, value in options.items() if key not in shared})
    choice("split", options.get("split", SPLITS[0]), SPLITS)
    return {"method": name, **options}


def labelled(methods: MethodsLike) -> dict[str, str | Attribute]:
    """The methods by label, checked before any work."""
    given = USUAL if methods is None else [methods] if isinstance(methods, str) else methods
    found: dict[str, str | Attribute] = {}
    if isinstance(given, Mapping):
        found |= given
    else:
        for each in given:
            if not isinstance(each, str):
                raise InputError("give your own methods in a dict, by the names to list them under")
            found |= {name: name for name in ([*METHODS, CONTROL] if each == "all" else [each])}
    if not found:
        raise InputError("there is no method to evaluate")
    for method in found.values():
        if not callable(method) and method != CONTROL:
            parse_method(str(method))
    return found


def _noise(trial: Trial, count: int) -> list[Array]:
    """Its sum is about as large as the change that masking every feature makes."""
    shape = (trial.count, trial.features.count)
    change = trial.score(trial.outputs) - trial.score(trial.outputs_without(np.ones(shape, bool)))
    size = np.where(change == 0, 1, abs(change))[:, None] / np.sqrt(shape[1])
    return list(size * np.random.default_rng([trial.seed, 1]).standard_normal((count, *shape)))


def values_of(method: str | Attribute, trial: Trial, with_rivals: bool) -> list[Array]:
    """As `Trial.attributions`."""
    if method == CONTROL:
        return _noise(trial, 1 + with_rivals)
    attribute = method if callable(method) else trial.explainer(**parse_method(method))
    return trial.attributions(attribute, with_rivals)
