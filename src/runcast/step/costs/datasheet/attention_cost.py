"""Fused attention: blocks of queries that each walk over their keys."""

from math import ceil
from typing import NamedTuple

from runcast.runtimes.kernels import DTYPE_BYTES, Attention, keys_seen
from runcast.step.costs.datasheet.gpu import MICRO, Amount, Array, Gpu, GroupCost, round_up, soft_max

_QUERY_BLOCK, _KEY_BLOCK = 128, 64
_LEAST_ROWS = 16  # of a matrix-core instruction
# FlashAttention 3's, against its forward pass. It has five products for two, at about 7/8 of the rate. Its three
# kernels move 17 tensors for four, with the query's gradient in fp32 counted twice.
_BACKWARD_ARITHMETIC, _BACKWARD_TRAFFIC = 5 / 2 * 8 / 7, 17 / 4
# The first FlashAttention against the second, as the second's paper reports them.
_FLASH_1_FORWARD, _FLASH_1_BACKWARD = 1.4, 2.0
_TUNED_LIBRARIES = ("flash3", "cudnn")  # on AMD, the vendor's own kernels take their place
_USUAL_HEAD, _WIDEST_PLAIN_HEAD = 128, 256
_MOST_DRAFTS = 8  # an engine checks so many tokens of a request with its kernel for decoding


class _Kind(NamedTuple):
    """What the kernels of a group share."""

    dtype: str
    decoding: bool
    backward: bool
    masked: bool
    serving: bool
    library: str
    variant: str
    narrow_cache: bool


def _keys_walked(queries: int, keys: int, causal: bool, window: int, compression: int) -> float:
    """The mean over a request's blocks of queries. Blocks of keys that are wholly masked are skipped."""
    reach = min(window or keys, keys)
    if not causal and not window:
        return ceil(keys / _KEY_BLOCK) * _KEY_BLOCK
    seen = keys_seen(queries, keys, compression, reach) if causal else reach
    return min(seen + (min(queries, _QUERY_BLOCK) / compression + _KEY_BLOCK) / 2, ceil(keys / _KEY_BLOCK) * _KEY_BLOCK)


def _is_latent(kernel: Attention) -> bool:
    """All heads share one wide vector for each token, which serves as both key and value."""
    return kernel.kv_heads == 1 and kernel.head_dim > _WIDEST_PLAIN_HEAD and kernel.library != "triton"


def _variant(kernel: Attention) -> str:
    """The family of kernels that runs it. Empty for FlashAttention and its like."""
    if kernel.selected:
        return "sparse"
    if kernel.library == "triton":
        return "triton"
    return "latent" if _is_latent(kernel) else ""


def _has_narrow_cache(kernel: Attention) -> bool:
    vectors = 1 if _is_latent(kernel) else 2
    return 0 < kernel.key_bytes < 0.75 * vectors * kernel.head_dim * DTYPE_BYTES[kernel.dtype]


def describe_attention(kernel: Attention) -> tuple[tuple[object, ...], tuple[float, ...]]:
    heads, kv_heads = max(kernel.heads, 1), max(kernel.kv_heads, 1)
    most_stacked = _MOST_DRAFTS if kernel.serving else 1
    blocks = scores = query_rows = key_rows = walked_rows = longest = 0.0
    for count, queries, keys in kernel.requests:
        queries, keys = max(queries, 1), max(keys, 1)
        rows, lanes = queries, heads
        walked = _keys_walked(queries, keys, kernel.causal, kernel.window, kernel.compression)
        read = min(keys, (kernel.window or keys) + queries - 1)
        if kernel.selected:  # each query has keys of its own, so its heads make up a block
            rows, lanes = ceil(heads / kv_heads), kv_heads * queries
            walked = max(keys_seen(queries, keys, kernel.compression, kernel.selected), _KEY_BLOCK)
            read = min(keys, queries * kernel.selected)
        elif queries <= most_stacked and not kernel.masked:  # when decoding, heads that share keys make up a block
            rows, lanes = queries * ceil(heads / kv_heads), kv_heads
        block = _LEAST_ROWS if rows <= _LEAST_ROWS and not kernel.masked else 64 if rows <= 64 else _QUERY_BLOCK
        own_blocks = count * lanes * ceil(rows / block)
        blocks += own_blocks
        scores += own_blocks * block * walked
        walked_rows += own_blocks * walked
        longest = max(longest, block * walked)
        query_rows += count * heads * queries
        key_rows += count * kv_heads * read
    totals = (blocks, scores, query_rows, key_rows, walked_rows)
    blocks, scores, query_rows, key_rows, walked_rows = (each * kernel.share for each in totals)
    decoding = all(queries <= most_stacked for _, queries, _ in kernel.requests)
    head_dim = max(kernel.head_dim, 1)
    key_bytes = kernel.key_bytes or 2 * head_dim * DTYPE_BYTES[kernel.dtype]
    group = _Kind(
        kernel.dtype,
        decoding,
        kernel.backward,
        kernel.masked,
        kernel.serving,
        kernel.library,
        _variant(kernel),
        _has_narrow_cache(kernel),
    )
    numbers = (max(blocks, 1), max(scores, 1), longest, query_rows, key_rows * key_bytes, walked_rows * key_bytes)
    return (group,), (*numbers, head_dim, heads / kv_heads if kernel.window and not _variant(kernel) else 1)


def price_attention(gpu: Gpu, columns: Array, kind: _Kind) -> GroupCost:
    blocks, scores, longest, query_rows, key_bytes, walked_bytes, head_dim, window_heads = columns
    fitted, count = gpu.fitted, gpu.device.multiprocessors
    phase = "decode" if kind.decoding else "prefill"
    # In fp32 the kernel ignores the TF32 switch.
    unit = gpu.runs_as("fp32" if kind.dtype == "tf32" else kind.dtype)
    flops_per_score = 4 * round_up(head_dim, 32)
    per_score = _cycles_per_score(gpu, kind, unit, flops_per_score)

    per_block: Amount = fitted["attention.decode_block_cycles" if kind.decoding else "attention.block_cycles"]
    if gpu.serving:  # a block loads its queries and stores its results
        per_block = per_block * (head_dim / _USUAL_HEAD) ** fitted["plain_attention.block_exponent"]
    if gpu.serving and kind.decoding:  # with a window, FlashAttention 2 goes through the keys once for each head
        repeats = 1 + (window_heads - 1) * fitted["plain_attention.window_repeats_share"]
        scores, blocks, walked_bytes = scores * repeats, blocks * repeats, walked_bytes * repeats
    cycles = (scores * per_score + blocks * per_block) / count
    if kind.masked or not kind.decoding:
        cycles = soft_max(cycles, longest * per_score + per_block, 3)
    elif gpu.serving:  # the keys are split among idle multiprocessors, but only into so many parts
        splits = fitted[f"{kind.variant or 'plain'}_attention.splits"]
        cycles = soft_max(cycles, longest * per_score / splits, 3)
    if gpu.serving or kind.variant:  # each block loads its keys for itself, through the L2 cache
        loading = walked_bytes / count / fitted[f"{kind.variant or 'plain'}_attention.load_bytes_per_cycle"]
        cycles = soft_max(cycles, loading, 3)
    compute = gpu.throttled(cycles / gpu.cycles_per_second, scores * flops_per_score, unit)

    # In a model, other layers have pushed the keys out of the cache. In a timing loop they may stay.
    cached = min(1.0, fitted["attention.cached_keys_share"])
    memory = cached * gpu.traffic_seconds(key_bytes) + (1 - cached) * gpu.resident_seconds(key_bytes)
    memory = memory + gpu.traffic_seconds(2 * query_rows * head_dim * DTYPE_BYTES[kind.dtype])
    memory = memory * fitted["attention.decode_traffic" if kind.decoding else "attention.traffic"]
    start_us = fitted["attention.start_us"]
    if kind.variant:
        memory = memory * fitted[f"{kind.variant}_attention.{phase}_memory_cost"]
        start_us *= fitted[f"{kind.variant}_attention.start_cost"]
    if gpu.serving and not kind.decoding:
        start_us *= fitted["plain_attention.prefill_start_cost"]

    by_parts = kind.backward and _is_asynchronous(gpu, kind)
    if by_parts:
        compute, memory = compute * _BACKWARD_ARITHMETIC, memory * _BACKWARD_TRAFFIC
    seconds = soft_max(compute, memory, 3) + start_us * MICRO
    if kind.backward and not by_parts:
        seconds = seconds * fitted["attention.backward_cost"]
    if kind.library == "flash1":
        seconds = seconds * (_FLASH_1_BACKWARD if kind.backward else _FLASH_1_FORWARD)
    return GroupCost(seconds, compute > memory, gpu.host_seconds("attention"))


def _is_asynchronous(gpu: Gpu, kind: _Kind) -> bool:
    """Like the engines' kernels, these overlap their loads, products and softmax, where the chip can."""
    is_tuned = kind.library in _TUNED_LIBRARIES or kind.variant == "sparse"
    return is_tuned and gpu.device.architecture in ("hopper", "blackwell")


def _cycles_per_score(gpu: Gpu, kind: _Kind, unit: str, flops_per_score: Array) -> Array:
    fitted, phase = gpu.fitted, "decode" if kind.decoding else "prefill"
    efficiency = fitted["attention.scalar_efficiency" if unit in ("fp32", "fp64") else "attention.efficiency"]
    multiply = flops_per_score / (gpu.peak(unit) / gpu.device.multiprocessors / gpu.cycles_per_second * efficiency)
    if kind.narrow_cache:  # some kernels multiply in fp8, and others widen each key first
        multiply = multiply * fitted[f"fp8_cache.{kind.variant or 'plain'}_{phase}_cost"]
    cycles = soft_max(multiply, fitted["attention.softmax_cycles"], 2)
    if kind.variant:
        cycles = cycles * fitted[f"{kind.variant}_attention.{phase}_cost"]
    elif gpu.serving and kind.decoding:
        cycles = cycles * fitted["plain_attention.decode_cost"]
    is_vendors = kind.library in _TUNED_LIBRARIES and gpu.device.vendor == "amd"
    if not (kind.serving or is_vendors or _is_asynchronous(gpu, kind)):
        cycles = cycles * fitted["attention.builtin_cost"]
    if kind.library in ("flash1", "flash2"):
        cycles = cycles * fitted["flash2.cost"]
    if kind.masked:
        cycles = cycles * fitted["attention.masked_cost"] + fitted["attention.mask_cycles"]
    return cycles
