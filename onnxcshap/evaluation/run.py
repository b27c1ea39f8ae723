"""`onnxcshap.evaluate`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from onnxcshap.display.labels import counted
from onnxcshap.errors import InputError, OnnxCShapError, choice
from onnxcshap.evaluation.contenders import MethodsLike, labelled, values_of
from onnxcshap.evaluation.measures import (
    MEASURES,
    ExactShapley,
    correct_features,
    correct_share,
    curve,
    curve_fractions,
    log_odds_change,
)
from onnxcshap.evaluation.result import Evaluation
from onnxcshap.evaluation.trial import Trial
from onnxcshap.frontend.model import ModelSource
from onnxcshap.plumbing.arrays import Array
from onnxcshap.plumbing.progress import Progress
from onnxcshap.targets import TargetsLike

_CURVES = ("deletion", "insertion")


class _Judge:
    """Takes the wanted measures. One that was named must be possible; the others may be skipped."""

    def __init__(
        self, trial: Trial, named: Sequence[str], fraction: float, channels: Any, groups: Any
    ) -> None:
        self._trial, self._fraction, self._are_named = trial, fraction, bool(named)
        self.scores: dict[str, dict[str, Array]] = {name: {} for name in named or MEASURES}
        self.curves: dict[str, dict[str, Array]] = {n: {} for n in _CURVES if n in self.scores}
        self.skipped: dict[str, str] = {}
        self.notes = {
            "log-odds": f"their fall, with up to {100 * fraction:g}% of the features masked",
            "channels": "the share of the values' sum that is in the correct channels",
            "deletion": "the target's mean as features are masked, from the highest value down",
            "insertion": "the target's mean as masked features are restored, in that order",
        }
        if trial.rivals is None:
            self._skip("log-odds", "it needs a class as target, among two or more real outputs")
        if channels is None:
            self._skip("channels", "it needs the correct channels, which only you can know")
        else:
            self._is_correct = correct_features(trial, channels)
        if "shapley" in self.scores:
            self._exact = ExactShapley(trial, groups)
            over = counted(self._exact.players, "group")
            self.notes["shapley"] = f"the relative distance from the exact values of {over}"
            try:
                self._exact.values  # noqa: B018  (a failure here is no method's fault)
            except OnnxCShapError as error:
                self._skip("shapley", str(error))
        self.notes = {name: self.notes[name] for name in self.scores}

    def _skip(self, measure: str, why: str) -> None:
        if measure in self.scores:
            if self._are_named:
                raise InputError(f"{measure} cannot be measured: {why}")
            del self.scores[measure]
            self.skipped[measure] = why

    def add(self, label: str, values: Array, *for_rivals: Array) -> None:
        trial = self._trial
        for name, by_method in self.scores.items():
            if name == "log-odds":
                by_method[label] = log_odds_change(trial, values - for_rivals[0], self._fraction)
            elif name == "channels":
                by_method[label] = correct_share(values, self._is_correct)
            elif name == "shapley":
                by_method[label] = self._exact.distance(values)
            else:
                points = self.curves[name][label] = curve(trial, values, name == "insertion")
                by_method[label] = np.asarray(np.trapezoid(points, curve_fractions(trial)))


def evaluate(
    model: ModelSource,
    inputs: Any,
    background: Any = None,
    targets: TargetsLike = None,
    *,
    methods: MethodsLike = None,
    measures: str | Sequence[str] | None = None,
    fraction: float = 0.2,
    correct_channels: Any = None,
    groups: Any = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Evaluation:
    """Ranks attribution methods on these samples. See docs/evaluation.md.

    Args:
        targets: one for each sample. `Difference(8, 3)` names the rival class too.
        methods: names such as "gradient:reduce=abs", or a dict of those or of functions.
        measures: by default, all that the model and the other arguments allow.
        fraction: the most of the features that the change in log-odds masks.
        correct_channels: where the evidence lies, for all samples or in a row for each.
        groups: the players of the exact Shapley values; by default, a few equal blocks.
        progress: `progress(done, total)` counts methods.
        options: `mask` ("mean" of the background, or "zeros"), `seed`, and `Explainer`'s
            `layout`, `output`, `fixed`, `device`, `dtype`, `memory_limit`, `time_limit`, `threads`.
    """
    contenders = labelled(methods)
    named = [measures] if isinstance(measures, str) else measures or ()
    named = [choice("measure", name, list(MEASURES)) for name in named]
    if not isinstance(fraction, Real) or not 0 < fraction <= 1:
        raise InputError(f"the fraction must be above 0 and at most 1, not {fraction!r}")
    trial = Trial(model, inputs, background, targets, **options)
    judge = _Judge(trial, named, fraction, correct_channels, groups)
    refused, counter = {}, Progress(len(contenders), progress)
    for label, method in contenders.items():
        try:
            values = values_of(method, trial, "log-odds" in judge.scores)
        except OnnxCShapError as error:
            refused[label] = " ".join(str(error).split())
        else:
            judge.add(label, *values)
        counter.advance(1)
    if len(refused) == len(contenders):
        label, why = next(iter(refused.items()))  # the others mostly repeat it
        raise InputError(f"no method ran. {label}: {why}")
    return Evaluation(
        judge.scores,
        judge.curves,
        curve_fractions(trial),
        refused,
        judge.skipped,
        judge.notes,
        trial.count,
        trial.device,
    )
