"""Collectives as rings over a cluster's tiers: a latency for each hop, and the bytes over the slowest tier.

Between nodes there is a ring for each of the group's devices in a node, so each of their adapters carries a share.
"""

import numpy as np

from runcast.hardware.cluster import Tier
from runcast.runtimes.kernels import Collective
from runcast.step.costs.datasheet.gpu import MICRO, Amount, Array, Gpu, GroupCost


def describe_collective(kernel: Collective) -> tuple[tuple[object, ...], tuple[float, ...]]:
    kind = "all_gather" if kernel.kind == "reduce_scatter" else kernel.kind
    return (kind, kernel.serving), (kernel.size_bytes, max(kernel.devices, 1), kernel.stride)


def price_collective(gpu: Gpu, columns: Array, kind: str, serving: bool) -> GroupCost:
    size, devices, stride = columns
    fitted = gpu.fitted
    if kind in ("offload", "host_update"):
        seconds = size / (gpu.cluster.slot_bytes_per_second * fitted["pcie.copy_efficiency"])
        if kind == "host_update":  # a node's devices share its memory bandwidth
            seconds = size * np.minimum(devices, gpu.cluster.node_devices) / (fitted["pcie.host_memory_gb_s"] * 1e9)
        return GroupCost(seconds + fitted["collective.start_us"] * MICRO, False, gpu.host_seconds("operator"))
    rounds = 2 if kind == "all_reduce" else 1  # scatter the sums, then gather them
    transfer, hops_us, inner = np.zeros_like(size), np.zeros_like(size), np.ones_like(size)
    switched = np.ones(len(size), bool)
    for tier in gpu.cluster.tiers:
        members = np.clip(np.floor(tier.devices / stride), inner, devices)  # of the group, that this tier joins
        if not (crosses := members > inner).any():
            continue
        fabric = "switched" if tier.fabric == "mesh" else tier.fabric
        rate = np.full(len(size), tier.bytes_per_second * fitted[f"{fabric}.efficiency"])
        peers = np.minimum(members, 2) if kind == "send" else members
        rate *= mesh_share(gpu, tier, peers)
        if fabric == "pcie":  # past two devices, traffic shares the host's bridges
            rate /= np.maximum(peers / 2, 1) ** fitted["pcie.contention_exponent"]
        parts = members / inner
        if kind == "send":
            share, hops = np.ones_like(size), np.ones_like(size)
        elif kind == "all_to_all":  # each device sends straight to each other one
            share, hops = (members - inner) / devices, np.minimum(parts - 1, 7)
        else:
            share, hops = (devices - 1) / devices / inner, devices / inner - devices / members
            if kind == "all_reduce":  # between nodes it takes a tree, which sends less and has fewer hops
                share = np.where(inner > 1, (parts - 1) / parts / inner, share)
                hops = np.where(inner > 1, np.minimum(hops, 2 * np.log2(parts)), parts - 1)
        transfer = np.maximum(transfer, np.where(crosses, rounds * size * share / rate, 0))
        hops_us += np.where(crosses, rounds * hops * fitted[f"{fabric}.hop_us"], 0)
        switched &= ~crosses | (fabric == "switched")
        inner = members
    latency = (fitted["collective.start_us"] + hops_us) * MICRO
    ramp: Amount = fitted["collective.ramp_us"] * MICRO
    if serving and kind == "all_reduce":
        # An engine's own kernel reads its peers' memory directly, with no ring to go round.
        direct = switched & (devices * stride <= gpu.cluster.node_devices)
        latency = latency * np.where(switched, fitted["collective.serving_latency_share"], 1)
        own_latency = (fitted["own_all_reduce.start_us"] + devices * fitted["own_all_reduce.peer_us"]) * MICRO
        latency = np.where(direct, own_latency, latency)
        cost: Amount = fitted["own_all_reduce.cost"]
        if gpu.cluster.tiers[0].fabric == "switched":  # a switch that adds up spares the more, the more devices it has
            cost = cost * (4 / devices) ** fitted["own_all_reduce.switch_exponent"]
        transfer = transfer * np.where(direct, cost, 1)
        ramp = np.where(direct, fitted["own_all_reduce.ramp_us"] * devices / 4 * MICRO, ramp)
    # Messages of middling size reach only part of the link's rate.
    return GroupCost(latency + transfer + ramp * transfer / (transfer + ramp), False, gpu.host_seconds("collective"))


def mesh_share(gpu: Gpu, tier: Tier, peers: Array) -> Amount:
    """Of a device's links, those that lead into its group. A mesh has one to each peer, and a switch joins them all."""
    if tier.fabric != "mesh":
        return 1.0
    return np.asarray(np.clip((peers - 1) / (gpu.device.link_devices - 1), 1e-9, 1))
