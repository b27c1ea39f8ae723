"""Tells real parts from imaginary ones by how they answer a turn of the input's phase.

A probe and the same probe times i are sent through the graph's linear skeleton. Written as one
complex number, a real part's answer is then s and its imaginary part's is −i·s. That holds however
the complex products are spelled, and a 2×2 whitening shears the two but keeps their orientation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.graph.digits import divisors
from onnxcshap.graph.index import Index
from onnxcshap.graph.node import ZERO, Node, total, variable
from onnxcshap.graph.primitives import StepKind, constant, is_step, pack, rebuild, step_of, take
from onnxcshap.graph.routines import Fourier, routine_of
from onnxcshap.graph.sampling import Sampling
from onnxcshap.graph.transpose import is_linear_in
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.sampling import Sampler, samples_of
from onnxcshap.structure.selections import Selection
from onnxcshap.structure.slopes import Slopes

_NOISE = 2**14  # random numbers repeat after about so many


@dataclass(frozen=True)
class Orientation:
    """`score` is 1 if two values are a real and an imaginary part, −1 the other way round."""

    score: float
    samples: int

    @classmethod
    def of(cls, a: Array, b: Array) -> Orientation:
        """From two answers (2 · probes, elements): to the probes, then to the turned probes."""
        if min(len(a), len(b)) < 2:  # no probe reaches it
            return cls(0, 0)
        with np.errstate(all="ignore"):
            products = as_complex(a) * as_complex(b).conj()
            weights = np.abs(products)
            score = float(products.imag.sum() / weights.sum())
        return cls(score, int(np.count_nonzero(weights))) if math.isfinite(score) else cls(0, 0)

    def exceeds(self, level: float) -> bool:
        """Whether the score's size is above this level, and is no accident of the probes."""
        size = abs(self.score)
        return size > level and (size * math.sqrt(self.samples) > 3 or size > 0.99)


def as_complex(answer: Array) -> Array:
    real, imaginary = answer.reshape(2, -1)
    numbers = real.astype(complex)
    numbers.imag = imaginary
    return np.asarray(numbers)


def turned(answer: Array) -> Array:
    """The imaginary part's answer, from the real part's."""
    real, imaginary = np.split(answer, 2)
    return np.concatenate([imaginary, -real])


def _period(size: int) -> int:
    return next((n for n in divisors(size) if n >= _NOISE), size)


def _repeated(node: Node, size: int) -> Node:
    return take(node, Index.repeating(node.size, size)) if node.size else node


class Skeleton:
    """The graph with each activation made linear. A node's answer is its value there.

    `roots_of(node)` gives what a node inside an activation depends on, real part first.
    With `reseed`, each known complex value starts afresh, so that nothing fades with depth.
    """

    def __init__(
        self,
        seeds: Mapping[Node, Array],
        varying: Container[Node],
        roots_of: Callable[[Node], Sequence[Node]],
        probes: int,
        reseed: bool,
        dtype: type = np.float32,
        slopes: Slopes | None = None,
    ) -> None:
        self.varying, self.roots_of, self.probes, self.reseed = varying, roots_of, probes, reseed
        self.sample, self.slopes = Sampler(seeds, dtype), slopes or Slopes()
        self.answered = {node: node for node in seeds}
        self.fresh: dict[object, list[Node]] = {}
        self.weights: dict[Node, Node] = {}
        self.rng = np.random.default_rng(0)

    def needs(self, node: Node) -> list[Node]:
        roots = self.roots_of(node)
        if self.reseed and (len(roots) == 2 or _is_pooled_pair(node) or _is_spectrum(node)):
            return []
        args = roots or (node.args[0].args if node.op == "result" else node.args)
        return [arg for arg in args if arg in self.varying]

    def answers(self, *wanted: Node) -> list[Node]:
        pending, order = list(wanted), set()
        while pending:
            if (node := pending.pop()) not in order and node not in self.answered:
                order.add(node)
                pending += self.needs(node)
        for node in sorted(order, key=lambda n: n.serial):
            self.answered[node] = self.answer(node)
        return [self.answered[node] for node in wanted]

    def orientation(self, a: Node, b: Node) -> Orientation:
        """Of two answers."""
        if ZERO in (a, b):
            return Orientation(0, 0)
        return Orientation.of(*self.sample(samples_of(a, b), is_sketch=True))

    def _fresh(self, key: object, size: int, part: int) -> Node:
        if key not in self.fresh:
            noise = self.rng.standard_normal((2 * self.probes, _period(size)), np.float32)
            parts = {variable("probe", noise.shape[1]): each for each in (noise, turned(noise))}
            self.sample.given |= parts
            self.fresh[key] = [_repeated(node, size) for node in parts]
        return self.fresh[key][part]

    def _held(self, node: Node) -> Node:
        """The value of a factor that is held still: a positive stand-in, unless it is constant."""
        if not node.axes:
            return node
        if node.op == "take":
            return take(self._held(node.args[0]), node.index)
        if node not in self.weights:
            numbers = self.rng.uniform(0.5, 1.5, _period(node.size)).astype(np.float32)
            self.weights[node] = _repeated(constant(numbers), node.size)
        return self.weights[node]

    def answer(self, node: Node) -> Node:
        """One node's answer, from those of the nodes that it needs."""
        if roots := self.roots_of(node):
            renewed = self.reseed and len(roots) == 2
            given = [
                self._fresh(roots, node.size, k) if renewed else self.answered[root]
                for k, root in enumerate(roots)
            ]
            return self._linearised(node, roots, given)
        if self.reseed and _is_pooled_pair(node):
            return self._fresh(node.args[0], node.size, node.position)
        if self.reseed and _is_spectrum(node):
            places = Index.strided((node.size // 2, 2))
            parts = [(self._fresh(node, places.size, k), places.shifted(k)) for k in (0, 1)]
            return pack(parts, node.size)
        if all(self.answered[arg] is ZERO for arg in self.needs(node)):
            return ZERO
        return self._pooled(node) if node.op == "result" else self._linear(node)

    def _pooled(self, node: Node) -> Node:
        step = node.args[0]
        if step.op != "step":
            return ZERO
        if is_step(step, StepKind.SAMPLING):  # any entries will do
            pick = step_of(step).detail_as(Sampling).pick
            places = _repeated(
                constant(np.arange(pick.picks) % pick.length), pick.rows * pick.picks
            )
            return pick.read(self.answered.get(step.args[0], ZERO), places)
        if not is_step(step, StepKind.SELECTION):
            return self._through_formula(step, node.position)
        pool = step_of(step).detail_as(Selection)
        middle = Index.counting(pool.windows, pool.players // 2 * pool.windows)
        return take(self.answered.get(step.args[node.position], ZERO), middle.through(pool.members))

    def _through_formula(self, step: Node, result: int) -> Node:
        """A user's elementwise step passes answers on as an activation does."""
        body = step_of(step).body
        given = dict(zip(body.params, step.args, strict=True))
        roots = [param for param, arg in given.items() if arg in self.varying]
        if len(roots) > 2 or any(param.size != 1 for param in given):
            return ZERO
        formula = body(*[p if p in roots else arg for p, arg in given.items()])[result]
        return self._linearised(formula, roots, [self.answered[given[root]] for root in roots])

    def _linearised(self, formula: Node, roots: Sequence[Node], given: Sequence[Node]) -> Node:
        if all(answer is ZERO for answer in given):
            return ZERO
        pairs = zip(given, self.slopes(formula, tuple(roots)), strict=True)
        return total(a * _repeated(slope, a.size) for a, slope in pairs if a is not ZERO)

    def _linear(self, node: Node) -> Node:
        given = [self.answered[arg] if arg in self.varying else ZERO for arg in node.args]
        if node.op in ("mul", "div", "call"):
            if node.op == "call" and not routine_of(node).linear:
                return ZERO
            terms = []
            for i, answer in enumerate(given):
                # A divisor, or a factor spread over many elements, is a real scale.
                arg = node.args[i]
                is_spread = len(given) > 1 and arg.op == "take" and not arg.index.injective
                is_scale = (node.op, i) == ("div", 1) or (is_spread and given[1 - i] is not ZERO)
                if answer is not ZERO and not is_scale:
                    args = [answer if j == i else self._held(a) for j, a in enumerate(node.args)]
                    terms.append(rebuild(node, args))
            return total(terms)
        if node.is_elementwise and not is_linear_in(node, self.varying):
            return ZERO
        if node.op == "where":
            given[0] = self._held(node.args[0])
        return rebuild(node, given)


def _is_pooled_pair(node: Node) -> bool:
    step = node.args[0] if node.op == "result" else node
    return is_step(step, StepKind.SELECTION) and len(step.args) == 2


def _is_spectrum(node: Node) -> bool:
    return isinstance(node.attr, Fourier)
