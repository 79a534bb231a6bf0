"""A layer's routed experts in fused kernels: two grouped products, and the sorting and summing round them."""

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES, Experts
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost, soft_max

_TILE_ROWS = np.array([16.0, 32, 64, 128])[:, None]
_TILE_COLUMNS = 128


def describe_experts(kernel: Experts) -> tuple[tuple[object, ...], tuple[float, ...]]:
    rows = max(kernel.rows, 1)
    reached = min(max(kernel.reached, 1), rows)
    weight_bytes = DTYPE_BYTES[kernel.weight_dtype or kernel.dtype] * kernel.weight_size
    sizes = (max(kernel.hidden, 1), max(kernel.width, 1), 2 if kernel.gated else 1, weight_bytes)
    return (kernel.dtype,), (max(kernel.tokens, 1), rows, reached, *sizes)


def price_experts(gpu: Gpu, columns: Array, dtype: str) -> GroupCost:
    tokens, rows, reached, hidden, width, first_products, weight_bytes = columns
    fitted, unit = gpu.fitted, gpu.runs_as(dtype)
    weights = (first_products + 1) * hidden * width
    # Each expert's rows are padded to whole tiles, and a low tile uses the matrix cores less well.
    padded = np.maximum(reached * _TILE_ROWS, rows + reached * _TILE_ROWS / 2)
    issued = (padded * (1 + fitted["experts.feed_rows"] / _TILE_ROWS)).min(axis=0)
    flops = 2 * rows * weights
    compute = gpu.throttled(2 * issued * weights / gpu.peak(unit) / fitted["experts.efficiency"], flops, unit)
    memory = gpu.dram_seconds(reached * weights * weight_bytes) * fitted["experts.traffic"]
    around = gpu.traffic_seconds(2 * (2 * tokens * hidden + 2 * rows * (hidden + (first_products + 1) * width)))
    seconds = soft_max(compute, memory, 3) + around + fitted["experts.start_us"] * MICRO
    return GroupCost(seconds, compute > memory, 3 * gpu.host_seconds("matmul"))
