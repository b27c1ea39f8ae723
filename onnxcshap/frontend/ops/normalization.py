"""Normalisation layers, and dropout."""

from __future__ import annotations

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.ops.layers import per_channel
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.tensor import Tensor, full
from onnxcshap.graph.formula import sqrt


@op("BatchNormalization")
def batch_normalization(
    node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    if node.get("training_mode", 0):
        raise UnsupportedError("it is in training mode, which mixes samples; export in eval mode")
    gain = scale.astype(float) / sqrt(variance.astype(float) + float(node.get("epsilon", 1e-5)))
    return (x - per_channel(mean, x)) * per_channel(gain, x) + per_channel(bias, x)


@op("Dropout")
def dropout(
    node: OnnxNode, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> list[Tensor]:
    if training is not None and training.value and node.setting("ratio", ratio, 0.5):
        raise UnsupportedError("it is in training mode, which is random; export in eval mode")
    return [x, full(x.shape, True, bool)]
