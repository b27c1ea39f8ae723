"""Reductions and running totals over axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onnxcshap.frontend.accumulation import max_over, min_over, product_over, running, running_sum
from onnxcshap.frontend.addressing import one_hot, read_elements
from onnxcshap.frontend.choice import Contest
from onnxcshap.frontend.folding import fold
from onnxcshap.frontend.ops.arithmetic import truncated
from onnxcshap.frontend.ops.softmax import along_legacy_axis
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.sampling import greatest
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, full
from onnxcshap.frontend.windows import Windows, mean_over, sum_over
from onnxcshap.graph.formula import exp, finite_or_zero, log, maximum, minimum, sqrt, where
from onnxcshap.graph.index import Index


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = x.retyped(float)
    shift = finite_or_zero(max_over(wide, axes))
    return (shift + log(sum_over(exp(wide - shift), axes))).retyped(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": sum_over,
    "ReduceMax": max_over,
    "ReduceMin": min_over,
    "ReduceProd": product_over,
    "ReduceL1": lambda x, axes: sum_over(abs(x), axes),
    "ReduceSumSquare": lambda x, axes: sum_over(x * x, axes),
    "ReduceMean": lambda x, axes: truncated(mean_over(x, axes)),
    "ReduceL2": lambda x, axes: truncated(sqrt(sum_over(x * x, axes))),
    "ReduceLogSum": lambda x, axes: log(sum_over(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _dropped(node: OnnxNode, reduced: Tensor, axes: Sequence[int]) -> Tensor:
    return reduced if node.get("keepdims", 1) else reduced.view(lambda a: a.squeeze(tuple(axes)))


@op(*_REDUCTIONS)
def reduce(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    default = [] if node.get("noop_with_empty_axes", 0) else range(x.ndim)
    listed = np.ravel(node.setting("axes", axes, [])).astype(int).tolist() or default
    chosen = sorted({range(x.ndim)[axis] for axis in listed})
    return _dropped(node, _REDUCTIONS[node.op_type](x, chosen), chosen)


def _arg_max(x: Tensor, axis: int, last_of_equals: bool = False) -> Tensor:
    windows = Windows.along(x, [axis])
    order = np.arange(x.shape[axis])[:: -1 if last_of_equals else 1]
    seats = Index(order).widened(windows.size)
    contest = Contest(replace(windows, members=seats.through(windows.members)))
    return contest.indices(order, Index.strided((windows.size, 0)))


@op("ArgMax", "ArgMin")
def arg_extreme(node: OnnxNode, x: Tensor) -> Tensor:
    """A gather by these indices is a pool, with exact Shapley values."""
    axis, keys = node.get("axis", 0), x if node.op_type == "ArgMax" else -x.retyped(np.float64)
    return _dropped(node, _arg_max(keys, axis, node.get("select_last_index", 0)), [axis])


@op("TopK")
def top_k(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    """For k = 1 a pool, and otherwise a `top-k` step. The results are sorted even with
    `sorted` 0, where ONNX Runtime may give another order."""
    count, axis = int(np.ravel(node.setting("k", k, 1)).item()), node.get("axis", -1)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it asks for {count} values of {x.shape[axis]}")
    if isinstance(x, Constant):
        return fold(node, *filter(None, [x, k]))
    is_largest = node.get("largest", 1)
    keys = x if is_largest else -x.retyped(np.float64)
    if count == 1:
        indices = _arg_max(keys, axis)
        return [read_elements(x, indices, axis), indices]
    if count == 0:
        nothing = x.take(np.zeros(0, np.int64), axis)
        return [nothing, nothing.retyped(np.int64)]
    values, indices = (t.moveaxis(-1, axis) for t in greatest(keys.moveaxis(axis, -1), count))
    return [values if is_largest else (-values).retyped(x.dtype), indices]


def _hardmax(x: Tensor, axis: int) -> Tensor:
    winners = _arg_max(x, axis).moveaxis(axis, -1)[..., 0]
    return one_hot(winners, x.shape[axis]).moveaxis(-1, axis).retyped(x.dtype)


@op("Hardmax")
def hardmax(node: OnnxNode, x: Tensor) -> Tensor:
    return along_legacy_axis(node, _hardmax, x)


@op("CumSum", "CumProd")
def cumulative(node: OnnxNode, x: Tensor, axis: Tensor) -> Tensor:
    along, adding = int(axis.value.item()), node.op_type == "CumSum"
    direction = -1 if node.get("reverse", 0) else 1
    rows = x.moveaxis(along, -1)[..., ::direction]
    totals = running_sum(rows) if adding else running(operator.mul, rows)
    if node.get("exclusive", 0):
        neutral = full([*rows.shape[:-1], 1], 0 if adding else 1, x.dtype)
        totals = concatenate([neutral, totals], -1)[..., :-1]
    return totals[..., ::direction].moveaxis(-1, along)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    high, low = maximum(a, b), minimum(b, a)  # at a tie, the slopes go to different arguments
    gap = where(a.equals(b) & ~a.is_finite(), 0, low - high)
    return high + exp(gap).apply("log1p")


@op("LogCumSumExp")
def log_cumulative_sum_exp(node: OnnxNode, x: Tensor) -> Tensor:
    axis = node.get("axis", 0)
    totals = running(_log_add_exp, x.retyped(float).moveaxis(axis, -1))
    return totals.moveaxis(-1, axis).retyped(x.dtype)
