"""Fused attention: blocks of queries that each walk over their keys."""

from math import ceil

from runcast.runtimes.kernels import DTYPE_BYTES, Attention, keys_seen
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost, round_up, soft_max

_QUERY_BLOCK, _KEY_BLOCK = 128, 64
_LEAST_ROWS = 16  # of a matrix-core instruction
# FlashAttention 3's, against its forward pass. It has five products for two, at about 7/8 of the rate. Its three
# kernels move 17 tensors for four, with the query's gradient in fp32 counted twice.
_BACKWARD_ARITHMETIC, _BACKWARD_TRAFFIC = 5 / 2 * 8 / 7, 17 / 4


def _keys_walked(queries: int, keys: int, causal: bool, window: int, compression: int) -> float:
    """The mean over a request's blocks of queries. Blocks of keys that are wholly masked are skipped."""
    reach = min(window or keys, keys)
    if not causal and not window:
        return ceil(keys / _KEY_BLOCK) * _KEY_BLOCK
    seen = keys_seen(queries, keys, compression, reach) if causal else reach
    return min(seen + (min(queries, _QUERY_BLOCK) / compression + _KEY_BLOCK) / 2, ceil(keys / _KEY_BLOCK) * _KEY_BLOCK)


def describe_attention(kernel: Attention) -> tuple[tuple[object, ...], tuple[float, ...]]:
    heads, kv_heads = max(kernel.heads, 1), max(kernel.kv_heads, 1)
    blocks = scores = query_rows = key_rows = longest = 0.0
    for count, queries, keys in kernel.requests:
        queries, keys = max(queries, 1), max(keys, 1)
        # When decoding, the heads that share keys are stacked into one block.
        stacked = queries == 1 and not kernel.masked
        rows, lanes = (ceil(heads / kv_heads), kv_heads) if stacked else (queries, heads)
        if kernel.selected:  # each query has keys of its own, so its heads make up a block
            rows, lanes = ceil(heads / kv_heads), kv_heads * queries
        block = _LEAST_ROWS if rows <= _LEAST_ROWS and not kernel.masked else 64 if rows <= 64 else _QUERY_BLOCK
        walked = _keys_walked(queries, keys, kernel.causal, kernel.window, kernel.compression)
        if kernel.selected:
            walked = max(keys_seen(queries, keys, kernel.compression, kernel.selected), _KEY_BLOCK)
            keys = min(keys, queries * kernel.selected)
        blocks += count * lanes * ceil(rows / block)
        scores += count * lanes * ceil(rows / block) * block * walked
        longest = max(longest, block * walked)
        query_rows += count * heads * queries
        key_rows += count * kv_heads * min(keys, (kernel.window or keys) + queries - 1)
    blocks, scores, query_rows, key_rows = (each * kernel.share for each in (blocks, scores, query_rows, key_rows))
    decoding = all(queries <= 1 for _, queries, _ in kernel.requests)
    group = (kernel.dtype, decoding, kernel.backward, kernel.masked, kernel.serving, kernel.library)
    key_bytes = key_rows * (kernel.key_bytes or 2 * max(kernel.head_dim, 1) * DTYPE_BYTES[kernel.dtype])
    return group, (max(blocks, 1), max(scores, 1), longest, query_rows, key_bytes, max(kernel.head_dim, 1))


def price_attention(
    gpu: Gpu, columns: Array, dtype: str, decoding: bool, backward: bool, masked: bool, serving: bool, library: str
) -> GroupCost:
    blocks, scores, longest, query_rows, key_bytes, head_dim = columns
    fitted, count = gpu.fitted, gpu.device.multiprocessors
    # Like the engines' kernels, these overlap their loads, products and softmax, where the chip can.
    asynchronous = library in ("flash3", "cudnn") and gpu.device.architecture in ("hopper", "blackwell")
    # In fp32 the kernel ignores the TF32 switch.
    unit = gpu.runs_as("fp32" if dtype == "tf32" else dtype)
    flops_per_score = 4 * round_up(head_dim, 32)
    efficiency = fitted["attention.scalar_efficiency" if unit in ("fp32", "fp64") else "attention.efficiency"]
    multiply = flops_per_score / (gpu.peak(unit) / count / gpu.cycles_per_second * efficiency)
    per_score = soft_max(multiply, fitted["attention.softmax_cycles"], 2)
    if not (serving or asynchronous):
        per_score = per_score * fitted["attention.builtin_cost"]
    if masked:
        per_score = per_score * fitted["attention.masked_cost"] + fitted["attention.mask_cycles"]

    per_block = fitted["attention.decode_block_cycles" if decoding else "attention.block_cycles"]
    cycles = (scores * per_score + blocks * per_block) / count
    if masked or not decoding:  # otherwise the keys are split among idle multiprocessors
        cycles = soft_max(cycles, longest * per_score + per_block, 3)
    compute = gpu.throttled(cycles / gpu.cycles_per_second, scores * flops_per_score, unit)

    width = DTYPE_BYTES[dtype]
    # In a model, other layers have pushed the keys out of the cache. In a timing loop they may stay.
    cached = min(1.0, fitted["attention.cached_keys_share"])
    memory = cached * gpu.traffic_seconds(key_bytes) + (1 - cached) * gpu.dram_seconds(key_bytes)
    memory = memory + gpu.traffic_seconds(2 * query_rows * head_dim * width)
    memory = memory * fitted["attention.decode_traffic" if decoding else "attention.traffic"]
    if backward and asynchronous:
        compute, memory = compute * _BACKWARD_ARITHMETIC, memory * _BACKWARD_TRAFFIC
    seconds = soft_max(compute, memory, 3) + fitted["attention.start_us"] * MICRO
    if backward and not asynchronous:
        seconds = seconds * fitted["attention.backward_cost"]
    return GroupCost(seconds, compute > memory, gpu.host_seconds("attention"))
