"""Dispatch and combine: each token's copies go straight to the devices of its experts, over the slowest tier."""

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES, ExpertExchange
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost


def describe_exchange(kernel: ExpertExchange) -> tuple[tuple[object, ...], tuple[float, ...]]:
    sent_bytes = max(kernel.tokens, 1) * kernel.hidden * DTYPE_BYTES[kernel.dtype]
    return (kernel.low_latency,), (sent_bytes, max(kernel.chosen, 1), max(kernel.devices, 1), kernel.stride)


def price_exchange(gpu: Gpu, columns: Array, low_latency: bool) -> GroupCost:
    sent_bytes, chosen, devices, stride = columns
    fitted = gpu.fitted
    transfer, inner = np.zeros_like(sent_bytes), np.ones_like(sent_bytes)
    for tier in gpu.cluster.tiers:
        members = np.clip(np.floor(tier.devices / stride), inner, devices)
        if low_latency:  # a copy for each expert
            copies = chosen * (members - inner) / devices
        else:  # one copy for each node or device that holds any of the token's experts
            copies = (members / inner - 1) * (1 - (1 - inner / devices) ** chosen) * devices / members
        rate = tier.bytes_per_second * fitted["exchange.efficiency"]
        transfer = np.maximum(transfer, sent_bytes * copies / rate)
        inner = members
    return GroupCost(transfer + fitted["exchange.start_us"] * MICRO, False, gpu.host_seconds("collective"))
