"""The indexer of sparse attention: a product of each query with every earlier key, and a top-k of the scores."""

from runcast.runtimes.kernels import DTYPE_BYTES, Indexer
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost, soft_max

_SCORE_BYTES = 4
# The scores are made again, and the queries and the keys each get a gradient.
_BACKWARD_PRODUCTS = 3


def describe_indexer(kernel: Indexer) -> tuple[tuple[object, ...], tuple[float, ...]]:
    pairs = kernel.pairs
    if kernel.backward:  # only the keys that were chosen get a gradient
        pairs = min(pairs, sum(count * queries for count, queries, _ in kernel.requests) * kernel.selected)
    key_bytes = sum(count * keys for count, _, keys in kernel.requests) * kernel.head_dim * DTYPE_BYTES[kernel.dtype]
    return (kernel.dtype, kernel.backward), (max(pairs, 1), max(kernel.heads * kernel.head_dim, 1), max(key_bytes, 1))


def price_indexer(gpu: Gpu, columns: Array, dtype: str, backward: bool) -> GroupCost:
    pairs, width, key_bytes = columns
    fitted, unit = gpu.fitted, gpu.runs_as(dtype)
    flops = 2 * pairs * width * (_BACKWARD_PRODUCTS if backward else 1)
    compute = gpu.throttled(flops / gpu.peak(unit) / fitted["indexer.efficiency"], flops, unit)
    memory = gpu.dram_seconds(key_bytes) + gpu.traffic_seconds(pairs * _SCORE_BYTES)
    choosing = gpu.busy_seconds(pairs * fitted["indexer.top_k_cycles"])
    seconds = soft_max(compute, memory, 3) + choosing + fitted["indexer.start_us"] * MICRO
    return GroupCost(seconds, compute > memory, 2 * gpu.host_seconds("attention"))
