"""Matrix products: the best of a library's tile shapes, in waves over the multiprocessors."""

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES, Matmul, Recurrent, Scaling
from runcast.step.costs.datasheet.gpu import MICRO, Amount, Array, Gpu, GroupCost, round_up, soft_max

# The longer side of a tile lies along the longer side of the result.
_MATRIX_TILES = np.array([(256, 128), (128, 128), (128, 64), (64, 64), (128, 32), (64, 16)], float).T[:, :, None]
_SCALAR_TILES = np.array([(128, 128), (128, 64), (128, 32), (32, 32), (128, 4)], float).T[:, :, None]
_REFERENCE_FLOPS_PER_CYCLE = 2048  # of one multiprocessor
_VECTOR_BYTES = 16
_LEAST_ROWS = 16  # of a matrix-core instruction


def product_seconds(
    gpu: Gpu,
    unit: str,
    batch: Amount,
    m: Array,
    n: Array,
    k: Array,
    *,
    alignment: Amount = _VECTOR_BYTES,
    step_cost: float = 1.0,
) -> Array:
    """Arithmetic and on-chip traffic alone.

    `alignment` is the bytes that one load can fetch, and `step_cost` a factor on the inner loop.
    """
    fitted, count = gpu.fitted, gpu.device.multiprocessors
    scalar = unit in ("fp32", "fp64")
    kind = "scalar" if scalar else "matrix"
    long, short = _SCALAR_TILES if scalar else _MATRIX_TILES
    flops_per_cycle = gpu.peak(unit) / count / gpu.cycles_per_second
    width = DTYPE_BYTES[unit]

    # Each step along k multiplies one column by one row, and both must be loaded first.
    multiply = 2 * long * short / (flops_per_cycle * fitted[f"{kind}.efficiency"])
    feed: Amount = fitted[f"{kind}.feed_bytes_per_cycle"]
    if scalar:
        multiply = multiply * np.where((short < 128) & (batch > 1), fitted["scalar.narrow_batched_cost"], 1)
    else:
        feed *= (flops_per_cycle * width / 2 / _REFERENCE_FLOPS_PER_CYCLE) ** fitted["matrix.feed_exponent"]
        narrow = fitted["matrix.unaligned_bytes_per_cycle"] * np.sqrt(alignment / 2)
        feed = np.where(alignment < _VECTOR_BYTES, np.minimum(narrow, feed), feed)
    step = soft_max(multiply, (long + short) * width / feed, 4) * step_cost

    tiles = batch * np.ceil(np.maximum(m, n) / long) * np.ceil(np.minimum(m, n) / short)
    # With fewer tiles than multiprocessors, k is split among them, at the price of adding up the parts.
    splits = np.maximum(np.minimum(count / tiles, k / fitted["split.least_depth"]), 1)
    ends = fitted[f"{kind}.start_cycles"] + long * short * fitted[f"{kind}.store_cycles"]
    if not scalar:  # unaligned rows get older kernels, with no small tiles and narrow stores
        ends = ends * np.where(alignment < _VECTOR_BYTES, fitted["matrix.unaligned_ends_cost"], 1)
    depth = round_up(k, 8 if scalar else 32)
    whole = gpu.waves(tiles) * (depth * step + ends)
    split = np.where(splits > 1, depth / splits * step + ends + fitted[f"{kind}.split_cycles"], np.inf)
    cycles = np.minimum(whole, split).min(axis=0)
    return gpu.throttled(cycles / gpu.cycles_per_second, 2 * batch * m * n * k, unit)


def overlap(gpu: Gpu, family: str, unit: str, flops: Array, compute: Array, memory: Array) -> Array:
    """Whatever was fitted, nothing beats the datasheet peak."""
    floor = flops / (gpu.peak(unit) * (max(1, gpu.clock_share) if gpu.clock_mhz else 1))
    return np.maximum(soft_max(compute, memory, gpu.fitted[f"{family}.overlap"]), floor)


def describe_matmul(kernel: Matmul) -> tuple[tuple[object, ...], tuple[float, ...]]:
    batch, m, n, k = kernel.batch, kernel.m, kernel.n, kernel.k
    # Rows of k and of n elements must start on a vector boundary. A matrix-vector product has its own kernels.
    rows = k if min(m, n) == 1 else k | n
    alignment = min(_VECTOR_BYTES, (rows & -rows) * DTYPE_BYTES[kernel.dtype]) if rows else _VECTOR_BYTES
    if kernel.grouped:  # an expert's rows are padded, wherever they lie in the product
        alignment = _VECTOR_BYTES
    formats = (kernel.dtype, kernel.weight_dtype, kernel.shared, kernel.weight_size, kernel.narrow_input)
    group = (*formats, kernel.scaling, kernel.grouped)
    return group, (max(batch, 1), max(m, 1), max(n, 1), max(k, 1), alignment, kernel.layout == "tn")


def price_matmul(
    gpu: Gpu,
    columns: Array,
    dtype: str,
    weight_dtype: str | None = None,
    shared: bool = False,
    weight_size: float = 1.0,
    narrow_input: bool = False,
    scaling: Scaling = "tensor",
    grouped: bool = False,
) -> GroupCost:
    batch, m, n, k, alignment, by_columns = columns
    fitted, unit, width = gpu.fitted, gpu.runs_as(dtype), DTYPE_BYTES[dtype]
    scaled = scaled_format(dtype, scaling)
    step_cost = fitted[f"{scaled}_matmul.cost"] if scaled else 1
    if grouped:
        step_cost *= fitted["grouped_matmul.cost"]
    compute = product_seconds(gpu, unit, batch, m, n, k, alignment=alignment, step_cost=step_cost)
    if unit in ("fp32", "fp64"):
        compute = compute * fitted["scalar.weight_gradient_cost"] ** by_columns
    if scaled and gpu.serving:  # these kernels seldom split the depth, so one tile walks all of it
        compute = soft_max(compute, k * fitted[f"{scaled}_matmul.depth_cycles"] / gpu.cycles_per_second, 4)
    weights_count = (1 if shared else batch) * k * n
    weights = weights_count * DTYPE_BYTES[weight_dtype or dtype] * weight_size
    activations = batch * m * (k * width + n * max(width, 2))
    memory = (gpu.resident_seconds(weights) + gpu.traffic_seconds(activations)) * fitted["matmul.traffic"]
    if scaled:
        memory = memory * fitted[f"{scaled}_matmul.traffic"]
    elif weight_dtype:
        compute = _unpacking_seconds(gpu, unit, compute, (batch, m, n, k), weights + weights_count * width)
        memory = memory * fitted["matmul.unpack_cost"]
    seconds = overlap(
        gpu, "scalar" if unit in ("fp32", "fp64") else "matrix", unit, 2 * batch * m * n * k, compute, memory
    )
    seconds = seconds + fitted["matmul.ramp_us"] * MICRO * memory / (memory + fitted["matmul.ramp_us"] * MICRO)
    if scaled and gpu.serving:
        seconds = seconds + fitted[f"{scaled}_matmul.start_us"] * MICRO
    if width <= 1 and not narrow_input:  # a kernel of its own scales and narrows the activations first
        seconds = seconds + gpu.traffic_seconds(batch * m * k * fitted["matmul.narrowing_bytes"])
        seconds = seconds + fitted["matmul.narrowing_us"] * MICRO
    host = gpu.host_seconds("matmul") + (gpu.host_seconds("unpack") if weight_dtype and not scaled else 0)
    # With so few rows, the tiles only wait for the weights to arrive.
    return GroupCost(seconds, (compute > memory) & (np.minimum(m, n) > _LEAST_ROWS), host)


def scaled_format(dtype: str, scaling: Scaling) -> str:
    """The family of kernels that multiply narrow numbers and apply their scales. Empty for wider arithmetic."""
    if dtype == "fp4":
        return "fp4"
    if dtype in ("fp8", "int8"):
        return "fp8" if scaling == "tensor" else "block"
    return ""


def _unpacking_seconds(gpu: Gpu, unit: str, plain: Array, sizes: tuple[Array, ...], widened_bytes: Array) -> Array:
    """A kernel such as Marlin widens the weights in registers, and deals them evenly to the multiprocessors.

    Outside serving engines, libraries widen them all in memory for the ordinary product, where that is quicker.
    """
    batch, m, n, k = sizes
    flops = 2 * batch * round_up(m, _LEAST_ROWS) * n * k
    even = gpu.throttled(flops / (gpu.peak(unit) * gpu.fitted["matrix.efficiency"]), flops, unit)
    fused = np.where(m <= 4 * _LEAST_ROWS, even, np.maximum(even, plain))
    if gpu.serving:
        return np.asarray(fused * gpu.fitted["unpacking.cost"])
    return np.asarray(np.minimum(fused * gpu.fitted["matmul.unpack_cost"], plain + gpu.dram_seconds(widened_bytes)))


def describe_recurrent(kernel: Recurrent) -> tuple[tuple[object, ...], tuple[float, ...]]:
    sizes = (kernel.batch, kernel.steps, kernel.input_size, kernel.hidden_size, kernel.gates)
    return (kernel.dtype, kernel.backward), tuple(max(size, 1) for size in sizes)


def price_recurrent(gpu: Gpu, columns: Array, dtype: str, backward: bool) -> GroupCost:
    """One product over all inputs, then a product and a gate kernel for each step in turn."""
    batch, steps, inputs, hidden, gates = columns
    ones = np.ones_like(batch)

    def product(m: Array, k: Array) -> Array:
        return price_matmul(gpu, np.stack([ones, m, gates * hidden, k, ones * _VECTOR_BYTES, 0 * ones]), dtype).seconds

    gating = gpu.traffic_seconds(batch * hidden * DTYPE_BYTES[dtype] * (gates + 2) * gpu.fitted["recurrent.traffic"])
    step = product(batch, hidden) + gating + 2 * gpu.fitted["launch.gap_us"] * MICRO
    passes = 2 if backward else 1
    host = gpu.host_seconds("convolution") + steps * gpu.host_seconds("recurrent_step")
    return GroupCost((product(batch * steps, inputs) + steps * step) * passes, True, host * passes)
