"""ONNX Runtime's operators on images that are stored as (N, C / block, H, W, block).

The channels that fill up the last block are kept constant. Formulas then fall on the real channels
alone, and line up as they did before the model was optimised.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.channel_blocks import NCHWC, plain_filters
from onnxcshap.frontend.ops.fused import activated
from onnxcshap.frontend.ops.layers import per_channel
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import plus, standard
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, full
from onnxcshap.plumbing.arrays import Array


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


def _filled_up(x: Tensor, channels: int) -> Tensor:
    return concatenate([x, full((x.shape[0], channels - x.shape[1], *x.shape[2:]), 0, x.dtype)], 1)


def _used(filters: Array) -> int:
    """How many entries of axis 0 come before the zeros at its end."""
    return int(filters.nonzero()[0].max(initial=0)) + 1


def _by_channel(node: OnnxNode, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = _plain(node, x)
    last_block = range(x.shape[1] - _block(node) + 1, x.shape[1])
    used = next((c for c in last_block if isinstance(x[:, c:], Constant)), None)
    pieces = [x] if used is None else [x[:, :used], x[:, used:]]
    return _blocked(node, concatenate([function(piece) for piece in pieces], 1))


@op("ReorderInput", domain=NCHWC)
def reorder_input(node: OnnxNode, x: Tensor) -> Tensor:
    """Refused, like its siblings, unless the model's filters show the block size."""
    x = x.moveaxis(-1, 1) if node.get("channels_last", 0) else x
    return _blocked(node, _filled_up(x, x.shape[1] + -x.shape[1] % _block(node)))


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
    filters, groups = plain_filters(weights.value, _block(node)), node.get("group", 1)
    outputs, inputs = _used(filters), _used(filters.swapaxes(0, 1))
    if groups == 1:
        x, filters = x[:, :inputs], filters[:outputs, :inputs]
    elif groups == len(filters) == x.shape[1]:
        x, filters, groups = x[:, :outputs], filters[:outputs], outputs
    y = standard("Conv", x, Constant(filters), **{**node.attrs, "group": groups})
    y = _filled_up(y, weights.shape[0])
    y = plus(y, bias and per_channel(bias, y), residual and _plain(node, residual))
    return _blocked(node, activated(node, y))


@op("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", domain=NCHWC)
def blocked_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return _by_channel(node, partial(standard, node.op_type, **node.attrs), x)


@op("Upsample", domain=NCHWC)
def blocked_upsample(node: OnnxNode, x: Tensor) -> Tensor:
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", **node.attrs}
    scales = Constant(np.array(attrs.pop("scales"), np.float32))
    return _by_channel(node, lambda piece: standard("Resize", piece, None, scales, **attrs), x)
