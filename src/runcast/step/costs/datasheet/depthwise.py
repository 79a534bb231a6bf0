"""Depthwise convolutions, which use no matrix cores. They are bound by cycles for each tap, or by memory."""

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES
from runcast.step.costs.datasheet.gpu import Array, Gpu, GroupCost, soft_max


def price_depthwise(gpu: Gpu, columns: Array, dtype: str, own: bool, channels_last: bool, which: str) -> GroupCost:
    batch, channels, _, outs, in_pixels, out_pixels, window, stride = columns
    fitted, width = gpu.fitted, DTYPE_BYTES[dtype]
    widened = width == 2 and gpu.runs_as(dtype) == "fp32"
    kernel = "last" if channels_last else "plain" if own or widened else "first"
    results = batch * channels * outs * out_pixels
    per_tap = fitted[f"depthwise.{kernel}_tap_cycles"] * np.ones_like(window)
    per_result = fitted[f"depthwise.{kernel}_cycles"] * np.ones_like(window)
    threads = results
    if kernel == "last":
        tuned = np.isin(window, (1, 9, 25, 49)) & (outs == 1)
        per_tap = np.where(tuned, per_tap, fitted["depthwise.last_untuned_tap_cycles"])
        per_tap = per_tap * np.where(channels % 8 == 0, 1, fitted["depthwise.unaligned_cost"])
    if kernel == "first":
        per_result = per_result + fitted["depthwise.first_plane_cycles"] / out_pixels
    if kernel != "plain":
        per_tap = per_tap * np.where(stride > 1, fitted[f"depthwise.{kernel}_strided_cost"], 1)
    elif which == "input_gradient":  # a thread for each input tries every tap
        threads = batch * channels * in_pixels
    if widened:
        per_tap = per_tap * fitted["depthwise.widening_cost"]
    compute = gpu.busy_seconds(threads * (per_result + per_tap * window))
    memory = gpu.traffic_seconds((batch * channels * in_pixels + results) * width) * fitted["depthwise.traffic"]
    seconds = soft_max(compute, memory, 3)
    if which != "forward":
        seconds = seconds * fitted[f"depthwise.{kernel}_{which}_cost"]
    return GroupCost(
        seconds, compute > memory, gpu.host_seconds("own_convolution" if kernel == "plain" else "convolution")
    )
