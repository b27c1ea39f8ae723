"""Quantised numbers. They are held as floats, so that sums of products never wrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxcshap.frontend.standard import plus, standard
from onnxcshap.frontend.tensor import Addressed, Constant, Tensor, flat_node, from_node, is_integer
from onnxcshap.graph.formula import Op, maximum, minimum, where
from onnxcshap.graph.node import Node
from onnxcshap.graph.primitives import Function, Step, StepKind
from onnxcshap.plumbing.arrays import Array

_DYNAMIC_STEPS = 255


def as_float(x: Tensor) -> Tensor:
    """The same numbers, in a type that holds them exactly."""
    is_wide = x.dtype.itemsize > 2 and x.dtype != np.float32
    return x.retyped(np.float64 if is_wide else np.float32)


def to_levels(steps: Tensor, zero: Tensor | None, dtype: Any, saturate: bool = True) -> Tensor:
    """Rounds a number of steps from the zero point to the nearest value of a type."""
    steps, zero = as_float(steps), zero and as_float(zero)
    if is_integer(np.dtype(dtype)):
        bounds = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        levels = plus(steps.apply("rint"), zero)
        raised = where(levels > bounds.min, levels, bounds.min)  # NaN too, as in ONNX Runtime
        return minimum(raised, float(bounds.max)).retyped(dtype)
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    levels = plus(steps, zero)
    return (minimum(maximum(levels, -largest), largest) if saturate else levels).astype(dtype)


def quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: Any) -> Tensor:
    return to_levels(as_float(x) / scale, zero, dtype)


def centred(levels: Tensor, zero: Tensor | None) -> Tensor:
    """The number of steps from the zero point."""
    if isinstance(levels, _DynamicLevels) and levels.has_zero(zero):
        return levels.steps
    return as_float(levels) if zero is None else as_float(levels) - as_float(zero)


def dequantized(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return centred(levels, zero) * as_float(scale)


@dataclass(eq=False)
class _Scaled(Tensor):
    """base · scale^power, for a scale that depends on the data.

    A model divides by such a scale, and multiplies by it again after a layer. Two product rules
    would not cancel: they would move much of every contribution to the largest element. So the
    powers are kept apart until they cancel here.
    """

    base: Tensor
    scale: Tensor
    power: int

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.base.shape, self.base.dtype

    def view(self, rearrange: Callable[[Array], Array]) -> Tensor:
        return replace(self, base=self.base.view(rearrange))

    def retyped(self, dtype: Any) -> Tensor:
        scaled = replace(self)
        scaled.dtype = np.dtype(dtype)
        return scaled

    def addressed(self) -> Addressed:
        product = self.base * self.scale.apply("pow", self.power)
        whole = product.apply("rint") if is_integer(self.dtype) else product
        return whole.retyped(self.dtype).addressed()

    def special_elementwise(self, op: Op, operands: Sequence[Tensor | float]) -> Tensor | None:
        return scaled_product(lambda a, b: a * b, *operands) if op == "mul" else None


def scaled_product(product: Callable[[Any, Any], Tensor], *factors: Tensor | float) -> Tensor:
    """Applies a function that is linear in each of two factors, with a dynamic scale kept out."""
    scale = next((f.scale for f in factors if isinstance(f, _Scaled)), None)
    bases, power = list(factors), 0
    for i, factor in enumerate(factors):
        if isinstance(factor, _Scaled):
            bases[i] = factor.base if factor.scale is scale else factor.addressed()
            power += factor.power * (factor.scale is scale)
    result = product(*bases)
    return _Scaled(result, scale, power) if scale and power else result


class _DynamicLevels(Addressed):
    """Integers that remember the value that they stand for."""

    def __init__(self, levels: Addressed, zero: Tensor, steps: Tensor) -> None:
        super().__init__(levels.addresses, levels.shape, levels.dtype)
        self.zero, self.steps = zero.addressed(), steps

    def has_zero(self, zero: Tensor | None) -> bool:
        return zero is not None and zero.addressed().sources == self.zero.sources


def _rounding_error(x: Tensor, step: Tensor) -> Tensor:
    """One game of a value and the step, which is at most half a step at every mixed point."""

    def error(value: Node, size: Node) -> list[Node]:
        return [where(size > 0, (value / size).apply("rint") * size - value, 0)]

    game = Step(StepKind.TWO_PLAYER, Function.traced(error, [1, 1]), (x.size,))
    return from_node(game(flat_node(x), flat_node(step.broadcast_to(x.shape)))[0], x.shape, x.dtype)


def quantized_by_range(x: Tensor) -> list[Tensor]:
    """The uint8 levels, scale and zero point that cover the tensor's range and zero."""
    x = as_float(x)
    low = minimum(standard("ReduceMin", x, keepdims=0), 0)
    step = (maximum(standard("ReduceMax", x, keepdims=0), 0) - low) / _DYNAMIC_STEPS
    scale = where(step > 0, step, 1)
    zero = to_levels(-low / scale, None, np.uint8)
    levels = quantized(x, scale, zero, np.uint8)
    if isinstance(levels, Constant):
        return [levels, scale, zero]
    # Where both ends of the range round up, the top one is a step too high.
    clipped = (x / scale).apply("rint") + as_float(zero) > _DYNAMIC_STEPS
    restored = x + _rounding_error(x, step) - step * clipped
    remembering = _DynamicLevels(levels.addressed(), zero, _Scaled(restored, scale, -1))
    return [remembering, _Scaled(Constant(np.float32(1)), scale, 1), zero]
