"""Attention and rotary embeddings, as products and a softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxcshap.errors import UnsupportedError
from onnxcshap.frontend.contraction import matmul
from onnxcshap.frontend.limits import check_size
from onnxcshap.frontend.ops.softmax import softmax
from onnxcshap.frontend.registry import OnnxNode, op
from onnxcshap.frontend.standard import MICROSOFT, plus, standard
from onnxcshap.frontend.tensor import Constant, Tensor, concatenate, full, stack
from onnxcshap.frontend.windows import sum_over
from onnxcshap.graph.formula import tanh, where


def _by_head(x: Tensor, heads: int | None) -> Tensor:
    """As (batch, heads, steps, width), from (batch, steps, heads · width) unless it is so."""
    if x.ndim == 4:
        return x
    if not heads:
        raise ValueError("it does not give its number of heads")
    return x.reshape(*x.shape[:2], heads, -1).moveaxis(2, 1)


def _shaped_like(y: Tensor, given: Tensor) -> Tensor:
    return y if given.ndim == 4 else y.moveaxis(1, 2).reshape(*given.shape[:2], -1)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else concatenate([past, new], 2)


def _shared_out(x: Tensor, heads: int) -> Tensor:
    """Gives each head of keys or values to its group of query heads."""
    if heads % x.shape[1]:
        raise ValueError(f"{heads} heads of queries cannot share {x.shape[1]} of keys")
    check_size([heads // x.shape[1], x.size])
    return x.take(np.arange(heads) // (heads // x.shape[1]), 1)


def _only(allowed: Tensor) -> Tensor:
    return where(allowed, 0, -math.inf)


def _steps(count: int) -> Tensor:
    return Constant(np.arange(count, dtype=np.float64))


def _attend(
    node: OnnxNode, q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the scores: as they are, capped, masked, and as probabilities."""
    k, v = (_shared_out(x.retyped(np.float64), q.shape[1]) for x in (k, v))
    scores = matmul(q.retyped(np.float64), k.moveaxis(-1, -2)) * float(
        node.get("scale") or q.shape[-1] ** -0.5
    )
    cap = float(node.get("softcap", 0))
    capped = tanh(scores / cap) * cap if cap else scores
    bias = plus(full(scores.shape[-1:], 0, np.float64), *biases)
    sees_a_key = sum_over(where(bias > -math.inf, 1, 0), [-1]) > 0
    weights = where(sees_a_key, softmax(capped + where(sees_a_key, bias, 0), -1), 0)
    return matmul(weights, v).retyped(q.dtype), [scores, capped, capped + bias, weights]


def _mask_bias(mask: Tensor, keys: int) -> Tensor:
    bias = _only(mask) if mask.dtype == np.bool_ else mask.retyped(np.float64)
    beyond = full((*mask.shape[:-1], keys - mask.shape[-1]), -math.inf, np.float64)
    return concatenate([bias, beyond], -1) if beyond.size else bias


def _band_bias(queries: int, keys: int, offset: Tensor | int, left: int, right: int) -> Tensor:
    """Lets a query see so many keys to each side of its own place; -1 is no limit."""
    ahead = _steps(keys) - (_steps(queries)[:, None] + offset)
    reach = [math.inf if size < 0 else size for size in (left, right)]
    return _only((ahead >= -reach[0]) & (ahead <= reach[1]))


@op("Attention")
def attention(
    node: OnnxNode,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
) -> list[Tensor]:
    """Two products around a softmax; name a floating-point mask input in `fixed`."""
    q = _by_head(query, node.get("q_num_heads"))
    k = _after(past_key, _by_head(key, node.get("kv_num_heads")))
    v = _after(past_value, _by_head(value, node.get("kv_num_heads")))
    queries, keys = q.shape[2], k.shape[2]
    biases = [] if mask is None else [_mask_bias(mask, keys)]
    offset: Tensor | int = 0 if past_key is None else past_key.shape[2]
    if key_counts is not None:
        counts = key_counts.reshape(-1, 1, 1, 1)
        offset = counts - queries
        biases.append(_only(_steps(keys) < counts))
    left = node.get("left_window_size", -1)
    right = 0 if node.get("is_causal", 0) else node.get("right_window_size", -1)
    if max(left, right) >= 0:
        biases.append(_band_bias(queries, keys, offset, left, right))
    y, stages = _attend(node, q, k, v, biases)
    stage = stages[node.get("qk_matmul_output_mode", 0)]
    return [_shaped_like(y, query), k, v, stage.retyped(query.dtype)]


def _padding_bias(node: OnnxNode, mask: Tensor, batch: int, keys: int) -> Tensor:
    """From flags for the keys, or from where each sample's keys end and perhaps begin."""
    if mask.ndim in (2, 3):
        kept = mask.reshape(mask.shape[0], 1, -1, mask.shape[-1]) > 0
    elif mask.shape in ((batch,), (2 * batch,)):
        ends, *starts = (mask.reshape(-1, batch, 1, 1, 1)[i] for i in range(mask.size // batch))
        kept = (_steps(keys) < ends) & (_steps(keys) >= (starts[0] if starts else 0))
    else:
        raise UnsupportedError(f"no rule for a mask of shape {mask.shape}")
    return where(kept, 0, float(node.get("mask_filter_value", -10000)))


def _refuse_shared_cache(extras: Sequence[Tensor | None]) -> None:
    if any(extra is not None for extra in extras):
        raise UnsupportedError("no rule for a cache that is updated in place")


@op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    node: OnnxNode,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *cache: Tensor | None,
) -> list[Tensor]:
    """With separate queries, keys and values."""
    _refuse_shared_cache(cache)
    if key is None or value is None:
        raise UnsupportedError("no rule for packed queries, keys and values")
    if bias is not None:
        width = query.shape[-1]
        query = query + bias[:width]
        if key.ndim == 3:  # those that come by head have their bias already
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    q, k, v = (_by_head(x, node.get("num_heads")) for x in (query, key, value))
    k, v = _after(past_key, k), _after(past_value, v)
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    biases = [score_bias, None if mask is None else _padding_bias(node, mask, batch, keys)]
    if node.get("unidirectional", 0) and queries > 1:
        biases.append(_band_bias(queries, keys, past_key.shape[2] if past_key else 0, -1, 0))
    return [_shaped_like(_attend(node, q, k, v, biases)[0], query), k, v]


def self_attention(
    node: OnnxNode,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None = None,
) -> list[Tensor]:
    """Attention over queries, keys and values that lie side by side."""
    if node.get("do_rotary", 0):
        raise UnsupportedError("no rule for a rotary embedding inside it")
    a, b, _ = node.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    q, k, v = projected[..., :a], projected[..., a : a + b], projected[..., a + b :]
    cached = (None, None) if past is None else (past[0], past[1])
    y, *present = multi_head_attention(node, q, k, v, None, mask, score_bias, *cached)
    return [y, stack(present, 0)] if any(node.wanted[1:]) else [y]


@op("Attention", domain=MICROSOFT)
def projected_attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *cache: Tensor | None,
) -> list[Tensor]:
    _refuse_shared_cache(cache)
    return self_attention(node, plus(matmul(x, weights), bias), mask, past, score_bias)


@op("RotaryEmbedding")
def rotary_embedding(
    node: OnnxNode, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None
) -> Tensor:
    """A complex product with a constant, so it is linear."""
    heads = _by_head(x, node.get("num_heads"))
    width = node.get("rotary_embedding_dim") or heads.shape[-1]
    if position_ids is not None:
        cos, sin = (standard("Gather", table, position_ids) for table in (cos, sin))
    cos, sin = (table[:, None, :, : width // 2] for table in (cos, sin))
    pair_axis = -1 if node.get("interleaved", 0) else -2
    pairs = heads[..., :width].reshape(*heads.shape[:3], *((-1, 2) if pair_axis == -1 else (2, -1)))
    a, b = (pairs.moveaxis(pair_axis, 0)[part] for part in (0, 1))
    turned = stack([a * cos - b * sin, a * sin + b * cos], pair_axis).reshape(*heads.shape[:3], -1)
    return _shaped_like(concatenate([turned, heads[..., width:]], -1), x)
