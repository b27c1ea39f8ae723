"""The fused operators that ONNX Runtime's optimiser writes, taken apart again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import MICROSOFT, plus, standard
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.formula import sigmoid


def activated(node: OnnxNode, x: Tensor) -> Tensor:
    if not (activation := node.get("activation")):
        return x
    names: Sequence[str] = ("min", "max") if activation == "Clip" else ("alpha", "beta", "gamma")
    listed = dict(zip(names, node.get("activation_params", ()), strict=False))
    named = {name: node.attrs[key] for name in names if (key := f"activation_{name}") in node.attrs}
    return standard(activation, x, **listed, **named)


@op("FusedConv", domain=MICROSOFT)
def fused_conv(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    return activated(node, plus(standard("Conv", x, weights, bias, **node.attrs), residual))


@op("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    return activated(node, standard("Gemm", a, b, c, **node.attrs))


@op("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        x = x.moveaxis(0, -2) if node.get(f"transBatch{side}", 0) else x
        return x.moveaxis(-1, -2) if node.get(f"trans{side}", 0) and x.ndim > 1 else x

    return matmul(arranged(a, "A"), arranged(b, "B")) * float(node.get("alpha", 1))


@op("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_gelu(node: OnnxNode, x: Tensor, bias: Tensor | None = None) -> Tensor:
    approximate = "tanh" if node.op_type == "FastGelu" else "none"
    return standard("Gelu", plus(x, bias), approximate=approximate)


@op("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: OnnxNode, x: Tensor) -> Tensor:
    return x * sigmoid(x * float(node.get("alpha", 1.702)))


def _normalised(op_type: str, node: OnnxNode, *inputs: Tensor | None) -> Tensor:
    return standard(op_type, *inputs, epsilon=node.get("epsilon", 1e-12))


@op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    node: OnnxNode,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Tensor | None]:
    total = plus(x, bias, skip)
    return [_normalised("LayerNormalization", node, total, scale, shift), None, None, total]


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    node: OnnxNode, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor | None]:
    total = plus(x, bias, skip)
    return [_normalised("RMSNormalization", node, total, scale), None, None, total]


@op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    node: OnnxNode,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor | None]:
    total = plus(
        standard("Gather", token_table, tokens),
        standard("Gather", position_table, position_ids or Constant(np.arange(tokens.shape[1]))),
        segments and standard("Gather", segment_table, segments),
    )
    lengths = None if mask is None else sum_over(mask, [1])[:, 0]
    return [_normalised("LayerNormalization", node, total, scale, shift), lengths, total]
