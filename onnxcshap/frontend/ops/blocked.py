"""ONNX Runtime's operators on images that are stored as (N, C / block, H, W, block)."""

from __future__ import annotations

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.channel_blocks import NCHWC, plain_filters
from onnxcshap.frontend.ops.fused import fused_conv
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import standard
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, full


def _block(node: OnnxNode) -> int:
    if "block" not in node.attrs:
        raise UnsupportedError(
            "its layout is that of the machine that optimised it, and the file does not show "
            "the block size; save the model at ORT_ENABLE_EXTENDED, not ORT_ENABLE_ALL"
        )
    return int(node.attrs["block"])


def _blocked(node: OnnxNode, x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], -1, _block(node), *x.shape[2:]).moveaxis(2, -1).reshape(*x.shape)


def _plain(node: OnnxNode, x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], -1, *x.shape[2:], _block(node)).moveaxis(-1, 2).reshape(*x.shape)


@op("ReorderInput", domain=NCHWC)
def reorder_input(node: OnnxNode, x: Tensor) -> Tensor:
    """Refused, like its siblings, unless the model's filters show the block size."""
    x = x.moveaxis(-1, 1) if node.get("channels_last", 0) else x
    filler = full((x.shape[0], -x.shape[1] % _block(node), *x.shape[2:]), 0, x.dtype)
    return _blocked(node, concatenate([x, filler], 1))


@op("ReorderOutput", domain=NCHWC)
def reorder_output(node: OnnxNode, x: Tensor) -> Tensor:
    y = _plain(node, x)[:, : node.attrs["channels"]]
    return y.moveaxis(1, -1) if node.get("channels_last", 0) else y


@op("Conv", domain=NCHWC)
def blocked_conv(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    x = x if x.shape[1] < _block(node) else _plain(node, x)
    filters = weights.view(lambda stored: plain_filters(stored, _block(node)))
    return _blocked(node, fused_conv(node, x, filters, bias, residual and _plain(node, residual)))


@op("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", domain=NCHWC)
def blocked_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return _blocked(node, standard(node.op_type, _plain(node, x), **node.attrs))


@op("Upsample", domain=NCHWC)
def blocked_upsample(node: OnnxNode, x: Tensor) -> Tensor:
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", **node.attrs}
    scales = Constant(np.array(attrs.pop("scales"), np.float32))
    return _blocked(node, standard("Resize", _plain(node, x), None, scales, **attrs))
