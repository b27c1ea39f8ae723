"""A case as a game on ONNX Runtime, and the ways in which shap and shapiq estimate its values."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import shap
import shapiq

from benchmarks.truth.score import Array, Truth

BATCHES = (4, 16, 64)


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _with_open_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Some graphs that declare a batch of 1 take any. Their first axis of 1 is opened."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    del opened.graph.value_info[:]
    for output in opened.graph.output:
        output.type.tensor_type.ClearField("shape")
    for value in opened.graph.input:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_value <= 1:
                axis.dim_param = "batch"
                break
    return opened


class Game:
    """The worth of coalitions of the players that differ from some reference.

    Attributes:
        batch: the fastest number of points in a call, of those that give the single calls' outputs.
        setup: the CPU seconds in which the session is made.
        spent: the CPU seconds of all calls so far.
    """

    def __init__(self, case: Truth) -> None:
        self.case, self.sample, self.spent = case, case.inputs[case.explained][0], 0.0
        self.references = case.references.get(case.explained, np.zeros_like(self.sample)[None])
        players = case.players[None]
        self.active = np.unique(players[(self.references != self.sample).any(0)])
        self.count = len(self.active)
        self._columns = np.searchsorted(self.active, players).clip(max=self.count - 1)
        self._fixed = {name: case.inputs[name][0] for name in case.fixed}
        start, model = time.process_time(), onnx.load(case.model)
        self._session, self.batch = _session(model), 1
        self.setup = time.process_time() - start
        self._output = [self._session.get_outputs()[0].name]
        first = self._session.run(self._output, {case.explained: self.sample, **self._fixed})[0]
        self._output_size = first.size
        self._weights = self._target_weights(first)
        self._choose_batch(model)

    def _target_weights(self, output: Array) -> Array:
        """Of the flat output. One that ends in an axis of parts may have its real parts counted."""
        if not isinstance(self.case.target, int):
            return np.ravel(self.case.target)
        for step in (1, 2):
            self._weights = 1.0 * (np.arange(output.size) == step * self.case.target)
            empty, full = self(np.tri(2, 1, -1).repeat(self.count, 1))
            if math.isclose(full - empty, self.case.change, rel_tol=1e-3, abs_tol=1e-6):
                return self._weights
        raise ValueError(f"no output of {self.case.name} changes by as much as the case says")

    def _choose_batch(self, model: onnx.ModelProto) -> None:
        coalitions = np.random.default_rng(0).random((max(BATCHES), self.count)) < 0.5

        def timed() -> tuple[float, Array]:
            self(coalitions[: self.batch])
            self.spent = 0.0
            worths = self(coalitions)
            return self.spent, worths

        (least, singles), best = timed(), (self._session, 1)
        try:
            self._session = _session(_with_open_sizes(model))
            for batch in BATCHES:
                self.batch = batch
                seconds, worths = timed()
                if not np.allclose(worths, singles, 0, 1e-3 * np.ptp(singles)):
                    break
                if seconds < least:
                    least, best = seconds, (self._session, batch)
        except Exception:  # ONNX Runtime's errors have no base class of their own
            pass
        self._session, self.batch = best

    def _run(self, points: Array) -> Array:
        fixed = self._fixed
        if len(points) > 1:
            fixed = {name: x.repeat(len(points), x.shape.index(1)) for name, x in fixed.items()}
        (outputs,) = self._session.run(self._output, {self.case.explained: points, **fixed})
        return np.asarray(outputs.reshape(len(points), self._output_size) @ self._weights)

    def __call__(self, coalitions: Array) -> Array:
        start, worths = time.process_time(), []
        members = np.atleast_2d(coalitions).astype(bool)
        for first in range(0, len(members), max(BATCHES)):
            present = members[first : first + max(BATCHES)].take(self._columns, 1)[:, None]
            points = np.where(present, self.sample, self.references)
            points = points.reshape(-1, *self.sample.shape[1:])
            for i in range(0, len(points), self.batch):
                worths.append(self._run(points[i : i + self.batch]))
        means = np.concatenate(worths).reshape(len(members), -1).mean(1)
        self.spent += time.process_time() - start
        return means

    def of_all_players(self, values: Array) -> Array:
        padded = np.zeros(len(self.case.shapley))
        padded[self.active] = values
        return padded


Estimator = Callable[[], Array]
# From the game, a budget of coalitions and a seed. Only the estimator's call is timed.
Way = Callable[[Game, int, int], Estimator]


def _kernel_explainer(l1_reg: str | bool, game: Game, budget: int, seed: int) -> Estimator:
    explainer = shap.KernelExplainer(game, np.zeros((1, game.count)))
    np.random.seed(seed)  # noqa: NPY002  (shap draws from the global generator)
    return partial(explainer.shap_values, np.ones(game.count), nsamples=budget, l1_reg=l1_reg)


def _approximator(kind: Any, **options: Any) -> Way:
    def way(game: Game, budget: int, seed: int) -> Estimator:
        approximator = kind(n=game.count, random_state=seed, **options)

        def estimate() -> Array:
            found = approximator.approximate(budget, game)
            return np.array([found[(player,)] for player in range(game.count)])

        return estimate

    return way


def _even_sizes(n: int, **options: Any) -> Any:
    """Draws every size of coalition equally often, as leverage-score sampling does."""
    return shapiq.KernelSHAP(n, sampling_weights=np.ones(n + 1), **options)


PEERS: dict[str, dict[str, Way]] = {
    "shap": {
        "no l1": partial(_kernel_explainer, False),
        "l1, 10 features": partial(_kernel_explainer, "num_features(10)"),
        "l1, AIC": partial(_kernel_explainer, "aic"),
    },
    "shapiq": {
        "KernelSHAP": _approximator(shapiq.KernelSHAP, pairing_trick=True),
        "KernelSHAP, even sizes": _approximator(_even_sizes, pairing_trick=True),
        "SVARM": _approximator(shapiq.SVARM, pairing_trick=True),
        "permutations": _approximator(shapiq.PermutationSamplingSV),
    },
}
