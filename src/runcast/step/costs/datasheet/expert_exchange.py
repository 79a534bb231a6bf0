"""Dispatch and combine: each token's copies go straight to the devices of its experts, over the slowest tier."""

import numpy as np

from runcast.runtimes.kernels import DTYPE_BYTES, ExpertExchange
from runcast.step.costs.datasheet.collectives import mesh_share
from runcast.step.costs.datasheet.gpu import MICRO, Array, Gpu, GroupCost


def describe_exchange(kernel: ExpertExchange) -> tuple[tuple[object, ...], tuple[float, ...]]:
    sent_bytes = max(kernel.tokens, 1) * kernel.hidden * DTYPE_BYTES[kernel.dtype]
    numbers = (max(kernel.tokens, 1), sent_bytes, max(kernel.chosen, 1), max(kernel.devices, 1), kernel.stride)
    return ("low_latency" if kernel.low_latency else "throughput", kernel.direction, kernel.hybrid), numbers


def price_exchange(gpu: Gpu, columns: Array, mode: str, direction: str, hybrid: bool) -> GroupCost:
    tokens, sent_bytes, chosen, devices, stride = columns
    fitted = gpu.fitted
    transfer, inner = np.zeros_like(sent_bytes), np.ones_like(sent_bytes)
    start_us = np.full(len(sent_bytes), fitted[f"{mode}_exchange.{direction}_us"], float)
    for tier in gpu.cluster.tiers:
        members = np.clip(np.floor(tier.devices / stride), inner, devices)  # of the group, that this tier joins
        if not (crosses := members > inner).any():
            continue
        # One copy is enough for each node, or device, that holds any of the token's experts.
        copies = (members / inner - 1) * (1 - (1 - inner / devices) ** chosen) * devices / members
        if mode == "low_latency":  # some libraries save the sorting, and send a copy for each expert
            for_each_expert = chosen * (members - inner) / devices
            copies = copies + fitted["low_latency_exchange.repeated_share"] * np.maximum(for_each_expert - copies, 0)
        rate = np.full(len(sent_bytes), tier.bytes_per_second)
        if tier.fabric == "network":
            rate *= fitted[f"{mode}_exchange.network_efficiency"]
            start_us += np.where(crosses, fitted[f"{mode}_exchange.network_us"] * np.log2(members / inner), 0)
        elif tier.fabric == "pcie":
            rate *= fitted["pcie.efficiency"] / np.maximum(members / 2, 1) ** fitted["pcie.contention_exponent"]
        else:
            rate *= fitted[f"{mode}_exchange.efficiency"] * mesh_share(gpu, tier, members)
            start_us += fitted["exchange.peer_us"] * np.log2(members / inner)
        transfer = np.maximum(transfer, sent_bytes * copies / rate)
        inner = members
    if mode == "throughput" and not hybrid:
        # DeepEP leaves most multiprocessors to the model, and the others copy only so fast. A rack has other kernels.
        copies = devices * (1 - (1 - 1 / devices) ** chosen)
        cycles = sent_bytes / fitted["throughput_exchange.copied_bytes_per_cycle"]
        copying = copies * (cycles + tokens * fitted["throughput_exchange.token_cycles"]) / gpu.cycles_per_second
        in_rack = (devices * stride > gpu.cluster.node_devices) & (devices * stride <= gpu.cluster.tiers[0].devices)
        transfer = np.where(in_rack, transfer, np.maximum(transfer, copying))
    # Every copy is also gathered or summed in the device's own memory.
    local = gpu.traffic_seconds(sent_bytes * np.minimum(chosen, devices)) * fitted["exchange.copying_cost"]
    return GroupCost(transfer + local + start_us * MICRO, False, gpu.host_seconds("collective"))
