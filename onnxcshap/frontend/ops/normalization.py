"""Normalisation layers, spelled as exporters spell them, and dropout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.ops.layers import per_channel
from onnxcshap.frontend.ops.refusals import RANDOM
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor, full
from onnxcshap.frontend.windows import mean_over, sum_over, window_sums
from onnxcshap.graph.formula import sqrt, where
from onnxcshap.graph.stencil import Stencil, Window


def _wide(x: Tensor) -> Tensor:
    """Statistics of a constant would otherwise be taken in its own type, and could overflow."""
    return x.retyped(np.float64)


def _epsilon(node: OnnxNode) -> float:
    return float(node.get("epsilon", 1e-5))


def _root_mean_square(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return sqrt(mean_over(x * x, axes) + epsilon)


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the standard deviation."""
    mean = mean_over(_wide(x), axes)
    centred = _wide(x) - mean
    deviation = _root_mean_square(centred, axes, epsilon)
    return centred / deviation, mean, deviation


def _trailing_axes(node: OnnxNode, x: Tensor) -> range:
    if not -x.ndim <= (axis := node.get("axis", -1)) < x.ndim:
        raise ValueError(f"a tensor of shape {x.shape} has no axis {axis}")
    return range(axis % x.ndim, x.ndim)


@op("BatchNormalization")
def batch_normalization(
    node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    """Linear, in inference mode; training mode is refused."""
    # Before opset 14, only its further outputs show the mode.
    if node.get("training_mode", node.opset < 14 and len(node.wanted) > 1):
        raise UnsupportedError("it is in training mode, which mixes samples; export in eval mode")
    gain = _wide(scale) / sqrt(_wide(variance) + _epsilon(node))
    mean, gain, bias = (
        per_channel(values, x) if node.get("spatial", 1) else values.reshape(*x.shape[1:])
        for values in (mean, gain, bias)
    )
    return (x - mean) * gain + bias


@op("LayerNormalization")
def layer_normalization(
    node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    """Mean, subtract, square, mean, add epsilon, square root, divide."""
    y, mean, deviation = _standardised(x, _trailing_axes(node, x), _epsilon(node))
    y = y * scale if bias is None else y * scale + bias
    return [y.retyped(x.dtype), mean.retyped(np.float32), (1 / deviation).retyped(np.float32)]


@op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(node: OnnxNode, x: Tensor, scale: Tensor) -> list[Tensor]:
    size = _root_mean_square(_wide(x), _trailing_axes(node, x), _epsilon(node))
    return [(_wide(x) / size * scale).retyped(scale.dtype), (1 / size).retyped(np.float32)]


@op("InstanceNormalization")
def instance_normalization(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    y = _standardised(x, range(2, x.ndim), _epsilon(node))[0]
    return (y * per_channel(scale, x) + per_channel(bias, x)).retyped(x.dtype)


@op("GroupNormalization")
def group_normalization(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = x.reshape(x.shape[0], node.attrs["num_groups"], -1)
    y = _standardised(groups, [2], _epsilon(node))[0]
    y = y.reshape(x.shape[0], scale.size, -1)  # opset 18 scales groups, and later ones channels
    return (y * per_channel(scale, y) + per_channel(bias, y)).reshape(*x.shape).retyped(x.dtype)


@op("MeanVarianceNormalization")
def mean_variance_normalization(node: OnnxNode, x: Tensor) -> Tensor:
    """Statistics over the batch axis are those of the one example."""
    axes = node.get("axes", range(x.ndim) if node.get("across_channels", 0) else (0, 2, 3))
    centred = _wide(x) - mean_over(_wide(x), axes)
    if node.get("normalize_variance", 1):
        centred = centred / (_root_mean_square(centred, axes, 0) + float(node.get("epsilon", 1e-9)))
    return centred.retyped(x.dtype)


@op("LpNormalization")
def lp_normalization(node: OnnxNode, x: Tensor) -> Tensor:
    """Zero where the norm is zero."""
    wide, axes, p = _wide(x), [node.get("axis", -1)], node.get("p", 2)
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    norm = sum_over(abs(wide), axes) if p == 1 else sqrt(sum_over(wide * wide, axes))
    return (wide * where(norm > 0, 1 / norm, 0)).retyped(x.dtype)


@op("LRN")
def local_response_normalization(node: OnnxNode, x: Tensor) -> Tensor:
    size, channels = node.attrs["size"], _wide(x).reshape(x.shape[0], 1, x.shape[1], -1)
    (count, area), (before,) = channels.shape[2:], check_size([(size - 1) // 2])
    windows = Window(count, count, tuple(range(-before, size - before))), Window(area, area)
    energy = window_sums(channels * channels, Stencil(windows))
    level = energy * float(node.get("alpha", 1e-4) / size) + float(node.get("bias", 1))
    y = channels / level.apply("pow", float(node.get("beta", 0.75)))
    return y.reshape(*x.shape).retyped(x.dtype)


@op("Dropout")
def dropout(
    node: OnnxNode, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> list[Tensor]:
    if training is not None and training.value and node.setting("ratio", ratio, 0.5):
        raise UnsupportedError(f"it is in training mode: {RANDOM}")
    return [x, full(x.shape, True, bool)]
