"""Each method: which rules, which points, how to average, and whether its sum must hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from onnxcshap.engine.backward import Engine
from onnxcshap.engine.game import Game
from onnxcshap.engine.job import Job
from onnxcshap.engine.runner import Runner
from onnxcshap.errors import InputError
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import StepKind
from onnxcshap.methods import coalitions
from onnxcshap.methods.deepcshap.runner import DeepCShap
from onnxcshap.methods.gradcam import GradCam
from onnxcshap.methods.paths import PathEngine, quadrature, random_points
from onnxcshap.methods.regression import KernelShap, Lime
from onnxcshap.multipliers.affine import activations_with_their_terms, layers_as_steps
from onnxcshap.multipliers.guides import with_guides
from onnxcshap.multipliers.passes import (
    alone,
    multiplier_graph,
    stabilised,
    times_difference,
    times_input,
)
from onnxcshap.multipliers.registry import check_steps
from onnxcshap.options import OPTIONS, check_option
from onnxcshap.structure.inner_layer import at_layer
from onnxcshap.structure.merging import merge_layers
from onnxcshap.structure.receptive_field import in_receptive_field


@dataclass(frozen=True)
class Method:
    name: str
    build: Callable[[Job], Runner]
    rules: str | None  # the set of rules, as the registry names it; None if it only runs the model
    options: Mapping[str, Any] = field(default_factory=dict)  # that it takes, with their defaults
    sums: bool = False  # whether it promises local accuracy
    implied: Mapping[str, Any] = field(default_factory=dict)  # options that cannot be changed
    is_local: bool = False  # whether a target's receptive field alone gives the same values

    @property
    def takes_split(self) -> bool:
        return self.rules in ("deepcshap", "deeplift")

    def settle(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """All its options, from those that a user gave. None stands for the default."""
        given = {name: value for name, value in given.items() if value is not None}
        for name in OPTIONS.keys() - self.options.keys():
            if given.get(name) is False:  # to switch off what it lacks is no mistake
                del given[name]
        for name in given.keys() - self.options.keys():
            takers = [method.name for method in METHODS.values() if name in method.options]
            raise InputError(
                f"{self.name} does not take the option {name!r}; "
                f"its own are: {', '.join(self.options) or 'none'}"
                + f". {name!r} is for {', '.join(takers)}"
                * (name in OPTIONS)
            )
        options = {**self.options, **{name: check_option(name, v) for name, v in given.items()}}
        if "alpha" in options:
            alpha = given.get("alpha", options["beta"] + 1)
            if not np.isclose(alpha - 1, given.get("beta", alpha - 1)):
                raise InputError(f"alpha less beta must be 1, not {alpha - options['beta']:g}")
            options |= {"alpha": alpha, "beta": alpha - 1}
        if options.get("polar") and options.get("reduce") == "abs":
            raise InputError("polar splits a sum of parts, so it cannot go with reduce='abs'")
        return {**options, **self.implied}

    def compile(self, job: Job) -> Runner:
        options, job = job.options, replace(job, rules=self.rules or "deepcshap")  # to diagnose
        if options.layer:
            job = replace(job, network=at_layer(job.model, job.network, options.layer))
        if self.takes_split:
            job = replace(job, network=stabilised(job.network))
        check_steps(options.rules, job.network.output)
        if job.outputs:
            job = replace(job, network=in_receptive_field(job.network, job.outputs))
        if options.polar and not job.network.layouts:
            raise InputError("polar needs complex features, and those explained here are real")
        if options.groups is not None:
            job.features  # noqa: B018  (refuses groups that do not fit, before any work)
        return self.build(job)


def _guided(job: Job, whole_values: bool) -> Node:
    return merge_layers([with_guides(job.network, whole_values)], job.machine.dtype)[0]


def _layered(job: Job, rule: StepKind) -> Node:
    return layers_as_steps([job.output], job.network.explained.values(), rule, job.options)[0]


def _revealed(job: Job) -> Node:
    return activations_with_their_terms([job.output], job.network.explained.values())[0]


def _backward(
    contribution: Callable[[Node, Node, Node], Node],
    graph: Callable[[Job], Node] = attrgetter("output"),
) -> Callable[[Job], Runner]:
    """A method that is one backward pass through this form of the graph."""

    def build(job: Job) -> Runner:
        inputs = list(job.network.explained.values())
        return Engine(job, multiplier_graph(graph(job), inputs, job.settings, contribution))

    return build


def _integrated_gradients(job: Job) -> Runner:
    return PathEngine(job, quadrature(job.references, job.options.steps))


def _expected_gradients(job: Job) -> Runner:
    assert job.options.samples
    return PathEngine(job, random_points(job.references, job.options.samples, job.options.seed))


def _occlusion(job: Job) -> Runner:
    players = job.features.groups
    return Game(job, coalitions.Occlusion(np.arange(players)[:, None], players, job.references))


def _patch_occlusion(job: Job) -> Runner:
    patch, stride = job.options.patch, job.options.stride
    return Game(job, coalitions.PatchOcclusion(job.features, patch, stride, job.references))


def _draws(job: Job) -> tuple[int, int, int | None, int]:
    return job.features.groups, job.references, job.options.samples, job.options.seed


def _shapley(job: Job) -> Runner:
    if job.options.samples is None and job.features.groups <= coalitions.EXACT_PLAYERS:
        return Game(job, coalitions.AllCoalitions(job.features.groups, job.references))
    return Game(job, coalitions.Permutations(*_draws(job)))


def _kernel_shap(job: Job) -> Runner:
    return Game(job, KernelShap(*_draws(job)))


def _lime(job: Job) -> Runner:
    return Game(job, Lime(*_draws(job), job.options.kernel_width))


def _relevance(rule: StepKind) -> Callable[[Job], Runner]:
    return _backward(times_input, partial(_layered, rule=rule))


_REDUCE, _POLAR, _MEAN = {"reduce": "sum"}, {"polar": False}, {"baseline": "mean"}
_BASELINE: dict[str, Any] = {"baseline": "each", **_POLAR}
_SAMPLED = {"samples": None, "seed": 0, **_BASELINE}
_TRUSTED = {"refine": 0, "seed": 0, "guard": True, "check": False, **_POLAR}
_MULTIPLY = _backward(times_difference)

METHODS = {
    method.name: method
    for method in (
        Method("deepcshap", DeepCShap, "deepcshap", _TRUSTED, sums=True, is_local=True),
        Method("gradient", _backward(alone), "gradient", _REDUCE, is_local=True),
        Method("gradient-x-input", _backward(times_input), "gradient", _REDUCE, is_local=True),
        Method(
            "integrated-gradients",
            _integrated_gradients,
            "gradient",
            {"steps": 50, **_REDUCE, **_BASELINE},
            is_local=True,
        ),
        Method(
            "expected-gradients",
            _expected_gradients,
            "gradient",
            {"samples": 256, "seed": 0, **_REDUCE, **_POLAR},
            is_local=True,
        ),
        Method(
            "guided-z", _backward(alone, partial(_guided, whole_values=True)), "gradient", _REDUCE
        ),
        Method(
            "guided-c", _backward(alone, partial(_guided, whole_values=False)), "gradient", _REDUCE
        ),
        Method("deeplift", _MULTIPLY, "deeplift", _POLAR, sums=True, implied=_MEAN, is_local=True),
        Method("expected-deeplift", _MULTIPLY, "deeplift", _POLAR, sums=True, is_local=True),
        Method(
            "reveal-cancel", _backward(times_difference, _revealed), "deeplift", _POLAR, sums=True
        ),
        Method("lrp-epsilon", _relevance(StepKind.EPSILON), "lrp", {"epsilon": 1e-6}),
        Method("lrp-alpha-beta", _relevance(StepKind.ALPHA_BETA), "lrp", {"alpha": 2, "beta": 1}),
        Method("deep-taylor", _relevance(StepKind.Z_PLUS), "lrp", implied={"alpha": 1, "beta": 0}),
        Method("gradcam", GradCam, "gradient"),
        Method("occlusion", _occlusion, None, _BASELINE),
        Method(
            "occlusion-patch",
            _patch_occlusion,
            None,
            {"patch": None, "stride": None, **_BASELINE},
        ),
        Method("shapley", _shapley, None, _SAMPLED, sums=True),
        Method("kernel-shap", _kernel_shap, None, _SAMPLED, sums=True),
        Method("lime", _lime, None, {"kernel_width": 0.25, **_SAMPLED}),
    )
}
ALIASES = {"deep-shap": "deepcshap"}
