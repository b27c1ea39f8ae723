"""Tells real parts from imaginary ones by how they answer a turn of the input's phase.

A probe and the same probe times i are sent through the graph's linear skeleton. Written as one
complex number, a real part's answer is then s and its imaginary part's is −i·s. That holds however
the complex products are spelled, and a 2×2 whitening shears the two but keeps their orientation.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from onnxcshap.graph.evaluate import evaluate, evaluate_node
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import StepKind, is_step, step_of
from onnxcshap.graph.routines import Fourier, routine_of
from onnxcshap.graph.transpose import is_linear_in
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.selections import Selection
from onnxcshap.structure.slopes import Slopes

# An array (2 · probes, size): the answers to the probes, then to the turned probes.
# None is no answer at all.
Answer = Array | None

_BLOCK = 2**14


@dataclass(frozen=True)
class Orientation:
    """`score` is 1 if two values are a real and an imaginary part, −1 the other way round."""

    score: float
    samples: int

    @classmethod
    def of(cls, a: Answer, b: Answer) -> Orientation:
        if a is None or b is None:
            return cls(0, 0)
        turning, weight, samples = np.float64(0), np.float64(0), 0
        for u, v in zip(complex_blocks(a), complex_blocks(b), strict=True):
            with np.errstate(all="ignore"):
                products = u * v.conj()
                weights = np.abs(products)
                turning, weight = turning + products.imag.sum(), weight + weights.sum()
            samples += int(np.count_nonzero(weights))
        with np.errstate(all="ignore"):
            score = float(turning / weight)
        return cls(score, samples) if math.isfinite(score) else cls(0, 0)

    def exceeds(self, level: float) -> bool:
        """Whether the score's size is above this level, and is no accident of the probes."""
        size = abs(self.score)
        return size > level and (size * math.sqrt(self.samples) > 3 or size > 0.99)


def complex_blocks(answer: Array) -> Iterator[Array]:
    """The answer as complex numbers, few enough at a time to stay in cache."""
    real, imaginary = answer.reshape(2, -1)
    for start in range(0, real.size, _BLOCK):
        block = real[start : start + _BLOCK].astype(complex)
        block.imag = imaginary[start : start + _BLOCK]
        yield block


def turned(answer: Array) -> Array:
    """The imaginary part's answer, from the real part's."""
    real, imaginary = np.split(answer, 2)
    return np.concatenate([imaginary, -real])


def _total(terms: Sequence[Array]) -> Answer:
    return reduce(np.add, terms) if terms else None


def _scaled(answer: Array, period: Array) -> Array:
    """The answer times factors that repeat."""
    if (period == 1).all():
        return answer
    return np.asarray(answer.reshape(len(answer), -1, period.size) * period).reshape(answer.shape)


class Skeleton:
    """Sends answers through a graph in which each activation is made linear.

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
    ) -> None:
        self.varying, self.roots_of = varying, roots_of
        self.probes, self.reseed, self.dtype = probes, reseed, dtype
        self.answered: dict[Node, Answer] = {n: seed.astype(dtype) for n, seed in seeds.items()}
        self.fresh: dict[object, Array] = {}
        self.weights: dict[Node, Array] = {}
        self.slopes = Slopes()
        self.rng = np.random.default_rng(0)

    def needs(self, node: Node) -> list[Node]:
        roots = self.roots_of(node)
        if self.reseed and (len(roots) == 2 or _is_pooled_pair(node) or _is_spectrum(node)):
            return []
        args = roots or (node.args[0].args if node.op == "result" else node.args)
        return [arg for arg in args if arg in self.varying]

    def answers(self, *wanted: Node) -> list[Answer]:
        readers: Counter[Node] = Counter()
        pending, order, kept = list(wanted), set(), set(wanted)
        while pending:
            if (node := pending.pop()) not in order and node not in self.answered:
                order.add(node)
                readers.update(needs := self.needs(node))
                pending += needs
        for node in sorted(order, key=lambda n: n.serial):
            self.answered[node] = self.answer(node)
            kept.update(self.roots_of(node))  # later questions start from these
            for arg in self.needs(node):
                readers[arg] -= 1
                if not readers[arg] and arg in order and arg not in kept:
                    del self.answered[arg]
        return [self.answered[node] for node in wanted]

    def _fresh(self, key: object, size: int, part: int) -> Array:
        if key not in self.fresh:
            self.fresh[key] = self.rng.standard_normal((2 * self.probes, size), np.float32)
        return turned(self.fresh[key]) if part else self.fresh[key]

    def _held(self, node: Node) -> Array:
        """The value of a factor that is held still: a positive stand-in, unless it is constant."""
        if not node.axes:
            return evaluate([node], {}, self.dtype)[0]
        if node.op == "take":
            return np.asarray(evaluate_node(node, [self._held(node.args[0])]))
        if node not in self.weights:
            self.weights[node] = self.rng.uniform(0.5, 1.5, (1, node.size)).astype(self.dtype)
        return self.weights[node]

    def answer(self, node: Node) -> Answer:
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
            parts = [self._fresh(node, node.size // 2, part) for part in (0, 1)]
            return np.stack(parts, -1).reshape(-1, node.size)
        if all(self.answered[arg] is None for arg in self.needs(node)):
            return None
        with np.errstate(all="ignore"):
            return self._pooled(node) if node.op == "result" else self._linear(node)

    def _pooled(self, node: Node) -> Answer:
        step = node.args[0]
        if step.op != "step":
            return None
        if not is_step(step, StepKind.SELECTION):
            return self._through_formula(step, node.position)
        part = self.answered.get(step.args[node.position])
        return (
            None
            if part is None
            else np.asarray(part[:, step_of(step).detail_as(Selection).table.max(0)])
        )

    def _through_formula(self, step: Node, result: int) -> Answer:
        """A user's elementwise step passes answers on as an activation does."""
        body = step_of(step).body
        given = dict(zip(body.params, step.args, strict=True))
        roots = [param for param, arg in given.items() if arg in self.varying]
        if len(roots) > 2 or any(param.size != 1 for param in given):
            return None
        formula = body(*[p if p in roots else arg for p, arg in given.items()])[result]
        return self._linearised(formula, roots, [self.answered[given[root]] for root in roots])

    def _linearised(self, formula: Node, roots: Sequence[Node], given: Sequence[Answer]) -> Answer:
        if all(answer is None for answer in given):
            return None
        with np.errstate(all="ignore"):
            slopes: Array = self.slopes(formula, tuple(roots)).astype(self.dtype)
        pairs = zip(given, slopes, strict=True)
        return _total([_scaled(a, s) for a, s in pairs if a is not None and s.any()])

    def _linear(self, node: Node) -> Answer:
        given = [self.answered[arg] if arg in self.varying else None for arg in node.args]
        if node.op in ("add", "sub") and any(answer is None for answer in given):  # a bias
            return given[0] if given[1] is None else given[1] if node.op == "add" else -given[1]
        if node.op in ("mul", "div", "call"):
            if node.op == "call" and not routine_of(node).linear:
                return None
            terms = []
            for i, answer in enumerate(given):
                # A divisor, or a factor spread over many elements, is a real scale.
                scale = (
                    len(given) > 1
                    and node.args[i].op == "take"
                    and not node.args[i].index.injective
                )
                if (
                    answer is not None
                    and (node.op, i) != ("div", 1)
                    and not (scale and given[1 - i] is not None)
                ):
                    args = [
                        answer if j == i else self._held(arg) for j, arg in enumerate(node.args)
                    ]
                    terms.append(evaluate_node(node, args, self.dtype))
            return _total(terms)
        if node.is_elementwise and not is_linear_in(node, self.varying):
            return None
        filled = [np.zeros((1, 1), self.dtype) if answer is None else answer for answer in given]
        if node.op == "where":
            filled[0] = self._held(node.args[0])
        return np.asarray(evaluate_node(node, filled, self.dtype))


def _is_pooled_pair(node: Node) -> bool:
    step = node.args[0] if node.op == "result" else node
    return is_step(step, StepKind.SELECTION) and len(step.args) == 2


def _is_spectrum(node: Node) -> bool:
    return isinstance(node.attr, Fourier)
