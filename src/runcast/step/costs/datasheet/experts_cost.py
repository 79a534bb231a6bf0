"""A layer's routed experts in fused kernels: two grouped products, and the sorting and summing round them."""

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES, Experts
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost, round_up, soft_max
from runcast.step.costs.datasheet.matmul import scaled_format

_TILE_ROWS = np.array([16.0, 32, 64, 128])[:, None]
_TILE_COLUMNS = 128
_ACTIVATION_BYTES = 2


def format_of(kernel: Experts) -> str:
    """The family of kernels that runs it."""
    if scaled := scaled_format(kernel.dtype, kernel.scaling):
        four_bit_weights = DTYPE_BYTES[kernel.weight_dtype or kernel.dtype] < 1
        return "w4a8" if four_bit_weights and scaled != "fp4" else scaled
    if kernel.weight_dtype:
        return "mxfp4" if kernel.weight_dtype == "mxfp4" else "marlin"
    return "half"


def describe_experts(kernel: Experts) -> tuple[tuple[object, ...], tuple[float, ...]]:
    rows = max(kernel.rows, 1)
    reached = min(max(kernel.reached, 1), rows)
    rows_elsewhere = max(kernel.tokens * kernel.chosen - rows, 0)
    weight_bytes = DTYPE_BYTES[kernel.weight_dtype or kernel.dtype] * kernel.weight_size
    sizes = (max(kernel.hidden, 1), max(kernel.width, 1), 2 if kernel.gated else 1, weight_bytes)
    return (kernel.dtype, format_of(kernel), kernel.library), (
        max(kernel.tokens, 1),
        rows,
        rows_elsewhere,
        reached,
        *sizes,
    )


def price_experts(gpu: Gpu, columns: Array, dtype: str, family: str, library: str) -> GroupCost:
    tokens, rows, rows_elsewhere, reached, hidden, width, projections_up, weight_bytes = columns
    fitted, unit = gpu.fitted, gpu.runs_as(dtype)
    # Both products at once: the first goes up from the hidden size, and the second comes down to it.
    n, k = np.stack([projections_up * width, hidden]), np.stack([hidden, width])
    if family in ("mxfp4", "w4a8"):  # their weights are stored in whole tiles
        n, k = round_up(n, _TILE_COLUMNS), round_up(k, _TILE_COLUMNS)
    # On Blackwell, DeepGEMM has the matrix cores apply the blocks' scales. Its timings follow those of plain fp8.
    arithmetic = "fp8" if library == "deepgemm" else family
    compute = _product_seconds(gpu, unit, arithmetic, rows, reached, n, k)
    weights = (reached * n * k * weight_bytes).sum(axis=0)
    memory = gpu.resident_seconds(weights) * fitted["experts.traffic"] * fitted[f"{family}_experts.traffic"]
    start = fitted["experts.start_us"] * fitted[f"{family}_experts.start_cost"] * MICRO
    if library == "triton":
        compute = compute * fitted["triton_experts.half_cost" if family == "half" else "triton_experts.narrow_cost"]
        memory, start = memory * fitted["triton_experts.memory_cost"], start * fitted["triton_experts.start_cost"]
    products = soft_max(compute, memory, fitted["experts.overlap"])

    # The tokens are read and their sums written. Each row's results are written, and read again by the next kernel.
    row_elements = 2 * hidden + 2 * (projections_up + 1) * width
    passed_rows = rows + rows_elsewhere * fitted["experts.elsewhere_share"]
    moved = _ACTIVATION_BYTES * (2 * tokens * hidden + passed_rows * row_elements)
    around = gpu.traffic_seconds(moved) * fitted["experts.rows_cost"] * fitted[f"{arithmetic}_experts.rows_cost"]
    return GroupCost(products + around + start, compute > memory, 3 * gpu.host_seconds("matmul"))


def _product_seconds(gpu: Gpu, unit: str, family: str, rows: Array, reached: Array, n: Array, k: Array) -> Array:
    """The arithmetic of both products, at the best height of a tile. `n` and `k` are [product, kernel]."""
    fitted, count = gpu.fitted, gpu.device.multiprocessors
    # Experts get unequal numbers of rows, so the last tile of each is partly empty.
    row_tiles = reached * soft_max(1, rows / reached / _TILE_ROWS + fitted["experts.padding_tiles"], 4)
    tiles = row_tiles[:, None] * np.ceil(n / _TILE_COLUMNS)  # [height, product, kernel]
    heights = _TILE_ROWS[:, None]

    flops_per_cycle = gpu.peak(unit) / count / gpu.cycles_per_second * fitted["experts.efficiency"]
    cost = fitted["unpacking.cost"] if family == "marlin" else 1
    # Loading a tile's weights takes as long as multiplying so many more rows would.
    step = 2 * (heights + fitted["experts.feed_rows"]) * _TILE_COLUMNS / flops_per_cycle
    step = step * cost * fitted[f"{family}_experts.cost"]
    depth = round_up(k, 64)
    cycles = tiles / count * (depth * step + fitted["experts.tile_cycles"])
    # With few tiles, the product lasts as long as one of them takes to walk its depth.
    cycles = soft_max(cycles, depth * fitted["experts.depth_cycles"], 2).sum(axis=1).min(axis=0)
    flops = 2 * rows * (n * k).sum(axis=0)
    return np.maximum(gpu.throttled(cycles / gpu.cycles_per_second, flops, unit), flops / gpu.peak(unit))
