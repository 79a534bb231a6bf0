"""Kernels that mostly move memory. Each is bound by its bytes, or by the instructions that it issues per element."""

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES, MemoryBoundKernel
from runcast.step.costs.datasheet.gpu import Array, Gpu, GroupCost, soft_max

_TRANSCENDENTAL = {"gelu", "tanh", "sigmoid", "silu", "mish", "exp", "erf", "log", "softplus", "elu", "sin", "cos"}
_WARP_ROW = 1024  # the longest row that one warp keeps in registers
_UNROLLED_ROW = 8  # a compiler turns a shorter reduction into plain arithmetic
# Kinds whose kernels differ by layout, and kinds that work row by row.
_BY_LAYOUT = ("batch_norm", "pool", "average_pool")
_BY_ROW = ("reduce", "softmax", "long_softmax", "layer_norm", "group_norm", "batch_norm", "sort", "fused_rows")
_BLOCK_FOR_EACH_ROW = ("long_softmax", "layer_norm", "group_norm")


def _routine(kernel: MemoryBoundKernel) -> str:
    """The family of GPU kernels that runs it."""
    kind: str = kernel.kind
    name = kernel.name.strip("_").removesuffix("_backward")
    if kind == "elementwise":
        return "power_function" if name == "pow" else "transcendental" if name in _TRANSCENDENTAL else kind
    if kind == "softmax" and kernel.row_length > _WARP_ROW:
        return "long_softmax"
    if kind == "layer_norm" and "group" in name:
        return "group_norm"
    if kind == "pool" and "upsample" in name:
        return "interpolate" if "linear" in name or "cubic" in name else "resample"
    if kind == "fused" and name == "short_convolution":
        return name
    if kind == "fused" and name == "pool":
        return "fused_pool"
    if kind == "batch_norm" and kernel.plane == 1:  # [rows, channels] has its channels last
        return "batch_norm_last"
    if kind == "fused" and kernel.row_length >= _UNROLLED_ROW:
        return "fused_reduce" if kernel.written_bytes * 8 < kernel.read_bytes else "fused_rows"
    if kind == "pool" and "max" not in name:
        kind = "average_pool"
    return f"{kind}_last" if kind in _BY_LAYOUT and kernel.channels_last else kind


def describe_memory_bound(kernel: MemoryBoundKernel) -> tuple[tuple[object, ...], tuple[float, ...]]:
    routine = _routine(kernel)
    elements, row = max(kernel.elements, 1), max(kernel.row_length, 1)
    rows = max(elements // row, 1)
    if routine == "softmax":  # rows are padded to a power of two
        elements, row = elements // row << (row - 1).bit_length(), 1 << (row - 1).bit_length()
    elif routine.removeprefix("average_").startswith("pool"):  # each result visits its window
        elements = max(elements, int(kernel.written_bytes / DTYPE_BYTES.get(kernel.dtype, 4)) * row)
    elif routine == "batch_norm":
        row = kernel.plane or row
    elif routine == "interpolate":
        routine, row = ("interpolate", kernel.plane) if kernel.plane and not kernel.channels_last else ("resample", 1)
    backward = kernel.backward and kernel.kind in ("batch_norm", "layer_norm", "pool")
    # Frozen weights, or none, get no gradient.
    sums_rows = routine == "layer_norm" and backward and kernel.written_bytes > elements * DTYPE_BYTES[kernel.dtype]
    return (routine, backward, sums_rows), (kernel.read_bytes, max(kernel.written_bytes, 1), elements, row, rows)


def price_memory_bound(gpu: Gpu, columns: Array, routine: str, backward: bool, sums_rows: bool) -> GroupCost:
    read, written, elements, row, rows = columns
    fitted = gpu.fitted
    cycles = elements * fitted[f"{routine}.cycles"]
    if routine in _BY_ROW:
        cycles = cycles + elements / row * fitted[f"{routine}.row_cycles"]
    if sums_rows:  # a second kernel sums the weights' gradients over the rows
        cycles = cycles + elements / row * fitted["layer_norm.backward_row_cycles"]
    if routine == "sort":
        cycles = cycles * np.log2(row + 1)
    compute = gpu.busy_seconds(cycles) * fitted["stream.issue_cost"]
    if routine == "interpolate" and not backward:
        # There is one thread for each pixel, and it visits every channel of every image in turn.
        one_thread = gpu.busy_seconds(elements / row * fitted["interpolate.turn_cycles"]) * gpu.device.multiprocessors
        compute = soft_max(compute, one_thread, 4)
    # Plain elementwise kernels define the bandwidth that can be reached.
    passes = 1 if routine in ("elementwise", "transcendental", "power_function") else fitted[f"{routine}.traffic"]
    memory = gpu.traffic_seconds(read + written) * passes
    seconds = soft_max(compute, memory, fitted["stream.overlap"])
    if routine in _BLOCK_FOR_EACH_ROW or (routine == "batch_norm" and backward):
        # With few rows, or few channels to take statistics of, most multiprocessors idle.
        one_block = (read + written) / rows / fitted["stream.block_bytes_per_cycle"] * gpu.device.multiprocessors
        seconds = soft_max(seconds, gpu.busy_seconds(one_block), 4)
    if backward:
        seconds = seconds * fitted[f"{routine}.backward_cost"]
    return GroupCost(seconds, False, gpu.host_seconds("norm" if "norm" in routine else "operator"))
