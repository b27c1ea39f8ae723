"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxcshap.frontend.choice import Contest
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor
from onnxcshap.frontend.windows import Windows, mean_over, sum_over
from onnxcshap.graph.formula import log, maximum, sqrt


def max_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    windows = Windows.along(x, axes)
    if len(windows.table) == 2:  # may be a pair axis
        return maximum(windows.member(0), windows.member(1))
    return Contest(windows).maximum()


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": sum_over,
    "ReduceMean": mean_over,
    "ReduceMax": max_over,
    "ReduceMin": lambda x, axes: -max_over(-x, axes),
    "ReduceL1": lambda x, axes: sum_over(abs(x), axes),
    "ReduceL2": lambda x, axes: sqrt(sum_over(x * x, axes)),
    "ReduceSumSquare": lambda x, axes: sum_over(x * x, axes),
    "ReduceLogSum": lambda x, axes: log(sum_over(x, axes)),
}


def _dropped(node: OnnxNode, reduced: Tensor, axes: Sequence[int]) -> Tensor:
    return reduced if node.get("keepdims", 1) else reduced.view(lambda a: a.squeeze(tuple(axes)))


@op(*_REDUCTIONS)
def reduce(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    default = [] if node.get("noop_with_empty_axes", 0) else range(x.ndim)
    listed = np.ravel(node.setting("axes", axes, [])).astype(int).tolist() or default
    chosen = sorted(axis % x.ndim for axis in listed)
    return _dropped(node, _REDUCTIONS[node.op_type](x, chosen), chosen)


@op("ArgMax", "ArgMin")
def arg_extreme(node: OnnxNode, x: Tensor) -> Tensor:
    axis = node.get("axis", 0)
    windows = Windows.along(x if node.op_type == "ArgMax" else -x, [axis])
    order = np.arange(x.shape[axis])[:: -1 if node.get("select_last_index", 0) else 1]
    options = np.broadcast_to(order.reshape(-1, *[1] * x.ndim), windows.table.shape)
    contest = Contest(Windows(windows.tensor, windows.table[order]))
    return _dropped(node, contest.indices(options), [axis])
