"""The quantisers that Brevitas and QKeras write, also in the default domain and in `onnx.brevitas`
and `finn.custom_op.general`. Each is an activation, so the sums are the quantised model's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxcshap.frontend.ops.resampling import named
from onnxcshap.frontend.registry import L, OnnxNode, op
from onnxcshap.frontend.tensor import Constant, Tensor
from onnxcshap.graph.formula import maximum, minimum, sign, where

_DOMAINS = "qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas", ""
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "ROUND": lambda a: a.apply("rint"),
    "HALF_EVEN": lambda a: a.apply("rint"),
    "CEIL": lambda a: a.apply("ceil"),
    "FLOOR": lambda a: a.apply("floor"),
    "DOWN": lambda a: a.apply("trunc"),
    "ROUND_TO_ZERO": lambda a: a.apply("trunc"),
    "UP": lambda a: sign(a) * abs(a).apply("ceil"),
    "HALF_UP": lambda a: sign(a) * (abs(a) + 0.5).apply("floor"),
    "HALF_DOWN": lambda a: sign(a) * (abs(a) - 0.5).apply("ceil"),
}


def _quantiser(*op_types: str) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        for domain in _DOMAINS:
            op(*op_types, domain=domain)(lowering)
        return lowering

    return register


def _rounded(node: OnnxNode, steps: Tensor, default: str) -> Tensor:
    return named(_ROUNDINGS, node.get("rounding_mode", default).upper())(steps)


def _saturated(node: OnnxNode, steps: Tensor, bits: Tensor, is_narrow: int) -> Tensor:
    """A narrow range gives up its lowest level if it is signed, and else its highest."""
    levels = Constant(2.0**bits.value, steps.dtype)
    if node.get("signed", 1):
        return minimum(maximum(steps, is_narrow - levels / 2), levels / 2 - 1)
    return minimum(maximum(steps, 0), levels - 1 - is_narrow)


def _bipolar(x: Tensor) -> Tensor:
    return where(x >= 0, 1, -1).retyped(x.dtype)


@_quantiser("Quant", "IntQuant")
def quant(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor, bits: Tensor) -> Tensor:
    steps = x / scale + zero
    if node.get("signed", 1) and (bits.value == 1).all():
        return (_bipolar(steps) - zero) * scale
    levels = _rounded(node, _saturated(node, steps, bits, node.get("narrow", 1)), "ROUND")
    return (levels - zero) * scale


@_quantiser("BipolarQuant")
def bipolar_quant(node: OnnxNode, x: Tensor, scale: Tensor) -> Tensor:
    return _bipolar(x) * scale


@_quantiser("Trunc")
def trunc(
    node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor, bits: Tensor, *after: Tensor
) -> Tensor:
    """Both versions: with the new bit width alone, and with the new scale before it."""
    levels = (x / scale + zero).apply("rint")
    if len(after) == 1:
        dropped = Constant(2.0 ** (bits.value - after[0].value), x.dtype)
        return (_rounded(node, levels / dropped, "FLOOR") - zero) * scale
    new_scale, new_bits = after
    dropped = Constant(2.0 ** np.rint(np.log2(new_scale.value / scale.value)), x.dtype)
    levels = _saturated(node, levels / dropped, new_bits, node.get("narrow", 0))
    return (_rounded(node, levels, "FLOOR") - zero / dropped) * new_scale
