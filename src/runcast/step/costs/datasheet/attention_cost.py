"""Fused attention: blocks of queries that each walk over their keys."""

from math import ceil
from typing import Any, NamedTuple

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
    library: str
    variant: str
    decoding: bool
    backward: bool
    masked: bool
    serving: bool
    narrow_cache: bool


class _Work(NamedTuple):
    """Numbers for one kernel, or arrays for a group."""

    blocks: Any
    scores: Any  # with those of the blocks' empty rows
    visits: Any  # of a block to a key
    longest: Any  # the scores of the longest block
    head_dim: Any
    key_bytes: Any  # of one token, for one key head
    cache_bytes: Any  # that are read
    new_key_bytes: Any
    query_bytes: Any
    window_heads: Any  # that share a key, in a layer with a window
    without_window: Any  # the scores that it would have then, over those that it has


def _keys_walked(queries: int, keys: int, causal: bool, window: int, compression: int) -> float:
    """The mean over a request's blocks of queries. Blocks of keys that are wholly masked are skipped."""
    reach = min(window or keys, keys)
    if not causal and not window:
        return ceil(keys / _KEY_BLOCK) * _KEY_BLOCK
    seen = keys_seen(queries, keys, compression, reach) if causal else reach
    return min(seen + (min(queries, _QUERY_BLOCK) / compression + _KEY_BLOCK) / 2, ceil(keys / _KEY_BLOCK) * _KEY_BLOCK)


def is_latent(kernel: Attention) -> bool:
    """All heads share one wide vector for each token, which serves as both key and value."""
    return kernel.kv_heads == 1 and kernel.head_dim > _WIDEST_PLAIN_HEAD and kernel.library != "triton"


def _variant(kernel: Attention) -> str:
    """The family of kernels that runs it. Empty for FlashAttention and its like."""
    if kernel.selected:
        return "sparse"
    if kernel.library == "triton":
        return "triton"
    return "latent" if is_latent(kernel) else ""


def _has_narrow_cache(kernel: Attention) -> bool:
    vectors = 1 if is_latent(kernel) else 2
    return 0 < kernel.key_bytes < 0.75 * vectors * kernel.head_dim * DTYPE_BYTES[kernel.dtype]


def _block_rows(kernel: Attention, rows: int) -> int:
    if kernel.masked:
        return 64 if rows <= 64 else _QUERY_BLOCK
    heights = (_LEAST_ROWS, 32, 64) if kernel.serving else (_LEAST_ROWS, 64)
    return next((height for height in heights if rows <= height), _QUERY_BLOCK)


def describe_attention(kernel: Attention) -> tuple[tuple[object, ...], tuple[float, ...]]:
    heads, kv_heads, head_dim = max(kernel.heads, 1), max(kernel.kv_heads, 1), max(kernel.head_dim, 1)
    most_stacked = _MOST_DRAFTS if kernel.serving else 1
    blocks = scores = visits = tokens = keys_read = longest = unwindowed = 0.0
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
        block = _block_rows(kernel, rows)
        own_blocks = kernel.share * count * lanes * ceil(rows / block)
        blocks += own_blocks
        scores += own_blocks * block * walked
        if kernel.window:
            unwindowed += own_blocks * block * _keys_walked(queries, keys, kernel.causal, 0, kernel.compression)
        visits += own_blocks * walked
        longest = max(longest, block * walked)
        tokens += kernel.share * count * queries
        keys_read += kernel.share * count * read

    variant, width = _variant(kernel), DTYPE_BYTES[kernel.dtype]
    decoding = all(queries <= most_stacked for _, queries, _ in kernel.requests)
    flags = (decoding, kernel.backward, kernel.masked, kernel.serving, _has_narrow_cache(kernel))
    key_bytes = kernel.key_bytes or 2 * head_dim * width
    work = _Work(
        blocks=max(blocks, 1),
        scores=max(scores, 1),
        visits=max(visits, 1),
        longest=longest,
        head_dim=head_dim,
        key_bytes=key_bytes,
        cache_bytes=keys_read * kv_heads * key_bytes,
        new_key_bytes=tokens * kv_heads * key_bytes,
        query_bytes=tokens * heads * head_dim * width,
        window_heads=heads / kv_heads if kernel.window and not (variant or _has_narrow_cache(kernel)) else 1,
        without_window=max(unwindowed / max(scores, 1), 1),
    )
    return (_Kind(kernel.dtype, kernel.library, variant, *flags),), work


def price_attention(gpu: Gpu, columns: Array, kind: _Kind) -> GroupCost:
    work, fitted = _Work(*columns), gpu.fitted
    compute, memory = _compute_seconds(gpu, kind, work), _memory_seconds(gpu, kind, work)
    by_parts = kind.backward and _is_asynchronous(gpu, kind)
    if by_parts:
        compute, memory = compute * _BACKWARD_ARITHMETIC, memory * _BACKWARD_TRAFFIC

    start_us = fitted["attention.start_us"]
    if kind.variant:
        start_us *= fitted[f"{kind.variant}_attention.start_cost"]
    if gpu.serving and not kind.decoding:
        start_us *= fitted["plain_attention.prefill_start_cost"]
    seconds = soft_max(compute, memory, 3) + start_us * MICRO
    if gpu.serving:  # a kernel of its own copies the new keys into the cache
        copying = fitted["fp8_cache.copying_cost"] if kind.narrow_cache else 1
        seconds = seconds + gpu.traffic_seconds(2 * work.new_key_bytes) * fitted["cache_write.cost"] * copying
    if kind.backward and not by_parts:
        seconds = seconds * fitted["attention.backward_cost"]
    if kind.library == "flash1":
        seconds = seconds * (_FLASH_1_BACKWARD if kind.backward else _FLASH_1_FORWARD)
    return GroupCost(seconds, compute > memory, gpu.host_seconds("attention"))


def _compute_seconds(gpu: Gpu, kind: _Kind, work: _Work) -> Array:
    fitted, count, family = gpu.fitted, gpu.device.multiprocessors, f"{kind.variant or 'plain'}_attention"
    # In fp32 the kernel ignores the TF32 switch.
    unit = gpu.runs_as("fp32" if kind.dtype == "tf32" else kind.dtype)
    flops_per_score = 4 * round_up(work.head_dim, 32)
    per_score = _cycles_per_score(gpu, kind, unit, flops_per_score)
    per_block: Amount = fitted["attention.decode_block_cycles" if kind.decoding else "attention.block_cycles"]
    repeats: Amount = 1
    if kind.variant == "sparse" or (gpu.serving and kind.decoding):
        # A block of few heads takes as long as the lowest tile that the kernel has.
        rows = work.scores / work.visits
        per_score = per_score * soft_max(rows, fitted[f"{family}.least_rows"], 4) / rows
        # With a window, FlashAttention 2 goes through the keys once for each head.
        repeats = 1 + (work.window_heads - 1) * fitted["plain_attention.window_repeats_share"]
    if kind.variant == "triton" and not kind.decoding:  # it may visit the keys outside its window, only to mask them
        per_score = per_score * (1 + (work.without_window - 1) * fitted["triton_attention.unskipped_share"])
    if gpu.serving and not kind.decoding:  # a block loads its queries and stores its results
        per_block = per_block * (work.head_dim / _USUAL_HEAD) ** fitted["plain_attention.block_exponent"]

    cycles = repeats * (work.scores * per_score + work.blocks * per_block) / count
    if kind.masked or not kind.decoding:
        cycles = soft_max(cycles, work.longest * per_score + per_block, 3)
    elif gpu.serving:  # the keys are split among idle multiprocessors, but only into so many parts
        cycles = soft_max(cycles, work.longest * per_score / fitted[f"{family}.splits"], 3)
    if gpu.serving or kind.variant:  # each block loads its keys for itself, through the L2 cache
        loaded = repeats * work.visits * work.key_bytes
        cycles = soft_max(cycles, loaded / count / fitted[f"{family}.load_bytes_per_cycle"], 3)
    return gpu.throttled(cycles / gpu.cycles_per_second, work.scores * flops_per_score, unit)


def _memory_seconds(gpu: Gpu, kind: _Kind, work: _Work) -> Array:
    fitted, phase = gpu.fitted, "decode" if kind.decoding else "prefill"
    # In a model, other layers have pushed the keys out of the cache. In a timing loop they may stay.
    cached = min(1.0, fitted["attention.cached_keys_share"])
    seconds = cached * gpu.traffic_seconds(work.cache_bytes) + (1 - cached) * gpu.resident_seconds(work.cache_bytes)
    seconds = seconds + gpu.traffic_seconds(2 * work.query_bytes)
    seconds = seconds * fitted["attention.decode_traffic" if kind.decoding else "attention.traffic"]
    return seconds * fitted[f"{kind.variant}_attention.{phase}_memory_cost"] if kind.variant else seconds


def _is_asynchronous(gpu: Gpu, kind: _Kind) -> bool:
    """Like the engines' kernels, these overlap their loads, products and softmax, where the chip can."""
    is_tuned = kind.library in (*_TUNED_LIBRARIES, "sdpa") or kind.variant == "sparse"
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
