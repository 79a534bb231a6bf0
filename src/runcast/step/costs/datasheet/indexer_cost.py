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
    longest = max((keys for _, _, keys in kernel.requests), default=1)
    numbers = (pairs, kernel.heads * kernel.head_dim, key_bytes, longest)
    return (kernel.dtype, kernel.backward), tuple(max(number, 1) for number in numbers)


def price_indexer(gpu: Gpu, columns: Array, dtype: str, backward: bool) -> GroupCost:
    pairs, width, key_bytes, longest = columns
    fitted, unit = gpu.fitted, gpu.runs_as(dtype)
    flops = 2 * pairs * width * (_BACKWARD_PRODUCTS if backward else 1)
    compute = gpu.throttled(flops / gpu.peak(unit) / fitted["indexer.efficiency"], flops, unit)
    memory = gpu.resident_seconds(key_bytes) * fitted["indexer.traffic"] + gpu.traffic_seconds(pairs * _SCORE_BYTES)
    choosing = gpu.busy_seconds(pairs * fitted["indexer.top_k_cycles"])
    # One multiprocessor goes through all of a query's scores.
    choosing = soft_max(choosing, longest * fitted["indexer.row_cycles"] / gpu.cycles_per_second, 2)
    seconds = soft_max(compute, memory, 3) + choosing + fitted["indexer.start_us"] * MICRO
    return GroupCost(seconds, compute > memory, 2 * gpu.host_seconds("attention"))
