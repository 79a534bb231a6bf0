"""Attention. It is dense whatever the mask, and scaling and softmax add FLOPs for each score."""

from dataclasses import replace
from math import prod
from typing import Any

from runcast.trace.formulas.normalization import NORM_FLOPS, SOFTMAX_FLOPS
from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor
from runcast.trace.work import AttentionPass, Count, Product

_ALL_GRADIENTS = (True, True, True)


def _heads_first(query: Tensor, key: Tensor, value: Tensor) -> AttentionPass:
    """Operands are [..., heads, tokens, head_dim], and their leading axes broadcast."""
    rank = max(len(query.shape), len(key.shape), len(value.shape), 3)
    q, k, v = ((1,) * (rank - len(tensor.shape)) + tensor.shape for tensor in (query, key, value))
    *batch, heads = map(max, q[:-2], k[:-2], v[:-2])
    return AttentionPass(prod(batch), heads, k[-3], q[-2], k[-2], q[-1], v[-1])


def _tokens_first(query: Tensor, key: Tensor, value: Tensor, args: dict[str, Any]) -> AttentionPass:
    """Operands are [batch, tokens, heads, head_dim]. Packed requests each count at the longest one's length."""
    (queries, heads, head_dim), (keys, kv_heads, _) = query.shape[-3:], key.shape[-3:]
    batch = prod(query.shape[:-3])
    if starts := args.get("cum_seq_q") or args.get("cu_seqlens_q"):
        batch = starts.elements - 1
        queries, keys = args.get("max_q") or args["max_seqlen_q"], args.get("max_k") or args["max_seqlen_k"]
    return AttentionPass(batch, heads, kv_heads, queries, keys, head_dim, value.shape[-1])


def _packed(part: AttentionPass, sequences: Any) -> AttentionPass:
    """A query of a packed row sees the keys of its own sequence."""
    if not sequences:
        return part
    scores = sum(count * queries * keys for count, queries, keys in sequences)
    return replace(part, keys=round(scores / sum(count * queries for count, queries, _ in sequences)))


def _count(part: AttentionPass, gradients: Any = None) -> Count:
    return Count((SOFTMAX_FLOPS + 1) * part.scores, (replace(part, gradients=gradients),))


@formula(
    "attention",
    """attention _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps""",
)
def attention(query: Tensor, key: Tensor, value: Tensor, sequences: Any = (), **_: Any) -> Count:
    return _count(_packed(_heads_first(query, key, value), sequences))


@formula(
    "attention",
    """attention_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_fused_attention_overrideable_backward""",
)
def attention_backward(
    query: Tensor, key: Tensor, value: Tensor, needs: Any = _ALL_GRADIENTS, sequences: Any = (), **_: Any
) -> Count:
    return _count(_packed(_heads_first(query, key, value), sequences), needs[:3])


@formula("attention", "_triton_scaled_dot_attention")
def triton_attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Count:
    return attention(q, k, v)


@formula(
    "attention", "_flash_attention_forward _flash_attention_forward_no_dropout_inplace _efficient_attention_forward"
)
def attention_kernel(query: Tensor, key: Tensor, value: Tensor, **args: Any) -> Count:
    return _count(_tokens_first(query, key, value, args))


@formula("attention", "_flash_attention_backward _efficient_attention_backward")
def attention_kernel_backward(query: Tensor, key: Tensor, value: Tensor, **args: Any) -> Count:
    return _count(_tokens_first(query, key, value, args), _ALL_GRADIENTS)


@formula("attention", "_cudnn_attention_forward _cudnn_attention_backward")
def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, grad_out: object = None, **args: Any) -> Count:
    packed = len(query.shape) == 3
    part = _tokens_first(query, key, value, args) if packed else _heads_first(query, key, value)
    return _count(part, _ALL_GRADIENTS if grad_out else None)


@formula("attention", "_native_multi_head_attention _triton_multi_head_attention")
def multi_head_attention(query: Tensor, key: Tensor, embed_dim: int, num_head: int, **_: Any) -> Count:
    (batch, queries), keys, head_dim = query.shape[:2], key.shape[1], embed_dim // num_head
    core = _count(AttentionPass(batch, num_head, num_head, queries, keys, head_dim, head_dim))
    projections = [Product(1, batch * tokens, embed_dim, embed_dim) for tokens in (queries, keys, keys, queries)]
    return Count(core.flops + sum(each.m * each.n for each in projections), (*projections, *core.parts))


@formula("attention", "_transformer_encoder_layer_fwd")
def encoder_layer(src: Tensor, embed_dim: int, num_heads: int, ffn_weight_1: Tensor, **_: Any) -> Count:
    core = multi_head_attention(src, src, embed_dim, num_heads)
    tokens, hidden = prod(src.shape[:2]), ffn_weight_1.shape[0]
    feed_forward = (Product(1, tokens, hidden, embed_dim), Product(1, tokens, embed_dim, hidden))
    norms_and_sums = (2 * NORM_FLOPS + 3) * src.elements + 2 * tokens * hidden
    return Count(core.flops + norms_and_sums, (*core.parts, *feed_forward))
