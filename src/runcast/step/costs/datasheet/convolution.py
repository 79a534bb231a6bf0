"""Convolutions: implicit matrix products, except for depthwise ones, plus the library's own layout changes."""

from math import prod
from typing import Any

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES, Convolution, is_own_kernel
from runcast.step.costs.datasheet.depthwise import price_depthwise
from runcast.step.costs.datasheet.gpu import MICRO, Amount, Array, Gpu, GroupCost, round_up
from runcast.step.costs.datasheet.matmul import overlap, product_seconds


def _shape_class(kernel: Convolution) -> str:
    """Libraries have separate kernels for each."""
    per_group = kernel.in_channels // kernel.groups
    if kernel.groups > 1:
        return "own depthwise" if is_own_kernel(kernel) else "depthwise" if per_group == 1 else "grouped"
    if per_group <= 4 and len(kernel.window) <= 2:
        return "stem"
    return "pointwise" if prod(kernel.window) == 1 else "dense"


def _falls_back(groups: Amount, ins: Amount, outs: Amount) -> Any:
    """With channels last, cuDNN 8 takes the gradients of few or uneven groups with plain loops."""
    return (groups < 8) | (ins != outs)


def has_dated_price(kernel: Convolution) -> bool:
    backward = kernel.which != "forward" and (kernel.channels_last or kernel.compiled)
    slow = _falls_back(kernel.groups, kernel.in_channels, kernel.out_channels)
    return backward and slow and _shape_class(kernel) == "grouped"


def describe_convolution(kernel: Convolution) -> tuple[tuple[object, ...], tuple[float, ...]]:
    group = (kernel.dtype, _shape_class(kernel), kernel.channels_last or kernel.compiled, kernel.which)
    sizes = (
        *(kernel.batch, kernel.groups, kernel.in_channels // kernel.groups, kernel.out_channels // kernel.groups),
        *(prod(kernel.in_size), prod(kernel.out_size), prod(kernel.window), prod(kernel.stride)),
    )
    return group, tuple(max(size, 1) for size in sizes)


def price_convolution(gpu: Gpu, columns: Array, dtype: str, shape: str, channels_last: bool, which: str) -> GroupCost:
    if shape.endswith("depthwise"):
        return price_depthwise(gpu, columns, dtype, shape != "depthwise", channels_last, which)
    batch, groups, ins, outs, in_pixels, out_pixels, window, stride = columns
    fitted, unit, width = gpu.fitted, gpu.runs_as(dtype), DTYPE_BYTES[dtype]
    matrix_cores = unit not in ("fp32", "fp64")
    flops = 2 * batch * groups * out_pixels * ins * outs * window

    # Matrix cores take channels in whole vectors.
    vector = 16 / width if matrix_cores else 1
    padded_ins = round_up(ins, vector / 2 if shape == "stem" and matrix_cores else vector)
    padded_outs = round_up(outs, vector)
    m, n, k = {
        "forward": (batch * out_pixels, padded_outs, padded_ins * window),
        "input_gradient": (batch * in_pixels, padded_ins, padded_outs * np.maximum(window / stride, 1)),
        "weight_gradient": (padded_ins * window, padded_outs, batch * out_pixels),
    }[which]
    compute = product_seconds(gpu, unit, groups, m, n, k)
    compute = compute * fitted[f"convolution.{shape}_{'matrix' if matrix_cores else 'scalar'}_cost"]
    if shape == "grouped" and matrix_cores:
        # Kernels that take several groups at once exist only for a few group widths.
        supported = (ins == outs) & np.isin(ins, (4, 8, 16, 32))
        compute = compute * np.where(supported, fitted["convolution.packed_groups_cost"], 1)
        odd = fitted["convolution.odd_groups_last_cost" if channels_last else "convolution.odd_groups_first_cost"]
        compute = compute * np.where(supported | (ins % 32 == 0), 1, odd)
    if not matrix_cores and shape == "dense":  # Winograd's method saves multiplications
        saving = np.where((window == 9) & (stride == 1), fitted["convolution.winograd_cost"], 1)
        compute, flops = compute * saving, flops * np.minimum(saving, 1)
    if not matrix_cores and width == 2:
        compute = compute * fitted["convolution.widening_cost"]
    if which != "forward":
        compute = compute * fitted[f"convolution.{which}_cost"]
        if shape == "grouped":
            compute = compute * fitted[f"convolution.grouped_{'last' if channels_last else 'first'}_backward_cost"]
        if shape == "grouped" and channels_last:
            direct = gpu.busy_seconds(flops / 2 * fitted["convolution.direct_mac_cycles"])
            compute = np.where(_falls_back(groups, ins, outs), np.maximum(direct, compute), compute)

    inputs, outputs = batch * groups * in_pixels * width, batch * groups * out_pixels * width
    weights = groups * ins * outs * window * width
    touched = inputs * padded_ins * np.minimum(window / stride, 1) + outputs * padded_outs
    memory = (gpu.traffic_seconds(touched) + gpu.dram_seconds(weights)) * fitted[f"convolution.{shape}_traffic"]
    seconds = overlap(gpu, "convolution", unit, flops, compute, memory)

    host = gpu.host_seconds("convolution" if which == "forward" else "convolution_backward")
    if matrix_cores:
        # Matrix cores want channels last and padded, so anything else is copied on the way in and out.
        copy_in = np.where(channels_last & (ins == padded_ins), 0, inputs * (ins + padded_ins))
        copy_out = np.where(channels_last & (outs == padded_outs), 0, outputs * (outs + padded_outs))
        copy_weights = 0 if channels_last or shape == "pointwise" else 2 * weights
        copying = gpu.traffic_seconds(copy_in + copy_out + copy_weights) * fitted["convolution.copied_share"]
        copying = copying + np.where(copying > 0, 2 * fitted["launch.gap_us"] * MICRO, 0)
        if shape == "pointwise" and which != "weight_gradient" and not channels_last:
            # Each image is a matrix already, if its rows are aligned.
            direct = (stride == 1) & (out_pixels % vector == 0)
            copying = copying * np.where(direct, fitted["convolution.direct_copy_share"], 1)
            copying = copying * np.where(direct | (stride > 1), 1, fitted["convolution.unaligned_copy_share"])
        seconds = seconds + copying
        if not channels_last and shape != "pointwise":
            host = host + gpu.host_seconds("layout_copies")
    elif channels_last:
        seconds = seconds + gpu.traffic_seconds(2 * touched)
    return GroupCost(seconds, compute > memory, host)
