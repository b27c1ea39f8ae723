"""Einstein summation, as matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor
from onnxcshap.frontend.windows import sum_over

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(term: str, hidden: int) -> list[str]:
    """A label for each axis. An ellipsis hides so many, which are numbered from the right."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"{term!r} is not a term of an equation")
    before, ellipsis, after = match.groups()
    return [*before, *(map(str, range(-hidden, 0)) if ellipsis else ()), *after]


@dataclass(frozen=True)
class _Labelled:
    """A tensor whose axes have distinct labels. It has no axis of 1, as those broadcast."""

    tensor: Tensor
    labels: Sequence[str]

    @classmethod
    def of(cls, tensor: Tensor, labels: Sequence[str]) -> _Labelled:
        """Takes the diagonal where a label repeats."""
        axes = [(label, dim) for label, dim in zip(labels, tensor.shape, strict=True) if dim != 1]
        distinct = list(dict(axes))
        numbers = [distinct.index(label) for label, _ in axes]
        diagonal = tensor.view(lambda a: np.einsum(a.squeeze(), numbers, range(len(distinct))))
        return cls(diagonal, distinct)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """An axis for each group of labels. A label that it lacks counts as 1."""
        sizes = self.sizes
        order = [self.labels.index(label) for group in groups for label in group if label in sizes]
        shape = [math.prod(sizes.get(label, 1) for label in group) for group in groups]
        return self.tensor.transpose(*order).reshape(*shape)

    def spread(self, labels: Sequence[str]) -> Tensor:
        return self.arranged(*[[label] for label in labels])

    def summed_to(self, kept: Collection[str]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled.of(sum_over(self.tensor, axes), self.labels)


def _contracted(a: _Labelled, b: _Labelled, kept: Collection[str]) -> _Labelled:
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    if any(a.sizes[label] != b.sizes[label] for label in shared):
        raise ValueError(f"its operands disagree on the size of an axis: {a.sizes}, {b.sizes}")
    stack = [label for label in shared if label in kept]
    inner = [label for label in shared if label not in kept]
    rows, columns = ([label for label in t.labels if label not in shared] for t in (a, b))
    labels = [*stack, *rows, *columns]
    if not inner:
        return _Labelled(a.spread(labels) * b.spread(labels), labels)
    product = matmul(a.arranged(stack, rows, inner), b.arranged(stack, inner, columns))
    return _Labelled(product.reshape(*[(a.sizes | b.sizes)[label] for label in labels]), labels)


@op("Einsum")
def einsum(node: OnnxNode, *tensors: Tensor) -> Tensor:
    """Matrix products from left to right, so that a constant operand is a layer."""
    left, arrow, right = node.attrs["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise ValueError(f"its equation has {len(terms)} terms, for {len(tensors)} operands")
    hidden = [t.ndim - len(_labels(term, 0)) for term, t in zip(terms, tensors, strict=True)]
    labels = [_labels(term, count) for term, count in zip(terms, hidden, strict=True)]
    if any(len(own) != tensor.ndim for own, tensor in zip(labels, tensors, strict=True)):
        raise ValueError(f"{left!r} does not fit the shapes {[t.shape for t in tensors]}")
    uses = Counter(filter(str.isalpha, left))
    implied = "..." + "".join(sorted(letter for letter in uses if uses[letter] == 1))
    output = _labels(right if arrow else implied, max(hidden))
    if len(set(output)) < len(output) or set(output).difference(*labels):
        raise ValueError(f"its output {right!r} repeats a label, or has one that no operand has")
    result, *others = map(_Labelled.of, tensors, labels)
    for later, operand in enumerate(others, 2):
        result = _contracted(result, operand, set(output).union(*labels[later:]))
    return result.summed_to(output).spread(output)
